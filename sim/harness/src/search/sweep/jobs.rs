//! The jobs of a sweep, their order, and how each is done.

use std::collections::BTreeMap;

use crashlab_disk::Survival;

use super::{Coverage, Sweep, with};
use crate::Error;
use crate::plan::{Anchor, Fault, FaultKind, Plan, When};
use crate::run::{CrashPoint, Outcome, RunOptions};
use crate::search::{Deadline, interrupted};
use crate::trial::{Images, Trial};

/// After a failed call, crashes strike this many of the next points, and the last one.
const POINTS_AFTER_FAILURE: usize = 6;
/// For each job of the costlier kinds, this many points get their extreme images.
const EXTREMES_PER_TURN: usize = 4;

pub(super) enum Job<'a> {
    /// A kill, and the power losses that take everything and all data.
    Extremes(&'a CrashPoint),
    LoseEachAlone(&'a CrashPoint),
    /// A kill, and every image if there are few, or else a sample.
    Sample(&'a CrashPoint),
    CrashTwice(&'a CrashPoint),
    FailCall(&'a Fault),
}

/// What ends a job early.
pub(super) enum Stop {
    Failing(Box<Plan>),
    Error(Error),
    /// The time is over, or the search has been interrupted.
    Late,
}

/// What one job came to.
#[derive(Default)]
pub(super) struct Done {
    pub(super) coverage: Coverage,
    pub(super) failing: Vec<Plan>,
    pub(super) stop: Option<Stop>,
}

impl Sweep {
    pub(super) fn jobs(&self) -> Vec<Job<'_>> {
        if self.effort.many_failures { self.likeliest_first() } else { self.simplest_first() }
    }

    /// The order of a sweep that ends at its first failure, so that this failure is the easiest to understand.
    fn simplest_first(&self) -> Vec<Job<'_>> {
        let points = || self.survey.crash_points.iter();
        let crashes = points().map(Job::Sample).chain(points().map(Job::CrashTwice));
        crashes.chain(self.failures.iter().map(Job::FailCall)).collect()
    }

    /// The order of a sweep that may run out of time. It starts with the crashes that are likeliest to find
    /// something, and spreads the rest evenly over the workload.
    fn likeliest_first(&self) -> Vec<Job<'_>> {
        let mut points = Vec::from_iter(&self.survey.crash_points);
        points.sort_by_key(|point| self.draw(point.call, 0));
        // Every kind of point gets a turn before any kind gets its next.
        let mut turns = BTreeMap::<u64, u64>::new();
        let mut ranked = Vec::from_iter(points.into_iter().map(|point| {
            let turn = turns.entry(point.likeness).or_default();
            *turn += 1;
            ((*turn, !point.follows_promise), point)
        }));
        ranked.sort_by_key(|(rank, _)| *rank);
        let mut points = Vec::from_iter(ranked.into_iter().map(|(_, point)| point));
        let mut failures = Vec::from_iter(&self.failures);
        failures.sort_by_key(|fault| self.draw(fault.seed, 0));
        // The earliest promise has the shortest story, and the last has the most at stake.
        let promises = || self.survey.crash_points.iter().filter(|point| point.follows_promise);
        let leading = Vec::from_iter(promises().take(1).chain(promises().skip(1).last()));
        points.retain(|point| !leading.iter().any(|other| std::ptr::eq(*other, *point)));
        points.splice(0..0, leading);

        let mut jobs = Vec::new();
        let mut extremes = points.iter().map(|point| Job::Extremes(point));
        for turn in 0..points.len().max(failures.len()) {
            jobs.extend(extremes.by_ref().take(EXTREMES_PER_TURN));
            if let Some(point) = points.get(turn) {
                jobs.extend([Job::LoseEachAlone(point), Job::Sample(point)]);
            }
            // These are the costliest, and the crashes before them would explain many of their failures.
            jobs.extend(
                turn.checked_sub(EXTREMES_PER_TURN)
                    .and_then(|turn| points.get(turn))
                    .map(|point| Job::CrashTwice(point)),
            );
            jobs.extend(failures.get(turn).map(|fault| Job::FailCall(fault)));
        }
        let done_twice = points.len().max(failures.len()).saturating_sub(EXTREMES_PER_TURN);
        jobs.extend(points.iter().skip(done_twice).map(|point| Job::CrashTwice(point)));
        jobs
    }

    pub(super) fn do_job(&self, job: &Job<'_>, trial: &dyn Trial, deadline: &Deadline) -> Done {
        let mut running = RunningJob { sweep: self, trial, deadline, done: Done::default() };
        match running.work(job) {
            Err(Stop::Failing(plan)) => running.done.failing.push(*plan),
            result => running.done.stop = result.err(),
        }
        running.done
    }
}

struct RunningJob<'a> {
    sweep: &'a Sweep,
    trial: &'a dyn Trial,
    deadline: &'a Deadline,
    done: Done,
}

