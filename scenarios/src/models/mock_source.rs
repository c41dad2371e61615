//! A source database that never fails. It feeds the redo log and the sink, and is the model that
//! their output is compared with.

use std::ops::Bound;

use crashlab_core::change::{
    Column, ColumnType, Ddl, DdlKind, Replica, Row, RowChange, TableSchema, TableTxn, Value,
};

use super::mock_values::{ADDED_TYPES, value_of};
use super::{MockDdl, MockEdit, MockOp, ShownTs, row_difference, within};
use crate::prelude::*;

/// The physical tables are 1 to this. 3 and 4 are the partitions of one table, for even and odd keys.
pub const TABLES: u8 = 4;
/// Two seconds before the end of 2025, so that a day later every date separator differs.
pub const START: Ts = Ts::from_millis(1_767_225_598_000);
const ADDED_COLUMNS_MAX: usize = 3;

pub fn tables() -> impl Iterator<Item = TableId> {
    (1..=TABLES).map(|table| TableId(table.into()))
}

pub fn is_partition(table: TableId) -> bool {
    table.0 >= 3
}

pub fn validate_table(table: u8) -> Result<(), String> {
    within("a table's number", table, 1..=TABLES)
}

/// Names a timestamp by the milliseconds since the start, such as `t3`.
pub fn at(ts: Ts) -> ShownTs {
    ShownTs { ts, prefix: "t", number: ts.millis() as i64 - START.millis() as i64 }
}

/// Two of the names need escaping in a path.
fn name_of(table: TableId) -> TableName {
    match table.0 {
        1 => TableName::new("shop", "orders"),
        2 => TableName::new("metadata", "../x"),
        _ => TableName::new("shop", "meta"),
    }
}

/// The physical table that holds a key of the table of this name.
pub fn table_of(name: &TableName, key: i64) -> Option<TableId> {
    tables()
        .find(|table| name_of(*table) == *name && (table.0 < 3 || (table.0 - 3) as i64 == key % 2))
}

#[derive(Clone, Debug)]
struct MockTable {
    schema: Arc<TableSchema>,
    rows: Arc<BTreeMap<i64, Row>>,
}

/// A transaction and its effect.
#[derive(Clone, Debug)]
pub struct Committed {
    pub txn: TableTxn,
    /// Each key that it touched, with the text that it left there.
    pub touched: BTreeMap<i64, Option<Arc<str>>>,
    /// The keys whose row it changed.
    pub changed: BTreeSet<i64>,
    /// The keys that had a row before it.
    pub existed: BTreeSet<i64>,
}

#[derive(Debug)]
pub struct MockSource {
    /// Its resolved ts.
    pub now: Ts,
    pub ddls: Vec<Ddl>,
    commits: BTreeMap<(TableId, Ts), Committed>,
    history: BTreeMap<Ts, BTreeMap<TableName, MockTable>>,
    /// Makes every value and column name differ.
    serial: u64,
}

impl Default for MockSource {
    fn default() -> Self {
        let table = |id: TableId| {
            let others = [
                ("v", ColumnType::Varchar(400)),
                ("b", ColumnType::Varbinary(8)),
                ("d", ColumnType::Double),
            ];
            let columns = [Column::key("id", ColumnType::BigInt)]
                .into_iter()
                .chain(others.map(|(n, kind)| Column::new(n, kind)));
            let mut schema = TableSchema::new(name_of(id), Ts(START.0 - 1), columns.collect());
            schema.partitioned = is_partition(id);
            (name_of(id), MockTable { schema: schema.into(), rows: Arc::default() })
        };
        let history = [(Ts(0), tables().map(table).collect())].into();
        Self { now: START, ddls: Vec::new(), commits: BTreeMap::new(), history, serial: 0 }
    }
}

impl MockSource {
    /// Makes a change, and gives its timestamp in words.
    pub fn perform(&mut self, change: &MockOp) -> String {
        match change {
            MockOp::Commit { table, edits } => self.commit(TableId((*table).into()), edits),
            MockOp::Ddl { table, statement } => self.alter(TableId((*table).into()), *statement),
            MockOp::Idle { next_day } => _ = self.tick(if *next_day { 86_400_000 } else { 1 }),
        }
        format!("at {}", at(self.now))
    }

    /// A table's transactions in `(after, through]`.
    pub fn commits(
        &self,
        table: TableId,
        after: Ts,
        through: Ts,
    ) -> impl Iterator<Item = &Committed> {
        let range = (Bound::Excluded((table, after)), Bound::Included((table, through.max(after))));
        self.commits.range(range).map(|(_, committed)| committed)
    }

    fn state(&self, ts: Ts) -> impl Iterator<Item = (&TableName, &MockTable)> {
        self.history.range(..=ts).next_back().into_iter().flat_map(|(_, tables)| tables)
    }

    pub fn row_at(&self, table: TableId, key: i64, ts: Ts) -> Option<&Row> {
        self.history.range(..=ts).next_back()?.1.get(&name_of(table))?.rows.get(&key)
    }

    /// A downstream that equals the source at `ts`.
    pub fn replica_at(&self, ts: Ts) -> Replica {
        let mut replica = Replica::default();
        for (_, MockTable { schema, rows }) in self.state(ts) {
            rows.values().for_each(|row| replica.write(schema, &RowChange::Insert(row.clone())));
        }
        replica
    }

    /// How `replica` differs from the source at `ts`. A table that has had no rows may be absent.
    pub fn difference(&self, ts: Ts, replica: &Replica) -> Option<String> {
        if let Some(name) =
            replica.tables().keys().find(|name| self.state(ts).all(|(known, _)| known != *name))
        {
            return Some(format!("it has {name}, which was dropped"));
        }
        self.state(ts).find_map(|(name, expected)| match replica.tables().get(name) {
            Some(found) if found.columns != expected.schema.columns => {
                Some(format!("{name} has {:?}, not {:?}", found.columns, expected.schema.columns))
            }
            found => {
                let rows = found.into_iter().flat_map(|found| found.rows.values());
                row_difference(name, expected.rows.values().collect(), rows.collect())
            }
        })
    }

