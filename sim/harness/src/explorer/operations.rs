//! The operations that a workload performs, and what had become of them at a crash.

use std::fmt::{self, Debug};

use crashlab_disk::Mount;

use super::Explorer;
use crate::plan::StepId;
use crate::trial::blocking::{Code, Recorder, Verdict};

/// The operations that the workload has yet to perform.
pub struct Ops<'a, Op> {
    rest: std::slice::Iter<'a, StepId>,
    operations: &'a [Op],
    recorder: &'a Recorder,
}

impl<Op: Debug> Debug for Ops<'_, Op> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.rest.clone().filter_map(|step| find(self.operations, *step)))
            .finish()
    }
}

impl<Op: Debug> Ops<'_, Op> {
    /// Passes each operation to `perform`. One that returns `Ok` is acknowledged from then on.
    ///
    /// This method stops at an error, which leaves that operation's outcome unknown. Call it again to go on
    /// with the next.
    pub fn perform(&mut self, mut perform: impl FnMut(&Op) -> Verdict) -> Verdict {
        for step in &mut self.rest {
            if let Some(op) = find(self.operations, *step) {
                self.recorder.perform(*step, op, &mut || perform(op))?;
            }
        }
        Ok(())
    }
}

/// Steps count from 1. An edited case may name one that the workload lacks.
fn find<Op>(operations: &[Op], step: StepId) -> Option<&Op> {
    operations.get((step.0 as usize).checked_sub(1)?)
}

/// What the workload had been told when it crashed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct History<Op> {
    /// The operations that had succeeded, in order. They must have survived.
    pub acknowledged: Vec<Op>,
    /// The operations that were running or had failed, in order. Each may have taken effect or not.
    pub unknown: Vec<Op>,
}

/// An explorer's functions, with the operations of one workload.
pub(super) struct Bound<'a, Op> {
    pub(super) explorer: &'a Explorer<'a, Op>,
    pub(super) operations: Vec<Op>,
}

impl<Op: Clone> Code for Bound<'_, Op> {
    fn setup(&self, mount: &Mount) -> Verdict {
        (self.explorer.setup)(mount)
    }

    fn workload(&self, mount: &Mount, steps: &[StepId], recorder: &Recorder) -> Verdict {
        let mut ops = Ops { rest: steps.iter(), operations: &self.operations, recorder };
        (self.explorer.workload)(mount, &mut ops)
    }

    fn check(&self, mount: &Mount, acknowledged: &[StepId], unknown: &[StepId]) -> Verdict {
        let select = |steps: &[StepId]| {
            steps.iter().filter_map(|step| find(&self.operations, *step)).cloned().collect()
        };
        let history = History { acknowledged: select(acknowledged), unknown: select(unknown) };
        (self.explorer.check)(mount, &history)
    }
}
