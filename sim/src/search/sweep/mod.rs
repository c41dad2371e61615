//! Crashes one workload at every I/O boundary in turn.
//!
//! There are three rounds, so that the simplest failure is found first: one crash, then a second
//! crash inside the recovery from the first, and then a call that fails with a crash soon after it.

mod campaign;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::Instant;

pub(crate) use campaign::Campaign;

use super::interrupted;
use super::parallel::in_order;
use crate::Error;
use crate::disk::{Action, Survival};
use crate::plan::{Anchor, Fault, FaultKind, Plan, When};
use crate::random::{mix, scale};
use crate::terminal::Progress;
use crate::trial::{Effort, Images, Trial};
use crate::world::record::{Moment, Payload};
use crate::world::{CrashPoint, Outcome, RunOptions};

/// After a failed call, crashes strike this many of the next points, and the last one.
const POINTS_AFTER_FAILURE: usize = 6;

/// How much a sweep has tried.
#[derive(Clone, Debug, Default)]
pub(crate) struct Coverage {
    pub(crate) crash_points: u64,
    /// The power losses that were tried as the first crash.
    pub(crate) images: u64,
    /// The crash points with too many images to try them all.
    pub(crate) sampled_points: u64,
    /// In a campaign, the crash points at which every image has been tried.
    pub(crate) exhausted_points: u64,
    pub(crate) second_crashes: u64,
    /// The points inside recoveries, among which the second crashes were placed.
    pub(crate) recovery_points: u64,
    pub(crate) failed_calls: u64,
    /// The crashes of any round that left a state which had not been checked before.
    pub(crate) checks: u64,
}

impl Coverage {
    pub(crate) fn add(&mut self, other: &Self) {
        self.crash_points += other.crash_points;
        self.images += other.images;
        self.sampled_points += other.sampled_points;
        self.exhausted_points += other.exhausted_points;
        self.second_crashes += other.second_crashes;
        self.recovery_points += other.recovery_points;
        self.failed_calls += other.failed_calls;
        self.checks += other.checks;
    }
}

