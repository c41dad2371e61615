//! The settings and operations of the `scheduler` scenario, and how they are drawn.

use std::fmt;

use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::cluster::NODES;
use crate::swarm::{self, one_of};

const FEEDS: u8 = 2;
const TABLES_MAX: u8 = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    /// The nodes that start with a capture, and that faults strike.
    pub(super) captures: u8,
    /// The tables that exist at the start, numbered from 1.
    pub(super) tables: u8,
    /// The longest that a row takes to be written downstream.
    pub(super) write_ms: u16,
}

impl Default for Settings {
    fn default() -> Self {
        Self { captures: 2, tables: 2, write_ms: 20 }
    }
}

/// Changefeed 1 exists from the start. Node 1 never leaves, so that the cluster can converge.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) enum Op {
    Commit {
        table: u8,
        rows: u8,
    },
    /// Creates the table, or drops it if it exists.
    Ddl {
        table: u8,
    },
    Move {
        feed: u8,
        table: u8,
        node: u8,
    },
    Rebalance {
        feed: u8,
    },
    /// Stops the node's capture cleanly, or starts it if it has none.
    LeaveOrJoin {
        node: u8,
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
    Pause {
        feed: u8,
    },
    Resume {
        feed: u8,
    },
    Remove {
        feed: u8,
    },
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Commit { table, rows } => write!(f, "commit {rows} times to table {table}"),
            Self::Ddl { table } => write!(f, "create or drop table {table}"),
            Self::Move { feed, table, node } => {
                write!(f, "move table {table} of feed-{feed} to node-{node}")
            }
            Self::Rebalance { feed } => write!(f, "rebalance feed-{feed}"),
            Self::LeaveOrJoin { node } => write!(f, "node-{node} leaves or joins"),
            Self::Fail { node } => write!(f, "a table on node-{node} fails"),
            Self::Create { feed, target: 0 } => write!(f, "create feed-{feed}"),
            Self::Create { feed, target } => {
                write!(f, "create feed-{feed}, to finish after {target} commits")
            }
            Self::Pause { feed } => write!(f, "pause feed-{feed}"),
            Self::Resume { feed } => write!(f, "resume feed-{feed}"),
            Self::Remove { feed } => write!(f, "remove feed-{feed}"),
        }
    }
}

pub(super) fn settings() -> impl Strategy<Value = Settings> {
    (1..=NODES, one_of(&[1, 3, 3, 8, 24]), one_of(&[1, 20, 300]))
        .prop_map(|(captures, tables, write_ms)| Settings { captures, tables, write_ms })
}

pub(super) fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let tables = settings.tables.saturating_add(2);
    let (table, feed) = (|| 1..=tables, || one_of(&[1, 1, FEEDS]));
    swarm::operations(vec![
        (30, (table(), 1..=4_u8).prop_map(|(table, rows)| Op::Commit { table, rows }).boxed()),
        (3, table().prop_map(|table| Op::Ddl { table }).boxed()),
        (
            6,
            (feed(), table(), 1..=NODES)
                .prop_map(|(feed, table, node)| Op::Move { feed, table, node })
                .boxed(),
        ),
        (2, feed().prop_map(|feed| Op::Rebalance { feed }).boxed()),
        (3, (2..=NODES).prop_map(|node| Op::LeaveOrJoin { node }).boxed()),
        (1, (1..=NODES).prop_map(|node| Op::Fail { node }).boxed()),
        (
            2,
            (1..=FEEDS, one_of(&[0, 0, 5, 30]))
                .prop_map(|(feed, target)| Op::Create { feed, target })
                .boxed(),
        ),
        (1, feed().prop_map(|feed| Op::Pause { feed }).boxed()),
        (3, feed().prop_map(|feed| Op::Resume { feed }).boxed()),
        (1, (1..=FEEDS).prop_map(|feed| Op::Remove { feed }).boxed()),
    ])
}

pub(super) fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    if !(1..=NODES).contains(&settings.captures)
        || settings.tables > TABLES_MAX
        || settings.write_ms > 300
    {
        return Err(format!(
            "captures must be from 1 to {NODES}, tables at most {TABLES_MAX}, and write_ms at most 300"
        ));
    }
    let sound = |op: &&Op| match op {
        Op::LeaveOrJoin { node } => (2..=NODES).contains(node),
        Op::Commit { rows, .. } => *rows <= 4,
        Op::Create { feed, .. } => (1..=FEEDS).contains(feed),
        _ => true,
    };
    let rule = format!(
        "only nodes 2 to {NODES} leave, a commit has at most 4 rows, and feeds are 1 to {FEEDS}"
    );
    operations.iter().all(sound).then_some(()).ok_or(rule)
}
