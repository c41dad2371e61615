//! Checks a region that has just been opened: it exists if it must, it has every promised entry,
//! and beyond the acknowledged entries it has at most one write of unknown outcome.
//!
//! An open promises that what it shows is durable, so the outcome is settled from then on.

use crashlab_core::region::Snapshot;
use crashlab_core::{EntryId, RegionId};
use crashlab_sim::{Violation, World};

use super::{broken, rows};
use crate::invariants::{
    ACKED_DURABLE, DURABILITY_BARRIER, HISTORY_INTACT, NO_PHANTOM, WATERMARK_MONOTONIC,
};
use crate::wal::model::{Existence, RegionModel, apply};

pub(crate) fn check_absent(region: RegionId, model: &mut RegionModel) -> Result<(), Violation> {
    if model.existence == Existence::Present {
        let promised = model.promised;
        return Err(broken(
            ACKED_DURABLE,
            region,
            format_args!("was durable through entry {promised}, and is gone"),
        ));
    }
    *model = RegionModel::default();
    Ok(())
}

/// `log_end` is the newest id in the region's log, if it keeps one. `gapless` ids are the region's
/// own, and not the store's.
pub(crate) fn check_present(
    world: &World,
    region: RegionId,
    model: &mut RegionModel,
    found: &Snapshot,
    (log_end, gapless): (Option<EntryId>, bool),
) -> Result<(), Violation> {
    let (Snapshot { entry, watermark, .. }, promised) = (found, model.promised);
    if model.existence == Existence::Absent {
        return Err(broken(
            NO_PHANTOM,
            region,
            format_args!("was dropped or never created, and is there"),
        ));
    }
    if model.wiped {
        return Err(broken(
            HISTORY_INTACT,
            region,
            format_args!("opened although its log had been wiped"),
        ));
    }
    if let Some(end) = log_end.filter(|end| end < watermark) {
        let rest =
            format_args!("has watermark {watermark} in its manifest, and its log ends at {end}");
        return Err(broken(DURABILITY_BARRIER, region, rest));
    }
    if *entry < promised {
        if model.rotten_from.is_none_or(|rotten| rotten > entry.next()) {
            let rest = format_args!(
                "acknowledged entry {promised} as durable; after recovery it ends at {entry}"
            );
            return Err(broken(ACKED_DURABLE, region, rest));
        }
        world.excuse(format_args!("rot took the tail of region {region} after entry {entry}"));
    }
    if *watermark < model.watermark {
        let before = model.watermark;
        return Err(broken(
            WATERMARK_MONOTONIC,
            region,
            format_args!("had watermark {before}, and now has {watermark}"),
        ));
    }

    model.entries.split_off(&entry.next());
    let known = model.last();
    // Where the store gives the ids, a new region's watermark is no entry.
    if *entry > known
        && (gapless || model.existence == Existence::Present || *entry > *watermark)
        && *entry != model.watermark
    {
        let explains = |write: &&crate::wal::model::Write| {
            let mut rows = model.rows_at(known);
            apply(&mut rows, write);
            (!gapless || *entry == known.next()) && rows == found.rows
        };
        let Some(write) = model.unknown.values().find(explains).cloned() else {
            let rest = format_args!(
                "is at entry {entry}, with rows that no write in flight after entry {known} gives"
            );
            return Err(broken(NO_PHANTOM, region, rest));
        };
        model.entries.insert(*entry, write);
    }
    rows::check_snapshot(region, model, found)?;

    model.unknown.clear();
    (model.existence, model.rotten_from) = (Existence::Present, None);
    (model.promised, model.watermark) = (*entry, *watermark);
    Ok(())
}
