//! Checks that a changefeed which cannot go on backs off, and does not fill its redo log. The
//! simulator checks the other bounds.

use super::{about, require};
use crate::models::{FeedOutput, KeyChange, SourceModel};
use crate::prelude::*;

/// A change is logged again by each capture that its table moves to, and a cluster that has just
/// healed may still move a table a few times.
pub const NEW_COPIES_MAX: usize = 4;

/// A backoff takes this many tries to reach its longest wait, and may start again after a move.
const EARLY_TRIES_MAX: u64 = 8;

/// The sink has given `errors` in as long as the longest backoff takes `waits` times. Each table and
/// the owner try by themselves, and a table's failure is reported by all that share its sink.
pub fn check_backoff(model: &SourceModel, output: &FeedOutput, errors: u64, waits: u64) -> Verdict {
    let (tables, feed) = (model.tables.len() as u64, &output.feed);
    let most = (tables * tables + 1) * (waits + EARLY_TRIES_MAX);
    let message = format_args!(
        "a changefeed does not back off; {feed} met {errors} errors, of at most {most}"
    );
    require(errors <= most, Invariant::BOUNDED, message).map_err(about(feed))
}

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
