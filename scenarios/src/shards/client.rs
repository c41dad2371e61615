//! The source's clients: each operation, and the reads that end a run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crashlab_core::binlog::{Edit, Placed, SourceError, Statement};
use crashlab_core::change::{Column, ColumnType, Row, Value};
use crashlab_core::{TableId, Ts};
use crashlab_env::Env;
use crashlab_sim::{Reply, Violation};

use super::model::{Attempt, Change, key_and_text};
use super::plan::{RowEdit, SourceOp};
use super::{Shards, node_id, table_name};
use crate::invariants::unexplained;

const ADDED_COLUMNS_MAX: usize = 3;

/// A key's text, as read after the change's ts.
pub(crate) type Read = (Change, Option<Arc<str>>);

/// How a call that was not acknowledged ended.
pub(crate) fn setback(error: SourceError) -> Result<Reply, Violation> {
    match error {
        SourceError::Refused(_) | SourceError::Moved(_) => Ok(Reply::Failed(error.to_string())),
        _ if error.is_outage() => Ok(Reply::Unknown(error.to_string())),
        _ => Err(unexplained(error)),
    }
}

impl Shards {
    /// The id of the table that now has this number.
    pub(crate) fn table(&self, table: u8) -> Option<TableId> {
        self.model.lock().named(&table_name(table), Ts::MAX)
    }

    fn creation(&self, table: u8, nodes: u8) -> Statement {
        let columns =
            vec![Column::key("id", ColumnType::BigInt), Column::new("v", ColumnType::Varchar(400))];
        let node = |n: u8| node_id(1 + (table % 3 + n) % self.shape.data_nodes);
        Statement::CreateTable(table_name(table), columns, (0..nodes).map(node).collect())
    }

