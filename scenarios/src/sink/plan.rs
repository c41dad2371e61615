//! The settings and operations of the `sink` scenario, and how they are drawn.

use std::fmt;
use std::time::Duration;

use crashlab_core::sink::{Atomicity, DateSeparator, Protocol, SinkOptions};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use super::NODES;
use crate::source::{Change, TABLES, validate_table};
use crate::swarm::{self, one_of, patience};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    canal_json: bool,
    /// CSV's old values, or all of canal-json's old columns.
    old_values: bool,
    daily: bool,
    whole_transactions: bool,
    workers: u8,
    encoders: u8,
    flush_interval_ms: u8,
    file_size: u32,
    flush_queue: u8,
    memory_limit: u32,
    retries: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            canal_json: false,
            old_values: false,
            daily: false,
            whole_transactions: false,
            workers: 1,
            encoders: 2,
            flush_interval_ms: 5,
            file_size: 1 << 20,
            flush_queue: 64,
            memory_limit: 1 << 24,
            retries: 0,
        }
    }
}

impl Settings {
    pub(super) fn options(&self) -> SinkOptions {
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
pub(crate) enum Op {
    Source(Change),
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
            Self::Source(change) => change.fmt(f),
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

pub(super) fn settings() -> impl Strategy<Value = Settings> {
    let tasks = (one_of(&[1, 2, 3]), one_of(&[1, 3, 8]), one_of(&[1, 5, 20]), one_of(&[0, 1, 4]));
    let limits = (one_of(&[1, 1_000, 1 << 20]), one_of(&[1, 64]), one_of(&[1, 30_000, 1 << 24]));
    (any::<[bool; 4]>(), tasks, limits).prop_map(
        |([canal_json, old_values, daily, whole_transactions], tasks, limits)| {
            let (
                (workers, encoders, flush_interval_ms, retries),
                (file_size, flush_queue, memory_limit),
            ) = (tasks, limits);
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
        },
    )
}

pub(super) fn operations() -> impl Strategy<Value = Vec<Op>> {
    (1..=TABLES).prop_flat_map(|tables| {
        let changes = Change::kinds(tables)
            .into_iter()
            .map(|(weight, kind)| (weight, kind.prop_map(Op::Source).boxed()));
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

pub(super) fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    if [settings.workers, settings.encoders, settings.flush_queue].contains(&0)
        || settings.flush_interval_ms > 50
    {
        return Err("workers, encoders and flush_queue must be at least 1, and flush_interval_ms at most 50".to_owned());
    }
    let validate_node = |node: &u8| {
        (1..=NODES)
            .contains(node)
            .then_some(())
            .ok_or(format!("nodes are numbered from 1 to {NODES}"))
    };
    operations.iter().try_for_each(|op| match op {
        Op::Source(change) => change.validate(),
        Op::Move { table, node, .. } => validate_table(*table).and(validate_node(node)),
        Op::Restart { node } => validate_node(node),
        Op::Consume | Op::Await => Ok(()),
    })
}
