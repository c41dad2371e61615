//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::sink::{Atomicity, DateSeparator, Protocol};
use proptest::prelude::*;

use super::NODES;
use crate::fixtures::patience;
use crate::models::{MockOp, TABLES, validate_table, within};
use crate::prelude::*;
use crate::suites::swarm::{self, one_of};

settings! {
    canal_json: bool = false,
    /// CSV's old values, or all of canal-json's old columns.
    old_values: bool = false,
    daily: bool = false,
    whole_transactions: bool = false,
    workers: u8 = 1,
    encoders: u8 = 2,
    flush_interval_ms: u8 = 5,
    file_size: u32 = 1 << 20,
    flush_queue: u8 = 64,
    memory_limit: u32 = 1 << 24,
    retries: u8 = 0,
}

impl Settings {
    pub fn options(&self) -> SinkOptions {
        let mut options =
            SinkOptions::new(if self.canal_json { Protocol::CanalJson } else { Protocol::Csv });
        (options.csv.include_commit_ts, options.canal.tidb_extension) = (true, true);
        (options.csv.output_old_value, options.canal.only_updated_columns) =
            (self.old_values, !self.old_values);
        options.date_separator = if self.daily { DateSeparator::Day } else { DateSeparator::None };
        options.atomicity =
            if self.whole_transactions { Atomicity::Table } else { Atomicity::None };
        (options.worker_count, options.encoder_count) = (self.workers.into(), self.encoders.into());
        options.flush_interval = Duration::from_millis(self.flush_interval_ms.into());
        (options.file_size, options.memory_limit) =
            (self.file_size as usize, self.memory_limit as usize);
        options.flush_queue = self.flush_queue.into();
        options.file_index_digits = 6;
        options.checkpoint_interval = Duration::from_millis(5);
        options.patience = patience(self.retries);
        options
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Op {
    Source(MockOp),
    /// The table stops, and starts on `node` from where it got to. If `abrupt`, it starts there at
    /// once from the checkpoint, while its former writer goes on for a time.
    Move {
        table: u8,
        node: u8,
        abrupt: bool,
    },
    /// Closes a node's sink, and starts its process again.
    Restart {
        node: u8,
    },
    /// The consumer catches up.
    Consume,
    /// Waits until everything committed is stored.
    Await,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(change) => write!(f, "{change}"),
            Self::Move { table, node, abrupt: false } => {
                write!(f, "stop table {table} and start it on node-{node}")
            }
            Self::Move { table, node, abrupt: true } => {
                write!(f, "start table {table} on node-{node} without stopping it")
            }
            Self::Restart { node } => write!(f, "restart node-{node}"),
            Self::Consume => f.write_str("the consumer catches up"),
            Self::Await => f.write_str("wait for the checkpoint"),
        }
    }
}

prop_compose! {
    pub fn settings()(
        [canal_json, old_values, daily, whole_transactions] in any::<[bool; 4]>(),
        workers in one_of(&[1, 2, 3]),
        encoders in one_of(&[1, 3, 8]),
        flush_interval_ms in one_of(&[1, 5, 20]),
        retries in one_of(&[0, 1, 4]),
        file_size in one_of(&[1, 1_000, 1 << 20]),
        flush_queue in one_of(&[1, 64]),
        memory_limit in one_of(&[1, 30_000, 1 << 24]),
    ) -> Settings {
        Settings {
            canal_json,
            old_values,
            daily,
            whole_transactions,
            workers,
            encoders,
            flush_interval_ms,
            file_size,
            flush_queue,
            memory_limit,
            retries,
        }
    }
}

pub fn operations(_: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    (1..=TABLES).prop_flat_map(|tables| {
        let changes = swarm::wrapped(MockOp::kinds(tables), Op::Source);
        let moves = |abrupt| {
            (1..=tables, 1..=NODES)
                .prop_map(move |(table, node)| Op::Move { table, node, abrupt })
                .boxed()
        };
        let others = [
            (3, moves(false)),
            (2, moves(true)),
            (1, (1..=NODES).prop_map(|node| Op::Restart { node }).boxed()),
            (3, Just(Op::Consume).boxed()),
            (3, Just(Op::Await).boxed()),
        ];
        swarm::operations(changes.chain(others).collect())
    })
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    within("workers", settings.workers, 1..=u8::MAX)?;
    within("encoders", settings.encoders, 1..=u8::MAX)?;
    within("flush_queue", settings.flush_queue, 1..=u8::MAX)?;
    within("flush_interval_ms", settings.flush_interval_ms, 0..=50)?;
    let validate_node = |node: &u8| within("a node's number", *node, 1..=NODES);
    operations.iter().try_for_each(|op| match op {
        Op::Source(change) => change.validate(),
        Op::Move { table, node, .. } => validate_table(*table).and(validate_node(node)),
        Op::Restart { node } => validate_node(node),
        Op::Consume | Op::Await => Ok(()),
    })
}

pub fn subjects(op: &Op) -> Vec<String> {
    match op {
        Op::Source(op) => op.subjects(),
        Op::Move { table, .. } => vec![format!("table {table}")],
        _ => Vec::new(),
    }
}
