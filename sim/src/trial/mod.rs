//! What can be tried. A trial takes a plan and gives an outcome: a verdict and a record of events.
//!
//! Crash points, shrinking, causes, cases and reports are all written against [`Trial`], so they
//! serve a scenario in the simulated world, a blocking workload and a recorded program alike.

pub(crate) mod blocking;
mod definition;
mod determinism;
mod id;
pub(crate) mod processes;
#[cfg(feature = "exec")]
pub(crate) mod recorded;
#[cfg(not(feature = "exec"))]
pub(crate) mod recorded {
    /// It is not read, since nothing here could replay it.
    pub(crate) type Image = serde_json::Value;
}
mod scenario;
mod simulated;
mod suite;

use serde_json::Value;

pub(crate) use definition::Definition;
pub(crate) use determinism::divergence;
pub(crate) use id::{SeedId, TrialId, parse_number, unwrap_pasted};
pub use scenario::Scenario;
pub(crate) use simulated::{AnyScenario, ScenarioTrial, Typed};
pub(crate) use suite::Build;
pub use suite::Suite;

use crate::Error;
use crate::plan::{Plan, PlanText};
use crate::world::{Outcome, RunOptions};

pub(crate) trait Trial {
    fn id(&self) -> TrialId;

    /// Refuses a plan that it cannot run.
    fn validate(&self, plan: &Plan) -> Result<(), Error>;

    fn run(&self, plan: &Plan, options: RunOptions) -> Result<Outcome, Error>;

    /// The plan in words.
    fn describe(&self, plan: &Plan) -> Result<PlanText, Error>;

    /// The settings that shrinking moves towards.
    fn default_settings(&self) -> Value;

    /// The plan that this seed draws, if the trial draws its plans.
    fn drawn_plan(&self, _seed: u64) -> Option<Plan> {
        None
    }

    /// Whether the simulator schedules its tasks. If so, one plan always gives the same run, and
    /// the plan's `schedule` gives others.
    fn is_scheduled(&self) -> bool;

    /// How thoroughly a sweep crashes it.
    fn effort(&self) -> Effort;

    /// The file that holds the test. Its crate is the last place to look for a mistake.
    fn source_file(&self) -> &'static str;

    /// For a recorded program, the files that the plan's last crash leaves. A case holds those, since
    /// the program might not make the same calls again.
    fn image(&self, _plan: &Plan) -> Result<Option<recorded::Image>, Error> {
        Ok(None)
    }

    /// Runs it, and keeps its events.
    fn record(&self, plan: &Plan) -> Result<Outcome, Error> {
        self.run(plan, RunOptions { record: true, ..RunOptions::default() })
    }
}

impl<T: Trial + ?Sized> Trial for &T {
    fn id(&self) -> TrialId {
        (**self).id()
    }

    fn validate(&self, plan: &Plan) -> Result<(), Error> {
        (**self).validate(plan)
    }

    fn run(&self, plan: &Plan, options: RunOptions) -> Result<Outcome, Error> {
        (**self).run(plan, options)
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        (**self).describe(plan)
    }

    fn default_settings(&self) -> Value {
        (**self).default_settings()
    }

    fn drawn_plan(&self, seed: u64) -> Option<Plan> {
        (**self).drawn_plan(seed)
    }

    fn is_scheduled(&self) -> bool {
        (**self).is_scheduled()
    }

    fn effort(&self) -> Effort {
        (**self).effort()
    }

    fn source_file(&self) -> &'static str {
        (**self).source_file()
    }

    fn image(&self, plan: &Plan) -> Result<Option<recorded::Image>, Error> {
        (**self).image(plan)
    }
}

/// How thoroughly a sweep crashes a trial.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Effort {
    /// The images that are tried at each crash point.
    pub(crate) first: Images,
    /// The images whose recovery is crashed in turn.
    pub(crate) again: Images,
    /// Crashes inside recovery are sampled, to stay near this many in all.
    pub(crate) second_crashes: usize,
    /// Whether each call is also made to fail.
    pub(crate) fails_calls: bool,
    /// Decides the samples.
    pub(crate) seed: u64,
    /// Whether the search goes on past a failure. Shrinking then takes care to keep each failure's own
    /// losses, since another cause may show the same symptom.
    pub(crate) is_campaign: bool,
}

/// Which power losses are tried at one crash point.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Images {
    /// Every image is tried if there are at most this many, and `attempts` are enough to list them.
    pub(crate) most: usize,
    pub(crate) attempts: usize,
    /// Otherwise the three extremes are tried, and this many random images.
    pub(crate) random: usize,
}

impl Images {
    pub(crate) const FEW: Self = Self::up_to(4);

    /// The extreme that keeps everything is not counted, since a kill leaves the same files.
    pub(crate) const fn up_to(most: usize) -> Self {
        Self { most, attempts: most, random: most - 2 }
    }
}
