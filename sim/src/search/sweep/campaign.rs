//! A sweep that goes on past a failure, and may run out of time. So it starts with the crashes that
//! are likeliest to find something, and spreads the rest evenly over the workload.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::{Coverage, Stop, Sweep, with};
use crate::Error;
use crate::disk::Survival;
use crate::plan::{Fault, Plan};
use crate::search::in_order;
use crate::terminal::Progress;
use crate::trial::{Effort, Trial};
use crate::world::CrashPoint;

/// At one point, at most this many changes are each lost alone.
const LOST_ALONE_MAX: usize = 32;
/// For each job of the costlier kinds, this many points get their extreme images.
const EXTREMES_PER_TURN: usize = 4;

/// Hears of a plan that fails, and says whether the campaign should go on.
pub(crate) type OnFailure<'a> = &'a mut dyn FnMut(Plan) -> Result<ControlFlow<()>, Error>;

enum Job<'a> {
    /// A kill, and the power losses that take everything and all data.
    Extremes(&'a CrashPoint),
    LoseEachAlone(&'a CrashPoint),
    /// Every image if there are few, and otherwise a sample.
    Sample(&'a CrashPoint),
    CrashTwice(&'a CrashPoint),
    FailCall(&'a Fault),
}

#[derive(Default)]
struct Done {
    coverage: Coverage,
    failing: Vec<Plan>,
    stop: Option<Stop>,
}

pub(crate) struct Campaign<'a, T: ?Sized> {
    sweep: Sweep<'a, T>,
    /// What has been tried. A crash point counts once it has had its extreme images.
    pub(crate) coverage: Coverage,
    /// Whether every job was done.
    pub(crate) is_complete: bool,
}

impl<'a, T: Trial + ?Sized> Campaign<'a, T> {
    pub(crate) fn new(
        trial: &'a T,
        plan: &Plan,
        effort: Effort,
        deadline: Option<Instant>,
    ) -> Result<Self, Error> {
        let sweep = Sweep { deadline, ..Sweep::new(trial, plan, effort)? };
        Ok(Self { sweep, coverage: Coverage::default(), is_complete: true })
    }

    pub(crate) fn crash_points(&self) -> u64 {
        self.sweep.survey.crash_points.len() as u64
    }

    /// How many ways there are to make a call fail.
    pub(crate) fn ways_to_fail(&self) -> u64 {
        self.sweep.failures.len() as u64
    }

    pub(crate) fn run(&mut self, on_failure: OnFailure<'_>) -> Result<(), Error> {
        if self.sweep.survey.violation.is_some() {
            return on_failure(self.sweep.base.clone()).map(drop);
        }
        for job in &self.sweep.campaign_jobs() {
            if take(self.sweep.do_job(job), &mut self.coverage, on_failure)?.is_break() {
                self.is_complete = false;
                break;
            }
        }
        Ok(())
    }

    /// The same on several threads. `on_failure` is called on this one, in the order of the jobs.
    pub(crate) fn run_on(
        &mut self,
        threads: NonZeroUsize,
        on_failure: OnFailure<'_>,
    ) -> Result<(), Error>
    where
        T: Sync,
    {
        let (sweep, has_stopped) = (&self.sweep, &AtomicBool::new(false));
        let (jobs, mut result) = (&sweep.campaign_jobs(), Ok(()));
        let progress = &Progress::new("checking", Some(jobs.len() as u64));
        let work = |job| {
            let done = (!has_stopped.load(Ordering::Relaxed))
                .then(|| sweep.do_job(&jobs[job as usize]))?;
            progress.advance(1);
            Some(if done.stop.is_some() {
                ControlFlow::Break(done)
            } else {
                ControlFlow::Continue(done)
            })
        };
        in_order(jobs.len() as u64, std::iter::repeat_n(work, threads.get()), |done| {
            if !has_stopped.load(Ordering::Relaxed) {
                let taken = take(done, &mut self.coverage, on_failure);
                has_stopped
                    .store(!matches!(taken, Ok(ControlFlow::Continue(()))), Ordering::Relaxed);
                result = taken.map(drop);
            }
        });
        self.is_complete = !has_stopped.load(Ordering::Relaxed);
        result
    }
}

fn take(
    done: Done,
    total: &mut Coverage,
    on_failure: OnFailure<'_>,
) -> Result<ControlFlow<()>, Error> {
    total.add(&done.coverage);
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
}

impl<T: Trial + ?Sized> Sweep<'_, T> {
    fn campaign_jobs(&self) -> Vec<Job<'_>> {
        let mut points = Vec::from_iter(&self.survey.crash_points);
        points.sort_by_key(|point| (!point.follows_promise, self.draw(point.call, 0)));
        let mut failures = Vec::from_iter(&self.failures);
        failures.sort_by_key(|fault| self.draw(fault.seed, 0));
        // The earliest promise has the shortest story, and the last has the most at stake.
        let promises = || self.survey.crash_points.iter().filter(|point| point.follows_promise);
        let leading = Vec::from_iter(promises().take(1).chain(promises().skip(1).last()));
        points.retain(|point| !leading.iter().any(|other| std::ptr::eq(*other, *point)));
        points.splice(0..0, leading);

        let (mut jobs, mut extremes) =
            (Vec::new(), points.iter().map(|point| Job::Extremes(point)));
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

    fn do_job(&self, job: &Job<'_>) -> Done {
        let mut done = Done::default();
        let result = match *job {
            Job::Extremes(point) => {
                let crashes =
                    self.faults_at(&self.base, point, vec![Survival::Nothing, Survival::NamesOnly]);
                self.try_each(crashes, &mut done).map(|()| done.coverage.crash_points += 1)
            }
            Job::LoseEachAlone(point) => self.try_each(
                self.faults_at(&self.base, point, self.each_lost_alone(point)),
                &mut done,
            ),
            Job::Sample(point) => {
                let (crashes, is_sample) = self.crashes(&self.base, point, self.effort.first);
                self.try_each(crashes, &mut done)
                    .map(|()| done.coverage.exhausted_points += u64::from(!is_sample))
            }
            Job::CrashTwice(point) => self.crash_twice(point, &mut done.coverage),
            Job::FailCall(failure) => self.fail_call(failure, &mut done.coverage),
        };
        match result {
            Err(Stop::Failing(plan)) => done.failing.push(*plan),
            result => done.stop = result.err(),
        }
        done
    }

    /// The latest changes come first. If there are too many, half of those tried are the latest, and the
    /// others are a sample.
    fn each_lost_alone(&self, point: &CrashPoint) -> Vec<Survival> {
        let mut changes = Vec::from_iter(point.disk.get().unsynced().into_iter().rev().zip(0..));
        if changes.len() > LOST_ALONE_MAX {
            changes[LOST_ALONE_MAX / 2..].sort_by_key(|(_, age)| self.draw(point.call, *age));
        }
        let lost_alone = |(change, _)| Survival::AllBut(vec![change], Survival::Nothing.into());
        changes.into_iter().take(LOST_ALONE_MAX).map(lost_alone).collect()
    }

    /// The first crash is a kill. If that fails, the power losses at its point would tell nothing more.
    fn try_each(&self, crashes: Vec<Fault>, done: &mut Done) -> Result<(), Stop> {
        for (index, crash) in crashes.into_iter().enumerate() {
            match self.check(with(&self.base, crash), &mut done.coverage) {
                Err(Stop::Failing(plan)) => {
                    done.failing.push(*plan);
                    if index == 0 {
                        break;
                    }
                }
                result => result?,
            }
        }
        Ok(())
    }
}
