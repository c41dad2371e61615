//! Checks that what is durable would bring a downstream to the source's state at the resolved ts.
//! It runs the real reader and apply on a snapshot, and compares them with the source. It does not
//! check that the resolved ts advances.

use std::collections::BTreeSet;

use crashlab_core::redo::{
    Event, FileName, LogKind, Meta, Reader, RedoError, apply, decode_file, read_meta,
};
use crashlab_core::{FileError, TableId, Ts};
use crashlab_env::ObjectKey;
use crashlab_sim::disk::Disk;
use crashlab_sim::{Objects, Violation, World};
use futures_util::FutureExt;

use super::{DIR, State};
use crate::damage::{self, Explained, number};
use crate::invariants::{
    NO_PHANTOM, RECOVERABLE, REDO_COVERS_WATERMARK, WATERMARK_MONOTONIC, WATERMARK_ORDER,
};
use crate::source::{at, tables};

/// A budget that makes the reader take many passes.
const FRUGAL_BUDGET: usize = 4_000;

enum Trouble {
    Refused(RedoError),
    /// The events of these commits are in no log.
    Missing(BTreeSet<Ts>, Violation),
    Broken(Violation),
}

impl From<RedoError> for Trouble {
    fn from(error: RedoError) -> Self {
        Self::Refused(error)
    }
}

pub(super) fn explain(disk: &Disk, error: &FileError) -> Option<Explained> {
    let frame_end = |file: &[u8], offset: u64| {
        Some(offset + 8 + number(file, offset as usize, 7)?.next_multiple_of(8))
    };
    damage::explain(disk, DIR, error, frame_end)
}

pub(super) fn is_unreadable(disk: &Disk, key: &str) -> bool {
    disk.inspect(format!("{DIR}/{key}")).is_some_and(|file| !file.unreadable.is_empty())
}

fn names(disk: &Disk) -> impl Iterator<Item = ObjectKey> {
    disk.files()
        .into_iter()
        .filter_map(|(path, _)| ObjectKey::new(path.strip_prefix(DIR)?.strip_prefix('/')?).ok())
}

/// The commits with an event at or behind rot in an open file. Such a file records no sync, so
/// there the rot looks like a torn tail.
pub(super) fn rotten_tails(disk: &Disk) -> Vec<Ts> {
    let cut_off = |key: ObjectKey| {
        let name = FileName::parse(key.as_str()).ok()?.filter(|name| !name.sealed)?;
        let file = disk.inspect(format!("{DIR}/{key}"))?;
        let (rot, sound) = (*file.rotten.first()? as usize, bytes::Bytes::from(file.sound));
        let kept = decode_file(&name, &sound.slice(..rot)).ok()?.len();
        Some(decode_file(&name, &sound).ok()?.split_off(kept))
    };
    names(disk).filter_map(cut_off).flatten().map(|event| event.commit_ts()).collect()
}

/// To be called whenever the object store changes.
pub(super) fn after_change(world: &World, state: &mut State, objects: &Objects, key: &ObjectKey) {
    // One more log can break nothing that held without it, until a meta relies on it.
    if key.as_str().ends_with(".log") && objects.0.contains_key(key) {
        return;
    }
    // Nor can a meta that comes or goes without moving the merged one.
    let merged = || read_meta(objects, &state.changefeed).now_or_never()?.ok();
    if key.as_str().ends_with(".meta") && merged() == Some(state.seen) {
        return;
    }
    match recovery(world, state, objects, None, false) {
        Ok(meta) => state.seen = state.seen.merge(meta),
        Err(violation) => world.fail(violation),
    }
}

/// Checks a local log as a power loss would leave it. `claimed` stands in for the stored meta.
pub(super) fn image(
    world: &World,
    state: &State,
    disk: &Disk,
    claimed: Option<Meta>,
    frugal: bool,
) -> Result<(), Violation> {
    let mut objects = Objects::default();
    for key in names(disk) {
        match disk.mount().read(format!("{DIR}/{key}")) {
            Ok(bytes) => _ = objects.0.insert(key, bytes.into()),
            Err(error) => {
                world.excuse(format_args!("{key}: {error}"));
                return Ok(());
            }
        }
    }
    recovery(world, state, &objects, Some((disk, claimed)), frugal).map(drop)
}

/// Gives the meta that it found.
pub(super) fn recovery(
    world: &World,
    state: &State,
    objects: &Objects,
    local: Option<(&Disk, Option<Meta>)>,
    frugal: bool,
) -> Result<Meta, Violation> {
    let (disk, claimed) = local.unzip();
    let verdict = recover(state, objects, claimed.flatten(), frugal).now_or_never();
    let rotten = |ts: &Ts| {
        state.rotten.contains(ts) || disk.is_some_and(|disk| rotten_tails(disk).contains(ts))
    };
    match verdict
        .ok_or_else(|| RECOVERABLE.broken("recovery waits, on a store that never makes it"))?
    {
        Ok(meta) => return Ok(meta),
        Err(Trouble::Refused(RedoError::NoMeta))
            if state.published.merge(state.seen) == Meta::default() => {}
        Err(Trouble::Refused(RedoError::File(cause)))
            if disk.is_some_and(|disk| explain(disk, &cause).is_some()) =>
        {
            world.excuse(cause);
        }
        Err(Trouble::Refused(error)) => {
            return Err(RECOVERABLE.broken(format!("recovery fails: {error}")));
        }
        Err(Trouble::Missing(commits, _)) if commits.iter().all(rotten) => {
            world.excuse("rot cut an open log short")
        }
        Err(Trouble::Missing(_, violation) | Trouble::Broken(violation)) => return Err(violation),
    }
    Ok(Meta::default())
}

