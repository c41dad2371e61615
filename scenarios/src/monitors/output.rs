//! Follows one changefeed's sink and redo log: each object as it lands, what each watermark covers,
//! and what recovery from the objects alone would give.

use crashlab_core::redo::{Changefeed, apply};
use crashlab_core::sink::Consumer;

use super::{apply_strictly, observe_metadata};
use crate::checkers::*;
use crate::models::*;
use crate::prelude::*;

pub fn observe_coverage(model: &SourceModel, output: &FeedOutput) -> Verdict {
    if output.has_snapshot {
        checkpoint_covered::check_snapshot(model, output)?;
    }
    if let Some(&missing) = output.first_missing(model) {
        let claims = [
            ("the published checkpoint", Some(output.published)),
            ("the sink's metadata", output.stored),
            ("the redo meta's checkpoint", output.meta.map(|meta| meta.checkpoint)),
        ];
        for (claim, ts) in claims {
            ts.map_or(Ok(()), |ts| checkpoint_covered::check_change(model, missing, claim, ts))?;
        }
        if let Some(slot) = output.slot(model) {
            slot_safe::check_change(model, missing, "its slot", slot.checkpoint)?;
        }
    }
    redo_covers_watermark::check_logs(model, output)
}

/// `path` is the object's key within the sink.
pub fn observe_sink(
    model: &mut SourceModel,
    output: &mut FeedOutput,
    options: &SinkOptions,
    path: &str,
    change: ObjectChange<'_>,
) -> Verdict {
    let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
    if MARKS.iter().any(|folder| path.starts_with(folder)) {
        return Ok(());
    }
    let Some(data) = change.after else { return files_immutable::check(change) };
    if path == "metadata" {
        let checkpoint = observe_metadata(&mut output.stored, change, |ts| model.at(ts))?;
        let series = format_args!("{} sink metadata", output.feed);
        change.world.publish(series, model.ordinal(checkpoint));
        return Ok(());
    } else if name == "CDC.index" {
        let number = str::from_utf8(data).ok().and_then(data_file_number);
        let number = number.ok_or_else(|| no_phantom::malformed(change, "a data file's name"))?;
        output.store(directory.trim_end_matches("/meta"), number, None);
        return watermark_monotonic::check_index(change);
    }
    files_immutable::check(change)?;
    if path.starts_with(RECORD) {
        return Ok(());
    } else if name.starts_with("schema_") {
        no_phantom::check_statement(change)?;
        return table_order::check_database_first(change);
    }
    let malformed = || no_phantom::malformed(change, "rows of a table that existed at their ts");
    let rows = parse_rows(options, data).ok_or_else(malformed)?;
    let (number, mut changes) = (data_file_number(name).ok_or_else(malformed)?, Vec::new());
    let marks = format!("{}/{ROW_MARKS}", output.sink);
    let mark = |(key, _): (&ObjectKey, _)| key.as_str()[marks.len()..].parse().ok().map(Ts);
    let marked = change.objects.under(&marks).filter_map(mark).max();
    for ParsedRow { name, commit_ts: ts, key, text, fields, replaced, .. } in rows {
        let row = KeyChange { ts, table: model.named(&name, ts).ok_or_else(malformed)?, key };
        if output.has_snapshot && ts == output.start {
            let text = text.ok_or_else(malformed)?;
            if *output.copied.entry((row.table, key)).or_insert(text.clone()) != text {
                return Err(no_phantom::phantom(model, row, "is in a snapshot with two values"));
            }
            no_phantom::check_image_in_sink(model, row, options, &fields)?;
            changes.push(row);
            continue;
        }
        super::source::observe_change(model, row, text.as_deref(), None)?;
        for image in replaced.iter().chain([&fields]) {
            no_phantom::check_image_in_sink(model, row, options, image)?;
        }
        let before = replaced.as_ref().or(Some(&fields).filter(|_| text.is_none()));
        if let Some(before) = before {
            observe_replaced(model, row, before.get(1).and_then(|text| text.as_str()))?;
        }
        redo_covers_watermark::check_sink(model, output, row)?;
        damage_noticed::check_marked(change, model.at(ts), marked >= Some(ts))?;
        changes.push(row);
    }
    output.store(directory, number, Some(changes));
    Ok(())
}

/// The row that a change says it has replaced must be the one that was there.
fn observe_replaced(model: &SourceModel, change: KeyChange, text: Option<&str>) -> Verdict {
    let earlier = KeyChange { ts: change.ts.previous(), ..change };
    acked_durable::check_read(model, earlier, earlier.ts, text, Ts::MAX)
}

/// Runs the statements of a sink's schema files. Those at its checkpoint may not have been written yet.
fn observe_statements(
    model: &SourceModel,
    output: &FeedOutput,
    sink: &Objects,
    checkpoint: Ts,
) -> Verdict {
    let through = checkpoint.previous().max(output.start);
    let files = sink.0.iter().filter(|(key, _)| key.as_str().contains("/meta/schema_"));
    let parse = |(key, data): (_, &Bytes)| {
        let file: serde_json::Value = serde_json::from_slice(data).ok()?;
        Some((Ts(file["TableVersion"].as_u64()?), key, file))
    };
    let mut files = Vec::from_iter(files.filter_map(parse).filter(|(ts, ..)| *ts <= through));
    files.sort_by_key(|(ts, ..)| *ts);
    // Without a snapshot, its operator has given the database the tables that were there at the start.
    let tables =
        if output.has_snapshot { SqlTables::default() } else { model.sql_tables(output.start) };
    let files = files.into_iter().map(|(_, key, file)| (key, file));
    table_order::check_statements(tables, files, (model.at(through), model.sql_tables(through)))
}

