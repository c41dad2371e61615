//! Crashes one workload at every I/O boundary in turn, and again inside the recovery that follows.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::Error;
use crate::console::Progress;
use crate::dice::mix;
use crate::disk::Survival;
use crate::plan::{Anchor, Fault, FaultKind, Micros, Plan, StepId, When};
use crate::suite::Subject;
use crate::world::{CrashPoint, Outcome, Watch};

/// Every image of a crash point is tried if it has at most this many.
const IMAGES_MAX: usize = 32;
/// The random images tried where there are more, beside the three extremes.
pub(crate) const IMAGES_SAMPLED: u64 = 8;
/// Second crashes are sampled to stay near this many runs in all.
const SECOND_CRASHES: usize = 6_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) crash_points: usize,
    /// The power losses tried as the first crash.
    pub(crate) images: usize,
    /// The crash points with too many images to try them all.
    pub(crate) sampled_points: usize,
    pub(crate) second_crashes: usize,
    /// The I/O boundaries inside recoveries, among which those were placed.
    pub(crate) recovery_points: usize,
}

pub(crate) struct Sweep<'a> {
    subject: &'a Subject,
    /// The workload alone: no faults, and no oracle, since every crash is run for real.
    base: Plan,
}

impl<'a> Sweep<'a> {
    pub(crate) fn new(subject: &'a Subject, plan: &Plan) -> Self {
        let mut base = Plan { faults: Vec::new(), ..plan.clone() };
        base.world.oracle_budget = 0;
        Self { subject, base }
    }

    /// Gives the failing plan of the earliest crash point that has one, and what was tried up to it.
    pub(crate) fn run(&self, jobs: NonZeroUsize) -> Result<(Tally, Option<Plan>), Error> {
        let survey = self.survey(&self.base, 8 * IMAGES_MAX)?;
        if survey.violation.is_some() {
            return Ok((Tally::default(), Some(self.base.clone())));
        }
        let points: Vec<&CrashPoint> = self.open_points(&survey).collect();
        let progress = Progress::new("crash points", Some(points.len() as u64));
        let (next, end) = (AtomicUsize::new(0), AtomicUsize::new(points.len()));
        let results = Mutex::new(Vec::new());
        std::thread::scope(|scope| {
            for _ in 0..jobs.get().min(points.len()) {
                scope.spawn(|| {
                    let claim = || Some(next.fetch_add(1, Ordering::Relaxed));
                    for index in
                        std::iter::from_fn(claim).take_while(|i| *i < end.load(Ordering::Relaxed))
                    {
                        let mut tally = Tally::default();
                        let failing =
                            self.crash_at(points[index], &survey, points.len(), &mut tally);
                        if !matches!(failing, Ok(None)) {
                            end.fetch_min(index, Ordering::Relaxed);
                        }
                        results.lock().push((index, tally, failing));
                        progress.advance(1);
                    }
                });
            }
        });
        let mut results = results.into_inner();
        results.sort_by_key(|(index, ..)| *index);
        let mut total = Tally::default();
        for (_, tally, failing) in results {
            total.crash_points += 1;
            total.images += tally.images;
            total.sampled_points += tally.sampled_points;
            total.second_crashes += tally.second_crashes;
            total.recovery_points += tally.recovery_points;
            if let Some(plan) = failing? {
                return Ok((total, Some(plan)));
            }
        }
        Ok((total, None))
    }

    fn survey(&self, plan: &Plan, attempts: usize) -> Result<Outcome, Error> {
        self.subject.run(plan, Watch { survey: Some(attempts), ..Watch::default() })
    }

    /// The calls that the scenario lets a power loss precede.
    fn open_points<'o>(&self, run: &'o Outcome) -> impl Iterator<Item = &'o CrashPoint> {
        let takes_it = |lane: &String| {
            let crash = self.crash(&self.base, lane, Anchor::Start, 1, Some(Survival::Nothing));
            self.subject.scenario.describe(&crash).is_ok()
        };
        let open: Vec<bool> = run.lanes.iter().map(takes_it).collect();
        run.crash_points.iter().filter(move |point| !point.healed && open[point.lane.0])
    }

    /// `plan` with one more crash: a power loss, or a kill where there is no `survival`.
    fn crash(
        &self,
        plan: &Plan,
        node: &str,
        after: Anchor,
        call: u32,
        survival: Option<Survival>,
    ) -> Plan {
        let mut plan = plan.clone();
        let ids =
            plan.operations.iter().map(|step| step.id).chain(plan.faults.iter().map(|f| f.id));
        plan.faults.push(Fault {
            id: StepId(ids.max().map_or(1, |last| last.0.wrapping_add(1))),
            kind: if survival.is_some() { FaultKind::PowerLoss } else { FaultKind::Kill },
            target: node.to_owned(),
            after,
            when: When::Call(call),
            lasts: Micros(0),
            seed: 0,
            survival,
        });
        plan
    }

    fn crash_at(
        &self,
        point: &CrashPoint,
        survey: &Outcome,
        points: usize,
        tally: &mut Tally,
    ) -> Result<Option<Plan>, Error> {
        let node = &survey.lanes[point.lane.0];
        let random = |salt: u64| Survival::Random(mix(point.call.into(), salt) >> 32);
        let images =
            point.survivals.clone().filter(|all| all.len() <= IMAGES_MAX).unwrap_or_else(|| {
                tally.sampled_points += 1;
                let extremes = [Survival::Nothing, Survival::NamesOnly, Survival::Everything];
                extremes.into_iter().chain((0..IMAGES_SAMPLED).map(random)).collect()
            });
        // A kill goes last. It leaves the cache dirty, which only a second crash can expose.
        let kill = self.crash(&self.base, node, Anchor::Start, point.call, None);
        let kill = self.subject.scenario.describe(&kill).is_ok().then_some(None);
        let firsts: Vec<Option<Survival>> = images.into_iter().map(Some).chain(kill).collect();
        let quota = (SECOND_CRASHES / points / firsts.len()).max(1);

        for (salt, survival) in (0..).zip(firsts) {
            tally.images += usize::from(survival.is_some());
            let once = self.crash(&self.base, node, Anchor::Start, point.call, survival);
            let run = self.survey(&once, 0)?;
            if run.violation.is_some() {
                return Ok(Some(once));
            }
            // Recovery lasts until the next operation starts. One call more covers its end.
            let later =
                run.crash_points.iter().filter(|p| p.lane == point.lane && p.call > point.call);
            let recovery =
                later.take_while(|p| p.operations == point.operations && !p.healed).count() + 1;
            tally.recovery_points += recovery;
            let tries = quota.min(recovery);
            let shift = mix(point.call.into(), salt) as usize % recovery;
            for turn in 0..tries {
                let call = 1 + (shift + turn * recovery / tries) % recovery;
                let survival = if (shift + turn).is_multiple_of(2) {
                    Survival::Nothing
                } else {
                    random(salt + call as u64)
                };
                let after = Anchor::Step(once.faults[0].id);
                let twice = self.crash(&once, node, after, call as u32, Some(survival));
                tally.second_crashes += 1;
                if self.subject.run(&twice, Watch::default())?.violation.is_some() {
                    return Ok(Some(twice));
                }
            }
        }
        Ok(None)
    }
}
