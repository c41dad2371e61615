//! Observers with a memory. Each follows a store or a reader, keeps a model up to date, and calls
//! the checkers that a change concerns.

mod binlog;
mod output;
mod phases;
mod pipeline;
mod redo;
mod region;
mod schedule;
mod sink;
mod source;

use crate::prelude::*;

pub use self::{
    binlog::*, output::*, phases::*, pipeline::*, redo::*, region::*, schedule::*, sink::*,
    source::*,
};

/// Observes each change to a store. A violation says who made the change.
pub fn watch_objects(
    store: &SimStore,
    observe: impl Fn(ObjectChange<'_>) -> Verdict + Send + Sync + 'static,
) {
    store.check(move |change| observe(change).map_err(|v| blame(v, change.author, change.key)));
}

/// Observes each revision of a meta store. A violation says who made it.
pub fn watch_meta(
    meta: &SimMeta,
    observe: impl Fn(MetaChange<'_>) -> Verdict + Send + Sync + 'static,
) {
    meta.check(move |change| {
        let author = change.author.unwrap_or("an expiring lease");
        observe(change).map_err(|violation| blame(violation, author, "the meta store"))
    });
}

fn blame(mut violation: Violation, author: &str, changed: impl Display) -> Violation {
    violation.message += &format!("; seen when {author} changed {changed}");
    violation
}