impl RunningJob<'_> {
    fn work(&mut self, job: &Job<'_>) -> Result<(), Stop> {
        let sweep @ Sweep { base, effort, .. } = self.sweep;
        match *job {
            Job::Extremes(point) => {
                let extremes = vec![Survival::Nothing, Survival::NamesOnly];
                self.try_each(sweep.faults_at(base, point, extremes))?;
                self.done.coverage.crash_points += 1;
            }
            Job::LoseEachAlone(point) => {
                self.try_each(sweep.faults_at(base, point, sweep.each_lost_alone(point)))?;
            }
            Job::Sample(point) => {
                let (crashes, is_sample) = sweep.crashes(base, point, effort.first);
                self.try_each(crashes)?;
                // In the other order, the point was counted with its extremes.
                self.done.coverage.crash_points += u64::from(!effort.many_failures);
                self.done.coverage.exhausted_points += u64::from(!is_sample);
            }
            Job::CrashTwice(point) => self.crash_twice(point)?,
            Job::FailCall(failure) => self.fail_call(failure)?,
        }
        Ok(())
    }

    /// Once a kill has failed, the power losses at its point would tell nothing more.
    fn try_each(&mut self, crashes: Vec<Fault>) -> Result<(), Stop> {
        for crash in crashes {
            let is_kill = crash.kind == FaultKind::Kill;
            self.done.coverage.power_losses += u64::from(!is_kill);
            match self.check(with(&self.sweep.base, crash)) {
                Err(Stop::Failing(plan)) => {
                    self.done.failing.push(*plan);
                    if is_kill || !self.sweep.effort.many_failures {
                        break;
                    }
                }
                result => result?,
            }
        }
        Ok(())
    }

    fn crash_twice(&mut self, point: &CrashPoint) -> Result<(), Stop> {
        let sweep = self.sweep;
        if sweep.effort.second_crashes == 0 {
            return Ok(());
        }
        let (firsts, _) = sweep.crashes(&sweep.base, point, sweep.effort.again);
        let quota =
            (sweep.effort.second_crashes / sweep.survey.crash_points.len() / firsts.len()).max(1);
        for (salt, first) in (0..).zip(firsts) {
            let after = Anchor::Step(first.id);
            let once = with(&sweep.base, first);
            let mut later = self.points_of(&once)?;
            later.retain(|other| other.lane == point.lane && other.call > point.call);
            // Recovery lasts until the next operation starts. One point more covers its end.
            later.truncate(
                1 + later.iter().take_while(|p| p.operations == point.operations).count(),
            );
            self.done.coverage.recovery_points += later.len() as u64;
            // The quota is spread evenly over the points, from an offset that differs between first
            // crashes. If it is larger than their number, each point gets several images.
            let tries = quota.min(later.len());
            let shift = sweep.draw(point.call, salt) as u32 as usize;
            for turn in 0..tries {
                let inside = &later[(shift + turn * later.len() / tries) % later.len()];
                let (seconds, _) = sweep.crashes(&once, inside, Images::FEW);
                let count = seconds.len().min(quota / tries);
                // The kill comes first in the list, and is the last to get a turn.
                let start = 1 + (shift + turn) % (seconds.len() - 1).max(1);
                for second in seconds.iter().cycle().skip(start).take(count) {
                    let when = When::Call(inside.call - point.call);
                    self.done.coverage.second_crashes += 1;
                    self.check(with(&once, Fault { after, when, ..second.clone() }))?;
                }
            }
        }
        Ok(())
    }

    fn fail_call(&mut self, failure: &Fault) -> Result<(), Stop> {
        let sweep = self.sweep;
        self.done.coverage.failed_calls += 1;
        let plan = with(&sweep.base, failure.clone());
        let points = self.points_of(&plan)?;
        let later = points
            .iter()
            .filter(|point| matches!(failure.when, When::Call(call) if point.call > call));
        let chosen = later.take(POINTS_AFTER_FAILURE).chain(points.last());
        let mut crashes = chosen.flat_map(|point| sweep.crashes(&plan, point, Images::FEW).0);
        crashes.try_for_each(|crash| self.check(with(&plan, crash)))
    }

    fn passes(&mut self, plan: &Plan, survey: bool) -> Result<Outcome, Stop> {
        if self.deadline.has_passed() || interrupted() {
            return Err(Stop::Late);
        }
        let result = self.trial.run(plan, RunOptions { survey, ..RunOptions::default() });
        // A survey runs again whether or not its image is new.
        let is_new = !survey && result.as_ref().is_ok_and(|run| !run.reused);
        self.done.coverage.checks += u64::from(is_new);
        match result {
            Ok(outcome) if outcome.violation.is_none() => Ok(outcome),
            Ok(_) => Err(Stop::Failing(plan.clone().into())),
            Err(Error::Interrupted) => Err(Stop::Late),
            Err(error) => Err(Stop::Error(error)),
        }
    }

    fn points_of(&mut self, plan: &Plan) -> Result<Vec<CrashPoint>, Stop> {
        Ok(self.passes(plan, true)?.crash_points)
    }

    fn check(&mut self, plan: Plan) -> Result<(), Stop> {
        self.passes(&plan, false).map(drop)
    }
}
