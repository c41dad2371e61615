//! Checks that a start on damaged files ends in an error or in the right rows. It does not check
//! what the error says.

use crashlab_core::change::Replica;

use super::{DAMAGE_NOTICED, require};
use crate::models::{RECORD, key_and_text};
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

/// Recovery finds a sink's redo log by the id that the consumer gives.
pub fn check_writer(id: &str, found: Option<&str>) -> Verdict {
    let message = format_args!("the consumer takes the sink of {id} for that of {found:?}");
    require(found == Some(id), DAMAGE_NOTICED, message)
}

/// Without a mark at or above its ts, a row would not show after a restore over it.
pub fn check_marked(change: ObjectChange<'_>, ts: impl Display, is_marked: bool) -> Verdict {
    let message = format_args!("{} has a row at {ts}, above every mark of its sink", change.key);
    require(is_marked, DAMAGE_NOTICED, message)
}

/// Without its record, the loss of a file would not show.
pub fn unrecorded(sink: &Objects) -> Option<&ObjectKey> {
    let is_file =
        |key: &&ObjectKey| key.as_str().contains("/CDC0") || key.as_str().contains("/schema_");
    let files = sink.0.keys().filter(|key| !key.as_str().starts_with(RECORD)).filter(is_file);
    files.into_iter().find(|key| sink.under(&format!("{RECORD}files/{key}")).next().is_none())
}

/// `difference` is that between the source and what `apply` has made of a redo log, one of whose files was harmed.
pub fn check_harmed_log(harm: impl Display, difference: Option<String>) -> Verdict {
    difference.map_or(Ok(()), |difference| {
        let message = format!("a redo log gives wrong rows and no error if {harm}; {difference}");
        Err(DAMAGE_NOTICED.broken(message))
    })
}
