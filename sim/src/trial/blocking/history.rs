//! The operations that a workload performs, and what had become of them at a crash.

use std::fmt::{self, Debug};
use std::sync::Arc;

use super::Verdict;
use super::recorder::Recorder;
use crate::plan::StepId;
use crate::trial::processes::OpsState;
use crate::world::record::Operation;

/// The operations that the workload has yet to perform.
pub struct Ops<'a, Op> {
    pub(super) rest: std::slice::Iter<'a, (StepId, Op)>,
    pub(super) recorder: &'a Recorder,
}

impl<Op: Debug> Debug for Ops<'_, Op> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.rest.clone().map(|(_, op)| op)).finish()
    }
}

impl<Op: Debug> Ops<'_, Op> {
    /// Passes each operation to `perform`. One that returns `Ok` is acknowledged from then on.
    ///
    /// It stops at an error, which leaves that operation's outcome unknown. Call it again to go on
    /// with the next.
    pub fn perform(&mut self, mut perform: impl FnMut(&Op) -> Verdict) -> Verdict {
        for (step, op) in &mut self.rest {
            let operation =
                Operation { step: *step, op: Arc::new(describe(op)), subjects: Vec::new() };
            let operation = Arc::new(operation);
            self.recorder.begin(&operation);
            let result = perform(op);
            self.recorder.end(operation, result.is_ok());
            result?;
        }
        Ok(())
    }
}

fn describe(op: &impl Debug) -> String {
    const SHOWN: usize = 200;
    let text = format!("{op:?}");
    text.char_indices().nth(SHOWN).map(|(cut, _)| format!("{}…", &text[..cut])).unwrap_or(text)
}

/// What the workload had been told when it crashed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct History<Op> {
    /// The operations that had succeeded, in order. They must have survived.
    pub acknowledged: Vec<Op>,
    /// Those that were running or had failed, in order. Each may have taken effect or not.
    pub unknown: Vec<Op>,
}

impl OpsState {
    pub(super) fn history<Op: Clone>(&self, ops: &[(StepId, Op)]) -> History<Op> {
        let select = |unknown: bool| {
            let started = ops.iter().take(self.started);
            let chosen = started.filter(|(step, _)| self.unknown.contains(step) == unknown);
            chosen.map(|(_, op)| op.clone()).collect()
        };
        History { acknowledged: select(false), unknown: select(true) }
    }
}
