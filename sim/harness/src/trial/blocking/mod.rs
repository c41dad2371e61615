//! Blocking code as a trial. It needs no executor and no compiler flag.
//!
//! The workload runs once for all plans that differ only in their crashes, and each crash starts from
//! a copy of the disk that was taken then.

mod program;
mod recorder;
mod watchdog;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use crashlab_disk::Disk;
use crashlab_disk::random::hash_of;

use super::processes::{self, Broken, OpsState, Recording, Timeline};
use super::{Effort, Trial, TrialId};
use crate::plan::{Plan, PlanText, StepId};
use crate::run::{Outcome, RunOptions};
use crate::{Error, Violation};

pub use program::Verdict;
pub(crate) use program::{Code, Program};
pub(crate) use recorder::Recorder;

pub(crate) use watchdog::Watchdog;

/// The most operations, and the most crash points, of one workload. Each point holds a copy of the
/// disk's maps.
pub(crate) const POINTS_MAX: usize = 10_000;

pub(crate) struct BlockingTrial<'a> {
    program: Program<'a>,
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

impl<'a> BlockingTrial<'a> {
    pub(crate) fn new(program: Program<'a>, effort: Effort, watchdog: &'a Watchdog) -> Self {
        Self { program, effort, watchdog, cache: RefCell::default() }
    }

    /// The recording of the plan's workload, with its key in the cache.
    fn workload(&self, plan: &Plan, options: &RunOptions) -> Keyed {
        let failure = plan.faults.iter().find(|fault| !fault.kind.is_crash());
        // What a failed sync drops is settled in the workload, before any crash.
        let spared = options.spared.iter().filter(|_| failure.is_some()).map(|(_, change)| *change);
        let world = &plan.world;
        let disk =
            (world.profile.name(), world.profile_edition as u8, processes::tears_sectors(plan));
        let key = hash_of((steps(plan), disk, failure, spared.clone().collect::<Vec<_>>()));
        let work = || {
            let disk = plan.world.empty_disk();
            disk.tear_sectors(processes::tears_sectors(plan));
            self.program.work(disk, &steps(plan), failure, spared, options)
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
        Recording::of(image, None, options, |mount, _| {
            self.program.check(mount, &steps(plan), ops_state)
        })
    }

    /// Runs the plan's processes one after another, each on what the crash of the last has left.
    fn run_processes(&self, plan: &Plan, options: &RunOptions) -> Result<Timeline, Error> {
        self.validate(plan)?;
        let _watched = self.watchdog.watch(plan);
        let workload = self.workload(plan, options);
        let mut timeline = Timeline::new(plan, options);
        let mut process = workload.1.clone();
        let cache = &mut *self.cache.borrow_mut();
        // The history is the workload's at the first crash, however often recovery crashes after that.
        let mut first_crash = None;
        let mut state = None;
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
                        .check(&image.mount(), &steps(plan), ops)
                        .map(|broken| broken.violation)
                };
                let verdict = cache.verdicts.entry(hash).or_insert_with(check);
                process = Rc::new(Recording::unrecorded(verdict.clone().map(Broken::from)));
            } else if options.spared.is_empty() && !options.afresh {
                let key = hash_of((workload.0, hash, crash));
                let recover = || self.recover(plan, image, ops, options);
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

fn steps(plan: &Plan) -> Vec<StepId> {
    plan.operations.iter().map(|step| step.id).collect()
}

/// A hash of all that the check is given: the image, and the history.
fn state_hash(plan: &Plan, image: &Disk, ops: &OpsState) -> u64 {
    let started: Vec<StepId> = plan.ids().take(ops.started).collect();
    hash_of((image.fingerprint(), started, &ops.unknown))
}

impl Trial for BlockingTrial<'_> {
    fn id(&self) -> TrialId {
        TrialId::Explorer(self.program.name.to_owned())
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

    fn effort(&self) -> Effort {
        self.effort
    }

    fn calls_to_crash(&self, plan: &Plan) -> Result<u64, Error> {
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
            _ => return Ok(workload.calls.into()),
        };
        Err(Error::Usage(flaw.to_owned()))
    }

    fn source_file(&self) -> &'static str {
        self.program.test_file
    }
}
