//! Checks that a watermark never goes back. It does not check that it advances.

use super::{WATERMARK_MONOTONIC, require, require_of};
use crate::models::{ShownTs, data_file_number};
use crate::prelude::*;

pub fn check<T: PartialOrd + Display>(what: impl Display, before: T, now: T) -> Verdict {
    let message = format_args!("{what} went back; it was {before}, and is now {now}");
    require(before <= now, WATERMARK_MONOTONIC, message)
}

/// A directory's index must never name an earlier file than it did.
pub fn check_index(ObjectChange { key, before, after, .. }: ObjectChange<'_>) -> Verdict {
    let number = |data: Option<&Bytes>| data_file_number(str::from_utf8(data?).ok()?);
    check(format_args!("an index, {key},"), number(before).unwrap_or(0), number(after).unwrap_or(0))
}

/// The timestamp oracle must also never repeat itself.
pub fn check_timestamp(before: Ts, now: Ts) -> Verdict {
    let message = format_args!("the timestamp oracle went back; it gave {before}, and then {now}");
    require(before < now, WATERMARK_MONOTONIC, message)
}

pub fn check_redo_meta(before: Meta, now: Meta, at: impl Fn(Ts) -> ShownTs) -> Verdict {
    check("the redo meta's checkpoint", at(before.checkpoint), at(now.checkpoint))?;
    check("the redo meta's resolved ts", at(before.resolved), at(now.resolved))
}

/// A flush or an open must give a watermark of at least entry `least`.
pub fn check_region(region: RegionId, least: EntryId, found: EntryId) -> Verdict {
    let rest = format_args!("should have a watermark of at least {least}, and has {found}");
    require_of(region, least <= found, WATERMARK_MONOTONIC, rest)
}
