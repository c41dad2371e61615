//! A scenario as a trial, with its types erased so that the rest of the harness can hold it.

use std::sync::Arc;

use crashlab_env::Bug;
use serde::Deserialize;
use serde_json::{Value, to_value};

use super::{Definition, Effort, Images, SeedId, Trial, TrialId};
use crate::Error;
use crate::plan::{
    About, Draw, DrawOptions, Material, Mutation, Plan, PlanText, WorldSettings, draw_from,
};
use crate::world::{Outcome, RunOptions, Setup, Workload, run};

/// Each crash costs a whole run, so a sweep samples the crashes inside recovery.
const IMAGES: Images = Images { most: 32, attempts: 256, random: 8 };
const EFFORT: Effort = Effort {
    first: IMAGES,
    again: IMAGES,
    second_crashes: 6_000,
    fails_calls: false,
    seed: 0,
    is_campaign: false,
};

/// A scenario, with the seed and the planted bug that an ID names.
#[derive(Clone)]
pub(crate) struct ScenarioTrial {
    pub(crate) scenario: Arc<dyn AnyScenario>,
    pub(crate) bug: Option<Bug>,
    pub(crate) seed: u64,
}

impl ScenarioTrial {
    pub(crate) fn seed_id(&self) -> SeedId {
        let (scenario, bug) =
            (self.scenario.about().name.into(), self.bug.map(|b| b.name().into()));
        SeedId { scenario, seed: self.seed, bug }
    }

    pub(crate) fn without_bug(&self) -> Self {
        Self { bug: None, ..self.clone() }
    }
}

impl Trial for ScenarioTrial {
    fn id(&self) -> TrialId {
        TrialId::Seed(self.seed_id())
    }

    fn validate(&self, plan: &Plan) -> Result<(), Error> {
        self.describe(plan).map(drop)
    }

    fn run(&self, plan: &Plan, options: RunOptions) -> Result<Outcome, Error> {
        self.scenario.run(self, plan, options)
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        self.scenario.describe(plan)
    }

    fn default_settings(&self) -> Value {
        self.scenario.default_settings()
    }

    fn drawn_plan(&self, seed: u64) -> Option<Plan> {
        self.scenario.plan(Draw::new(seed, &DrawOptions::default())).ok()
    }

    fn is_scheduled(&self) -> bool {
        true
    }

    fn effort(&self) -> Effort {
        EFFORT
    }

    fn source_file(&self) -> &'static str {
        self.scenario.about().source_file
    }
}

/// A scenario whose settings and operations are handled as JSON.
pub(crate) trait AnyScenario: Send + Sync {
    fn about(&self) -> &About;
    fn default_settings(&self) -> Value;
    fn plan(&self, draw: Draw<'_>) -> Result<Plan, Error>;
    fn describe(&self, plan: &Plan) -> Result<PlanText, Error>;
    fn run(
        &self,
        trial: &ScenarioTrial,
        plan: &Plan,
        options: RunOptions,
    ) -> Result<Outcome, Error>;
    /// Draws and runs a plan without a detour through JSON. It also gives the number of steps.
    fn run_seed(
        &self,
        trial: &ScenarioTrial,
        draw: Draw<'_>,
        options: RunOptions,
    ) -> Result<(Outcome, usize), Error>;

    fn has_bug(&self, bug: Bug) -> bool {
        self.about().bugs.iter().any(|(known, _)| *known == bug)
    }

    fn can_plant(&self, bug: Bug) -> bool {
        self.has_bug(bug) || self.about().other_bugs.contains(&bug)
    }

    /// The names that `--set` takes.
    fn setting_names(&self) -> Vec<String> {
        let groups =
            [to_value(WorldSettings::default()).unwrap_or_default(), self.default_settings()];
        groups.iter().filter_map(Value::as_object).flat_map(|map| map.keys().cloned()).collect()
    }
}

pub(crate) struct Typed<S> {
    pub(crate) about: About,
    pub(crate) scenario: Arc<S>,
}

type TypedPlan<S> = Plan<<S as Definition>::Settings, <S as Definition>::Op>;

impl<S: Definition> Typed<S> {
    fn validated(&self, plan: TypedPlan<S>) -> Result<TypedPlan<S>, Error> {
        let operations: Vec<&S::Op> = plan.operations.iter().map(|step| &step.op).collect();
        self.scenario.validate(&plan.settings, &operations).map_err(Error::Plan)?;
        plan.validate(&self.about.faults, &self.scenario.targets(&plan.settings))
            .map_err(Error::Plan)?;
        Ok(plan)
    }

