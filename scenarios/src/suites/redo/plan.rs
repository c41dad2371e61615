//! The scenario's settings and operations, and how they are drawn.

use proptest::prelude::*;

use crate::fixtures::{millis, repick, retry_policy};
use crate::models::{MockOp, TABLES, validate_table, within};
use crate::prelude::*;
use crate::suites::swarm::{self, one_in, one_of};

/// The largest event that the source can make fits in this.
const LOG_SIZE_MIN: u64 = 1_400;
const LOG_SIZES: &[u64] = &[LOG_SIZE_MIN, 4_000, 20_000];
const BUFFER_SIZES: &[u32] = &[0, 600, 1 << 17];

settings! {
    external: bool = true => any::<bool>(),
    /// The logs have their default options, and not those below.
    shipped: bool = false => swarm::shipped(),
    max_log_size: u64 = 1 << 20 => one_of(LOG_SIZES),
    flush_interval_ms: u8 = 5 => one_of(&[0, 2, 10]),
    buffer_size: u32 = 1 << 17 => one_of(BUFFER_SIZES),
    queue_depth: u16 = 64 => one_of(&[1, 4, 64]),
    retries: u8 = 0 => one_of(&[0, 1, 4]),
    store_deadline_s: u16 = 1 => swarm::store_deadline_s(),
    store_latency_ms: u8 = 0 => swarm::store_latency_ms(),
    /// Each process picks the two sizes anew.
    reconfigure: bool = false => one_in(4),
}

impl Settings {
    pub fn options(&self) -> RedoOptions {
        let mut options = RedoOptions::default();
        if !self.shipped {
            (options.max_log_size, options.flush_interval) =
                (self.max_log_size, millis(self.flush_interval_ms));
            (options.buffer_size, options.queue_depth) =
                (self.buffer_size as usize, self.queue_depth.into());
            options.retry_policy = retry_policy(self.retries, self.store_deadline_s);
        }
        options
    }

    /// The options of a process that has just started.
    pub fn options_on(&self, env: &SimEnv) -> RedoOptions {
        if !self.reconfigure {
            return self.options();
        }
        let (max_log_size, buffer_size) = (repick(env, LOG_SIZES), repick(env, BUFFER_SIZES));
        Self { max_log_size, buffer_size, ..self.clone() }.options()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Op {
    Source(MockOp),
    /// The downstream catches up, to this many commits short of the published resolved ts.
    Checkpoint {
        behind: u8,
    },
    /// The table starts again from the checkpoint, as after a move.
    Rewind {
        table: u8,
    },
    /// Closes the logs and starts the process again.
    Restart,
    /// Waits until everything committed has been published.
    Await,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(change) => write!(f, "{change}"),
            Self::Checkpoint { behind } => {
                write!(f, "the checkpoint advances to {behind} short of the resolved ts")
            }
            Self::Rewind { table } => write!(f, "table {table} starts again from the checkpoint"),
            Self::Restart => f.write_str("restart cleanly"),
            Self::Await => f.write_str("wait for the resolved ts"),
        }
    }
}

pub fn operations(_: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    (1..=TABLES).prop_flat_map(|tables| {
        let changes = swarm::wrapped(MockOp::kinds(tables), Op::Source);
        let others = [
            (8, one_of(&[0, 1, 2, 6]).prop_map(|behind| Op::Checkpoint { behind }).boxed()),
            (6, Just(Op::Await).boxed()),
            (2, (1..=tables).prop_map(|table| Op::Rewind { table }).boxed()),
            (1, Just(Op::Restart).boxed()),
        ];
        swarm::operations(changes.chain(others).collect())
    })
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    within("max_log_size", settings.max_log_size, LOG_SIZE_MIN..=1 << 30)?;
    within("queue_depth", settings.queue_depth, 1..=u16::MAX)?;
    within("store_deadline_s", settings.store_deadline_s, 1..=600)?;
    within("store_latency_ms", settings.store_latency_ms, 0..=100)?;
    operations.iter().try_for_each(|op| match op {
        Op::Source(change) => change.validate(),
        Op::Rewind { table } => validate_table(*table),
        _ => Ok(()),
    })
}

pub fn subjects(op: &Op) -> Vec<String> {
    match op {
        Op::Source(op) => op.subjects(),
        Op::Rewind { table } => vec![format!("table {table}")],
        _ => Vec::new(),
    }
}
