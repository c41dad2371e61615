//! What one process did, and its disk wherever it could crash.

use crate::Violation;
use crate::disk::{Change, ChangeId, LazyDisk};
use crate::plan::StepId;
use crate::world::record::{Origin, Payload};

/// What has become of a workload's operations so far.
#[derive(Clone, Debug, Default, Hash)]
pub(in crate::trial) struct OpsState {
    /// How many operations have started.
    pub(in crate::trial) started: usize,
    /// Those that have started and have not succeeded.
    pub(in crate::trial) unknown: Vec<StepId>,
    /// How many bytes a recorded program has printed.
    pub(in crate::trial) printed: usize,
}

/// The state of a process just before a call, or after its last.
pub(in crate::trial) struct Snapshot {
    pub(in crate::trial) call: u32,
    /// The operation that starts next, if it does so before the call.
    pub(in crate::trial) before: Option<StepId>,
    /// How many entries had been made.
    pub(in crate::trial) entries: usize,
    pub(in crate::trial) disk: LazyDisk,
    pub(in crate::trial) ops_state: OpsState,
}

/// An event, before it has its place in the record of a whole run.
pub(in crate::trial) struct Entry {
    /// The number of the disk call that it stands for, or else of the next disk call.
    pub(in crate::trial) call: u32,
    pub(in crate::trial) origin: Origin,
    pub(in crate::trial) payload: Payload,
    /// For a recorded program, the change that the call made.
    pub(in crate::trial) change: Option<ChangeId>,
}

/// A violation, with the stack if it was a panic.
#[derive(Clone)]
pub(in crate::trial) struct Broken {
    pub(in crate::trial) violation: Violation,
    pub(in crate::trial) origin: Origin,
}

impl From<Violation> for Broken {
    fn from(violation: Violation) -> Self {
        Self { violation, origin: Origin::Unknown }
    }
}

#[derive(Default)]
pub(in crate::trial) struct Recording {
    pub(in crate::trial) calls: u32,
    pub(in crate::trial) entries: Vec<Entry>,
    /// There is one for each stretch of calls over which neither the disk nor the operations changed.
    pub(in crate::trial) snapshots: Vec<Snapshot>,
    /// What a failed sync did to a file's writes.
    pub(in crate::trial) dropped: Vec<Change>,
    pub(in crate::trial) broken: Option<Broken>,
    pub(in crate::trial) ops_state: OpsState,
    /// Whether the latest snapshot still holds.
    pub(in crate::trial) is_current: bool,
}

impl Recording {
    /// A process of which only the verdict is known.
    pub(in crate::trial) fn unrecorded(broken: Option<Broken>) -> Self {
        Self { broken, ..Self::default() }
    }
}
