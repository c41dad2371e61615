//! Checks that everything at or below a checkpoint is downstream. It does not check the contents or
//! the order of what is there.

use super::CHECKPOINT_COVERED;
use crate::models::{
    KeyChange, MockSource, Publication, SchedulerModel, SourceModel, at, ts_field,
};
use crate::prelude::*;

/// `claim` puts a table at `ts`, and its rows are stored up to `stored`.
pub fn check_table(
    source: &MockSource,
    table: TableId,
    stored: Ts,
    claim: &str,
    ts: Ts,
) -> Verdict {
    let mut owed = source.commits(table, stored, ts).filter(|commit| !commit.changed.is_empty());
    let Some(missing) = owed.next().map(|commit| at(commit.txn.commit_ts)) else { return Ok(()) };
    let detail = format!("it is at {}, and table {table} lacks its commit at {missing}", at(ts));
    Err(passed(claim, detail).about(format_args!("table {table}")))
}

/// `claim` is at `ts`, and the change `missing` is not downstream.
pub fn check_change(model: &SourceModel, missing: KeyChange, claim: &str, ts: Ts) -> Verdict {
    if ts < missing.ts {
        return Ok(());
    }
    let detail = format!("it is at {}, past {}", model.at(ts), model.describe(missing));
    Err(passed(claim, detail).about(model.subject(missing.table)))
}

/// The rows up to a new checkpoint must be written, and the DDLs below the resolved ts run.
pub fn check_publication(model: &SchedulerModel, published: &Publication) -> Verdict {
    let Publication { feed, info, before, job: Watermarks { checkpoint, resolved } } = published;
    let downstream = model.downstreams.get(feed);
    let mut rows = model.rows(*before, *checkpoint);
    if let Some((ts, table)) = rows.find(|row| downstream.is_none_or(|d| !d.rows.contains(row))) {
        let detail = format!("{feed} is at {checkpoint}, past the row at {ts} of table {table}");
        return Err(passed("a checkpoint", detail).about(format_args!("table {table}")));
    }
    let start = ts_field(info, "start-ts");
    let mut ddls = model.catalogs.keys().filter(|ddl| start < **ddl && *ddl < resolved);
    ddls.find(|ddl| downstream.is_none_or(|d| !d.ddls.contains(ddl))).map_or(Ok(()), |ddl| {
        Err(passed("a resolved ts", format!("{feed} is at {resolved}, past the DDL at {ddl}")))
    })
}

/// A DDL may run only once every row before it, from the changefeed's `start` on, is downstream.
pub fn check_ddl(model: &SchedulerModel, feed: &str, start: Ts, ddl: Ts) -> Verdict {
    let downstream = model.downstreams.get(feed);
    let missing =
        model.rows(start, ddl).find(|row| downstream.is_none_or(|d| !d.rows.contains(row)));
    missing.map_or(Ok(()), |(ts, table)| {
        Err(passed(
            "a DDL",
            format!("{feed} runs that at {ddl}, before the row at {ts} of table {table}"),
        ))
    })
}

fn passed(claim: &str, detail: String) -> Violation {
    CHECKPOINT_COVERED.broken(format!("{claim} covers a change that is not downstream; {detail}"))
}