/// `path` is the object's key within the redo log.
pub fn observe_redo(
    model: &mut SourceModel,
    output: &mut FeedOutput,
    path: &str,
    change: ObjectChange<'_>,
) -> Verdict {
    if path.ends_with(".meta") {
        return observe_redo_meta(model, output, path, change);
    }
    output.logs.remove(path);
    if change.after.is_none() {
        output.doomed.remove(path);
    }
    let (Some(name), Some(data)) = (LogName::parse(path), change.after) else { return Ok(()) };
    let ((events, is_whole), mut changes) = (logged_events(&name, data), Vec::new());
    if !is_whole || events.iter().map(|event| event.commit_ts).max() != Some(name.ts) {
        return Err(no_phantom::malformed(change, "whole frames, up to the ts in its name"));
    }
    for LoggedEvent { commit_ts: ts, row, .. } in events.into_iter().filter(|_| name.holds_rows) {
        let malformed = || no_phantom::malformed(change, "rows that begin with `id` and `v`");
        let LoggedRow { table, key, text, images } = row.ok_or_else(malformed)?;
        let logged = KeyChange { ts, table, key };
        super::source::observe_change(model, logged, text.as_deref(), None)?;
        for image in images.iter().flatten() {
            no_phantom::check_image(model, logged, "the redo log", image)?;
        }
        observe_replaced(model, logged, text_of(images[0].as_ref()))?;
        changes.push(logged);
    }
    output.logs.insert(path.to_owned(), changes);
    Ok(())
}

fn observe_redo_meta(
    model: &SourceModel,
    output: &mut FeedOutput,
    path: &str,
    change: ObjectChange<'_>,
) -> Verdict {
    output.metas.remove(path);
    if let Some(data) = change.after {
        let malformed = || no_phantom::malformed(change, "two timestamps from byte 16 on");
        output.metas.insert(path.to_owned(), parse_meta(data).ok_or_else(malformed)?);
    }
    let (merged, at) = (output.metas.values().copied().reduce(highest), |ts| model.at(ts));
    if let Some(before) = output.meta.filter(|_| !output.removed) {
        watermark_monotonic::check_redo_meta(before, merged.unwrap_or_default(), at)?;
    }
    let newest = output.meta.into_iter().chain(merged).reduce(highest);
    if let Some(Meta { checkpoint, resolved }) = newest.filter(|_| newest != output.meta) {
        change.world.publish(format_args!("{} redo meta", output.feed), model.ordinal(resolved));
        watermark_order::check(
            "a redo checkpoint",
            at(checkpoint),
            "its resolved ts",
            at(resolved),
        )?;
        watermark_order::check("the redo meta", at(resolved), "the source", at(model.now()))?;
    }
    output.meta = newest;
    Ok(())
}

/// Runs the core's consumer on the sink, and then applies the redo log on top.
pub fn observe_recovery(
    model: &SourceModel,
    output: &FeedOutput,
    options: &SinkOptions,
    objects: &Objects,
) -> Verdict {
    let part = |place: &str| {
        let prefix = format!("{place}/");
        let strip = |key: &ObjectKey| ObjectKey::new(&key.as_str()[prefix.len()..]).ok();
        let under = objects.under(&prefix);
        Objects(under.filter_map(|(key, data)| Some((strip(key)?, data.clone()))).collect())
    };
    let mut consumer = Consumer::new(options.clone()).map_err(recoverable::failed)?;
    let sink = part(&output.sink);
    let caught_up = recoverable::at_once(consumer.catch_up(&sink))?;
    if let Some(checkpoint) = caught_up.map_err(recoverable::failed)? {
        damage_noticed::check_writer(&output.id, consumer.changefeed_id())?;
        observe_statements(model, output, &sink, checkpoint)?;
        let may_be_ddl = model.facts(checkpoint.previous(), checkpoint).next().is_none();
        let difference =
            |ts| model.difference((output.start, &output.copied), ts, consumer.replica());
        table_order::check_consumer(model.at(checkpoint), may_be_ddl, difference)?;
    }
    let Some((meta, redo)) = output.meta.zip(output.redo.as_ref()).filter(|_| !output.removed)
    else {
        return Ok(());
    };
    let changefeed = Changefeed::new(&output.id, &output.feed).map_err(recoverable::failed)?;
    let (start, resolved) = ((meta, consumer.replica().clone()), meta.resolved);
    let frugal = model.ordinal(resolved).is_multiple_of(4);
    let replica =
        apply_strictly(&part(redo), &changefeed, start, frugal)?.map_err(recoverable::failed)?;
    let difference = model.difference((output.start, &output.copied), resolved, &replica);
    redo_covers_watermark::check_applied(model.at(resolved), difference)?;
    // The program applies the log to the core's own replica, which must come to the same.
    let (mut own, logs) = (consumer.replica().clone(), part(redo));
    recoverable::at_once(apply(&logs, &changefeed, &mut own, crashlab_core::redo::BUDGET))?
        .map_err(recoverable::failed)?;
    let difference = model.difference((output.start, &output.copied), resolved, &own);
    redo_covers_watermark::check_applied(model.at(resolved), difference)
}
