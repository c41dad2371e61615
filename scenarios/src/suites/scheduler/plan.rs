//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::capture::CaptureOptions;
use proptest::prelude::*;

use crate::fixtures::cluster::plan::{FEEDS, OperatorOp};
use crate::fixtures::cluster::{self, NODES, TXN_OPS_MIN};
use crate::models::{CLUSTERS, within};
use crate::prelude::*;
use crate::suites::swarm::{self, one_of};

const TABLES_MAX: u8 = 40;

settings! {
    /// The nodes that start with a capture, and that faults strike.
    captures: u8 = 2 => 1..=NODES,
    /// The tables that exist at the start, numbered from 1.
    tables: u8 = 2 => one_of(&[1, 3, 3, 8, 24]),
    /// The longest that a row takes to be written downstream.
    write_ms: u16 = 20 => one_of(&[1, 20, 300]),
    /// The tables' workloads differ. Otherwise each is 1.
    uneven: bool = false => any::<bool>(),
    /// The captures have their default options, and not the next two.
    shipped: bool = false => swarm::shipped(),
    /// The cluster has another name than the default.
    renamed: bool = false => any::<bool>(),
    lease_s: u8 = 2 => one_of(&[2, 2, 2, 10]),
    /// The most operations that the meta store takes in one transaction.
    txn_ops_max: u8 = 128 => one_of(&[TXN_OPS_MIN, 8, 128]),
}

impl Settings {
    pub fn options(&self) -> CaptureOptions {
        cluster::options(self.shipped, CLUSTERS[usize::from(self.renamed)], self.lease_s)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[serde(expecting = "an operation of the scheduler scenario has an unknown name or a bad field")]
pub enum Op {
    Commit {
        table: u8,
        rows: u8,
    },
    /// Creates the table, or drops it if it exists.
    Ddl {
        table: u8,
    },
    /// The next of the node's tables to be asked reports an error.
    Fail {
        node: u8,
    },
    /// Creates a changefeed from now, which finishes after this many commits if that is not 0.
    Create {
        feed: u8,
        target: u8,
    },
    #[serde(untagged)]
    Operator(OperatorOp),
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Commit { table, rows } => write!(f, "commit {rows} times to table {table}"),
            Self::Ddl { table } => write!(f, "create or drop table {table}"),
            Self::Fail { node } => write!(f, "a table on node-{node} fails"),
            Self::Create { feed, target: 0 } => write!(f, "create feed-{feed}"),
            Self::Create { feed, target } => {
                write!(f, "create feed-{feed}, to finish after {target} commits")
            }
            Self::Operator(op) => f.write_str(&op.describe("")),
        }
    }
}

pub fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let tables = settings.tables.saturating_add(2);
    let (table, feed) = (|| 1..=tables, || one_of(&[1, 1, FEEDS]));
    let moves = (feed(), table(), 1..=NODES).prop_map(|(feed, table, node)| OperatorOp::Move {
        feed,
        table,
        node,
    });
    let creations = (1..=FEEDS, one_of(&[0, 0, 5, 30]));
    swarm::operations(vec![
        (30, (table(), 1..=4_u8).prop_map(|(table, rows)| Op::Commit { table, rows }).boxed()),
        (3, table().prop_map(|table| Op::Ddl { table }).boxed()),
        (6, moves.prop_map(Op::Operator).boxed()),
        (2, feed().prop_map(|feed| Op::Operator(OperatorOp::Rebalance { feed })).boxed()),
        (3, (2..=NODES).prop_map(|node| Op::Operator(OperatorOp::LeaveOrJoin { node })).boxed()),
        (1, (1..=NODES).prop_map(|node| Op::Fail { node }).boxed()),
        (2, creations.prop_map(|(feed, target)| Op::Create { feed, target }).boxed()),
        (1, feed().prop_map(|feed| Op::Operator(OperatorOp::Pause { feed })).boxed()),
        (3, feed().prop_map(|feed| Op::Operator(OperatorOp::Resume { feed })).boxed()),
        (1, (1..=FEEDS).prop_map(|feed| Op::Operator(OperatorOp::Remove { feed })).boxed()),
    ])
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    within("captures", settings.captures, 1..=NODES)?;
    within("tables", settings.tables, 0..=TABLES_MAX)?;
    within("write_ms", settings.write_ms, 0..=300)?;
    within("lease_s", settings.lease_s, 2..=60)?;
    within("txn_ops_max", settings.txn_ops_max, TXN_OPS_MIN..=128)?;
    operations.iter().try_for_each(|op| match op {
        Op::Commit { rows, .. } => within("a commit's rows", *rows, 0..=4),
        Op::Operator(op) => op.validate(),
        Op::Create { feed, .. } => within("a feed's number", *feed, 1..=FEEDS),
        _ => Ok(()),
    })
}

pub fn subjects(op: &Op) -> Vec<String> {
    match op {
        Op::Commit { table, .. } | Op::Ddl { table } => vec![format!("table {table}")],
        Op::Create { feed, .. } => vec![format!("feed-{feed}")],
        Op::Operator(op) => op.subjects(""),
        Op::Fail { .. } => Vec::new(),
    }
}
