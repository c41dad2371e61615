//! Recovers a snapshot of a redo log with the core's reader and `apply`, for the checkers.

use crashlab_core::change::Replica;
use crashlab_core::redo::{Changefeed, Event, LogKind, Reader, apply, read_meta};

use crate::checkers::*;
use crate::excuses::{DAMAGED_FILE, ROTTEN_TAIL, explain_redo_file_error, rot_took_commit};
use crate::models::{
    LogName, REDO_DIR, RedoModel, StrictDownstream, at, changefeed, highest, is_redo_record,
    redo_files, stored_meta,
};
use crate::prelude::*;

const FRUGAL_BUDGET_MIN: usize = 4_000;
const AMPLE_BUDGET: usize = 1 << 28;

/// How to recover a snapshot.
#[derive(Clone, Copy, Default)]
pub struct Recovery {
    /// Stands in for the stored meta.
    pub claimed: Option<Meta>,
    /// Gives the reader so little memory that it takes many passes.
    pub frugal: bool,
}

pub fn observe_redo_store(state: &mut RedoModel, change: ObjectChange<'_>) -> Verdict {
    let ObjectChange { world, objects, key, after, .. } = change;
    // A new log breaks nothing until a meta relies on it. Nor does a meta that comes or goes
    // without moving the merged one.
    // Nor does a log's record, whatever becomes of it.
    let is_new_log =
        key.as_str().ends_with(".log") && after.is_some() || is_redo_record(key.as_str());
    // Recovery does not read a sealed log below the checkpoint, so it cannot miss one. Recovering after
    // each such deletion would take quadratic time.
    let is_passed = |name: LogName| name.sealed && name.ts < state.seen.checkpoint;
    let is_collected = after.is_none() && LogName::parse(key.as_str()).is_some_and(is_passed);
    if !(is_new_log
        || is_collected
        || key.as_str().ends_with(".meta") && stored_meta(objects) == Some(state.seen))
    {
        let meta = observe_redo_objects(world, state, objects, None, Recovery::default())?;
        state.seen = highest(state.seen, meta);
    }
    Ok(())
}

/// Checks a local log as a power loss would leave it.
pub fn observe_redo_disk(world: &World, state: &RedoModel, disk: &Disk, how: Recovery) -> Verdict {
    let (mut objects, mut unreadable) = (Objects::default(), Vec::new());
    for key in redo_files(disk) {
        match disk.mount().read(format!("{REDO_DIR}/{key}")) {
            Ok(bytes) => _ = objects.0.insert(key, bytes.into()),
            Err(error) => unreadable.push((key, error)),
        }
    }
    // Recovery does not read a sealed log that lies below the checkpoint.
    let checkpoint = stored_meta(&objects).unwrap_or_default().checkpoint;
    let checkpoint = how.claimed.map_or(checkpoint, |meta| meta.checkpoint.min(checkpoint));
    let is_needed = |key: &ObjectKey| {
        LogName::parse(key.as_str()).is_none_or(|name| !name.sealed || name.ts >= checkpoint)
    };
    if let Some((key, error)) = unreadable.iter().find(|(key, _)| is_needed(key)) {
        world.accept(DAMAGED_FILE, format_args!("{key}: {error}"));
        return Ok(());
    }
    observe_redo_objects(world, state, &objects, Some(disk), how).map(drop)
}

