//! Checks that regions and the source still show what they acknowledged. It does not check that
//! what they show was ever written: `no_phantom` does.

use crashlab_core::change::Row;
use crashlab_env::meta_store::Stored;

use super::{ACKED_DURABLE, describe, no_phantom, require_of};
use crate::models::{
    Attempt, Existence, Fact, KeyChange, RegionModel, Rows, SourceModel, apply_write, text_of,
};
use crate::prelude::*;

pub fn check_absent(region: RegionId, model: &RegionModel) -> Verdict {
    let rest = format_args!("was durable through entry {}, and is gone", model.promised);
    require_of(region, model.existence != Existence::Present, ACKED_DURABLE, rest)
}

pub fn check_recovered(region: RegionId, acked: EntryId, end: EntryId) -> Verdict {
    let rest =
        format_args!("acknowledged entry {acked} as durable; after recovery it ends at {end}");
    require_of(region, end >= acked, ACKED_DURABLE, rest)
}

/// A region's log has been trimmed or replaced, so every promised entry must have been flushed.
pub fn check_log_gone(region: RegionId, model: &RegionModel) -> Verdict {
    let rest = format_args!("acknowledged entry {} as durable; its log lacks it", model.promised);
    require_of(region, model.promised <= model.watermark, ACKED_DURABLE, rest)
}

/// A replaced node promised an entry after its successor had opened the region.
pub fn check_late_promise(region: RegionId, model: &RegionModel, id: EntryId) -> Verdict {
    let rest = format_args!("acknowledged entry {id} on a replaced node; its successor lacks it");
    require_of(region, model.entries.contains_key(&id), ACKED_DURABLE, rest)
}

/// A snapshot or a scan, begun after entry `acked`, ended at entry `end`.
pub fn check_read_end(region: RegionId, acked: EntryId, end: EntryId) -> Verdict {
    let rest = format_args!("acknowledged entry {acked}, and a later read ends at entry {end}");
    require_of(region, end >= acked, ACKED_DURABLE, rest)
}

/// An operator's call has succeeded, so the changefeed must have been given the phase.
pub fn check_phase_given(feed: &str, phase: &str, was_given: bool) -> Verdict {
    let message = format_args!(
        "an operator's call succeeded and changed nothing; {feed} never became {phase}"
    );
    super::require(was_given, ACKED_DURABLE, message)
}

/// A meta store has been opened again, and must be no older than what it had shown.
pub fn check_meta_store(shown: &MetaState, found: &MetaState) -> Verdict {
    let is_older = |(key, old): (&String, &Stored)| {
        found.get(key).is_some_and(|new| new.modified < old.modified)
    };
    let (before, now) = (shown.revision().0, found.revision().0);
    let message = format_args!(
        "the meta store has lost a change; it showed revision {before}, and is at {now}"
    );
    super::require(before <= now && !shown.under("").any(is_older), ACKED_DURABLE, message)
}

/// A region that has lost its log must have the rows of some entry from its watermark on. Gives them.
pub fn check_flushed_rows(
    region: RegionId,
    model: &RegionModel,
    found: &Snapshot,
) -> Verdict<Rows> {
    let entries = model.entries.range(model.watermark..).map(|(entry, _)| *entry);
    let known = entries.chain([model.watermark]).map(|entry| model.rows_at(entry));
    let unanswered = model.unknown.values().map(|write| {
        let mut rows = model.rows_at(model.last());
        apply_write(&mut rows, write);
        rows
    });
    let rows = known.chain(unanswered).find(|rows| *rows == found.rows);
    let rest = format_args!("had flushed entry {}, and now has other rows", model.watermark);
    require_of(region, rows.is_some(), ACKED_DURABLE, rest).map(|()| rows.unwrap_or_default())
}

