//! What a recorded process did to its folder and printed, in order.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use crashlab_disk::{Call, DiskOp, FileId};
use crashlab_harness::record::Caller;

/// The most calls in a trace, and the most bytes that they write and print.
pub(crate) const CALLS_MAX: usize = 100_000;
pub(crate) const BYTES_MAX: usize = 512 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ProcessId(pub(super) i32);

pub(super) struct Step {
    pub(super) process: ProcessId,
    /// The file that it has changed, with the time that the kernel then gave that.
    pub(super) modified: Option<(FileId, SystemTime)>,
    pub(super) caller: Arc<Caller>,
    pub(super) kind: StepKind,
}

pub(super) enum StepKind {
    Call {
        call: Call,
        op: DiskOp,
        manner: Manner,
    },
    /// It has now printed this many bytes in all.
    Printed(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Plain,
    /// It was found in a shared mapping together with the step before it. Nobody knows which of the
    /// two came first, so no crash strikes between them.
    Unordered,
    /// The recorder made it fail.
    Failed,
}

#[derive(Default)]
pub(super) struct Trace {
    pub(super) steps: Vec<Step>,
    pub(super) printed: Vec<u8>,
    /// What the recorder has denied the program.
    pub(super) refusals: BTreeSet<&'static str>,
    /// The hash of each file's bytes whenever the program was done with them.
    pub(super) complete_versions: BTreeSet<(PathBuf, u64)>,
    /// If what is printed comes through a pipe from a process that changes the folder, that process and the one that prints.
    pub(super) relay: Option<(Arc<str>, Arc<str>)>,
}

impl Trace {
    pub(super) fn calls(&self) -> impl DoubleEndedIterator<Item = &Call> {
        self.steps.iter().filter_map(|step| match &step.kind {
            StepKind::Call { call, .. } => Some(call),
            StepKind::Printed(_) => None,
        })
    }

    /// Whether `is_in` holds for something that it has written or printed.
    pub(super) fn holds(&self, is_in: impl Fn(&[u8]) -> bool) -> bool {
        is_in(&self.printed)
            || self.steps.iter().any(|step| match &step.kind {
                StepKind::Call { op: DiskOp::Write(.., data), .. } => is_in(data),
                StepKind::Call { op: DiskOp::Symlink { target, .. }, .. } => {
                    is_in(target.as_os_str().as_encoded_bytes())
                }
                _ => false,
            })
    }
}
