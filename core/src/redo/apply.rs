//! Brings a downstream to the resolved ts, from the logs alone.

use async_trait::async_trait;
use crashlab_env::ObjectStore;

use super::meta::check_tally;
use super::{Changefeed, Event, LogKind, Meta, Reader, RedoError, read_meta};
use crate::Ts;
use crate::boxed;
use crate::change::{Ddl, Replica, TableTxn, net};
use crate::store::Objects;

/// What [`apply`] writes to. It may already hold any of the changes, so an insert must replace,
/// deleting an absent row must succeed, and a DDL may be run a second time.
#[async_trait]
pub trait Downstream: Send {
    /// Applies a transaction. It has one change per key, with its inserts last.
    async fn write(&mut self, txn: TableTxn) -> Result<(), String>;

    /// Runs a DDL. Every earlier row has been flushed.
    async fn execute(&mut self, ddl: Ddl) -> Result<(), String>;

    /// Makes durable everything written, which is every row up to `ts`.
    async fn flush(&mut self, ts: Ts) -> Result<(), String>;
}

#[async_trait]
impl Downstream for Replica {
    async fn write(&mut self, txn: TableTxn) -> Result<(), String> {
        txn.rows.iter().for_each(|change| Replica::write(self, &txn.schema, change));
        Ok(())
    }

    async fn execute(&mut self, ddl: Ddl) -> Result<(), String> {
        Replica::execute(self, &ddl)
            .then_some(())
            .ok_or_else(|| format!("cannot follow `{}`", ddl.query))
    }

    async fn flush(&mut self, _: Ts) -> Result<(), String> {
        Ok(())
    }
}

/// Applies the rows in (checkpoint, resolved] and the DDLs in [checkpoint, resolved] of the merged
/// meta, which it returns. The downstream then equals the source at the resolved ts.
///
/// Each of the two readers gets this [budget](Reader::with_budget) of memory, usually [`BUDGET`](super::BUDGET).
#[boxed]
pub async fn apply(
    store: &dyn ObjectStore,
    changefeed: &Changefeed,
    downstream: &mut dyn Downstream,
    budget: usize,
) -> Result<Meta, RedoError> {
    let meta @ Meta { checkpoint, resolved } = read_meta(store, changefeed).await?;
    let after_checkpoint = Ts(checkpoint.0.saturating_add(1));
    let rows = Reader::open(store, changefeed, LogKind::Row, after_checkpoint..=resolved).await?;
    let ddls = Reader::open(store, changefeed, LogKind::Ddl, checkpoint..=resolved).await?;
    check_tally(Objects(store), changefeed).await?;
    let (mut rows, mut ddls) = (rows.with_budget(budget), ddls.with_budget(budget));
    let mut row = rows.next().await?;
    loop {
        let ddl = ddls.next().await?;
        let barrier = ddl.as_ref().map_or(resolved, Event::commit_ts);
        while let Some(first) = row.take_if(|row| row.commit_ts() <= barrier) {
            let Event::Row(first) = first else { return Err(misplaced(&first)) };
            let (table, commit_ts, mut changes) =
                (first.table, first.commit_ts, vec![first.change]);
            row = loop {
                match rows.next().await? {
                    Some(Event::Row(next))
                        if (next.table, next.commit_ts) == (table, commit_ts) =>
                    {
                        changes.push(next.change)
                    }
                    other => break other,
                }
            };
            let rows = net(&first.schema, changes);
            let txn =
                TableTxn { table, schema: first.schema, start_ts: first.start_ts, commit_ts, rows };
            downstream.write(txn).await.map_err(RedoError::Downstream)?;
        }
        downstream.flush(barrier).await.map_err(RedoError::Downstream)?;
        match ddl {
            Some(Event::Ddl(ddl)) => {
                downstream.execute(ddl).await.map_err(RedoError::Downstream)?
            }
            Some(other) => return Err(misplaced(&other)),
            None => return Ok(meta),
        }
    }
}

fn misplaced(event: &Event) -> RedoError {
    RedoError::Misplaced(event.commit_ts())
}
