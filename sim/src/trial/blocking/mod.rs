//! Blocking code as a trial. It needs no executor and no compiler flag.
//!
//! Its plan has some of the program's operations, at most one disk call that fails, and a crash of
//! the workload and then of each recovery. The workload runs once for all plans that differ only in
//! their crashes, and each crash starts from a copy of the disk that was taken then.

mod history;
mod program;
mod recording;
mod timeline;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::rc::Rc;

use serde_json::{Value, json};

pub use history::{History, Ops};
pub(crate) use program::Program;
pub use program::Verdict;

use super::{Effort, Trial, TrialId};
use crate::Error;
use crate::disk::{Disk, Profile};
use crate::plan::{
    Anchor, Fault, FaultKind, Micros, Plan, PlanText, Step, StepId, When, WorldSettings,
};
use crate::random::hash_of;
use crate::world::{Outcome, RunOptions};
use history::Progress;
use recording::Recording;
use timeline::Timeline;

/// The most operations, and the most crash points, of one workload. Each point holds a copy of the
/// disk's maps.
pub(crate) const POINTS_MAX: usize = 10_000;
/// The name of the one lane, which every fault targets.
pub(crate) const MACHINE: &str = "the machine";
const FAULTS: [FaultKind; 6] = {
    use FaultKind::{Kill, PowerLoss, ReadError, ShortWrite, SyncError, WriteError};
    [Kill, PowerLoss, ReadError, ShortWrite, SyncError, WriteError]
};
const TEAR_SECTORS: &str = "tear_sectors";

/// A plan with these of a program's operations, which count from 1, and with no fault.
pub(crate) fn plan(
    profile: Profile,
    tears_sectors: bool,
    operations: impl Iterator<Item = u32>,
) -> Plan {
    let step = |id| Step { id: StepId(id), client: 0, pause: Micros(0), op: Value::Null };
    Plan {
        world: WorldSettings { profile, oracle_budget: 0, ..WorldSettings::default() },
        settings: json!({ TEAR_SECTORS: tears_sectors }),
        operations: operations.map(step).collect(),
        faults: Vec::new(),
    }
}

pub(crate) struct BlockingTrial<'a, Op> {
    program: &'a Program<'a, Op>,
    effort: Effort,
    cache: RefCell<Cache>,
}

#[derive(Default)]
struct Cache {
    /// The latest recording of the workload and of a recovery, each under a hash of its plan.
    latest: [Option<(u64, Rc<Recording>)>; 2],
    /// The recordings of the workload that have failed. Another run of it might not do the same.
    failed: Vec<(u64, Rc<Recording>)>,
    /// A hash of each image that has passed, with the history that it was checked against.
    passed: BTreeSet<u64>,
}

impl<'a, Op: Clone + Debug> BlockingTrial<'a, Op> {
    pub(crate) fn new(program: &'a Program<'a, Op>, effort: Effort) -> Self {
        Self { program, effort, cache: RefCell::default() }
    }

