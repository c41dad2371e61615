//! Makes a failing plan as small as it can while it still shows the same symptom: it breaks the
//! same invariant, with a message that differs only in its names and numbers.
//!
//! Passes repeat until none helps. The work is bounded by a count of runs and events and never by
//! wall time, so one input always gives one result.

mod clocks;
mod costly;
mod narrow;
mod perturb;
mod sizes;
mod values;

use crashlab_disk::Survival;

use crate::Error;
use crate::plan::{Anchor, FaultKind, Micros, Plan, Step, StepId, When, WorldSettings};
use crate::run::{Outcome, RunOptions, has_hung};
use crate::search::{Sweep, symptom_of};
use crate::terminal::Progress;
use crate::trial::{Effort, Trial};
use crate::words::count;
use values::{replaced, simpler};

pub use perturb::perturbed;
pub use sizes::lowered_settings;

/// The budget, as [`Outcome::work`] counts.
const WORK_MAX: u64 = 10_000_000;
/// A search that has many failures to shrink gives each only this much of the budget.
const ONE_OF_MANY_WORK_MAX: u64 = 3_000_000;
/// One budget pays for only about twenty runs of programs, which leave a long plan long.
const BUDGETS_OF_LONG_PROGRAM_PLAN: u64 = 6;
const WORK_PER_CHECK: u64 = 1_000;
/// This many steps of a plan are simplified one by one.
const SMALL: usize = 40;
/// Enough for the oracle to test every promise of a plan that is being shrunk, so that a deletion
/// cannot move its sample away from the broken one.
const EVERY_PROMISE: u16 = 200;
const RANDOM_IMAGES: u64 = 200;
/// How many variations of a plan are tried, by what was deleted from it.
const TRIES_FOR_TAIL: u64 = 100;
const TRIES_FOR_CHUNK: u64 = 3;
const TRIES_FOR_STEP: u64 = 40;
const TRIES_FOR_PAIR: u64 = 12;
/// A plan that is stuck above this many steps gets this many more passes, each with new variations.
const SHORT: usize = 12;
const EXTRA_PASSES: u64 = 4;

pub fn shrink(trial: &dyn Trial, plan: &Plan, progress: &Progress) -> Result<Plan, Error> {
    let outcome = trial.run(plan, RunOptions::default())?;
    let work = if trial.effort().many_failures { WORK_MAX - ONE_OF_MANY_WORK_MAX } else { 0 };
    let mut shrinker =
        Shrinker { trial, best: plan.clone(), outcome, work, extra_passes: 0, progress };
    if shrinker.outcome.violation.is_some() && trial.runs_programs() {
        shrinker.run_costly();
    } else if shrinker.outcome.violation.is_some() {
        shrinker.run();
        if trial.effort().many_failures {
            shrinker.narrow_losses();
        }
    }
    Ok(shrinker.best)
}

fn start_at_once(step: &mut Step) {
    step.pause = Micros(0);
    step.cue = None;
}

struct Shrinker<'a> {
    trial: &'a dyn Trial,
    best: Plan,
    /// The run of `best`.
    outcome: Outcome,
    work: u64,
    extra_passes: u64,
    progress: &'a Progress,
}