fn show(Meta { checkpoint, resolved }: Meta) -> String {
    format!("({}, {}]", at(checkpoint), at(resolved))
}

async fn recover(
    state: &State,
    objects: &Objects,
    claimed: Option<Meta>,
    frugal: bool,
) -> Result<Meta, Trouble> {
    let State { source, changefeed, .. } = state;
    let stored = read_meta(objects, changefeed).await?;
    let earlier = state.published.merge(state.seen);
    if stored.merge(earlier) != stored {
        let message = format!("the redo meta was {}, and is now {}", show(earlier), show(stored));
        return Err(Trouble::Broken(WATERMARK_MONOTONIC.broken(message)));
    }
    let meta @ Meta { checkpoint, resolved } = claimed.unwrap_or(stored);
    if resolved > source.now {
        let message = format!(
            "the redo meta is {}, and the source is only at {}",
            show(meta),
            at(source.now)
        );
        return Err(Trouble::Broken(WATERMARK_ORDER.broken(message)));
    }

    let mut logged = Vec::new();
    for (kind, first) in [(LogKind::Row, Ts(checkpoint.0 + 1)), (LogKind::Ddl, checkpoint)] {
        let reader = Reader::open(objects, changefeed, kind, first..=resolved).await?;
        let mut reader = if frugal { reader.with_budget(FRUGAL_BUDGET) } else { reader };
        while let Some(event) = reader.next().await? {
            logged.push(event);
        }
    }
    compare_events(state, meta, &logged)?;
    if claimed.is_some() {
        return Ok(meta);
    }

    // The downstream may be anywhere from just before a DDL at the checkpoint to the next DDL.
    let next_ddl = source.ddls.iter().map(|ddl| ddl.commit_ts()).find(|ts| *ts >= checkpoint);
    let furthest = next_ddl.map_or(resolved, |ts| ts.previous().min(resolved));
    let mut downstream =
        source.replica_at(if resolved.millis() % 2 == 0 { checkpoint } else { furthest });
    apply(objects, changefeed, &mut downstream).await?;
    match source.difference(resolved, &downstream) {
        Some(difference) => {
            let message =
                format!("applying {} does not give the source's state: {difference}", show(meta));
            Err(Trouble::Broken(REDO_COVERS_WATERMARK.broken(message)))
        }
        None => Ok(meta),
    }
}

/// The window's rows in order, and then its DDLs, must be exactly the source's.
fn compare_events(
    State { source, .. }: &State,
    meta: Meta,
    logged: &[Event],
) -> Result<(), Trouble> {
    let mut commits: Vec<_> =
        tables().flat_map(|table| source.commits(table, meta.checkpoint, meta.resolved)).collect();
    commits.sort_by_key(|committed| committed.txn.commit_ts);
    let mut logged = logged.iter().peekable();
    let mut missing: Vec<(Ts, Option<TableId>)> = Vec::new();
    for txn in commits.into_iter().map(|committed| &committed.txn) {
        for (order, change) in (0..).zip(&txn.rows) {
            let is_it = |event: &&Event| {
                matches!(event, Event::Row(row) if (row.commit_ts, row.start_ts, row.table, row.order)
                    == (txn.commit_ts, txn.start_ts, txn.table, order) && (&row.change, &row.schema) == (change, &txn.schema))
            };
            missing.extend(
                logged.next_if(is_it).is_none().then_some((txn.commit_ts, Some(txn.table))),
            );
        }
    }
    for ddl in source
        .ddls
        .iter()
        .filter(|ddl| (meta.checkpoint..=meta.resolved).contains(&ddl.commit_ts()))
    {
        let found = logged.next_if(|event| matches!(event, Event::Ddl(found) if found == ddl));
        missing.extend(found.is_none().then_some((ddl.commit_ts(), None)));
    }
    if let Some(event) = logged.next() {
        let message = format!(
            "the logs give an event at {} that is out of order, or was never written",
            at(event.commit_ts())
        );
        return Err(Trouble::Broken(NO_PHANTOM.broken(message)));
    }
    let Some((ts, table)) = missing.first() else { return Ok(()) };
    let what = table.map_or("the DDL".to_owned(), |table| format!("a row of table {table}"));
    let message = format!("redo promises {}, and {what} at {} is in no log", show(meta), at(*ts));
    let violation = REDO_COVERS_WATERMARK.broken(message);
    Err(Trouble::Missing(missing.iter().map(|(ts, _)| *ts).collect(), violation))
}
