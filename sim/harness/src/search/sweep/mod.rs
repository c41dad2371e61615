//! Crashes one workload at every I/O boundary in turn.
//!
//! A sweep is a list of [jobs](jobs): one crash, a second crash inside the recovery from the first, or a
//! call that fails with a crash soon after it. [`faults`] says which crashes a job tries.

mod faults;
mod jobs;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Deadline;
use super::parallel::in_order;
use crate::Error;
use crate::plan::{Anchor, Fault, FaultKind, Plan, When};
use crate::run::{Outcome, RunOptions};
use crate::terminal::Progress;
use crate::trial::{Effort, Trial};
use jobs::{Done, Stop};

/// Hears of a plan that fails, and says whether the sweep should go on.
pub(crate) type OnFailure<'a> = &'a mut dyn FnMut(Plan) -> Result<ControlFlow<()>, Error>;

/// How much a sweep has tried.
#[derive(Clone, Debug, Default)]
pub(crate) struct Coverage {
    /// The crash points that have had at least their extreme images.
    pub(crate) crash_points: u64,
    /// The crash points at which every image has been tried.
    pub(crate) exhausted_points: u64,
    /// The power losses that were tried as the first crash.
    pub(crate) power_losses: u64,
    pub(crate) second_crashes: u64,
    /// The points inside recoveries, among which the second crashes were placed.
    pub(crate) recovery_points: u64,
    pub(crate) failed_calls: u64,
    /// The crashes that left a state which had not been checked before.
    pub(crate) checks: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Every job was done.
    Whole,
    /// Time ran out, the search was interrupted, or enough had been found.
    Stopped,
    /// The workload fails without any crash, so none was tried.
    FailsWithoutCrash,
}

impl Coverage {
    pub(crate) fn add(&mut self, other: &Self) {
        self.crash_points += other.crash_points;
        self.exhausted_points += other.exhausted_points;
        self.power_losses += other.power_losses;
        self.second_crashes += other.second_crashes;
        self.recovery_points += other.recovery_points;
        self.failed_calls += other.failed_calls;
        self.checks += other.checks;
    }
}

/// What is known of a workload from one run without faults. It holds no trial, so threads can share it.
pub(crate) struct Sweep {
    effort: Effort,
    /// The workload alone. It has no faults, and no oracle, since every crash is run for real.
    base: Plan,
    survey: Outcome,
    /// Whether the process of each lane may be killed.
    takes_kills: Vec<bool>,
    /// The calls that are made to fail, each in one of the ways in which it can.
    failures: Vec<Fault>,
}

impl Sweep {
    pub(crate) fn new(trial: &dyn Trial, plan: &Plan, effort: Effort) -> Result<Self, Error> {
        let mut base = Plan { faults: Vec::new(), ..plan.clone() };
        base.world.oracle_budget = 0;
        let options = RunOptions { survey: true, record: effort.fails_calls, ..Default::default() };
        let mut survey = trial.run(&base, options)?;
        let takes = |kind| {
            let strike =
                |node| Fault::new(base.next_id(), kind, node, Anchor::Start, When::Call(1));
            let lanes = survey.record.lanes.iter();
            Vec::from_iter(lanes.map(|node| trial.validate(&with(&base, strike(node))).is_ok()))
        };
        let takes_kills = takes(FaultKind::Kill);
        let takes_power_losses = takes(FaultKind::PowerLoss);
        survey.crash_points.retain(|point| takes_power_losses[point.lane.0]);
        let mut sweep = Self { effort, base, survey, takes_kills, failures: Vec::new() };
        if effort.fails_calls {
            sweep.failures = sweep.failed_calls();
        }
        Ok(sweep)
    }

    pub(crate) fn crash_points(&self) -> u64 {
        self.survey.crash_points.len() as u64
    }

    /// How many ways there are to make a call fail.
    pub(crate) fn ways_to_fail(&self) -> u64 {
        self.failures.len() as u64
    }

    /// Gives what was tried, and the first plan that fails. It runs on this thread, and shows no progress.
    pub(crate) fn first_failure(
        &self,
        trial: &dyn Trial,
    ) -> Result<(Coverage, Option<Plan>), Error> {
        let mut found = None;
        let keep = &mut |plan| {
            found = Some(plan);
            Ok(ControlFlow::Break(()))
        };
        let (coverage, _) =
            self.run(trial, NonZeroUsize::MIN, &Deadline::default(), &Progress::hidden(), keep)?;
        Ok((coverage, found))
    }

    /// Does the jobs until `deadline`, on several threads if the trial allows that. `on_failure` is called on
    /// this thread in the order of the jobs, so the result does not depend on `threads`.
    pub(crate) fn run(
        &self,
        trial: &dyn Trial,
        threads: NonZeroUsize,
        deadline: &Deadline,
        progress: &Progress,
        on_failure: OnFailure<'_>,
    ) -> Result<(Coverage, Ending), Error> {
        let jobs = &self.jobs();
        let mut total = Coverage::default();
        if self.survey.violation.is_some() {
            return on_failure(self.base.clone()).map(|_| (total, Ending::FailsWithoutCrash));
        }
        let count = jobs.len() as u64;
        progress.restart(count);
        let has_stopped = &AtomicBool::new(false);
        let mut take = |done: Done| -> Result<ControlFlow<()>, Error> {
            progress.advance(1);
            total.add(&done.coverage);
            if !self.effort.many_failures && !done.failing.is_empty() {
                // The other threads need not go on while the only failure is explained.
                has_stopped.store(true, Ordering::Relaxed);
            }
            for plan in done.failing {
                if on_failure(plan)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            match done.stop {
                Some(Stop::Error(error)) => Err(error),
                Some(_) => Ok(ControlFlow::Break(())),
                None => Ok(ControlFlow::Continue(())),
            }
        };
        let mut result = Ok(());
        let mut take_unless_stopped = |done| {
            if !has_stopped.load(Ordering::Relaxed) {
                let taken = take(done);
                has_stopped
                    .store(!matches!(taken, Ok(ControlFlow::Continue(()))), Ordering::Relaxed);
                result = taken.map(drop);
            }
        };
        let work = |trial: &dyn Trial, job: u64| {
            let is_wanted = !has_stopped.load(Ordering::Relaxed);
            is_wanted.then(|| self.do_job(&jobs[job as usize], trial, deadline))
        };
        match trial.shared().filter(|_| threads.get() > 1) {
            Some(trial) => {
                let worker = |job| work(trial, job).map(ControlFlow::Continue);
                in_order(count, std::iter::repeat_n(worker, threads.get()), take_unless_stopped);
            }
            None => (0..count).map_while(|job| work(trial, job)).for_each(&mut take_unless_stopped),
        }
        let ending =
            if has_stopped.load(Ordering::Relaxed) { Ending::Stopped } else { Ending::Whole };
        result.map(|()| (total, ending))
    }
}

fn with(plan: &Plan, fault: Fault) -> Plan {
    let mut plan = plan.clone();
    plan.faults.push(fault);
    plan
}
