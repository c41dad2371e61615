//! What one process did, and its disk wherever it could crash.

use crashlab_disk::{Change, ChangeId, LazyDisk};

use crate::Violation;
use crate::plan::StepId;
use crate::record::{Origin, Payload};

/// What has become of a workload's operations so far.
#[derive(Clone, Debug, Default, Hash)]
pub struct OpsState {
    /// How many operations have started.
    pub started: usize,
    /// The operations that have started and have not succeeded.
    pub unknown: Vec<StepId>,
    /// How many bytes a recorded program has printed.
    pub printed: usize,
}

/// The state of a process just before a call, or after its last.
pub struct Snapshot {
    pub call: u32,
    /// The operation that starts next, if it does so before the call.
    pub before: Option<StepId>,
    /// How many entries had been made.
    pub entries: usize,
    pub disk: LazyDisk,
    pub ops_state: OpsState,
}

/// An event, before it has its place in the record of a whole run.
pub struct Entry {
    /// The number of the disk call that it stands for, or else of the next disk call.
    pub call: u32,
    pub origin: Origin,
    pub payload: Payload,
    /// For a recorded program, the change that the call made.
    pub change: Option<ChangeId>,
}

/// A violation, with the stack if it was a panic.
#[derive(Clone)]
pub struct Broken {
    pub violation: Violation,
    pub origin: Origin,
}

impl From<Violation> for Broken {
    fn from(violation: Violation) -> Self {
        Self { violation, origin: Origin::Unknown }
    }
}

#[derive(Default)]
pub struct Recording {
    pub calls: u32,
    pub entries: Vec<Entry>,
    /// There is one for each stretch of calls over which neither the disk nor the operations changed.
    pub snapshots: Vec<Snapshot>,
    /// What a failed sync did to a file's writes.
    pub dropped: Vec<Change>,
    pub broken: Option<Broken>,
    pub ops_state: OpsState,
    /// Whether the latest snapshot still holds.
    pub is_current: bool,
}

impl Recording {
    /// A process of which only the verdict is known.
    pub fn unrecorded(broken: Option<Broken>) -> Self {
        Self { broken, ..Self::default() }
    }
}
