//! The source and the downstream of the `scheduler` scenario. A row is just a table and a ts.

use crashlab_core::capture::Catalog;

use crate::prelude::*;

/// Above 0, so that a changefeed can start before any commit.
pub const FIRST_TS: Ts = Ts(1);

#[derive(Default)]
pub struct Downstream {
    pub rows: BTreeSet<(Ts, TableId)>,
    pub ddls: BTreeSet<Ts>,
    /// Of the pipelines that have issued a write for each table, the one that started last.
    pub writers: BTreeMap<TableId, (u64, CaptureId)>,
}

pub struct SchedulerModel {
    pub now: Ts,
    pub rows: BTreeSet<(Ts, TableId)>,
    /// The tables after each DDL, and before the first.
    pub catalogs: BTreeMap<Ts, BTreeSet<TableId>>,
    /// By changefeed.
    pub downstreams: BTreeMap<String, Downstream>,
    pub pipelines_started: u64,
    /// How many rows have been written downstream, repeats included.
    pub writes: u64,
    /// The nodes whose next table will fail.
    pub failing: BTreeSet<u8>,
    /// Whether the tables' workloads differ.
    uneven: bool,
}

impl SchedulerModel {
    pub fn new(tables: u8, uneven: bool) -> Self {
        let catalogs = [(Ts(0), (1..=tables).map(|table| TableId(table.into())).collect())].into();
        let (rows, downstreams, failing) = Default::default();
        Self {
            now: FIRST_TS,
            rows,
            catalogs,
            downstreams,
            pipelines_started: 0,
            writes: 0,
            failing,
            uneven,
        }
    }

    pub fn workload(&self, table: TableId) -> u32 {
        if self.uneven { [1, 7, 1, 2, 30][table.0 as usize % 5] } else { 1 }
    }

    pub fn catalog(&self, ts: Ts) -> Catalog {
        let newest = self.catalogs.range(..=ts).next_back();
        Catalog {
            tables: newest.map(|(_, tables)| tables.clone()).unwrap_or_default(),
            next_ddl: self.catalogs.keys().copied().find(|ddl| *ddl > ts),
            resolved: self.now,
        }
    }

    pub fn downstream(&mut self, feed: &str) -> &mut Downstream {
        self.downstreams.entry(feed.to_owned()).or_default()
    }

    /// Time passes even if the table does not exist.
    pub fn commit(&mut self, table: TableId) {
        self.now.0 += 1;
        if self.catalog(self.now).tables.contains(&table) {
            self.rows.insert((self.now, table));
        }
    }

    pub fn create_or_drop(&mut self, table: TableId) {
        let mut tables = self.catalog(self.now).tables;
        if !tables.remove(&table) {
            tables.insert(table);
        }
        self.now.0 += 1;
        self.catalogs.insert(self.now, tables);
    }

    /// The rows in `(after, through]`.
    pub fn rows(&self, after: Ts, through: Ts) -> impl Iterator<Item = (Ts, TableId)> {
        self.rows
            .range((Ts(after.0 + 1), TableId(0))..)
            .copied()
            .take_while(move |(ts, _)| *ts <= through)
    }
}
