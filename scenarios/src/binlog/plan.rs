//! The settings and operations of the `binlog` scenario, and how they are drawn.

use std::fmt;

use crashlab_core::binlog::{Mode, ReaderOptions};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::shards::{DATA_NODES_MAX, Shape, SourceOp, reader_options};
use crate::storage::Kind;
use crate::swarm::{self, one_of};

pub(super) const CONSUMERS: u8 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    data_nodes: u8,
    tables: u8,
    spread: bool,
    early_ack: bool,
    tiny_log: bool,
    slot_ttl_s: u16,
    parallel: bool,
    /// The tasks of a parallel reader, or the workers of a coordinated one.
    tasks: u8,
    /// Reads only `v` and `id`, in that order, and no before images.
    pub(super) selective: bool,
    redistribution: bool,
    batch_records: u16,
    queue_depth: u8,
    /// A consumer resumes from the positions that it has stored, and not from its slot's.
    pub(super) specified: bool,
    /// A consumer makes its batches durable this many at a time, which takes `write_ms`.
    pub(super) flush_batches: u8,
    pub(super) write_ms: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            data_nodes: 2,
            tables: 1,
            spread: false,
            early_ack: false,
            tiny_log: false,
            slot_ttl_s: 3_600,
            parallel: false,
            tasks: 3,
            selective: false,
            redistribution: true,
            batch_records: 5_000,
            queue_depth: 16,
            specified: false,
            flush_batches: 1,
            write_ms: 5,
        }
    }
}

impl Settings {
    pub(super) fn shape(&self) -> Shape {
        let Self { data_nodes, tables, spread, early_ack, tiny_log, slot_ttl_s, .. } = *self;
        Shape { data_nodes, tables, spread, provider: Kind::Local, early_ack, tiny_log, slot_ttl_s }
    }

    pub(super) fn reader(&self) -> ReaderOptions {
        let mut options = reader_options(self.batch_records);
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
pub(crate) enum Op {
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
            Self::Source(op) => op.fmt(f),
            Self::Subscribe { consumer, table, from_floor } => {
                let from = if *from_floor { "its oldest record" } else { "now" };
                write!(f, "consumer-{consumer} follows table t{table} from {from}")
            }
            Self::SuspendOrResume { consumer } => write!(f, "consumer-{consumer} stops or goes on"),
        }
    }
}

pub(super) fn settings() -> impl Strategy<Value = Settings> {
    let source = (1..=DATA_NODES_MAX, 1..=2_u8, any::<[bool; 3]>(), one_of(&[3, 3_600, 3_600]));
    let reader = (any::<[bool; 3]>(), 1..=4_u8, 0..4, one_of(&[1, 3, 5_000]), one_of(&[1, 16]));
    (source, reader, one_of(&[1, 2, 5]), one_of(&[0, 5, 60])).prop_map(
        |(source, reader, flush_batches, write_ms)| {
            let (data_nodes, tables, [spread, early_ack, tiny_log], slot_ttl_s) = source;
            let (
                [parallel, selective, specified],
                tasks,
                redistribution,
                batch_records,
                queue_depth,
            ) = reader;
            Settings {
                data_nodes,
                tables,
                spread,
                early_ack,
                tiny_log,
                slot_ttl_s,
                parallel,
                tasks,
                selective,
                redistribution: redistribution > 0,
                batch_records,
                queue_depth,
                specified,
                flush_batches,
                write_ms,
            }
        },
    )
}

pub(super) fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let source = SourceOp::kinds(settings.tables).into_iter();
    let source = source.map(|(weight, kind)| (weight, kind.prop_map(Op::Source).boxed()));
    let subscribe = (1..=CONSUMERS, 1..=settings.tables, any::<bool>())
        .prop_map(|(consumer, table, from_floor)| Op::Subscribe { consumer, table, from_floor });
    let suspend = (1..=CONSUMERS).prop_map(|consumer| Op::SuspendOrResume { consumer });
    swarm::operations_up_to(
        &[10, 30, 30, 80],
        source.chain([(2, subscribe.boxed()), (2, suspend.boxed())]).collect(),
    )
}

pub(super) fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    settings.shape().validate()?;
    if settings.tasks == 0
        || settings.queue_depth == 0
        || settings.flush_batches > 5
        || settings.write_ms > 60
    {
        return Err("tasks and queue_depth must be at least 1, flush_batches at most 5, and write_ms at most 60".to_owned());
    }
    operations.iter().try_for_each(|op| match op {
        Op::Source(op) => op.validate(),
        Op::Subscribe { consumer, .. } | Op::SuspendOrResume { consumer } => (1..=CONSUMERS)
            .contains(consumer)
            .then_some(())
            .ok_or(format!("consumers are numbered from 1 to {CONSUMERS}")),
    })
}
