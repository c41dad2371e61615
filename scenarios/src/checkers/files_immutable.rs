//! Checks that a data or schema file is neither replaced nor deleted. It does not read the file.

use super::{FILES_IMMUTABLE, require};
use crate::prelude::*;

pub fn check(ObjectChange { author, key, before, after, .. }: ObjectChange<'_>) -> Verdict {
    let [old, new] = [before, after].map(|data| data.map_or(0, Bytes::len));
    let verb = if after.is_some() { "replaced" } else { "deleted" };
    let message =
        format_args!("a file was {verb}; {key} had {old} B, and {author} has left {new} B there");
    require(after.is_some() && (before.is_none() || before == after), FILES_IMMUTABLE, message)
}
