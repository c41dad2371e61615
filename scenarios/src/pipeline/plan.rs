//! The settings and operations of the `pipeline` scenario, and how they are drawn.

use std::fmt;
use std::time::Duration;

use crashlab_core::pipeline::PipelineOptions;
use crashlab_core::redo::RedoOptions;
use crashlab_core::sink::{Protocol, SinkOptions};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::cluster::NODES;
use crate::shards::{DATA_NODES_MAX, Shape, SourceOp, reader_options};
use crate::storage::Kind;
use crate::swarm::{self, one_of, patience};

const FEEDS: u8 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    data_nodes: u8,
    tables: u8,
    spread: bool,
    provider: Kind,
    early_ack: bool,
    tiny_log: bool,
    slot_ttl_s: u16,
    /// The nodes that start with a capture, and that faults strike.
    pub(super) captures: u8,
    pub(super) redo: bool,
    json: bool,
    /// Batches, buffers and files hold about one transaction each.
    tiny_buffers: bool,
    flush_ms: u8,
    retries: u8,
    /// Instead of healing, the run loses the source and every capture.
    pub(super) disaster: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            data_nodes: 1,
            tables: 1,
            spread: false,
            provider: Kind::Local,
            early_ack: false,
            tiny_log: false,
            slot_ttl_s: 3_600,
            captures: 1,
            redo: true,
            json: false,
            tiny_buffers: false,
            flush_ms: 10,
            retries: 2,
            disaster: false,
        }
    }
}

impl Settings {
    pub(super) fn shape(&self) -> Shape {
        let Self { data_nodes, tables, spread, provider, early_ack, tiny_log, slot_ttl_s, .. } =
            *self;
        Shape { data_nodes, tables, spread, provider, early_ack, tiny_log, slot_ttl_s }
    }

    pub(super) fn sink(&self) -> SinkOptions {
        let mut options =
            SinkOptions::new(if self.json { Protocol::CanalJson } else { Protocol::Csv });
        (options.csv.include_commit_ts, options.canal.tidb_extension) = (true, true);
        (options.worker_count, options.encoder_count) = (2, 2);
        options.flush_interval = Duration::from_millis(self.flush_ms.into());
        (options.checkpoint_interval, options.patience) =
            (options.flush_interval, patience(self.retries));
        if self.tiny_buffers {
            (options.file_size, options.memory_limit) = (1, 8_000);
        }
        options
    }

    pub(super) fn redo(&self) -> RedoOptions {
        let mut options = RedoOptions::default();
        options.flush_interval = Duration::from_millis(self.flush_ms.into());
        options.max_log_size = if self.tiny_buffers { 1_400 } else { 20_000 };
        options.patience = patience(self.retries);
        options
    }

    pub(super) fn pipeline(&self) -> PipelineOptions {
        let mut options = PipelineOptions::default();
        options.reader = reader_options(if self.tiny_buffers { 1 } else { 5_000 });
        options.poll_interval = Duration::from_millis(100);
        if self.tiny_buffers {
            (options.buffer_size, options.reader.queue_depth) = (1, 1);
        }
        options
    }
}

/// Changefeed 1 exists from the start. Node 1 never leaves, so that the cluster can converge.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) enum Op {
    Source(SourceOp),
    /// Waits a while for the running changefeeds to reach the last commit.
    Await,
    /// Recovers each changefeed's tables from a copy of the object store.
    Consume,
    Move {
        feed: u8,
        table: u8,
        node: u8,
    },
    Rebalance {
        feed: u8,
    },
    LeaveOrJoin {
        node: u8,
    },
    /// Creates a changefeed from now, which finishes after this many tenths of a second if that is
    /// not 0.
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
            Self::Source(op) => op.fmt(f),
            Self::Await => f.write_str("wait for the checkpoint"),
            Self::Consume => f.write_str("recover the tables from the sink and the redo log"),
            Self::Move { feed, table, node } => {
                write!(f, "move table t{table} of feed-{feed} to node-{node}")
            }
            Self::Rebalance { feed } => write!(f, "rebalance feed-{feed}"),
            Self::LeaveOrJoin { node } => write!(f, "node-{node} leaves or joins"),
            Self::Create { feed, target: 0 } => write!(f, "create feed-{feed}"),
            Self::Create { feed, target } => {
                write!(f, "create feed-{feed}, to finish after {target}00 ms")
            }
            Self::Pause { feed } => write!(f, "pause feed-{feed}"),
            Self::Resume { feed } => write!(f, "resume feed-{feed}"),
            Self::Remove { feed } => write!(f, "remove feed-{feed}"),
        }
    }
}

