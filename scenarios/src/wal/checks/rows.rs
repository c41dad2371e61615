//! Checks that a region's rows are exactly those of its entries up to some id. It does not check
//! which id that should be.

use bytes::Bytes;
use crashlab_core::region::Snapshot;
use crashlab_core::{EntryId, RegionId};
use crashlab_sim::Violation;

use super::broken;
use crate::invariants::{ACKED_DURABLE, NO_PHANTOM};
use crate::wal::model::RegionModel;

fn describe(value: Option<&Bytes>) -> String {
    value.map_or("no value".to_owned(), |value| format!("a value of {} B", value.len()))
}

pub(crate) fn check_snapshot(
    region: RegionId,
    model: &RegionModel,
    found: &Snapshot,
) -> Result<(), Violation> {
    let (entry, expected) = (found.entry, model.rows_at(found.entry));
    let mut keys = expected.keys().chain(found.rows.keys());
    let Some(key) = keys.find(|key| expected.get(*key) != found.rows.get(*key)) else {
        return Ok(());
    };
    let (name, value) = (key.escape_ascii(), found.rows.get(key));

    let mut mutations = model.entries.range(..=entry).flat_map(|(_, write)| write.iter());
    let once_held = value.is_none() || mutations.any(|m| m.key == key && m.value.as_ref() == value);
    let mut writers = model.entries.range(..=entry).rev();
    Err(match writers.find(|(_, write)| write.iter().any(|mutation| mutation.key == key)) {
        Some((writer, _)) if once_held => broken(
            ACKED_DURABLE,
            region,
            format_args!(
                "is at entry {entry} but lacks the write of entry {writer}, which left {name} with {}; it has {}",
                describe(expected.get(key)),
                if value.is_some() { "an older one" } else { "none" },
            ),
        ),
        _ => broken(
            NO_PHANTOM,
            region,
            format_args!("holds {} for {name} that no entry up to {entry} wrote", describe(value)),
        ),
    })
}

/// A point read may see any state from the one before it began.
pub(crate) fn check_get(
    region: RegionId,
    model: &RegionModel,
    since: EntryId,
    key: &Bytes,
    found: Option<&Bytes>,
) -> Result<(), Violation> {
    if model
        .entries
        .range(since..)
        .map(|(id, _)| *id)
        .chain([since])
        .any(|id| model.rows_at(id).get(key) == found)
    {
        return Ok(());
    }
    let (name, found) = (key.escape_ascii(), describe(found));
    Err(broken(
        NO_PHANTOM,
        region,
        format_args!("gave {found} for {name}, which it has not held since entry {since}"),
    ))
}
