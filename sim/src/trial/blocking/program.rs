//! The user's side of a blocking trial: a setup, a workload and a check.

use std::fmt::Debug;

use super::history::{History, Ops};
use crate::disk::{ChangeId, Disk, Mount};
use crate::plan::{Fault, StepId};
use crate::trial::processes::{Broken, RECOVERABLE, Recording};
use crate::world::RunOptions;
use crate::world::run::{Panic, catching};
use crate::{Invariant, Violation};

/// What a workload or a check returns. An error that is a [`Violation`] keeps its invariant.
pub type Verdict = Result<(), Box<dyn std::error::Error + Send + Sync>>;

const WORKS: Invariant = Invariant::new("works", "The workload succeeds while nothing fails");

type Setup<'a> = Box<dyn Fn(&Mount) -> Verdict + 'a>;
type Workload<'a, Op> = Box<dyn Fn(&Mount, &mut Ops<'_, Op>) -> Verdict + 'a>;
type Check<'a, Op> = Box<dyn Fn(&Mount, &History<Op>) -> Verdict + 'a>;

pub(crate) struct Program<'a, Op> {
    pub(crate) name: String,
    pub(crate) setup: Setup<'a>,
    pub(crate) workload: Workload<'a, Op>,
    pub(crate) check: Check<'a, Op>,
    /// The file of the test. A panic there is the check's own verdict, and not the engine's.
    pub(crate) test_file: &'static str,
}

impl<Op: Debug> Program<'_, Op> {
    /// Runs the setup and then the workload, on an empty disk.
    pub(super) fn work(
        &self,
        disk: Disk,
        ops: &[(StepId, Op)],
        failure: Option<&Fault>,
        spared: impl Iterator<Item = ChangeId>,
        options: &RunOptions,
    ) -> Recording {
        if let Some(broken) = self.judge(WORKS, || (self.setup)(&disk.mount())) {
            return Recording::unrecorded(Some(broken));
        }
        disk.kill_process();
        disk.sync_everything();
        disk.spare(spared);
        Recording::of(disk, failure.cloned(), options, |mount, recorder| {
            let workload = || (self.workload)(mount, &mut Ops { rest: ops.iter(), recorder });
            // An error is the right answer to a failed call.
            self.judge(WORKS, workload)
                .filter(|broken| failure.is_none() || broken.violation.invariant != WORKS)
        })
    }

    pub(super) fn check(&self, mount: &Mount, history: &History<Op>) -> Option<Broken> {
        self.judge(RECOVERABLE, || (self.check)(mount, history))
    }

    fn judge(&self, invariant: Invariant, body: impl FnOnce() -> Verdict) -> Option<Broken> {
        match catching(body) {
            Ok(verdict) => verdict.err().map(|error| match error.downcast::<Violation>() {
                Ok(violation) => (*violation).into(),
                Err(error) => invariant.broken(error.to_string()).into(),
            }),
            Err(Panic { text, origin }) => {
                let is_own = text.starts_with(&format!("panicked at {}:", self.test_file));
                let is_verdict = is_own && invariant == RECOVERABLE;
                let invariant = if is_verdict { invariant } else { Invariant::NO_PANIC };
                Some(Broken { violation: invariant.broken(text), origin })
            }
        }
    }
}