    /// Refuses a program that is too long, or that could not fail.
    pub(crate) fn vet(&self, plan: &Plan) -> Result<(), Error> {
        let workload = self.workload(plan, &RunOptions::default()).1;
        let is_blind = |disk: &Disk| {
            let check = self.recover(plan, disk.fork(), &workload.progress);
            check.calls == 0 && check.violation.is_none()
        };
        let flaw = match workload.snapshots.last().filter(|_| workload.violation.is_none()) {
            _ if workload.snapshots.len().max(plan.steps()) > POINTS_MAX => &format!(
                "the workload has more than {POINTS_MAX} operations or crash points; make it shorter"
            ),
            Some(_) if workload.calls == 0 => {
                "the workload made no call to the disk that it was given"
            }
            Some(_) if workload.progress.started == 0 && plan.steps() > 0 => {
                "the workload performed none of its operations"
            }
            Some(end) if is_blind(&end.disk) => {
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
        let op = |id: StepId| self.program.operations.get((id.0 as usize).checked_sub(1)?);
        plan.operations.iter().filter_map(|step| Some((step.id, op(step.id)?.clone()))).collect()
    }

    /// The recording of the plan's workload, with its key in the cache.
    fn workload(&self, plan: &Plan, options: &RunOptions) -> (u64, Rc<Recording>) {
        let failure = plan.faults.iter().find(|fault| !fault.kind.is_crash());
        // What a failed sync drops is settled in the workload, before any crash.
        let spared = options.spared.iter().filter(|_| failure.is_some()).map(|(_, change)| *change);
        let ids: Vec<StepId> = plan.operations.iter().map(|step| step.id).collect();
        let key = hash_of((ids, failure, spared.clone().collect::<Vec<_>>()));
        let work = || {
            let disk = Disk::new(plan.world.profile);
            disk.tear_sectors(plan.settings[TEAR_SECTORS] == true);
            self.program.work(disk, &self.operations(plan), failure, spared)
        };
        (key, if options.afresh { Rc::new(work()) } else { self.cached(0, key, work) })
    }

    fn cached(&self, slot: usize, key: u64, record: impl FnOnce() -> Recording) -> Rc<Recording> {
        let cache = &mut *self.cache.borrow_mut();
        let known = cache.failed.iter().chain(&cache.latest[slot]).find(|(known, _)| *known == key);
        let recording = known.map_or_else(|| Rc::new(record()), |(_, known)| known.clone());
        cache.latest[slot].insert((key, recording)).1.clone()
    }

    fn recover(&self, plan: &Plan, image: Disk, progress: &Progress) -> Recording {
        let history = progress.history(&self.operations(plan));
        Recording::of(image, None, |mount, _| self.program.check(mount, &history))
    }

    /// Runs the plan's processes one after another, each on what the crash of the last has left.
    fn follow(&self, plan: &Plan, options: &RunOptions) -> Result<Timeline, Error> {
        self.validate(plan)?;
        let (key, workload) = self.workload(plan, options);
        let (mut timeline, mut process) = (Timeline::new(plan, options), workload.clone());
        let (mut progress, mut state) = (None, 0);
        let mut crashes = plan.faults.iter().filter(|fault| fault.kind.is_crash()).peekable();
        while let Some(crash) = crashes.next() {
            let Some((image, reached)) = timeline.crash(&process, crash) else { break };
            let progress = &*progress.get_or_insert(reached);
            let started = plan.operations.iter().take(progress.started).map(|step| step.id);
            state = hash_of((image.fingerprint(), started.collect::<Vec<_>>(), &progress.unknown));
            if crashes.peek().is_some() || options.survey || options.record {
                let recover = || self.recover(plan, image, progress);
                let is_plain = options.spared.is_empty() && !options.afresh;
                let key = hash_of((key, state, crash));
                process = if is_plain { self.cached(1, key, recover) } else { Rc::new(recover()) };
                continue;
            }
            let mut unrecorded = Recording::default();
            timeline.outcome.reused = self.cache.borrow().passed.contains(&state);
            if !timeline.outcome.reused {
                let history = progress.history(&self.operations(plan));
                unrecorded.violation = self.program.check(&image.mount(), &history);
            }
            process = Rc::new(unrecorded);
        }
        timeline.finish(&process);
        let cache = &mut *self.cache.borrow_mut();
        if process.violation.is_none() {
            cache.passed.insert(state);
        } else if cache.failed.iter().all(|(known, _)| *known != key) {
            cache.failed.push((key, workload));
        }
        Ok(timeline)
    }
}

impl<Op: Clone + Debug> Trial for BlockingTrial<'_, Op> {
    fn id(&self) -> TrialId {
        TrialId::Explorer(self.program.name.clone())
    }

    fn validate(&self, plan: &Plan) -> Result<(), Error> {
        let starts = |anchor| plan.operations.iter().any(|step| Anchor::Step(step.id) == anchor);
        let is_placed = |fault: &Fault| match fault.when {
            When::AT_ONCE => fault.kind.is_crash() && starts(fault.after),
            When::Call(call) => call > 0 && !starts(fault.after),
            _ => false,
        };
        let is_known = |fault: &Fault| FAULTS.contains(&fault.kind);
        match plan.faults.iter().find(|fault| !is_known(fault) || !is_placed(fault)) {
            Some(fault) => {
                Err(Error::Plan(format!("the explorer cannot make fault {}", fault.id.0)))
            }
            None => Ok(()),
        }
    }

    fn run(&self, plan: &Plan, options: RunOptions) -> Result<Outcome, Error> {
        Ok(self.follow(plan, &options)?.outcome)
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        let profile = format!("profile={:?}", plan.world.profile).to_lowercase();
        let settings = vec![profile, format!("{TEAR_SECTORS}={}", plan.settings[TEAR_SECTORS])];
        let steps = self.follow(plan, &RunOptions { record: true, ..RunOptions::default() })?.steps;
        Ok(PlanText { settings, steps })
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
}
