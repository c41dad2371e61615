//! Recovers a snapshot of a redo log with the core's reader and `apply`, for the checkers.

use crashlab_core::redo::{Changefeed, Event, LogKind, Reader, apply, read_meta};
use futures_util::FutureExt;

use crate::checkers::*;
use crate::excuses::{explain_redo_file_error, rot_took_commit};
use crate::models::{REDO_DIR, RedoModel, at, changefeed, redo_files};
use crate::prelude::*;

const FRUGAL_BUDGET: usize = 4_000;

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
    let merged = || read_meta(objects, &changefeed().ok()?).now_or_never()?.ok();
    let is_new_log = key.as_str().ends_with(".log") && after.is_some();
    if !(is_new_log || key.as_str().ends_with(".meta") && merged() == Some(state.seen)) {
        let meta = observe_redo_objects(world, state, objects, None, Recovery::default())?;
        state.seen = state.seen.merge(meta);
    }
    Ok(())
}

/// Checks a local log as a power loss would leave it.
pub fn observe_redo_disk(world: &World, state: &RedoModel, disk: &Disk, how: Recovery) -> Verdict {
    let mut objects = Objects::default();
    for key in redo_files(disk) {
        match disk.mount().read(format!("{REDO_DIR}/{key}")) {
            Ok(bytes) => _ = objects.0.insert(key, bytes.into()),
            Err(error) => {
                world.excuse(format_args!("{key}: {error}"));
                return Ok(());
            }
        }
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
    let (source, earlier) = (&state.source, state.published.merge(state.seen));
    let refused = |error| match error {
        RedoError::NoMeta if earlier == Meta::default() => Ok(Meta::default()),
        RedoError::File(cause)
            if disk.is_some_and(|disk| explain_redo_file_error(disk, &cause).is_some()) =>
        {
            world.excuse(cause);
            Ok(Meta::default())
        }
        error => Err(recoverable::failed(error)),
    };
    let changefeed = changefeed().map_err(unexplained)?;
    let stored = match recoverable::at_once(read_meta(objects, &changefeed))? {
        Ok(stored) => stored,
        Err(error) => return refused(error),
    };
    watermark_monotonic::check_redo_meta(earlier, stored, at)?;
    let meta @ Meta { checkpoint, resolved } = how.claimed.unwrap_or(stored);
    watermark_order::check("the redo meta", at(resolved), "the source", at(source.now))?;

    let missing = match recoverable::at_once(read_events(objects, &changefeed, meta, how.frugal))? {
        Ok(logged) => redo_covers_watermark::missing_events(source, meta, &logged)?,
        Err(error) => return refused(error),
    };
    if !missing.is_empty() && missing.iter().all(|event| rot_took_commit(state, disk, event.ts)) {
        world.excuse("rot cut an open log short");
        return Ok(Meta::default());
    }
    redo_covers_watermark::check_none_missing(meta, &missing, objects)?;
    if how.claimed.is_some() {
        return Ok(meta);
    }

    // The downstream may be anywhere from just before a DDL at the checkpoint to the next DDL.
    let next_ddl = source.ddls.iter().map(|ddl| ddl.commit_ts()).find(|ts| *ts >= checkpoint);
    let furthest = next_ddl.map_or(resolved, |ts| ts.previous().min(resolved));
    let mut replica =
        source.replica_at(if resolved.millis() % 2 == 0 { checkpoint } else { furthest });
    if let Err(error) = recoverable::at_once(apply(objects, &changefeed, &mut replica))? {
        return refused(error);
    }
    redo_covers_watermark::check_applied(at(resolved), source.difference(resolved, &replica))?;
    Ok(meta)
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
        let mut reader = if frugal { reader.with_budget(FRUGAL_BUDGET) } else { reader };
        while let Some(event) = reader.next().await? {
            logged.push(event);
        }
    }
    Ok(logged)
}
