//! Checks a region's log while it runs: the ids that it issues, and what a scan returns. It does
//! not check what a crash would leave.

use crashlab_core::region::Transaction;
use crashlab_core::{EntryId, RegionId};
use crashlab_sim::Violation;

use super::broken;
use crate::invariants::{ACKED_DURABLE, IDS_INCREASE, NO_PHANTOM};
use crate::wal::model::{RegionModel, Write, apply};

pub(crate) fn check_new_id(
    region: RegionId,
    model: &RegionModel,
    id: EntryId,
) -> Result<(), Violation> {
    match model.last() {
        last if id > last => Ok(()),
        last => {
            Err(broken(IDS_INCREASE, region, format_args!("issued entry {id} after entry {last}")))
        }
    }
}

/// A replaced writer's entry was promised after its successor had opened the region.
pub(crate) fn check_late_promise(
    region: RegionId,
    model: &RegionModel,
    id: EntryId,
) -> Result<(), Violation> {
    if model.entries.contains_key(&id) {
        return Ok(());
    }
    let rest = format_args!(
        "acknowledged entry {id} as durable on a replaced node, and its successor lacks it"
    );
    Err(broken(ACKED_DURABLE, region, rest))
}

/// A scan from `from`, begun when `tail` had been acknowledged, gave `found`.
pub(crate) fn check_scan(
    region: RegionId,
    model: &RegionModel,
    (from, tail, gapless): (EntryId, EntryId, bool),
    found: &[(EntryId, Transaction)],
) -> Result<(), Violation> {
    let mut expected = from;
    for (id, Transaction { mutations, .. }) in found {
        // Recovery knows an unanswered write only by its effect, so another may have had the same.
        let same_effect = |write: &Write| {
            let mut rows = model.rows_at(EntryId(id.0 - 1));
            let mut others = rows.clone();
            apply(&mut rows, write);
            apply(&mut others, mutations);
            rows == others
        };
        let skipped = *id < expected || model.entries.range(expected..*id).next().is_some();
        let genuine = (if gapless { *id == expected } else { !skipped })
            && match model.entries.get(id) {
                Some(write) => **write == **mutations || same_effect(write),
                None => model.unknown.values().any(|write| **write == **mutations),
            };
        if !genuine {
            let rest = format_args!(
                "has an entry {id} in its log that is not the write made as entry {expected}"
            );
            return Err(broken(NO_PHANTOM, region, rest));
        }
        expected = id.next();
    }
    if expected <= tail && model.entries.contains_key(&tail) {
        let rest = format_args!(
            "acknowledged entry {tail}, and a scan from {from} stops before entry {expected}"
        );
        return Err(broken(ACKED_DURABLE, region, rest));
    }
    Ok(())
}
