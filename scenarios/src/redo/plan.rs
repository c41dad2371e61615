//! The settings and operations of the `redo` scenario, and how they are drawn.

use std::fmt;
use std::time::Duration;

use crashlab_core::redo::RedoOptions;
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::source::{Change, TABLES, validate_table};
use crate::swarm::{self, one_of, patience};

/// The largest event that the source can make fits in this.
const LOG_SIZE_MIN: u64 = 1_400;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Settings {
    pub(super) external: bool,
    max_log_size: u64,
    flush_interval_ms: u8,
    buffer_size: u32,
    queue_depth: u16,
    retries: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            external: true,
            max_log_size: 1 << 20,
            flush_interval_ms: 5,
            buffer_size: 1 << 17,
            queue_depth: 64,
            retries: 0,
        }
    }
}

impl Settings {
    pub(super) fn options(&self) -> RedoOptions {
        let mut options = RedoOptions::default();
        options.max_log_size = self.max_log_size;
        options.flush_interval = Duration::from_millis(self.flush_interval_ms.into());
        options.buffer_size = self.buffer_size as usize;
        options.queue_depth = self.queue_depth.into();
        options.patience = patience(self.retries);
        options
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) enum Op {
    Source(Change),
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
            Self::Source(change) => change.fmt(f),
            Self::Checkpoint { behind } => {
                write!(f, "the checkpoint advances to {behind} short of the resolved ts")
            }
            Self::Rewind { table } => write!(f, "table {table} starts again from the checkpoint"),
            Self::Restart => f.write_str("restart cleanly"),
            Self::Await => f.write_str("wait for the resolved ts"),
        }
    }
}

pub(super) fn settings() -> impl Strategy<Value = Settings> {
    let sizes =
        (one_of(&[LOG_SIZE_MIN, 4_000, 20_000]), one_of(&[0, 600, 1 << 17]), one_of(&[1, 4, 64]));
    (any::<bool>(), sizes, one_of(&[0, 2, 10]), one_of(&[0, 1, 4])).prop_map(
        |(external, (max_log_size, buffer_size, queue_depth), flush_interval_ms, retries)| {
            Settings {
                external,
                max_log_size,
                flush_interval_ms,
                buffer_size,
                queue_depth,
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
        let others = [
            (8, one_of(&[0, 1, 2, 6]).prop_map(|behind| Op::Checkpoint { behind }).boxed()),
            (6, Just(Op::Await).boxed()),
            (2, (1..=tables).prop_map(|table| Op::Rewind { table }).boxed()),
            (1, Just(Op::Restart).boxed()),
        ];
        swarm::operations(changes.chain(others).collect())
    })
}

pub(super) fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    if !(LOG_SIZE_MIN..=1 << 30).contains(&settings.max_log_size) || settings.queue_depth == 0 {
        return Err(format!(
            "max_log_size must be from {LOG_SIZE_MIN} to 1 GiB, and queue_depth at least 1"
        ));
    }
    operations.iter().try_for_each(|op| match op {
        Op::Source(change) => change.validate(),
        Op::Rewind { table } => validate_table(*table),
        _ => Ok(()),
    })
}
