//! What a recorded process did to its folder and printed, in order.

use std::collections::BTreeSet;
use std::sync::Arc;

use crashlab_disk::{Call, DiskOp};
use crashlab_harness::record::Caller;

/// The most calls in a trace, and the most bytes that they write and print.
pub(crate) const CALLS_MAX: usize = 100_000;
pub(crate) const BYTES_MAX: usize = 512 << 20;

pub(super) struct Step {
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
}

impl Trace {
    pub(super) fn calls(&self) -> impl DoubleEndedIterator<Item = &Call> {
        self.steps.iter().filter_map(|step| match &step.kind {
            StepKind::Call { call, .. } => Some(call),
            StepKind::Printed(_) => None,
        })
    }

    /// Whether it printed something, but only once it had made all its changes.
    pub(super) fn prints_only_at_the_end(&self) -> bool {
        let mut after_first_print =
            self.steps.iter().skip_while(|step| !matches!(step.kind, StepKind::Printed(_)));
        !self.printed.is_empty()
            && !after_first_print.any(
                |step| matches!(&step.kind, StepKind::Call { call, .. } if !call.action.is_sync()),
            )
    }
}
