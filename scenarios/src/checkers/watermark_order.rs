//! Checks that a watermark stays within the one that bounds it. It does not check what it covers.

use super::{WATERMARK_ORDER, require};
use crate::prelude::*;

pub fn check<T: PartialOrd + Display>(what: &str, value: T, bound: &str, limit: T) -> Verdict {
    let message = format_args!("{what} is ahead of {bound}; it is {value}, and may reach {limit}");
    require(value <= limit, WATERMARK_ORDER, message)
}
