//! Blocking code as a trial. It needs no executor and no compiler flag.
//!
//! The workload runs once for all plans that differ only in their crashes, and each crash starts from
//! a copy of the disk that was taken then.

mod history;
mod program;
mod recorder;
mod watchdog;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::rc::Rc;

use serde_json::Value;

pub use history::{History, Ops};
pub(crate) use program::Program;
pub use program::Verdict;

pub(crate) use watchdog::Watchdog;

use super::processes::{self, Broken, OpsState, Recording, Timeline};
use super::{Effort, Trial, TrialId};
use crate::disk::Disk;
use crate::plan::{Plan, PlanText, StepId};
use crate::random::hash_of;
use crate::world::{Outcome, RunOptions};
use crate::{Error, Violation};

/// The most operations, and the most crash points, of one workload. Each point holds a copy of the
/// disk's maps.
pub(crate) const POINTS_MAX: usize = 10_000;

pub(crate) struct BlockingTrial<'a, Op> {
    program: &'a Program<'a, Op>,
    operations: Vec<Op>,
    effort: Effort,
    watchdog: &'a Watchdog,
    cache: RefCell<Cache>,
}

/// A recording under a hash of what decided it.
type Keyed = (u64, Rc<Recording>);

#[derive(Default)]
struct Cache {
    latest_workload: Option<Keyed>,
    latest_recovery: Option<Keyed>,
    /// The recordings of the workload that have led to a failure, which another run might not repeat.
    failed_workloads: Vec<Keyed>,
    /// The check's verdict on each image and history, by their hash. A failure stands even if the
    /// check passes the next time.
    verdicts: BTreeMap<u64, Option<Violation>>,
}

/// Gives the recording in `slot` if it has this key, and otherwise makes one and keeps it there.
fn cached(slot: &mut Option<Keyed>, key: u64, record: impl FnOnce() -> Recording) -> Keyed {
    slot.take_if(|(known, _)| *known != key);
    slot.get_or_insert_with(|| (key, Rc::new(record()))).clone()
}

impl<'a, Op: Clone + Debug> BlockingTrial<'a, Op> {
    pub(crate) fn new(
        program: &'a Program<'a, Op>,
        operations: Vec<Op>,
        effort: Effort,
        watchdog: &'a Watchdog,
    ) -> Self {
        Self { program, operations, effort, watchdog, cache: RefCell::default() }
    }

    /// Refuses a program that is too long, or that could not fail.
    pub(crate) fn refuse_if_untestable(&self, plan: &Plan) -> Result<(), Error> {
        let _watched = self.watchdog.watch(plan);
        let workload = self.workload(plan, &RunOptions::default()).1;
        let is_blind = |disk: Disk| {
            let check = self.recover(plan, disk, &workload.ops_state, &RunOptions::default());
            check.calls == 0 && check.broken.is_none()
        };
        let flaw = match workload.snapshots.last().filter(|_| workload.broken.is_none()) {
            _ if workload.snapshots.len().max(plan.steps()) > POINTS_MAX => &format!(
                "the workload has more than {POINTS_MAX} operations or crash points; make it shorter"
            ),
            Some(_) if workload.calls == 0 => {
                "the workload made no call to the disk that it was given"
            }
            Some(_) if workload.ops_state.started == 0 && plan.steps() > 0 => {
                "the workload performed none of its operations"
            }
            Some(end) if is_blind(end.disk.get()) => {
                "the check made no call to the disk that it was given"
            }
            _ => return Ok(()),
        };
        Err(Error::Usage(flaw.to_owned()))
    }

    /// How many disk calls the plan's workload makes.
    pub(crate) fn calls(&self, plan: &Plan) -> u64 {
        self.workload(plan, &RunOptions::default()).1.calls.into()
    }

    fn operations(&self, plan: &Plan) -> Vec<(StepId, Op)> {
        let op = |id: StepId| self.operations.get((id.0 as usize).checked_sub(1)?);
        plan.operations.iter().filter_map(|step| Some((step.id, op(step.id)?.clone()))).collect()
    }

