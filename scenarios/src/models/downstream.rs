//! A downstream database that holds `apply` to the whole of its contract.

use async_trait::async_trait;
use crashlab_core::change::{Ddl, Replica, RowChange, TableTxn};
use crashlab_core::redo::Downstream;

use crate::prelude::*;

/// Only what has been flushed reaches its tables.
pub struct StrictDownstream {
    pub replica: Replica,
    unflushed: Vec<TableTxn>,
    /// The highest ts that has been flushed.
    pub flushed: Ts,
}

impl StrictDownstream {
    pub fn new(replica: Replica) -> Self {
        Self { replica, unflushed: Vec::new(), flushed: Ts(0) }
    }
}

fn require(holds: bool, otherwise: &str, ts: Ts) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{otherwise}, at ts {ts}")) }
}

#[async_trait]
impl Downstream for StrictDownstream {
    async fn write(&mut self, txn: TableTxn) -> Result<(), String> {
        let (ts, place) = (txn.commit_ts, |txn: &TableTxn| (txn.commit_ts, txn.table));
        require(ts > self.flushed, "a transaction came after the flush that covers it", ts)?;
        let in_order = self.unflushed.last().is_none_or(|last| place(last) < place(&txn));
        require(in_order, "a transaction came out of order, or in parts", ts)?;
        let inserts = txn.rows.iter().map(|change| matches!(change, RowChange::Insert(_)));
        require(inserts.is_sorted(), "an insert came before another change", ts)?;
        let written = txn.rows.iter().filter_map(|change| change.images().1?.first());
        let once = written.clone().count() == BTreeSet::from_iter(written).len();
        require(once, "a transaction wrote a key twice", ts)?;
        self.unflushed.push(txn);
        Ok(())
    }

    async fn execute(&mut self, ddl: Ddl) -> Result<(), String> {
        let ts = ddl.commit_ts();
        let is_ready = self.unflushed.is_empty() && self.flushed >= ts.previous();
        require(is_ready, "a DDL came before the earlier rows were flushed", ts)?;
        require(self.flushed <= ts, "a DDL came after later rows", ts)?;
        require(self.replica.execute(&ddl), "a DDL cannot be followed", ts)
    }

    async fn flush(&mut self, ts: Ts) -> Result<(), String> {
        require(ts >= self.flushed, "a flush went back", ts)?;
        for txn in self.unflushed.drain(..) {
            require(
                txn.commit_ts <= ts,
                "a flush left out a transaction that had been written",
                ts,
            )?;
            txn.rows.iter().for_each(|change| self.replica.write(&txn.schema, change));
        }
        self.flushed = ts;
        Ok(())
    }
}
