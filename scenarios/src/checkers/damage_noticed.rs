//! Checks that a start on damaged files ends in an error or in the right rows. It does not check
//! what the error says.

use crashlab_core::change::Replica;

use super::{DAMAGE_NOTICED, require};
use crate::models::key_and_text;
use crate::prelude::*;

/// The text of each row, by its table and its key.
pub type Rows = BTreeMap<(TableName, i64), Arc<str>>;

pub fn rows_of(replica: &Replica) -> Rows {
    let of_table = |(name, table): (&TableName, &crashlab_core::change::ReplicaTable)| {
        let rows = table.rows.values().filter_map(|row| key_and_text(row));
        rows.map(|(key, text)| ((name.clone(), key), text)).collect::<Vec<_>>()
    };
    replica.tables().iter().flat_map(of_table).collect()
}

/// `reader` has given `found` with no error.
pub fn check_rows(reader: &str, expected: &Rows, found: &Rows) -> Verdict {
    let mut keys = expected.keys().chain(found.keys());
    let Some(row @ (table, key)) = keys.find(|row| expected.get(row) != found.get(row)) else {
        return Ok(());
    };
    let (expected, found) = (expected.get(row), found.get(row));
    let detail = format!("k{key} of {table} should be {expected:?}, and is {found:?}");
    Err(DAMAGE_NOTICED.broken(format!("{reader} gives wrong rows and no error; {detail}")))
}

/// A changefeed that runs must reach the last commit, unless it is shown as failing.
pub fn check_progress(has_caught_up: bool) -> Verdict {
    let message =
        format_args!("a changefeed stands still after damage, and is not shown as failing");
    require(has_caught_up, DAMAGE_NOTICED, message)
}

/// Of two installations that have started from one copy on one sink, one must write and the other must fail.
pub fn check_one_twin_writes([first, second]: [bool; 2]) -> Verdict {
    let who = if first { "both" } else { "neither" };
    require(
        first != second,
        DAMAGE_NOTICED,
        format_args!("of two installations with one sink, {who} went on"),
    )
}

pub fn check_replaced_twin_fails(has_failed: bool) -> Verdict {
    let message = format_args!(
        "a changefeed goes on writing to a sink that another installation has rebuilt"
    );
    require(has_failed, DAMAGE_NOTICED, message)
}