    /// The recording of the plan's workload, with its key in the cache.
    fn workload(&self, plan: &Plan, options: &RunOptions) -> Keyed {
        let failure = plan.faults.iter().find(|fault| !fault.kind.is_crash());
        // What a failed sync drops is settled in the workload, before any crash.
        let spared = options.spared.iter().filter(|_| failure.is_some()).map(|(_, change)| *change);
        let ids: Vec<StepId> = plan.operations.iter().map(|step| step.id).collect();
        let key = hash_of((ids, failure, spared.clone().collect::<Vec<_>>()));
        let work = || {
            let disk = Disk::new(plan.world.profile);
            disk.tear_sectors(processes::tears_sectors(plan));
            self.program.work(disk, &self.operations(plan), failure, spared, options)
        };
        let cache = &mut *self.cache.borrow_mut();
        match cache.failed_workloads.iter().find(|(known, _)| *known == key) {
            _ if options.afresh => (key, Rc::new(work())),
            Some(failed) => failed.clone(),
            None => cached(&mut cache.latest_workload, key, work),
        }
    }

    fn recover(
        &self,
        plan: &Plan,
        image: Disk,
        ops_state: &OpsState,
        options: &RunOptions,
    ) -> Recording {
        let history = ops_state.history(&self.operations(plan));
        Recording::of(image, None, options, |mount, _| self.program.check(mount, &history))
    }

    /// Runs the plan's processes one after another, each on what the crash of the last has left.
    fn run_processes(&self, plan: &Plan, options: &RunOptions) -> Result<Timeline, Error> {
        self.validate(plan)?;
        let _watched = self.watchdog.watch(plan);
        let workload = self.workload(plan, options);
        let (mut timeline, mut process) = (Timeline::new(plan, options), workload.1.clone());
        let cache = &mut *self.cache.borrow_mut();
        // The history is the workload's at the first crash, however often recovery crashes after that.
        let (mut first_crash, mut state) = (None, None);
        let mut crashes = plan.faults.iter().filter(|fault| fault.kind.is_crash()).peekable();
        while let Some(crash) = crashes.next() {
            let Some((image, reached)) = timeline.crash(&process, crash) else { break };
            let ops = &*first_crash.get_or_insert(reached);
            let hash = *state.insert(state_hash(plan, &image, ops));
            if crashes.peek().is_none() && !options.survey && !options.record && !options.afresh {
                // Nobody will look at the last check's calls, so only its verdict matters.
                timeline.outcome.reused = cache.verdicts.contains_key(&hash);
                let check = || {
                    self.program
                        .check(&image.mount(), &ops.history(&self.operations(plan)))
                        .map(|broken| broken.violation)
                };
                let verdict = cache.verdicts.entry(hash).or_insert_with(check);
                process = Rc::new(Recording::unrecorded(verdict.clone().map(Broken::from)));
            } else if options.spared.is_empty() && !options.afresh {
                let (key, recover) = (hash_of((workload.0, hash, crash)), || {
                    self.recover(plan, image, ops, options)
                });
                process = cached(&mut cache.latest_recovery, key, recover).1;
            } else {
                process = Rc::new(self.recover(plan, image, ops, options));
            }
        }
        let mut violation = process.broken.clone().map(|broken| broken.violation);
        if let Some(hash) = state.filter(|_| !options.afresh) {
            let known = cache.verdicts.entry(hash).or_default();
            *known = violation.or(known.take());
            violation = known.clone();
        }
        if violation.is_some() && cache.failed_workloads.iter().all(|(key, _)| *key != workload.0) {
            cache.failed_workloads.push(workload);
        }
        timeline.finish(&process, violation);
        Ok(timeline)
    }
}

/// A hash of all that the check is given: the image, and the history.
fn state_hash(plan: &Plan, image: &Disk, ops: &OpsState) -> u64 {
    let started: Vec<StepId> = plan.ids().take(ops.started).collect();
    hash_of((image.fingerprint(), started, &ops.unknown))
}

impl<Op: Clone + Debug> Trial for BlockingTrial<'_, Op> {
    fn id(&self) -> TrialId {
        TrialId::Explorer(self.program.name.clone())
    }

    fn validate(&self, plan: &Plan) -> Result<(), Error> {
        processes::validate(plan)
    }

    fn run(&self, plan: &Plan, options: RunOptions) -> Result<Outcome, Error> {
        Ok(self.run_processes(plan, &options)?.outcome)
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        let steps =
            self.run_processes(plan, &RunOptions { record: true, ..RunOptions::default() })?.steps;
        Ok(PlanText { settings: processes::settings_text(plan), steps })
    }

    fn default_settings(&self) -> Value {
        Value::Null
    }

    fn is_scheduled(&self) -> bool {
        false
    }

    fn effort(&self) -> Effort {
        self.effort
    }

    fn source_file(&self) -> &'static str {
        self.program.test_file
    }
}