impl Shrinker<'_> {
    fn run(&mut self) {
        let hypothetical = self.outcome.record.hypothetical_crash().is_some();
        self.edit(|plan| plan.world.oracle_budget = if hypothetical { EVERY_PROMISE } else { 0 });
        self.name_probes();
        loop {
            let before = self.best.steps();
            self.drop_unused();
            self.reanchor_faults();
            self.keep_only_the_end();
            self.delete_chunks(|plan| plan.faults.iter().map(|fault| fault.id).collect());
            self.delete_operations();
            self.simplify_faults();
            if self.best.steps() == before && self.trial.is_scheduled() {
                self.replace_clocks();
                self.delete_with_retries();
            }
            // Tidying narrows the windows that races need, so it waits until no step will go.
            if self.best.steps() == before {
                let untidy = self.best.clone();
                self.simplify_pacing();
                self.simplify_settings();
                self.simplify_operations();
                if self.best != untidy {
                    self.delete_operations();
                }
            }
            if self.best.steps() == before && before > SHORT && self.extra_passes == 0 {
                self.lower_sizes();
            }
            if self.best.steps() == before {
                if before <= SHORT
                    || self.extra_passes == EXTRA_PASSES
                    || !self.trial.is_scheduled()
                {
                    return;
                }
                self.extra_passes += 1;
            }
        }
    }

    /// Adopts `candidate` if it shows the same symptom.
    fn attempt(&mut self, candidate: Plan) -> bool {
        if self.work >= WORK_MAX || has_hung() || candidate == self.best {
            return false;
        }
        // A candidate that the scenario refuses is merely not a smaller case.
        let Ok(outcome) = self.trial.run(&candidate, RunOptions::default()) else { return false };
        let is_long = self.trial.runs_programs() && self.best.steps() > SHORT;
        self.work += outcome.work() / if is_long { BUDGETS_OF_LONG_PROGRAM_PLAN } else { 1 };
        self.progress.advance(1);
        let still_fails = symptom_of(&outcome) == symptom_of(&self.outcome);
        if still_fails {
            self.progress.describe(format_args!("runs, {} left", count(candidate.steps(), "step")));
            self.best = candidate;
            self.outcome = outcome;
        }
        still_fails
    }

    fn edit(&mut self, change: impl FnOnce(&mut Plan)) -> bool {
        let mut candidate = self.best.clone();
        change(&mut candidate);
        self.attempt(candidate)
    }

    /// A deletion shifts the timing, so the failure may need another schedule or another crash point.
    fn attempt_varied(&mut self, candidate: Plan, rounds: u64) -> bool {
        let first = self.extra_passes * TRIES_FOR_TAIL;
        candidate.steps() < self.best.steps()
            && self.work < WORK_MAX
            && (self.attempt(candidate.clone())
                || if self.trial.is_scheduled() {
                    (first..first + rounds).any(|round| self.attempt(perturbed(&candidate, round)))
                } else {
                    self.sweep(&candidate).is_some_and(|found| self.attempt(found))
                })
    }

    /// Looks for a failure of the candidate's operations that has no more faults than the best has.
    fn sweep(&mut self, candidate: &Plan) -> Option<Plan> {
        if candidate.operations == self.best.operations || self.work >= WORK_MAX {
            return None;
        }
        let crashes =
            |plan: &Plan| plan.faults.iter().filter(|fault| fault.kind.is_crash()).count();
        let before = crashes(&self.best);
        let usual = self.trial.effort();
        let second_crashes = if before > 1 { usual.second_crashes } else { 0 };
        let effort =
            Effort { second_crashes, fails_calls: self.best.faults.len() > before, ..usual };
        let (coverage, found) = Sweep::new(self.trial, candidate, effort)
            .and_then(|sweep| sweep.first_failure(self.trial))
            .ok()?;
        self.work += WORK_PER_CHECK * (coverage.checks + coverage.failed_calls);
        found.filter(|found| (crashes(found) == 0) == (before == 0))
    }

    /// A failure is mostly made just before it shows. Short plans are cheap, so each gets many
    /// tries: one that needs a narrow race would otherwise lose it at every deletion.
    fn keep_only_the_end(&mut self) {
        let ids: Vec<StepId> = self.best.operations.iter().map(|step| step.id).collect();
        _ = [8, 16, 32, 64].into_iter().filter(|kept| 2 * kept <= ids.len()).any(|kept| {
            let early = self.best.without(&ids[..ids.len() - kept]);
            let orphans = self
                .best
                .faults
                .iter()
                .zip(&early.faults)
                .filter(|(old, new)| old.after != new.after);
            let orphans: Vec<StepId> = orphans.map(|(fault, _)| fault.id).collect();
            self.attempt_varied(early.without(&orphans), TRIES_FOR_TAIL)
        });
    }

    /// Drops operations that never started and faults that never fired.
    fn drop_unused(&mut self) {
        let unstarted = self.best.operations.iter().skip(self.outcome.operations as usize);
        let fired = |id| self.outcome.fault_positions.iter().any(|firing| firing.fault == id);
        let unfired = self.best.faults.iter().map(|fault| fault.id).filter(|id| !fired(*id));
        let unused: Vec<StepId> = unstarted.map(|step| step.id).chain(unfired).collect();
        self.attempt(self.best.without(&unused));
    }

    /// Says which probe each fault fired at, where the plan leaves that open.
    fn name_probes(&mut self) {
        let mut plan = self.best.clone();
        for fault in plan.faults.iter_mut().filter(|f| matches!(f.when, When::NewProbe(_))) {
            let firing =
                self.outcome.fault_positions.iter().find(|firing| firing.fault == fault.id);
            if let Some(name) = firing.and_then(|firing| firing.probe) {
                fault.when = When::Probe { name: name.to_owned(), hit: 1 };
            }
        }
        self.attempt(plan);
    }

    /// Ties each fault to the operation during which it fired, so that earlier ones can go.
    fn reanchor_faults(&mut self) {
        for index in 0..self.best.faults.len() {
            let fault = &self.best.faults[index];
            let firing =
                self.outcome.fault_positions.iter().find(|firing| firing.fault == fault.id);
            let Some(firing) =
                firing.filter(|f| f.after != fault.after && fault.after != Anchor::End).cloned()
            else {
                continue;
            };
            // A probe says more than a count of calls, and outlasts more deletions.
            let by_probe = match &fault.when {
                When::Probe { name, .. } => Some(When::Probe { name: name.clone(), hit: 1 }),
                _ => None,
            };
            _ = by_probe.into_iter().chain([firing.when]).any(|when| {
                self.edit(|plan| {
                    (plan.faults[index].after, plan.faults[index].when) = (firing.after, when)
                })
            });
        }
    }

    fn delete_operations(&mut self) {
        self.delete_chunks(|plan| plan.operations.iter().map(|step| step.id).collect());
    }

    fn delete_chunks(&mut self, ids: fn(&Plan) -> Vec<StepId>) {
        let mut size = ids(&self.best).len();
        while size > 0 {
            for chunk in ids(&self.best).rchunks(size) {
                self.attempt_varied(
                    self.best.without(chunk),
                    if size > 2 { TRIES_FOR_CHUNK } else { 0 },
                );
            }
            size = if size == 1 { 0 } else { size.div_ceil(2) };
        }
    }

    /// Deletes single steps and pairs, trying many variations of what is left. A long plan gets this
    /// too, as far as the budget goes: the narrower its race, the sooner plain deletions stop working.
    fn delete_with_retries(&mut self) {
        let ids: Vec<StepId> = self.best.ids().collect();
        let singles = ids.chunks(1).map(|one| (one, TRIES_FOR_STEP));
        for (chunk, rounds) in singles.chain(ids.windows(2).map(|two| (two, TRIES_FOR_PAIR))) {
            self.attempt_varied(self.best.without(chunk), rounds);
        }
    }

    fn simplify_pacing(&mut self) {
        self.edit(|plan| plan.operations.iter_mut().for_each(|step| step.client = 0));
        self.edit(|plan| plan.operations.iter_mut().for_each(start_at_once));
        for index in 0..self.best.operations.len().min(SMALL) {
            self.edit(|plan| start_at_once(&mut plan.operations[index]));
            if self.best.operations[index].client > 0 {
                _ = self.edit(|plan| plan.operations[index].client = 0)
                    || self.edit(|plan| plan.operations[index].client = 1);
            }
        }
    }

    fn simplify_faults(&mut self) {
        for index in 0..self.best.faults.len().min(SMALL) {
            self.edit(|plan| {
                let fault = &mut plan.faults[index];
                fault.after = Anchor::End;
                fault.when = When::AT_ONCE;
            });
            self.edit(|plan| plan.faults[index].when = When::AT_ONCE);
            self.edit(|plan| plan.faults[index].lasts = Micros(0));
            // Losing more could bring in another cause with the same symptom.
            if self.trial.effort().many_failures {
                continue;
            }
            let fault = &self.best.faults[index];
            if fault.kind == FaultKind::PowerLoss && fault.survival != Some(Survival::Nothing) {
                _ = self.edit(|plan| plan.faults[index].survival = Some(Survival::Nothing))
                    || self.edit(|plan| plan.faults[index].survival = Some(Survival::NamesOnly));
            }
            // The choices of a random image stay put when one change is spared, which a cause needs.
            if matches!(self.best.faults[index].survival, Some(Survival::Chosen(_))) {
                _ = (0..RANDOM_IMAGES).any(|seed| {
                    self.edit(|plan| plan.faults[index].survival = Some(Survival::Random(seed)))
                });
            }
        }
    }

    fn simplify_settings(&mut self) {
        let usual = WorldSettings::default();
        self.edit(|plan| plan.world.buggify_percent = usual.buggify_percent);
        self.edit(|plan| plan.world.disk_latency = usual.disk_latency);
        self.edit(|plan| plan.world.late_effects = usual.late_effects);
        self.edit(|plan| plan.world.small_limits = usual.small_limits);
        let defaults = self.trial.default_settings();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.edit(|plan| plan.settings = replaced(&plan.settings, key, value.clone()));
        }
    }

    fn simplify_operations(&mut self) {
        for index in 0..self.best.operations.len().min(SMALL) {
            // After a success the list is built again, and the candidates that failed are skipped.
            let mut failed = 0;
            while let Some(op) = simpler(&self.best.operations[index].op).into_iter().nth(failed) {
                if !self.edit(|plan| plan.operations[index].op = op) {
                    failed += 1;
                }
            }
        }
    }
}
