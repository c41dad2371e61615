//! Checks that a changefeed which cannot go on does not fill its redo log. The simulator checks the
//! other bounds.

use super::{about, require};
use crate::models::{FeedOutput, KeyChange, SourceModel};
use crate::prelude::*;

/// A change is logged again by each capture that its table moves to, and a cluster that has just
/// healed may still move a table a few times.
pub const NEW_COPIES_MAX: usize = 4;

/// `before` is what [`FeedOutput::copies`] gave when the cluster came to rest.
pub fn check_copies(
    model: &SourceModel,
    output: &FeedOutput,
    before: &BTreeMap<KeyChange, usize>,
) -> Verdict {
    output.copies().into_iter().try_for_each(|(change, now)| {
        let (was, feed) = (before.get(&change).copied().unwrap_or(0), &output.feed);
        let what = model.describe(change);
        let message = format_args!(
            "a redo log grows although nothing is written; {feed} had {was} copies of {what}, and now has {now}"
        );
        require(now <= was + NEW_COPIES_MAX, Invariant::BOUNDED, message).map_err(about(feed))
    })
}