pub(super) fn settings() -> impl Strategy<Value = Settings> {
    let source = (
        1..=DATA_NODES_MAX,
        1..=4_u8,
        any::<[bool; 3]>(),
        prop_oneof![1 => Just(3), 7 => Just(3_600)],
    );
    let output = (0..4, any::<[bool; 2]>(), one_of(&[1, 10, 60]), one_of(&[0, 2, 6]));
    let provider = one_of(&[Kind::Local, Kind::Local, Kind::Object, Kind::Broker]);
    (source, provider, 1..=NODES, output, 0..5).prop_map(
        |(source, provider, captures, output, ending)| {
            let (data_nodes, tables, [spread, early_ack, tiny_log], slot_ttl_s) = source;
            let (redo, [json, tiny_buffers], flush_ms, retries) = output;
            Settings {
                data_nodes,
                tables,
                spread,
                provider,
                early_ack,
                tiny_log,
                slot_ttl_s,
                captures,
                redo: redo > 0,
                json,
                tiny_buffers,
                flush_ms,
                retries,
                disaster: ending == 0,
            }
        },
    )
}

pub(super) fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let source = SourceOp::kinds(settings.tables).into_iter();
    let source = source.map(|(weight, kind)| (weight, kind.prop_map(Op::Source).boxed()));
    let feed = || one_of(&[1, 1, FEEDS]);
    let moves = (feed(), 1..=settings.tables, 1..=NODES);
    let creations = (1..=FEEDS, one_of(&[0, 0, 3, 20]));
    let others = [
        (6, Just(Op::Await).boxed()),
        (2, Just(Op::Consume).boxed()),
        (5, moves.prop_map(|(feed, table, node)| Op::Move { feed, table, node }).boxed()),
        (1, feed().prop_map(|feed| Op::Rebalance { feed }).boxed()),
        (2, (2..=NODES).prop_map(|node| Op::LeaveOrJoin { node }).boxed()),
        (1, creations.prop_map(|(feed, target)| Op::Create { feed, target }).boxed()),
        (
            1,
            prop_oneof![
                3 => feed().prop_map(|feed| Op::Pause { feed }),
                6 => feed().prop_map(|feed| Op::Resume { feed }),
                1 => (1..=FEEDS).prop_map(|feed| Op::Remove { feed }),
            ]
            .boxed(),
        ),
    ];
    // One wait in the middle of every run, so that faults meet a pipeline with rows all along it.
    swarm::operations_up_to(&[20, 30, 30, 80], source.chain(others).collect()).prop_map(
        |mut ops| {
            ops.insert(ops.len() / 2, Op::Await);
            ops
        },
    )
}

pub(super) fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    settings.shape().validate()?;
    if !(1..=NODES).contains(&settings.captures) || !(1..=60).contains(&settings.flush_ms) {
        return Err(format!("captures must be from 1 to {NODES}, and flush_ms from 1 to 60"));
    }
    operations.iter().try_for_each(|op| match op {
        Op::Source(op) => op.validate(),
        Op::LeaveOrJoin { node } if !(2..=NODES).contains(node) => {
            Err(format!("only nodes 2 to {NODES} leave"))
        }
        Op::Create { feed, .. } if !(1..=FEEDS).contains(feed) => {
            Err(format!("feeds are 1 to {FEEDS}"))
        }
        _ => Ok(()),
    })
}