    pub(crate) async fn create_tables(&self) -> Result<(), Violation> {
        for table in 1..=self.shape.tables {
            let nodes = self.shape.data_nodes.min(if self.shape.spread { u8::MAX } else { table });
            while self.table(table).is_none() {
                if let Err(error) = self.client.alter(&self.creation(table, nodes)).await {
                    setback(error)?;
                    self.pause().await;
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn perform(&self, op: SourceOp) -> Result<Reply, Violation> {
        let shape = |table| {
            let id = self.table(table)?;
            self.model.lock().tables.get(&id).map(|table| (table.added.len(), table.nodes.clone()))
        };
        let statement = match op {
            SourceOp::Write { table, edits } => {
                return self.write(table, &edits, shape(table).unwrap_or_default().0).await;
            }
            SourceOp::CreateOrDrop { table } if self.table(table).is_none() => {
                self.creation(table, 1)
            }
            SourceOp::CreateOrDrop { table } => Statement::DropTable(table_name(table)),
            SourceOp::AddColumn { table } => {
                // Past the limit the name is taken, which the catalog must refuse.
                let number = shape(table).unwrap_or_default().0.min(ADDED_COLUMNS_MAX - 1);
                let mut column = Column::new(format!("c{number}"), ColumnType::BigInt);
                column.default = Value::Int(-1 - number as i64);
                Statement::AddColumn(table_name(table), column)
            }
            SourceOp::AddNode { table } => {
                let (_, nodes) = shape(table).unwrap_or_default();
                let mut all = (1..=self.shape.data_nodes).map(node_id);
                let next = all.find(|node| nodes.iter().all(|(has, _)| has != node));
                Statement::AddNode(table_name(table), next.unwrap_or(node_id(1)))
            }
        };
        match self.client.alter(&statement).await {
            Ok(ts) => Ok(Reply::Acknowledged(format!("at {}", self.model.lock().at(ts)))),
            Err(error) => setback(error),
        }
    }

    async fn write(&self, table: u8, edits: &[RowEdit], added: usize) -> Result<Reply, Violation> {
        // Every row's text differs, so that it tells which write it came from.
        let serial = self.world.env().random() >> 24;
        let edit = |RowEdit { key, size, delete }: &RowEdit| {
            let (id, text) =
                (Value::Int((*key).into()), format!("{serial:x}{:\"<1$}", "", usize::from(*size)));
            let row = [id.clone(), Value::Text(text.into())].into_iter();
            let row: Row = row.chain(vec![Value::Int(serial as i64); added]).collect();
            (*key, if *delete { Edit::Delete(vec![id]) } else { Edit::Put(row) })
        };
        let edits: BTreeMap<u8, Edit> = edits.iter().map(edit).collect();
        let parts = match self.client.split(&table_name(table), edits.into_values().collect()).await
        {
            Ok(parts) => parts,
            Err(error) => return setback(error.clone()).map(|_| Reply::Failed(error.to_string())),
        };
        let mut stamps = Vec::new();
        for placed in parts {
            let (attempt, table, node) = (self.attempt(&placed), placed.table(), placed.node());
            match self.client.commit(placed).await {
                Ok(done) => {
                    self.model
                        .update(|model| model.acknowledged(attempt, done.ts, &done.existed))?;
                    let at = self.model.lock().at(done.ts);
                    self.world
                        .note(format_args!("table {table} commits at {at} on data node {node}"));
                    stamps.push(at);
                }
                Err(error) => {
                    self.model.lock().attempts[attempt].open = error.is_outage();
                    let some_done =
                        Reply::Unknown(format!("partly, at {}: {error}", stamps.join(" and ")));
                    return setback(error)
                        .map(|reply| if stamps.is_empty() { reply } else { some_done });
                }
            }
        }
        Ok(Reply::Acknowledged(stamps.join(" and ")))
    }

    fn attempt(&self, placed: &Placed) -> usize {
        let edit = |edit: &Edit| match edit {
            Edit::Put(row) => key_and_text(row).map(|(key, _)| (key, Some(row.clone()))),
            Edit::Delete(key) => match key[..] {
                [Value::Int(key)] => Some((key, None)),
                _ => None,
            },
        };
        let mut model = self.model.lock();
        let (table, node, began) = (placed.table(), placed.node(), model.now());
        let edits = placed.edits().iter().filter_map(edit).collect();
        model.attempts.push(Attempt { table, node, began, edits, ts: None, open: true });
        model.attempts.len() - 1
    }

    /// Reads each key that was ever written to a table that exists, and then takes a timestamp.
    pub(crate) async fn read_all(&self) -> Result<(Vec<Read>, Ts), Violation> {
        let keys: BTreeSet<(TableId, i64)> = {
            let attempts = &self.model.lock().attempts;
            attempts.iter().flat_map(|a| a.edits.keys().map(|key| (a.table, *key))).collect()
        };
        let mut reads = Vec::new();
        for (id, key) in keys {
            let Some(table) = (0..=u8::MAX).find(|table| self.table(*table) == Some(id)) else {
                continue;
            };
            self.world.waiting_for(format_args!("a read of k{key} in table {id}"));
            let (since, name) = (self.model.lock().now(), table_name(table));
            let row = self.patiently(|| self.client.get(&name, vec![Value::Int(key)])).await?;
            // A DDL of unknown outcome may have landed meanwhile.
            if let Some(row) = row.filter(|_| self.table(table) == Some(id)) {
                reads.push(((since, id, key), row.and_then(|row| Some(key_and_text(&row)?.1))));
            }
        }
        self.world.waiting_for("a timestamp");
        Ok((reads, self.patiently(|| self.client.timestamp()).await?.unwrap_or_default()))
    }

    /// Repeats a call through outages. `None` if it is refused.
    pub(crate) async fn patiently<T, F>(&self, call: impl Fn() -> F) -> Result<Option<T>, Violation>
    where
        F: Future<Output = Result<T, SourceError>>,
    {
        loop {
            match call().await {
                Ok(output) => return Ok(Some(output)),
                Err(error) if error.is_outage() => self.pause().await,
                Err(error) => return setback(error).map(|_| None),
            }
        }
    }
}
