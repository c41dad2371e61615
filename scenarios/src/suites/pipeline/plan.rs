//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::capture::CaptureOptions;
use crashlab_core::pipeline::PipelineOptions;
use crashlab_core::sink::Protocol;
use proptest::prelude::*;

use crate::fixtures::cluster::plan::{FEEDS, OperatorOp};
use crate::fixtures::cluster::{self, NODES, TXN_OPS_MIN, failover_max};
use crate::fixtures::source::Topology;
use crate::fixtures::source::plan::{DATA_NODES_MAX, SourceOp};
use crate::fixtures::storage::Backend;
use crate::fixtures::{RETRY_SLACK, longest_backoff, millis, repick, retry_policy};
use crate::models::within;
use crate::prelude::*;
use crate::suites::swarm::{self, one_in, one_of};

settings! {
    data_nodes: u8 = 1 => 1..=DATA_NODES_MAX,
    tables: u8 = 1 => 1..=4_u8,
    spread: bool = false => any::<bool>(),
    provider: Backend = Backend::Local => one_of(&[Backend::Local, Backend::Local, Backend::Object, Backend::Broker]),
    /// The nodes that start with a capture, and that faults strike.
    captures: u8 = 1 => 1..=NODES,
    /// The changefeeds that exist from the start.
    feeds: u8 = 1 => one_of(&[1, FEEDS]),
    redo: bool = true => one_of(&[true, true, true, false]),
    /// The changefeeds keep their redo logs in one place.
    shared_redo: bool = false => one_in(3),
    json: bool = false => any::<bool>(),
    store_latency_ms: u8 = 0 => swarm::store_latency_ms(),
    /// The most operations that the meta store takes in one transaction.
    txn_ops_max: u8 = 128 => one_of(&[TXN_OPS_MIN, 128, 128]),
    /// Instead of healing, the run loses the source and every capture.
    disaster: bool = false => one_in(5),
    /// At the end every changefeed is removed, and must leave nothing behind.
    teardown: bool = false => one_in(3),
    /// Every part has its default options, and not those below.
    shipped: bool = false => one_in(24),
    /// The cluster, its addresses and its staging folder have other names than the defaults.
    renamed: bool = false => any::<bool>(),
    early_ack: bool = false => any::<bool>(),
    tiny_log: bool = false => any::<bool>(),
    /// Batches, buffers and files hold about one transaction each.
    tiny_buffers: bool = false => any::<bool>(),
    /// Each process picks the three above anew.
    reconfigure: bool = false => one_in(4),
    slot_ttl_s: u16 = 3_600 => prop_oneof![1 => Just(3), 7 => Just(3_600)],
    flush_ms: u8 = 10 => one_of(&[1, 10, 60]),
    retries: u8 = 2 => one_of(&[0, 2, 6]),
    lease_s: u8 = 2 => one_of(&[2, 2, 2, 2, 2, 10]),
    /// Of each call to the meta store or a data node.
    deadline_s: u16 = 1 => one_of(&[1, 1, 1, 1, 3, 10]),
    store_deadline_s: u16 = 1 => prop_oneof![20 => Just(1), 5 => Just(5), 1 => Just(300)],
}

impl Settings {
    pub fn topology(&self) -> Topology {
        Topology {
            data_nodes: self.data_nodes,
            tables: self.tables,
            spread: self.spread,
            provider: self.provider,
            is_local: false,
            shipped: self.shipped,
            renamed: self.renamed,
            early_ack: self.early_ack,
            tiny_log: self.tiny_log,
            reconfigure: self.reconfigure,
            slot_ttl_s: self.slot_ttl_s,
            deadline_s: self.deadline_s,
            store_deadline_s: self.store_deadline_s,
            store_latency_ms: self.store_latency_ms,
        }
    }

    /// The settings of a capture's process that has just started.
    pub fn on(&self, env: &SimEnv) -> Self {
        let tiny_buffers =
            if self.reconfigure { repick(env, &[false, true]) } else { self.tiny_buffers };
        Self { tiny_buffers, ..self.clone() }
    }

    pub fn capture(&self) -> CaptureOptions {
        cluster::options(self.shipped, self.topology().cluster(), self.lease_s)
    }

