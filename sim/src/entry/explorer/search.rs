//! How an explorer runs: as one sweep, as a campaign, or as the replay of a case.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Explored, Explorer, Operations};
use crate::Error;
use crate::entry::test::{start_variable, time_variable, variable};
use crate::plan::{DrawOptions, Plan};
use crate::random::mix;
use crate::report::corpus::workspace_root;
use crate::report::{Case, Failure, Findings, Invocation, Reference, Reporter, Reproducer, Source};
use crate::search::{Campaign, Coverage, Sweep};
use crate::terminal::warn;
use crate::trial::blocking::{BlockingTrial, Watchdog};
use crate::trial::{Build, Effort, Images, Trial, processes};
use crate::world::run::WATCHDOG;

const CASE_VARIABLE: &str = "CRASHLAB_CASE";
/// How many workloads are drawn if there is no time to fill.
const DRAWN_WORKLOADS: u64 = 8;
/// Each round of a campaign samples about this many crashes inside recovery.
const SECOND_CRASHES_PER_ROUND: usize = 4_000;
/// A run is a workload and several checks, so it gets this many times what the watchdog gives one step.
const WATCHDOG_LIMITS: u32 = 3;
/// The exit status of a run that cannot be trusted.
const UNTRUSTED: i32 = 3;

type Whole<'a, Op> = Reproducer<BlockingTrial<'a, Op>>;

pub(in crate::entry) fn test_reporter(out: Option<PathBuf>) -> Reporter {
    let out = out.unwrap_or_else(|| workspace_root().join("reports"));
    Reporter {
        build: Build::new(""),
        invocation: Invocation::of_test(CASE_VARIABLE),
        out,
        shrink: true,
    }
}

/// The case that the user has asked for, with its path. It may be another test's.
pub(in crate::entry) fn chosen_case() -> Result<Option<(PathBuf, Case)>, Error> {
    let chosen = variable(CASE_VARIABLE, |text| {
        let path = Reference::existing(text.as_ref(), &[Path::new(""), &workspace_root()])
            .unwrap_or(text.into());
        Case::load(&path).map(|case| (path, case))
    })?;
    match chosen {
        Some((_, Case { explorer: None, image: None, .. })) => Err(Error::Usage(format!(
            "{CASE_VARIABLE}: that is a scenario's case; use CRASHLAB_SEED"
        ))),
        chosen => Ok(chosen),
    }
}