enum Job<'a> {
    NoFault,
    CrashOnce(&'a CrashPoint),
    CrashTwice(&'a CrashPoint),
    FailCall(&'a Fault),
}

/// What ends a sweep early.
enum Stop {
    Failing(Box<Plan>),
    Error(Error),
    /// A campaign's time is over, or it has been interrupted.
    Late,
}

pub(crate) struct Sweep<'a, T: ?Sized> {
    trial: &'a T,
    effort: Effort,
    /// The workload alone. It has no faults, and no oracle, since every crash is run for real.
    base: Plan,
    survey: Outcome,
    /// The calls that are made to fail, each in one of the ways in which it can.
    failures: Vec<Fault>,
    deadline: Option<Instant>,
}

impl<'a, T: Trial + ?Sized> Sweep<'a, T> {
    pub(crate) fn new(trial: &'a T, plan: &Plan, effort: Effort) -> Result<Self, Error> {
        let mut base = Plan { faults: Vec::new(), ..plan.clone() };
        base.world.oracle_budget = 0;
        let options = RunOptions { survey: true, record: effort.fails_calls, ..Default::default() };
        let survey = trial.run(&base, options)?;
        let mut sweep = Self { trial, effort, base, survey, failures: Vec::new(), deadline: None };
        let lanes = &sweep.survey.record.lanes;
        let open: Vec<bool> =
            lanes.iter().map(|lane| sweep.takes(lane, FaultKind::PowerLoss)).collect();
        sweep.survey.crash_points.retain(|point| open[point.lane.0]);
        if effort.fails_calls {
            sweep.failures = sweep.failed_calls();
        }
        Ok(sweep)
    }

    /// Gives what was tried, and the first plan that fails.
    pub(crate) fn run(&self) -> Result<(Coverage, Option<Plan>), Error> {
        let mut coverage = Coverage::default();
        let stop = self.jobs().iter().try_for_each(|job| self.work(job, &mut coverage)).err();
        conclude(coverage, stop)
    }

    /// The same on several threads.
    pub(crate) fn run_on(&self, threads: NonZeroUsize) -> Result<(Coverage, Option<Plan>), Error>
    where
        T: Sync,
    {
        let jobs = &self.jobs();
        let work = |job| {
            let mut coverage = Coverage::default();
            Some(match self.work(&jobs[job as usize], &mut coverage) {
                Ok(()) => ControlFlow::Continue((coverage, None)),
                Err(stop) => ControlFlow::Break((coverage, Some(stop))),
            })
        };
        let (count, mut total, mut last) = (jobs.len() as u64, Coverage::default(), None);
        let progress = Progress::new("crash points", Some(count));
        in_order(count, std::iter::repeat_n(work, threads.get()), |(coverage, stop)| {
            progress.advance(1);
            total.add(&coverage);
            last = stop;
        });
        conclude(total, last)
    }

    fn jobs(&self) -> Vec<Job<'_>> {
        let points = || self.survey.crash_points.iter();
        let crashes = points().map(Job::CrashOnce).chain(points().map(Job::CrashTwice));
        [Job::NoFault]
            .into_iter()
            .chain(crashes)
            .chain(self.failures.iter().map(Job::FailCall))
            .collect()
    }

    fn work(&self, job: &Job<'_>, coverage: &mut Coverage) -> Result<(), Stop> {
        match job {
            Job::NoFault if self.survey.violation.is_some() => {
                Err(Stop::Failing(self.base.clone().into()))
            }
            Job::NoFault => Ok(()),
            Job::CrashOnce(point) => self.crash_once(point, coverage),
            Job::CrashTwice(point) => self.crash_twice(point, coverage),
            Job::FailCall(failure) => self.fail_call(failure, coverage),
        }
    }

    fn crash_once(&self, point: &CrashPoint, coverage: &mut Coverage) -> Result<(), Stop> {
        let (crashes, is_sample) = self.crashes(&self.base, point, self.effort.first);
        coverage.crash_points += 1;
        coverage.sampled_points += u64::from(is_sample);
        crashes.into_iter().try_for_each(|crash| {
            coverage.images += u64::from(crash.kind == FaultKind::PowerLoss);
            self.check(with(&self.base, crash), coverage)
        })
    }

    fn crash_twice(&self, point: &CrashPoint, coverage: &mut Coverage) -> Result<(), Stop> {
        if self.effort.second_crashes == 0 {
            return Ok(());
        }
        let (firsts, _) = self.crashes(&self.base, point, self.effort.again);
        let quota =
            (self.effort.second_crashes / self.survey.crash_points.len() / firsts.len()).max(1);
        for (salt, first) in (0..).zip(firsts) {
            let (after, once) = (Anchor::Step(first.id), with(&self.base, first));
            let mut later = self.points_of(&once)?;
            later.retain(|other| other.lane == point.lane && other.call > point.call);
            // Recovery lasts until the next operation starts. One point more covers its end.
            later.truncate(
                1 + later.iter().take_while(|p| p.operations == point.operations).count(),
            );
            coverage.recovery_points += later.len() as u64;
            // The quota is spread evenly over the points, from an offset that differs between first
            // crashes. If it is larger than their number, each point gets several images.
            let (tries, shift) =
                (quota.min(later.len()), self.draw(point.call, salt) as u32 as usize);
            for turn in 0..tries {
                let inside = &later[(shift + turn * later.len() / tries) % later.len()];
                let (seconds, _) = self.crashes(&once, inside, Images::FEW);
                let count = seconds.len().min(quota / tries);
                // The kill comes first in the list, and is the last to get a turn.
                let start = 1 + (shift + turn) % (seconds.len() - 1).max(1);
                for second in seconds.iter().cycle().skip(start).take(count) {
                    let when = When::Call(inside.call - point.call);
                    coverage.second_crashes += 1;
                    self.check(with(&once, Fault { after, when, ..second.clone() }), coverage)?;
                }
            }
        }
        Ok(())
    }

    fn fail_call(&self, failure: &Fault, coverage: &mut Coverage) -> Result<(), Stop> {
        coverage.failed_calls += 1;
        let plan = with(&self.base, failure.clone());
        let points = self.points_of(&plan)?;
        let later = points
            .iter()
            .filter(|point| matches!(failure.when, When::Call(call) if point.call > call));
        let chosen = later.take(POINTS_AFTER_FAILURE).chain(points.last());
        let mut crashes = chosen.flat_map(|point| self.crashes(&plan, point, Images::FEW).0);
        crashes.try_for_each(|crash| self.check(with(&plan, crash), coverage))
    }

    /// The crashes to add to `plan` at a point, and whether they are only a sample. A kill is first.
    fn crashes(&self, plan: &Plan, point: &CrashPoint, images: Images) -> (Vec<Fault>, bool) {
        let disk = point.disk.get();
        let all = disk.survivals(images.attempts).filter(|all| all.len() <= images.most);
        let is_sample = all.is_none();
        let survivals = all.unwrap_or_else(|| {
            let unsynced = if self.effort.is_campaign { disk.unsynced() } else { Vec::new() };
            let random = (0..images.random as u64).map(|n| {
                let random = Survival::Random(self.draw(point.call, n) >> 32);
                // A campaign spends half of its sample on images in which one change alone is at risk.
                match unsynced.get(scale(self.draw(point.call, !n), unsynced.len() as u64) as usize)
                {
                    Some(change) if n % 2 == 1 => Survival::AllBut(vec![*change], random.into()),
                    _ => random,
                }
            });
            [Survival::Nothing, Survival::NamesOnly, Survival::Everything]
                .into_iter()
                .chain(random)
                .collect()
        });
        (self.faults_at(plan, point, survivals), is_sample)
    }

    /// A random word that follows from the seed, a call and a number.
    fn draw(&self, call: u32, number: u64) -> u64 {
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        mix(u64::from(call) ^ self.effort.seed.wrapping_mul(SPREAD), number)
    }

    /// A kill at the point, and then a power loss for each of `survivals`.
    fn faults_at(&self, plan: &Plan, point: &CrashPoint, survivals: Vec<Survival>) -> Vec<Fault> {
        let node = self.survey.record.name(point.lane);
        let (after, when) = match point.before {
            Some(operation) => (Anchor::Step(operation), When::AT_ONCE),
            None => (Anchor::Start, When::Call(point.call)),
        };
        let kill = Fault::new(plan.next_id(), FaultKind::Kill, node, after, when);
        let power_loss = |survival| Fault {
            kind: FaultKind::PowerLoss,
            survival: Some(survival),
            ..kill.clone()
        };
        let kills = self.takes(node, FaultKind::Kill).then(|| kill.clone());
        kills.into_iter().chain(survivals.into_iter().map(power_loss)).collect()
    }

    /// Each way in which each call of the workload can fail. A failed sync can drop any part of what
    /// was written, so it gets several seeds.
    fn failed_calls(&self) -> Vec<Fault> {
        let mut failures = Vec::new();
        for event in &self.survey.record.events {
            let (Payload::Disk(call, _), Moment::Call(at)) = (&event.payload, event.at) else {
                continue;
            };
            let kinds: &[FaultKind] = match &call.action {
                action if action.is_sync() => &[FaultKind::SyncError; 4],
                Action::Write(_) => &[FaultKind::WriteError, FaultKind::ShortWrite],
                action if action.only_reads() => &[FaultKind::ReadError],
                _ => &[FaultKind::WriteError],
            };
            let (id, node) = (self.base.next_id(), self.survey.record.name(event.lane));
            failures.extend((0..).zip(kinds).map(|(variant, kind)| Fault {
                seed: at << 8 | variant,
                ..Fault::new(id, *kind, node, Anchor::Start, When::Call(at))
            }));
        }
        failures
    }

    /// Whether the trial lets this kind of fault strike the node.
    fn takes(&self, node: &str, kind: FaultKind) -> bool {
        let fault = Fault::new(self.base.next_id(), kind, node, Anchor::Start, When::Call(1));
        self.trial.validate(&with(&self.base, fault)).is_ok()
    }

    fn passes(&self, plan: &Plan, survey: bool) -> Result<Outcome, Stop> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
            || self.effort.is_campaign && interrupted()
        {
            return Err(Stop::Late);
        }
        match self.trial.run(plan, RunOptions { survey, ..RunOptions::default() }) {
            Ok(outcome) if outcome.violation.is_none() => Ok(outcome),
            Ok(_) => Err(Stop::Failing(plan.clone().into())),
            Err(Error::Interrupted) => Err(Stop::Late),
            Err(error) => Err(Stop::Error(error)),
        }
    }

    fn points_of(&self, plan: &Plan) -> Result<Vec<CrashPoint>, Stop> {
        Ok(self.passes(plan, true)?.crash_points)
    }

    fn check(&self, plan: Plan, coverage: &mut Coverage) -> Result<(), Stop> {
        self.passes(&plan, false).map(|outcome| coverage.checks += u64::from(!outcome.reused))
    }
}

fn conclude(coverage: Coverage, stop: Option<Stop>) -> Result<(Coverage, Option<Plan>), Error> {
    match stop {
        None | Some(Stop::Late) => Ok((coverage, None)),
        Some(Stop::Failing(plan)) => Ok((coverage, Some(*plan))),
        Some(Stop::Error(error)) => Err(error),
    }
}

fn with(plan: &Plan, fault: Fault) -> Plan {
    let mut plan = plan.clone();
    plan.faults.push(fault);
    plan
}
