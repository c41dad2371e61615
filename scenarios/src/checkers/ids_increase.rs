//! Checks that each new entry id is above the last. It allows gaps.

use super::{IDS_INCREASE, require_of};
use crate::prelude::*;

pub fn check(region: RegionId, last: EntryId, id: EntryId) -> Verdict {
    require_of(region, id > last, IDS_INCREASE, format_args!("issued entry {id} after {last}"))
}