impl<Op: Clone + Debug> Explorer<'_, Op> {
    pub(super) fn explore(&self) -> Result<(Explored, Vec<Failure>), Error> {
        let reporter = test_reporter(self.out.clone());
        let watchdog = &self.watchdog(&reporter)?;
        let (seed, time) = (start_variable()?.unwrap_or(self.seed), time_variable()?.or(self.time));
        let keeps_going = self.keeps_going.unwrap_or(time.is_some());
        let is_drawn = matches!(self.operations, Operations::Drawn(_));
        let is_campaign = keeps_going || time.is_some() || is_drawn || !self.accepted.is_empty();
        let effort = Effort {
            first: Images::up_to(self.images),
            again: Images::FEW,
            second_crashes: if is_campaign { SECOND_CRASHES_PER_ROUND } else { usize::MAX },
            fails_calls: self.fails_calls,
            seed,
            is_campaign,
        };
        match chosen_case()?.filter(|(_, case)| case.explorer.as_ref() == Some(&self.program.name))
        {
            Some((_, case)) => {
                replay(self.whole(case.plan.world.schedule, effort, watchdog)?, case, &reporter)
            }
            None if is_campaign => self.campaign(effort, (keeps_going, time), watchdog, &reporter),
            None => sweep(self.whole(0, effort, watchdog)?, &reporter),
        }
    }

    /// All the operations of one workload. If they are drawn, the plan keeps their seed as its schedule.
    fn whole<'a>(
        &'a self,
        seed: u32,
        effort: Effort,
        watchdog: &'a Watchdog,
    ) -> Result<Whole<'a, Op>, Error> {
        let (operations, seed) = match &self.operations {
            Operations::Fixed(operations) => (operations.clone(), 0),
            Operations::Drawn(draw) => (draw(seed)?, seed),
        };
        let mut plan =
            processes::plan(self.profile, self.tears_sectors, 1..=operations.len() as u32);
        plan.world.schedule = seed;
        let trial = BlockingTrial::new(&self.program, operations, effort, watchdog);
        Ok(Reproducer {
            trial,
            options: DrawOptions::default(),
            plan,
            source: Source::Derived("sweep"),
        })
    }

    fn campaign(
        &self,
        effort: Effort,
        (keeps_going, time): (bool, Option<Duration>),
        watchdog: &Watchdog,
        reporter: &Reporter,
    ) -> Result<(Explored, Vec<Failure>), Error> {
        let deadline = time.and_then(|time| Instant::now().checked_add(time));
        let mut findings = Findings::new(reporter, &self.accepted, keeps_going, deadline);
        let is_drawn = matches!(self.operations, Operations::Drawn(_));
        let rounds = match time {
            Some(_) => u64::MAX,
            None if is_drawn => DRAWN_WORKLOADS,
            None => 1,
        };
        let (mut total, mut calls, mut kept, mut refusal) = (Coverage::default(), 0, None, None);
        for round in 0..rounds {
            let effort = Effort { seed: effort.seed.wrapping_add(round), ..effort };
            // A trial remembers its verdicts, so one whose operations stay the same is kept.
            let whole = match kept.take() {
                Some(whole) if !is_drawn => whole,
                _ => self.whole(mix(effort.seed, 0) as u32, effort, watchdog)?,
            };
            let Reproducer { trial, plan, .. } = &whole;
            // A strategy may well draw a workload that does nothing, as long as it does not always.
            if let Err(error) = trial.refuse_if_untestable(plan) {
                refusal = Some(error);
                if is_drawn
                    && (calls > 0 || round < DRAWN_WORKLOADS)
                    && deadline.is_none_or(|end| Instant::now() < end)
                {
                    continue;
                }
                break;
            }
            let mut campaign = Campaign::new(trial, plan, effort, deadline)?;
            campaign.run(&mut |failing| findings.add(trial, failing))?;
            let Campaign { coverage, is_complete, .. } = campaign;
            if is_drawn || round == 0 {
                calls += trial.calls(plan);
                total.add(&coverage);
            } else {
                total.checks += coverage.checks;
            }
            if !is_complete || findings.are_enough() || !is_drawn && coverage.checks == 0 {
                break;
            }
            kept = Some(whole);
        }
        match refusal.filter(|_| calls == 0 && findings.failures.is_empty()) {
            Some(refusal) => Err(refusal),
            None => Ok((
                Explored { calls, accepted: findings.accepted(), ..Explored::of_campaign(&total) },
                findings.failures,
            )),
        }
    }

    /// A run that hangs cannot be stopped. So its plan is saved as it is, and the process ends.
    fn watchdog(&self, reporter: &Reporter) -> Result<Watchdog, Error> {
        let limit = WATCHDOG.clone().map_err(Error::Usage)?.saturating_mul(WATCHDOG_LIMITS);
        let (name, reporter) = (self.program.name.clone(), reporter.clone());
        Ok(Watchdog::start(limit, move |plan: Plan| {
            let who = if plan.faults.iter().any(|fault| fault.kind.is_crash()) {
                "a check after a crash"
            } else {
                "the workload or the check"
            };
            warn(format_args!(
                "\nUNTRUSTED {name}\n  {who} has not returned within {}.",
                humantime::format_duration(limit)
            ));
            warn("  If it is only slow, raise CRASHLAB_WATCHDOG.");
            match reporter.save_hanging(&name, plan) {
                Ok(path) => {
                    warn(format_args!("  replay  {}", reporter.invocation.replay_file(&path)))
                }
                Err(error) => warn(format_args!("error: {error}")),
            }
            std::process::exit(UNTRUSTED);
        }))
    }
}

fn sweep<Op: Clone + Debug>(
    whole: Whole<'_, Op>,
    reporter: &Reporter,
) -> Result<(Explored, Vec<Failure>), Error> {
    let Reproducer { trial, plan, .. } = &whole;
    trial.refuse_if_untestable(plan)?;
    let calls = trial.calls(plan);
    let (coverage, failing) = Sweep::new(trial, plan, trial.effort())?.run()?;
    let failure = failing.map(|plan| reporter.investigate_failing(&Reproducer { plan, ..whole }));
    Ok((Explored { calls, ..Explored::of_sweep(&coverage) }, Vec::from_iter(failure.transpose()?)))
}

/// Runs a case as it is, with no search and no shrinking.
fn replay<Op: Clone + Debug>(
    whole: Whole<'_, Op>,
    Case { plan, steps, .. }: Case,
    reporter: &Reporter,
) -> Result<(Explored, Vec<Failure>), Error> {
    let has_same_settings = plan.world == whole.plan.world && plan.settings == whole.plan.settings;
    // The case of a run that hung has no words to compare.
    if !has_same_settings || !steps.is_empty() && whole.trial.describe(&plan)?.lines() != steps {
        return Err(Error::Usage(format!(
            "the operations, disk calls or settings have changed since the case was saved; explore without {CASE_VARIABLE}"
        )));
    }
    let explored = Explored { calls: whole.trial.calls(&plan), images: 1, ..Explored::default() };
    let Some(violation) = whole.trial.record(&plan)?.violation else {
        return Ok((explored, Vec::new()));
    };
    let case = Reproducer { plan: plan.clone(), ..whole };
    let mut failure = reporter.failure_of_run(&case, &violation);
    reporter.explain_and_save(&mut failure, &case, plan)?;
    Ok((explored, vec![failure]))
}
