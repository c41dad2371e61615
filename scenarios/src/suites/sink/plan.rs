//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::sink::{Atomicity, BinaryEncoding, DateSeparator, Protocol};
use proptest::prelude::*;

use super::NODES;
use crate::fixtures::{millis, repick, retry_policy};
use crate::models::{MockOp, TABLES, validate_table, within};
use crate::prelude::*;
use crate::suites::swarm::{self, one_in, one_of};

const WORKERS: &[u8] = &[1, 2, 3];
const FILE_SIZES: &[u32] = &[1, 1_000, 1 << 20];

/// How CSV is spelled.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Dialect {
    #[default]
    Usual,
    /// A long delimiter, single quotes, `NULL`, and binary values in hex.
    Other,
    /// No quotes, and so backslash escapes.
    Escaped,
}

settings! {
    canal_json: bool = false => any::<bool>(),
    /// The sink has its default options, and not those below. Commit timestamps are always on.
    shipped: bool = false => swarm::shipped(),
    /// CSV's old values, or all of canal-json's old columns.
    old_values: bool = false => any::<bool>(),
    dialect: Dialect = Dialect::Usual => one_of(&[Dialect::Usual, Dialect::Other, Dialect::Escaped]),
    /// Records end in LF alone, and files are numbered with 20 digits instead of 6.
    unix: bool = false => any::<bool>(),
    daily: bool = false => any::<bool>(),
    /// Without `daily`, 1 groups files by year and 2 by month.
    grouping: u8 = 0 => 0..=2_u8,
    expiration_days: u8 = 0 => one_of(&[0, 0, 1]),
    whole_transactions: bool = false => any::<bool>(),
    workers: u8 = 1 => one_of(WORKERS),
    encoders: u8 = 2 => one_of(&[1, 3, 8]),
    flush_interval_ms: u8 = 5 => one_of(&[1, 5, 20]),
    file_size: u32 = 1 << 20 => one_of(FILE_SIZES),
    flush_queue: u8 = 64 => one_of(&[1, 64]),
    memory_limit: u32 = 1 << 24 => one_of(&[1, 30_000, 1 << 24]),
    retries: u8 = 0 => one_of(&[0, 1, 4]),
    store_deadline_s: u16 = 1 => swarm::store_deadline_s(),
    store_latency_ms: u8 = 0 => swarm::store_latency_ms(),
    /// Each process picks `workers` and `file_size` anew.
    reconfigure: bool = false => one_in(4),
}

impl Settings {
    pub fn options(&self) -> SinkOptions {
        let mut options =
            SinkOptions::new(if self.canal_json { Protocol::CanalJson } else { Protocol::Csv });
        (options.csv.include_commit_ts, options.canal.tidb_extension) = (true, true);
        if self.shipped {
            return options;
        }
        let csv = &mut options.csv;
        match self.dialect {
            Dialect::Usual => {}
            Dialect::Other => {
                (csv.delimiter, csv.quote) = ("|@|".to_owned(), Some('\''));
                (csv.null, csv.binary_encoding) = ("NULL".to_owned(), BinaryEncoding::Hex);
            }
            Dialect::Escaped => csv.quote = None,
        }
        (csv.output_old_value, options.canal.only_updated_columns) =
            (self.old_values, !self.old_values);
        match self.unix {
            true => options.terminator = "\n".to_owned(),
            false => options.file_index_digits = 6,
        }
        options.date_separator = match self.grouping {
            _ if self.daily => DateSeparator::Day,
            1 => DateSeparator::Year,
            2 => DateSeparator::Month,
            _ => DateSeparator::None,
        };
        options.file_expiration_days = self.expiration_days.into();
        options.atomicity =
            if self.whole_transactions { Atomicity::Table } else { Atomicity::None };
        (options.worker_count, options.encoder_count) = (self.workers.into(), self.encoders.into());
        (options.flush_interval, options.checkpoint_interval) =
            (millis(self.flush_interval_ms), millis(5_u8));
        (options.file_size, options.memory_limit) =
            (self.file_size as usize, self.memory_limit as usize);
        options.flush_queue = self.flush_queue.into();
        options.retry_policy = retry_policy(self.retries, self.store_deadline_s);
        options
    }

    /// The options of a process that has just started.
    pub fn options_on(&self, env: &SimEnv) -> SinkOptions {
        if !self.reconfigure {
            return self.options();
        }
        Self { workers: repick(env, WORKERS), file_size: repick(env, FILE_SIZES), ..self.clone() }
            .options()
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
    within("store_deadline_s", settings.store_deadline_s, 1..=600)?;
    within("store_latency_ms", settings.store_latency_ms, 0..=100)?;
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
