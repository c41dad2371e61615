//! The source and the downstream of the `scheduler` scenario. A row is just a table and a ts.

use std::collections::{BTreeMap, BTreeSet};

use crashlab_core::capture::Catalog;
use crashlab_core::{CaptureId, TableId, Ts};

/// Above 0, so that a changefeed can start before any commit.
pub(super) const START: Ts = Ts(1);

#[derive(Default)]
pub(super) struct Downstream {
    pub(super) rows: BTreeSet<(Ts, TableId)>,
    pub(super) ddls: BTreeSet<Ts>,
    /// Of the pipelines that have issued a write for each table, the one that started last.
    pub(super) writers: BTreeMap<TableId, (u64, CaptureId)>,
}

pub(super) struct Model {
    pub(super) now: Ts,
    pub(super) rows: BTreeSet<(Ts, TableId)>,
    /// The tables after each DDL, and before the first.
    pub(super) catalogs: BTreeMap<Ts, BTreeSet<TableId>>,
    /// By changefeed.
    pub(super) downstreams: BTreeMap<String, Downstream>,
    pub(super) pipelines_started: u64,
    /// The nodes whose next table will fail.
    pub(super) failing: BTreeSet<u8>,
}

impl Model {
    pub(super) fn new(tables: u8) -> Self {
        let catalogs = [(Ts(0), (1..=tables).map(|table| TableId(table.into())).collect())].into();
        let (rows, downstreams, failing) = Default::default();
        Self { now: START, rows, catalogs, downstreams, pipelines_started: 0, failing }
    }

    pub(super) fn catalog(&self, ts: Ts) -> Catalog {
        Catalog {
            tables: self
                .catalogs
                .range(..=ts)
                .next_back()
                .map(|(_, tables)| tables.clone())
                .unwrap_or_default(),
            next_ddl: self.catalogs.keys().copied().find(|ddl| *ddl > ts),
            resolved: self.now,
        }
    }

    /// Time passes even if the table does not exist.
    pub(super) fn commit(&mut self, table: TableId) {
        self.now.0 += 1;
        if self.catalog(self.now).tables.contains(&table) {
            self.rows.insert((self.now, table));
        }
    }

    pub(super) fn create_or_drop(&mut self, table: TableId) {
        let mut tables = self.catalog(self.now).tables;
        if !tables.remove(&table) {
            tables.insert(table);
        }
        self.now.0 += 1;
        self.catalogs.insert(self.now, tables);
    }

    /// The rows in `(after, through]`.
    pub(super) fn rows(&self, after: Ts, through: Ts) -> impl Iterator<Item = (Ts, TableId)> {
        self.rows
            .range((Ts(after.0 + 1), TableId(0))..)
            .copied()
            .take_while(move |(ts, _)| *ts <= through)
    }
}
