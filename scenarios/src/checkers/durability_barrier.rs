//! Checks a manifest's watermark against the end of the recovered log. It does not check the log's
//! entries.

use super::{DURABILITY_BARRIER, require_of};
use crate::prelude::*;

pub fn check(region: RegionId, mark: EntryId, end: EntryId) -> Verdict {
    let rest = format_args!("has watermark {mark} in its manifest, and its log ends at {end}");
    require_of(region, mark <= end, DURABILITY_BARRIER, rest)
}
