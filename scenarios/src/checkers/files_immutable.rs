//! Checks that a data or schema file is neither replaced nor deleted. It does not read the file.

use super::FILES_IMMUTABLE;
use crate::prelude::*;

pub fn check(ObjectChange { author, key, before, after, .. }: ObjectChange<'_>) -> Verdict {
    let message = match (before, after) {
        (_, None) => format!("a file was deleted; {author} has removed {key}"),
        (Some(old), Some(new)) if old != new => {
            let same = old.iter().zip(new).take_while(|(a, b)| a == b).count();
            let (old, new) = (old.len(), new.len());
            format!(
                "a file was replaced; {key} had {old} B, and {author} has put {new} B there, which \
                 differ from byte {same} on"
            )
        }
        _ => return Ok(()),
    };
    Err(FILES_IMMUTABLE.broken(message))
}