/// A region's rows must be those of its entries. A value that no entry wrote is a phantom.
pub fn check_rows(region: RegionId, model: &RegionModel, found: &Snapshot) -> Verdict {
    let (entry, expected) = (found.entry, model.rows_at(found.entry));
    let mut keys = expected.keys().chain(found.rows.keys());
    let Some(key) = keys.find(|key| expected.get(*key) != found.rows.get(*key)) else {
        return Ok(());
    };
    let (name, value) = (key.escape_ascii(), found.rows.get(key));

    let mut mutations = model.entries.range(..=entry).flat_map(|(_, write)| write.iter());
    let once_held = value.is_none() || mutations.any(|m| m.key == key && m.value.as_ref() == value);
    let mut writers = model.entries.range(..=entry).rev();
    let writer = writers.find(|(_, write)| write.iter().any(|mutation| mutation.key == key));
    let Some((writer, _)) = writer.filter(|_| once_held) else {
        return no_phantom::check_value(region, key, value, [expected.clone()]);
    };
    let (expected, found) = (describe(expected.get(key)), describe(value));
    let rest = format_args!(
        "is at entry {entry} but lacks the write of entry {writer}; {name} should have {expected}, and has {found}"
    );
    require_of(region, false, ACKED_DURABLE, rest)
}

/// Checks what a key was found to hold at some moment from `read.ts` up to `until`. An unanswered
/// write may explain the value, but only if it was sent before `seen_since`: a reader has followed
/// the table from then on, and would have seen a later write that committed.
pub fn check_read(
    model: &SourceModel,
    read: KeyChange,
    until: Ts,
    found: Option<&str>,
    seen_since: Ts,
) -> Verdict {
    let KeyChange { ts: since, table, key } = read;
    let same_key = |(change, _): &(&KeyChange, &Fact)| (change.table, change.key) == (table, key);
    let before = model.facts(Ts(0), since).rfind(same_key);
    let later = model.facts(since, until).filter(same_key).map(|(_, fact)| fact.row.as_ref());
    let mut held = later.chain([before.and_then(|(_, fact)| fact.row.as_ref())]);
    let unseen = |a: &Attempt| a.began < seen_since && (found.is_none() || a.ts.is_none());
    if held.any(|row| text_of(row) == found) || model.unanswered(table, key, found).any(unseen) {
        return Ok(());
    }
    let expected = before.map_or("no change".to_owned(), |(change, _)| model.describe(*change));
    let found = found.map_or("no row".to_owned(), |text| format!("{text:.12?}"));
    let message = format!("k{key} of table {table} should show {expected}, and has {found}");
    Err(ACKED_DURABLE.broken(message).about(model.subject(table)))
}

/// After an upgrade, a key must hold one of these rows. The last is the one that was acknowledged. Columns
/// that have been added since are not compared.
pub fn check_upgraded(
    (table, key): (&TableName, i64),
    place: &str,
    found: Option<&Row>,
    possible: &[Option<Row>],
) -> Verdict {
    let fits = |expected: &Option<Row>| match (expected, found) {
        (Some(expected), Some(found)) => found.starts_with(expected),
        (expected, found) => expected.is_none() && found.is_none(),
    };
    let expected = possible.last().and_then(Option::as_ref);
    let message = format_args!(
        "a row is wrong after an upgrade; k{key} of {table} should be {expected:?}, and {place} has {found:?}"
    );
    super::require(possible.iter().any(fits), ACKED_DURABLE, message)
}

/// An upgrade must lose no table, and bring back none that was dropped.
pub fn check_upgraded_tables(place: &str, found: &[TableName], expected: &[TableName]) -> Verdict {
    let message = format_args!(
        "the tables are wrong after an upgrade; they should be {expected:?}, and {place} has {found:?}"
    );
    super::require(found == expected, ACKED_DURABLE, message)
}

/// However copies of a data node have taken over from each other, the source and its reader must have one history.
pub fn check_beside_copy(
    key: i64,
    is_acknowledged: bool,
    is_stored: bool,
    is_delivered: bool,
) -> Verdict {
    let lost = format_args!(
        "a commit is lost after a copy of its data node has started; k{key} was acknowledged"
    );
    super::require(is_stored || !is_acknowledged, ACKED_DURABLE, lost)?;
    let (has, lacks) = if is_stored { ("source", "reader") } else { ("reader", "source") };
    let message = format_args!(
        "copies of a data node have served two histories; the {has} has k{key}, and the {lacks} does not"
    );
    super::require(is_stored == is_delivered, ACKED_DURABLE, message)
}
