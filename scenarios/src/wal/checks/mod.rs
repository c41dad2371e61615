//! The checkers. They compare what a region shows with the model, and change the model only to
//! record what has been seen.

pub(super) mod log;
pub(super) mod recovery;
pub(super) mod rows;

use crashlab_core::RegionId;
use crashlab_sim::{Invariant, Violation};

/// A violation whose message goes on from "region N".
pub(super) fn broken(
    invariant: Invariant,
    region: RegionId,
    rest: std::fmt::Arguments<'_>,
) -> Violation {
    invariant.broken(format!("region {region} {rest}")).about(format_args!("region {region}"))
}