    pub fn sink(&self) -> SinkOptions {
        let mut options =
            SinkOptions::new(if self.json { Protocol::CanalJson } else { Protocol::Csv });
        (options.csv.include_commit_ts, options.canal.tidb_extension) = (true, true);
        if self.shipped {
            return options;
        }
        (options.worker_count, options.encoder_count) = (2, 2);
        (options.flush_interval, options.checkpoint_interval) =
            (millis(self.flush_ms), millis(self.flush_ms));
        options.retry_policy = retry_policy(self.retries, self.store_deadline_s);
        if self.tiny_buffers {
            (options.file_size, options.memory_limit) = (1, 8_000);
        }
        options
    }

    pub fn redo(&self) -> RedoOptions {
        let mut options = RedoOptions::default();
        if !self.shipped {
            options.max_log_size = if self.tiny_buffers { 1_400 } else { 20_000 };
            (options.flush_interval, options.retry_policy) =
                (millis(self.flush_ms), self.sink().retry_policy);
        }
        options
    }

    pub fn pipeline(&self) -> PipelineOptions {
        let mut options = PipelineOptions::default();
        if self.shipped {
            return options;
        }
        options.reader = self.topology().reader(if self.tiny_buffers { 1 } else { 5_000 });
        options.poll_interval = millis(100_u8);
        if self.renamed {
            options.staging = "scratch".into();
        }
        if self.tiny_buffers {
            (options.buffer_size, options.reader.queue_depth) = (1, 1);
        }
        options
    }

    /// The longest from one try of a table or a duty to the next. After a failure it waits for up to
    /// 16 polls.
    pub fn retry_max(&self) -> Duration {
        let sink = self.sink();
        let writing =
            self.redo().flush_interval + sink.flush_interval + longest_backoff(sink.retry_policy);
        writing + self.backoff_max()
    }

    /// The longest that a task waits before it first repeats a write.
    pub fn first_wait_max(&self) -> Duration {
        let sink = self.sink();
        let intervals = sink.flush_interval + sink.checkpoint_interval + self.redo().flush_interval;
        2 * self.pipeline().poll_interval + intervals + sink.retry_policy.backoff + RETRY_SLACK
    }

    /// The longest wait between two tries of a changefeed that keeps failing.
    pub fn backoff_max(&self) -> Duration {
        16 * self.pipeline().poll_interval
    }

    /// The longest that a change may take to reach a sink, once a fault has passed.
    pub fn lag_max(&self) -> Duration {
        self.topology().lag_max() + failover_max(&self.capture()) + 2 * self.retry_max()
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
        /// It first copies the rows that exist.
        #[serde(default)]
        snapshot: bool,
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
            Self::Create { feed, target, snapshot } => {
                write!(f, "create feed-{feed}{}", if *snapshot { " with a snapshot" } else { "" })?;
                if *target > 0 { write!(f, ", to finish after {target}00 ms") } else { Ok(()) }
            }
            Self::Operator(op) => f.write_str(&op.describe("t")),
        }
    }
}

pub fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let source = swarm::wrapped(SourceOp::kinds(settings.tables), Op::Source);
    let feed = || one_of(&[1, 1, FEEDS]);
    let moves = (feed(), 1..=settings.tables, 1..=NODES);
    let creations =
        (one_of(&[1, FEEDS, FEEDS]), one_of(&[0, 0, 3, 20]), one_of(&[true, true, true, false]));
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
        (
            4,
            creations
                .prop_map(|(feed, target, snapshot)| Op::Create { feed, target, snapshot })
                .boxed(),
        ),
        (1, phases.prop_map(Op::Operator).boxed()),
    ];
    // A lasting pause must be rare, since nothing moves after it. A brief one can interrupt any work of a changefeed.
    let interruptions = feed().prop_map(|feed| {
        vec![Op::Operator(OperatorOp::Pause { feed }), Op::Operator(OperatorOp::Resume { feed })]
    });
    let singles = swarm::wrapped(source.chain(others).collect(), |op| vec![op]);
    let kinds = singles.chain([(5, interruptions.boxed())]).collect();
    swarm::operations_up_to(&[20, 30, 30, 80], kinds).prop_map(|groups| {
        let mut ops = groups.concat();
        // One wait in the middle of every run, so that faults meet a pipeline with rows all along it.
        ops.insert(ops.len() / 2, Op::Await);
        ops
    })
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    settings.topology().validate()?;
    within("captures", settings.captures, 1..=NODES)?;
    within("flush_ms", settings.flush_ms, 1..=60)?;
    within("feeds", settings.feeds, 1..=FEEDS)?;
    within("lease_s", settings.lease_s, 2..=60)?;
    within("txn_ops_max", settings.txn_ops_max, TXN_OPS_MIN..=128)?;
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
