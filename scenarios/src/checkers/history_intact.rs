//! Checks that a region does not open on a wiped log. It does not check how it refuses.

use super::{HISTORY_INTACT, require_of};
use crate::models::RegionModel;
use crate::prelude::*;

pub fn check_opened(region: RegionId, model: &RegionModel) -> Verdict {
    require_of(region, !model.wiped, HISTORY_INTACT, format_args!("opened on a wiped log"))
}
