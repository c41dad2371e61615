//! The user's side of a blocking trial: a setup, a workload and a check.

use crashlab_disk::{ChangeId, Disk, Mount};

use super::recorder::Recorder;
use crate::plan::{Fault, StepId};
use crate::run::{Panic, RunOptions, catching};
use crate::trial::processes::{Broken, OpsState, RECOVERABLE, Recording};
use crate::{Invariant, Violation};

/// What a workload or a check returns. An error that is a [`Violation`] keeps its invariant.
pub type Verdict = Result<(), Box<dyn std::error::Error + Send + Sync>>;

const WORKS: Invariant = Invariant::new("works", "The workload succeeds while nothing fails");

/// The user's functions. Operations are named by their steps, so that only the implementation of this
/// trait is compiled for each type of operation.
pub(crate) trait Code {
    fn setup(&self, mount: &Mount) -> Verdict;
    fn workload(&self, mount: &Mount, steps: &[StepId], recorder: &Recorder) -> Verdict;
    fn check(&self, mount: &Mount, acknowledged: &[StepId], unknown: &[StepId]) -> Verdict;
}

pub(crate) struct Program<'a> {
    pub(crate) name: &'a str,
    pub(crate) code: Box<dyn Code + 'a>,
    /// The file of the test. A panic there is the check's own verdict, and not the engine's.
    pub(crate) test_file: &'static str,
}

impl Program<'_> {
    /// Runs the setup and then the workload, on an empty disk.
    pub(super) fn work(
        &self,
        disk: Disk,
        steps: &[StepId],
        failure: Option<&Fault>,
        spared: impl Iterator<Item = ChangeId>,
        options: &RunOptions,
    ) -> Recording {
        if let Some(broken) = self.judge(WORKS, || self.code.setup(&disk.mount())) {
            return Recording::unrecorded(Some(broken));
        }
        disk.kill_process();
        disk.sync_everything();
        disk.spare(spared);
        Recording::of(disk, failure.cloned(), options, |mount, recorder| {
            let workload = || self.code.workload(mount, steps, recorder);
            // An error is the right answer to a failed call.
            self.judge(WORKS, workload)
                .filter(|broken| failure.is_none() || broken.violation.invariant != WORKS)
        })
    }

    pub(super) fn check(
        &self,
        mount: &Mount,
        steps: &[StepId],
        state: &OpsState,
    ) -> Option<Broken> {
        let started = steps.iter().take(state.started);
        let (unknown, acknowledged): (Vec<_>, Vec<_>) =
            started.partition(|step| state.unknown.contains(step));
        self.judge(RECOVERABLE, || self.code.check(mount, &acknowledged, &unknown))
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
