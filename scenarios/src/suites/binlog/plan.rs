//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::binlog::{Mode, ReaderOptions};
use proptest::prelude::*;

use crate::fixtures::source::Topology;
use crate::fixtures::source::plan::{DATA_NODES_MAX, SourceOp};
use crate::models::within;
use crate::prelude::*;
use crate::suites::swarm::{self, one_in, one_of};

pub const CONSUMERS: u8 = 2;

settings! {
    data_nodes: u8 = 2 => 1..=DATA_NODES_MAX,
    tables: u8 = 1 => 1..=2_u8,
    spread: bool = false => any::<bool>(),
    /// The data nodes and the readers have their default options, and not those below.
    shipped: bool = false => swarm::shipped(),
    /// The cluster has another name than the default, and its data nodes advertise fixed addresses.
    renamed: bool = false => any::<bool>(),
    early_ack: bool = false => any::<bool>(),
    tiny_log: bool = false => any::<bool>(),
    /// Each process of a data node picks the two above anew.
    reconfigure: bool = false => one_in(4),
    slot_ttl_s: u16 = 3_600 => one_of(&[3, 3_600, 3_600]),
    /// At the end a slot that nobody reads is registered, and must go.
    abandons_slot: bool = false => one_in(6),
    /// Of each call to the meta store or a data node.
    deadline_s: u16 = 1 => one_of(&[1, 1, 1, 10]),
    parallel: bool = false => any::<bool>(),
    /// The tasks of a parallel reader, or the workers of a coordinated one.
    tasks: u8 = 3 => 1..=4_u8,
    /// Consumer 1 is as many processes as there can be data nodes, each one task that stands alone.
    standalone: bool = false => one_in(4),
    /// Reads only `v` and `id`, in that order, and no before images.
    selective: bool = false => any::<bool>(),
    redistribution: bool = true => one_of(&[true, true, true, false]),
    batch_records: u16 = 5_000 => one_of(&[1, 3, 5_000]),
    queue_depth: u8 = 16 => one_of(&[1, 16]),
    /// A consumer resumes from the positions that it has stored, and not from its slot's.
    specified: bool = false => any::<bool>(),
    /// A consumer makes its batches durable this many at a time, which takes `write_ms`.
    flush_batches: u8 = 1 => one_of(&[1, 2, 5]),
    write_ms: u8 = 5 => one_of(&[0, 5, 60]),
    /// One data node is copied to other machines, which start beside it. Most other settings do not count.
    copied: bool = false => one_in(12),
}

impl Settings {
    pub fn topology(&self) -> Topology {
        let Self {
            data_nodes,
            tables,
            spread,
            shipped,
            renamed,
            early_ack,
            tiny_log,
            reconfigure,
            slot_ttl_s,
            deadline_s,
            ..
        } = *self;
        let usual = Topology { store_deadline_s: 1, ..Topology::default() };
        Topology {
            data_nodes,
            tables,
            spread,
            shipped,
            renamed,
            early_ack,
            tiny_log,
            reconfigure,
            slot_ttl_s,
            deadline_s,
            ..usual
        }
    }

    /// How many tasks of consumer 1 have a node of their own, beside task 0.
    pub fn further_tasks(&self) -> u8 {
        if self.standalone { DATA_NODES_MAX - 1 } else { 0 }
    }

    pub fn reader(&self) -> ReaderOptions {
        let mut options = self.topology().reader(self.batch_records);
        if self.shipped {
            return options;
        }
        let mode = if self.parallel { Mode::Parallel } else { Mode::Coordinated };
        (options.mode, options.queue_depth) = (mode(self.tasks.into()), self.queue_depth.into());
        (options.redistribution, options.before_images) = (self.redistribution, !self.selective);
        options
            .columns
            .extend(["v", "id"].map(String::from).into_iter().filter(|_| self.selective));
        options
    }
}

/// Consumer 1 follows table 1 from the start.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Op {
    Source(SourceOp),
    /// Gives up its slot for a new one, which starts now or at the floor.
    Subscribe {
        consumer: u8,
        table: u8,
        from_floor: bool,
    },
    /// Stops reading, and leaves its slot idle; or goes on.
    SuspendOrResume {
        consumer: u8,
    },
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(op) => write!(f, "{op}"),
            Self::Subscribe { consumer, table, from_floor } => {
                let from = if *from_floor { "its oldest record" } else { "now" };
                write!(f, "consumer-{consumer} follows table t{table} from {from}")
            }
            Self::SuspendOrResume { consumer } => write!(f, "consumer-{consumer} stops or goes on"),
        }
    }
}

pub fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let source = swarm::wrapped(SourceOp::kinds(settings.tables), Op::Source);
    let subscribe = (1..=CONSUMERS, 1..=settings.tables, any::<bool>())
        .prop_map(|(consumer, table, from_floor)| Op::Subscribe { consumer, table, from_floor });
    let suspend = (1..=CONSUMERS).prop_map(|consumer| Op::SuspendOrResume { consumer });
    swarm::operations_up_to(
        &[10, 30, 30, 80],
        source.chain([(2, subscribe.boxed()), (2, suspend.boxed())]).collect(),
    )
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    settings.topology().validate()?;
    within("tasks", settings.tasks, 1..=u8::MAX)?;
    within("queue_depth", settings.queue_depth, 1..=u8::MAX)?;
    within("flush_batches", settings.flush_batches, 0..=5)?;
    within("write_ms", settings.write_ms, 0..=60)?;
    operations.iter().try_for_each(|op| match op {
        Op::Source(op) => op.validate(),
        Op::Subscribe { consumer, .. } | Op::SuspendOrResume { consumer } => {
            within("a consumer's number", *consumer, 1..=CONSUMERS)
        }
    })
}

pub fn subjects(op: &Op) -> Vec<String> {
    match op {
        Op::Source(op) => vec![op.subject()],
        Op::Subscribe { table, .. } => vec![format!("table t{table}")],
        Op::SuspendOrResume { .. } => Vec::new(),
    }
}