    fn tick(&mut self, millis: u64) -> Ts {
        self.now = Ts::from_millis(self.now.millis() + millis);
        self.now
    }

    /// Replaces one table, or with `None` drops it, at the present ts.
    fn record(&mut self, name: TableName, table: Option<MockTable>) {
        let others = self.state(self.now).filter(|(known, _)| **known != name);
        let others = others.map(|(name, table)| (name.clone(), table.clone()));
        let state = others.chain(table.map(|table| (name.clone(), table))).collect();
        self.history.insert(self.now, state);
    }

    fn table(&self, id: TableId) -> Option<MockTable> {
        self.state(self.now).find(|(name, _)| **name == name_of(id)).map(|(_, table)| table.clone())
    }

    fn new_row(&mut self, id: i64, size: u16, columns: &[Column]) -> Row {
        self.serial += 1;
        let serial = self.serial;
        let text: String =
            format!("{serial}\",\\N\r\n<").chars().cycle().take(size.into()).collect();
        let others = columns[2..].iter().map(|column| value_of(column.kind, serial));
        [Value::Int(id), Value::Text(text.into())].into_iter().chain(others).collect()
    }

    fn commit(&mut self, id: TableId, edits: &[MockEdit]) {
        let Some(MockTable { schema, rows: before }) = self.table(id) else { return };
        let key_of =
            |key: u8, shift: u8| 2 * (i64::from(key) + i64::from(shift)) + i64::from(id.0 == 4);
        let (mut rows, mut changes, mut keys) = ((*before).clone(), Vec::new(), BTreeSet::new());
        for MockEdit { key, size, delete, shift } in edits {
            let (from, to) = (key_of(*key, 0), key_of(*key, *shift));
            let to = if rows.contains_key(&to) { from } else { to };
            let new = (!delete).then(|| self.new_row(to, *size, &schema.columns));
            changes.extend(match (rows.remove(&from), new.clone()) {
                (Some(old), Some(new)) => Some(RowChange::Update(old, new)),
                (old, new) => old.map(RowChange::Delete).or(new.map(RowChange::Insert)),
            });
            rows.extend(new.map(|row| (to, row)));
            keys.extend([from, to]);
        }
        let text = |key: &i64| match rows.get(key).map(|row| &row[1]) {
            Some(Value::Text(text)) => Some(text.clone()),
            _ => None,
        };
        let touched = keys.iter().map(|key| (*key, text(key))).collect();
        let existed = keys.iter().copied().filter(|key| before.contains_key(key)).collect();
        keys.retain(|key| before.get(key) != rows.get(key));
        let (start_ts, commit_ts) = (self.now, self.tick(1));
        let txn =
            TableTxn { table: id, schema: schema.clone(), start_ts, commit_ts, rows: changes };
        self.commits.insert((id, commit_ts), Committed { txn, touched, changed: keys, existed });
        self.record(name_of(id), Some(MockTable { schema, rows: rows.into() }));
    }

    fn alter(&mut self, id: TableId, statement: MockDdl) {
        let Some(MockTable { schema, mut rows }) = self.table(id) else { return };
        let mut schema = (*schema).clone();
        let added = schema.columns.len() - 4;
        let kind = match statement {
            MockDdl::AddColumn | MockDdl::DropColumn => {
                let add = added == 0
                    || (matches!(statement, MockDdl::AddColumn) && added < ADDED_COLUMNS_MAX);
                self.serial += 1;
                let kind = ADDED_TYPES[self.serial as usize % ADDED_TYPES.len()];
                let mut column = Column::new(format!("c{}", self.serial), kind);
                if self.serial % 2 == 1 {
                    column.default = value_of(kind, self.serial);
                }
                for row in Arc::make_mut(&mut rows).values_mut() {
                    if add { row.push(column.default.clone()) } else { _ = row.remove(4) }
                }
                if add {
                    schema.columns.push(column);
                    DdlKind::AddColumn
                } else {
                    schema.columns.remove(4);
                    DdlKind::DropColumn
                }
            }
            MockDdl::Truncate => DdlKind::TruncateTable,
            // This table is alone in its database, so that can go and come instead.
            MockDdl::DropAndCreate if id == TableId(2) && self.serial.is_multiple_of(2) => {
                let database =
                    TableSchema::new(TableName::new(&*schema.name.schema, ""), Ts(0), Vec::new());
                self.log_ddl(DdlKind::DropDatabase, database.clone());
                self.record(name_of(id), None);
                self.log_ddl(DdlKind::CreateDatabase, database);
                DdlKind::CreateTable
            }
            MockDdl::DropAndCreate => {
                self.log_ddl(DdlKind::DropTable, schema.clone());
                self.record(name_of(id), None);
                DdlKind::CreateTable
            }
        };
        if matches!(kind, DdlKind::TruncateTable | DdlKind::CreateTable) {
            rows = Arc::default();
        }
        let schema = self.log_ddl(kind, schema);
        self.record(name_of(id), Some(MockTable { schema, rows }));
    }

    fn log_ddl(&mut self, kind: DdlKind, mut schema: TableSchema) -> Arc<TableSchema> {
        let start_ts = self.now;
        schema.version = self.tick(1);
        let (query, schema) = (format!("{kind:?} {}", schema.name), Arc::new(schema));
        self.ddls.push(Ddl { kind, query, start_ts, schema: schema.clone() });
        schema
    }
}
