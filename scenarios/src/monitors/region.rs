//! Checks a region that has just been opened, and brings its model up to date. An open promises
//! that what it shows is durable, so every write of unknown outcome is settled from then on.

use crashlab_core::region::Mutation;

use crate::checkers::*;
use crate::excuses::{ROTTEN_TAIL, WIPED_LOG, rot_took_tail};
use crate::models::{Existence, RegionModel};
use crate::prelude::*;

pub struct Opened {
    pub found: Snapshot,
    /// The newest id in the region's log, if it keeps one.
    pub log_end: Option<EntryId>,
    /// Whether the region numbers its own entries. A shared store's ids have gaps.
    pub gapless: bool,
    /// Whether the process is set to open a region whose log has lost its history.
    pub accepts_missing_history: bool,
}

/// The region has only what it had flushed, and its ids start again on the new log.
fn observe_new_history(id: RegionId, model: &mut RegionModel, found: &Snapshot) -> Verdict {
    let kept = acked_durable::check_flushed_rows(id, model, found)?;
    let write = kept.into_iter().map(|(key, value)| Mutation { key, value: Some(value) }).collect();
    *model = RegionModel {
        existence: Existence::Present,
        provider: model.provider,
        entries: [(found.entry, write)].into(),
        promised: found.entry,
        watermark: found.watermark,
        ..RegionModel::default()
    };
    Ok(())
}

pub fn observe_open(
    world: &World,
    id: RegionId,
    model: &mut RegionModel,
    opened: Opened,
) -> Verdict {
    let Opened { found: ref found @ Snapshot { entry, watermark, .. }, log_end, gapless, .. } =
        opened;
    no_phantom::check_exists(id, model)?;
    if model.wiped && opened.accepts_missing_history {
        world.accept(WIPED_LOG, format_args!("region {id} opens without its log"));
        return observe_new_history(id, model, found);
    }
    history_intact::check_opened(id, model)?;
    log_end.map_or(Ok(()), |end| durability_barrier::check(id, watermark, end))?;
    if entry < model.promised && rot_took_tail(model, entry) {
        world.accept(
            ROTTEN_TAIL,
            format_args!("rot took the tail of region {id} after entry {entry}"),
        );
    } else {
        acked_durable::check_recovered(id, model.promised, entry)?;
    }
    watermark_monotonic::check_region(id, model.watermark, watermark)?;

    model.entries.split_off(&entry.next());
    // Where the store gives the ids, a new region's watermark is no entry.
    let is_entry = gapless || model.existence == Existence::Present || entry > watermark;
    if is_entry && entry > model.last() && entry != model.watermark {
        let write = no_phantom::check_unanswered(id, model, found, gapless)?;
        model.entries.extend(write.map(|write| (found.entry, write)));
    }
    acked_durable::check_rows(id, model, found)?;

    model.unknown.clear();
    (model.existence, model.rotten_from) = (Existence::Present, None);
    (model.promised, model.watermark) = (entry, watermark);
    Ok(())
}