/// Gives the meta that it found. `disk` is where the objects were read from, in local mode.
pub fn observe_redo_objects(
    world: &World,
    state: &RedoModel,
    objects: &Objects,
    disk: Option<&Disk>,
    how: Recovery,
) -> Verdict<Meta> {
    let (source, earlier) = (&state.source, highest(state.published, state.seen));
    let refused = |error| match error {
        RedoError::NoMeta if earlier == Meta::default() => Ok(Meta::default()),
        RedoError::File(cause)
            if disk.is_some_and(|disk| explain_redo_file_error(disk, &cause).is_some()) =>
        {
            world.accept(DAMAGED_FILE, cause);
            Ok(Meta::default())
        }
        error => Err(recoverable::failed(error)),
    };
    let changefeed = changefeed().map_err(unexplained)?;
    if let Err(error) = recoverable::at_once(read_meta(objects, &changefeed))? {
        return refused(error);
    }
    let stored = stored_meta(objects).unwrap_or_default();
    watermark_monotonic::check_redo_meta(earlier, stored, at)?;
    let meta @ Meta { checkpoint, resolved } = how.claimed.unwrap_or(stored);
    watermark_order::check("the redo meta", at(resolved), "the source", at(source.now))?;

    let missing = match recoverable::at_once(read_events(objects, &changefeed, meta, how.frugal))? {
        Ok(logged) => redo_covers_watermark::missing_events(source, meta, &logged)?,
        Err(error) => return refused(error),
    };
    if !missing.is_empty() && missing.iter().all(|event| rot_took_commit(state, disk, event.ts)) {
        world.accept(ROTTEN_TAIL, "rot cut an open log short");
        return Ok(Meta::default());
    }
    redo_covers_watermark::check_none_missing(meta, &missing, objects)?;
    if how.claimed.is_some() {
        return Ok(meta);
    }

    // The downstream may be anywhere from just before a DDL at the checkpoint to the next DDL.
    let next_ddl = source.ddls.iter().map(|ddl| ddl.commit_ts()).find(|ts| *ts >= checkpoint);
    let furthest = next_ddl.map_or(resolved, |ts| ts.previous().min(resolved));
    let replica = source.replica_at(if resolved.millis() % 2 == 0 { checkpoint } else { furthest });
    if let Some((harmed, harm)) = with_one_log_harmed(objects, resolved).filter(|_| disk.is_none())
        && let Ok(replica) = apply_strictly(&harmed, &changefeed, (stored, replica.clone()), false)?
    {
        damage_noticed::check_harmed_log(harm, source.difference(resolved, &replica))?;
    }
    match apply_strictly(objects, &changefeed, (stored, replica), how.frugal)? {
        Ok(replica) => {
            let difference = source.difference(resolved, &replica);
            redo_covers_watermark::check_applied(at(resolved), difference).map(|()| meta)
        }
        Err(error) => refused(error),
    }
}

/// For one meta in eight, a copy of the objects in which one log is gone or empty, and which that is.
fn with_one_log_harmed(objects: &Objects, resolved: Ts) -> Option<(Objects, String)> {
    let choice = crc32fast::hash(&resolved.0.to_le_bytes()) as usize;
    let logs = objects.0.keys().filter(|key| LogName::parse(key.as_str()).is_some());
    let logs = Vec::from_iter(logs.filter(|_| choice.is_multiple_of(8)));
    let log = logs[(choice >> 4).checked_rem(logs.len())?];
    let mut harmed = objects.clone();
    harmed.0.remove(log);
    if choice.is_multiple_of(16) {
        return Some((harmed, format!("{log} is gone")));
    }
    harmed.0.insert(log.clone(), Bytes::new());
    Some((harmed, format!("{log} is empty")))
}

/// Runs the core's `apply` on a downstream that starts as `replica`. The objects hold `stored`.
pub fn apply_strictly(
    objects: &Objects,
    changefeed: &Changefeed,
    (stored, replica): (Meta, Replica),
    frugal: bool,
) -> Verdict<Result<Replica, RedoError>> {
    let budget = if frugal { frugal_budget(objects) } else { AMPLE_BUDGET };
    let mut downstream = StrictDownstream::new(replica);
    match recoverable::at_once(apply(objects, changefeed, &mut downstream, budget))? {
        Ok(used) => redo_covers_watermark::check_meta_used(stored, used, downstream.flushed)?,
        Err(error) => return Ok(Err(error)),
    }
    Ok(Ok(downstream.replica))
}

/// Every pass reads the logs again, so a fixed budget would take quadratic time on a large log.
fn frugal_budget(objects: &Objects) -> usize {
    FRUGAL_BUDGET_MIN.max(objects.0.values().map(|bytes| bytes.len()).sum::<usize>() / 4)
}

async fn read_events(
    objects: &Objects,
    changefeed: &Changefeed,
    meta: Meta,
    frugal: bool,
) -> Result<Vec<Event>, RedoError> {
    let (Meta { checkpoint, resolved }, mut logged) = (meta, Vec::new());
    for (kind, first) in [(LogKind::Row, Ts(checkpoint.0 + 1)), (LogKind::Ddl, checkpoint)] {
        let reader = Reader::open(objects, changefeed, kind, first..=resolved).await?;
        let mut reader = if frugal { reader.with_budget(frugal_budget(objects)) } else { reader };
        while let Some(event) = reader.next().await? {
            logged.push(event);
        }
    }
    Ok(logged)
}
