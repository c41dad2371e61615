//! Checks that only the owner changes the schedule, and that one live capture at a time holds and
//! writes a table. A write counts when it is issued, so one that lands late is not checked.

use super::{SINGLE_WRITER, require};
use crate::models::{Holder, json_at};
use crate::prelude::*;

pub fn check_owner(key: &str, author: Option<&str>, owner: Option<&str>) -> Verdict {
    let [who, elected] = [author, owner].map(|node| node.unwrap_or("nobody"));
    let message = format_args!("{who} changed {key} while {elected} was the owner");
    require(author == owner, SINGLE_WRITER, message)
}

pub fn two_holders(feed: &str, table: TableId, one: &Holder, other: &Holder) -> Violation {
    let [one, other] = [one, other].map(|Holder { capture, node, since }| {
        format!("capture {capture} on {node} since {since:.1?}")
    });
    SINGLE_WRITER.broken(format!("two captures hold table {table} of {feed}; {one}, and {other}"))
}

/// `writer` has issued `what` under a live lease, and its table is `holder`'s.
pub fn second_writer(
    meta: &MetaState,
    what: impl Display,
    writer: CaptureId,
    holder: Option<CaptureId>,
) -> Violation {
    let name = |id: CaptureId| {
        let info = json_at(meta, &format!("capture/{id}"));
        format!("capture {id} on {}", info["address"].as_str().unwrap_or("no node"))
    };
    let holder = holder.map_or("nobody".to_owned(), name);
    let detail = format!("{} wrote {what}, while {holder} held that table", name(writer));
    SINGLE_WRITER.broken(format!("a live capture wrote a table that it does not hold; {detail}"))
}
