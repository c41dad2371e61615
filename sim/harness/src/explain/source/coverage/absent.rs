//! Stands in for line coverage on the systems that lack it.

use std::collections::BTreeSet;
use std::path::Path;

use super::Coverage;
use crate::record::PollId;

pub(in crate::explain) fn measure(
    _is_measured: impl Fn(&Path) -> bool,
    _polls: &BTreeSet<PollId>,
    _failing_run: impl FnOnce(fn(PollId)),
    _other_runs: impl Iterator<Item = bool>,
) -> Result<Coverage, String> {
    Err("that is done only on Linux, on x86-64, and with the feature `world` or `exec`".to_owned())
}
