//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::pipeline::PipelineOptions;
use crashlab_core::sink::Protocol;
use proptest::prelude::*;

use crate::fixtures::cluster::NODES;
use crate::fixtures::cluster::plan::{FEEDS, OperatorOp};
use crate::fixtures::patience;
use crate::fixtures::source::plan::{DATA_NODES_MAX, SourceOp, Topology};
use crate::fixtures::source::reader_options;
use crate::fixtures::storage::Backend;
use crate::models::within;
use crate::prelude::*;
use crate::suites::swarm::{self, one_of};

settings! {
    data_nodes: u8 = 1,
    tables: u8 = 1,
    spread: bool = false,
    provider: Backend = Backend::Local,
    early_ack: bool = false,
    tiny_log: bool = false,
    slot_ttl_s: u16 = 3_600,
    /// The nodes that start with a capture, and that faults strike.
    captures: u8 = 1,
    redo: bool = true,
    json: bool = false,
    /// Batches, buffers and files hold about one transaction each.
    tiny_buffers: bool = false,
    flush_ms: u8 = 10,
    retries: u8 = 2,
    /// Instead of healing, the run loses the source and every capture.
    disaster: bool = false,
}

impl Settings {
    pub fn topology(&self) -> Topology {
        let Self { data_nodes, tables, spread, provider, early_ack, tiny_log, slot_ttl_s, .. } =
            *self;
        Topology { data_nodes, tables, spread, provider, early_ack, tiny_log, slot_ttl_s }
    }

    pub fn sink(&self) -> SinkOptions {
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

    pub fn redo(&self) -> RedoOptions {
        let mut options = RedoOptions::default();
        options.flush_interval = Duration::from_millis(self.flush_ms.into());
        options.max_log_size = if self.tiny_buffers { 1_400 } else { 20_000 };
        options.patience = patience(self.retries);
        options
    }

    pub fn pipeline(&self) -> PipelineOptions {
        let mut options = PipelineOptions::default();
        options.reader = reader_options(if self.tiny_buffers { 1 } else { 5_000 });
        options.poll_interval = Duration::from_millis(100);
        if self.tiny_buffers {
            (options.buffer_size, options.reader.queue_depth) = (1, 1);
        }
        options
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
#[serde(expecting = "an operation of the pipeline scenario has an unknown name or a bad field")]
pub enum Op {
    Source(SourceOp),
    /// Waits a while for the running changefeeds to reach the last commit.
    Await,
    /// Recovers each changefeed's tables from a copy of the object store.
    Consume,
    /// Creates a changefeed from now, which finishes after this many tenths of a second if that is
    /// not 0.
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
            Self::Source(op) => write!(f, "{op}"),
            Self::Await => f.write_str("wait for the checkpoint"),
            Self::Consume => f.write_str("recover the tables from the sink and the redo log"),
            Self::Create { feed, target: 0 } => write!(f, "create feed-{feed}"),
            Self::Create { feed, target } => {
                write!(f, "create feed-{feed}, to finish after {target}00 ms")
            }
            Self::Operator(op) => f.write_str(&op.describe("t")),
        }
    }
}

prop_compose! {
    pub fn settings()(
        data_nodes in 1..=DATA_NODES_MAX,
        tables in 1..=4_u8,
        [spread, early_ack, tiny_log] in any::<[bool; 3]>(),
        slot_ttl_s in prop_oneof![1 => Just(3), 7 => Just(3_600)],
        provider in one_of(&[Backend::Local, Backend::Local, Backend::Object, Backend::Broker]),
        captures in 1..=NODES,
        redo in 0..4,
        [json, tiny_buffers] in any::<[bool; 2]>(),
        flush_ms in one_of(&[1, 10, 60]),
        retries in one_of(&[0, 2, 6]),
        ending in 0..5,
    ) -> Settings {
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
    }
}

pub fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let source = swarm::wrapped(SourceOp::kinds(settings.tables), Op::Source);
    let feed = || one_of(&[1, 1, FEEDS]);
    let moves = (feed(), 1..=settings.tables, 1..=NODES);
    let creations = (1..=FEEDS, one_of(&[0, 0, 3, 20]));
    let moves = moves.prop_map(|(feed, table, node)| OperatorOp::Move { feed, table, node });
    let phases = prop_oneof![
        3 => feed().prop_map(|feed| OperatorOp::Pause { feed }),
        6 => feed().prop_map(|feed| OperatorOp::Resume { feed }),
        1 => (1..=FEEDS).prop_map(|feed| OperatorOp::Remove { feed }),
    ];
    let others = [
        (6, Just(Op::Await).boxed()),
        (2, Just(Op::Consume).boxed()),
        (5, moves.prop_map(Op::Operator).boxed()),
        (1, feed().prop_map(|feed| Op::Operator(OperatorOp::Rebalance { feed })).boxed()),
        (2, (2..=NODES).prop_map(|node| Op::Operator(OperatorOp::LeaveOrJoin { node })).boxed()),
        (1, creations.prop_map(|(feed, target)| Op::Create { feed, target }).boxed()),
        (1, phases.prop_map(Op::Operator).boxed()),
    ];
    // One wait in the middle of every run, so that faults meet a pipeline with rows all along it.
    swarm::operations_up_to(&[20, 30, 30, 80], source.chain(others).collect()).prop_map(
        |mut ops| {
            ops.insert(ops.len() / 2, Op::Await);
            ops
        },
    )
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    settings.topology().validate()?;
    within("captures", settings.captures, 1..=NODES)?;
    within("flush_ms", settings.flush_ms, 1..=60)?;
    operations.iter().try_for_each(|op| match op {
        Op::Source(op) => op.validate(),
        Op::Operator(op) => op.validate(),
        Op::Create { feed, .. } => within("a feed's number", *feed, 1..=FEEDS),

        _ => Ok(()),
    })
}

pub fn subjects(op: &Op) -> Vec<String> {
    match op {
        Op::Source(op) => vec![op.subject()],
        Op::Create { feed, .. } => vec![format!("feed-{feed}")],
        Op::Operator(op) => op.subjects("t"),
        Op::Await | Op::Consume => Vec::new(),
    }
}