    fn draw(&self, draw: Draw<'_>) -> Result<TypedPlan<S>, Error> {
        let carried = draw.mutations.first().and_then(Mutation::carried);
        let carried = carried.map(|plan| self.parse(plan)).transpose()?;
        let settings = match &carried {
            Some(plan) => plan.settings.clone(),
            None => draw.settings(self.scenario.settings())?,
        };
        self.scenario.validate(&settings, &[]).map_err(Error::Plan)?;
        let (strategy, targets) =
            (&self.scenario.operations(&settings), &self.scenario.targets(&settings));
        let mut plan = match carried {
            Some(plan) => plan,
            None => draw.plan(&self.about, settings.clone(), strategy, targets)?,
        };
        let workload = &|seed| draw_from(strategy, seed);
        let material = Material { about: &self.about, options: draw.options, targets, workload };
        draw.mutations.iter().try_for_each(|mutation| mutation.apply(&mut plan, &material))?;
        self.validated(plan)
    }

    fn parse(&self, plan: &Plan) -> Result<TypedPlan<S>, Error> {
        let typed = plan.convert(|v| Deserialize::deserialize(v), |v| Deserialize::deserialize(v));
        self.validated(typed?)
    }

    fn execute(&self, trial: &ScenarioTrial, plan: TypedPlan<S>, options: RunOptions) -> Outcome {
        let time_limit = self.about.time_limit.saturating_add(plan.waiting_time());
        let Plan { world, settings, operations, faults } = plan;
        let subjects =
            |op: &S::Op| if options.record { self.scenario.subjects(op) } else { Vec::new() };
        let workload = Workload::new(operations, subjects);
        let setup = Setup {
            world,
            faults,
            targets: self
                .scenario
                .targets(&settings)
                .into_iter()
                .map(|target| target.name)
                .collect(),
            bug: trial.bug.map(Bug::name),
            time_limit,
            converge_limit: self.about.converge_limit,
            failed_calls_max: self.about.failed_calls_max,
            uses_tokio: self.about.uses_tokio,
            decoder: S::decode,
            options,
        };
        let scenario = self.scenario.clone();
        let main: run::Main = Box::new(|world| Box::pin(scenario.run(world, settings, workload)));
        run::execute(trial.id().to_string(), setup, main)
    }
}

impl<S: Definition> AnyScenario for Typed<S> {
    fn about(&self) -> &About {
        &self.about
    }

    fn default_settings(&self) -> Value {
        to_value(S::Settings::default()).unwrap_or_default()
    }

    fn plan(&self, draw: Draw<'_>) -> Result<Plan, Error> {
        self.draw(draw)?.convert(|settings| to_value(settings), |op| to_value(op))
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        Ok(PlanText::new(&self.parse(plan)?))
    }

    fn run(
        &self,
        trial: &ScenarioTrial,
        plan: &Plan,
        options: RunOptions,
    ) -> Result<Outcome, Error> {
        Ok(self.execute(trial, self.parse(plan)?, options))
    }

    fn run_seed(
        &self,
        trial: &ScenarioTrial,
        draw: Draw<'_>,
        options: RunOptions,
    ) -> Result<(Outcome, usize), Error> {
        let plan = self.draw(draw)?;
        let steps = plan.steps();
        Ok((self.execute(trial, plan, options), steps))
    }
}
