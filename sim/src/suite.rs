//! A set of scenarios, with their types erased so that the rest of the harness can hold them.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crashlab_env::Bug;
use serde::{Deserialize, Serialize};
use serde_json::to_value;

use crate::id::SeedId;
use crate::plan::{Narrowing, Plan, PlanText, Twist, WorldSettings, draw};
use crate::words::lookup;
use crate::world::{Outcome, Setup, Watch};
use crate::{About, Error, Scenario, Workload};

/// The scenarios of one project. It gives them a command line and `cargo test` entries.
#[derive(Clone)]
#[must_use]
pub struct Suite {
    pub(crate) name: &'static str,
    pub(crate) build: Build,
    pub(crate) scenarios: Vec<Arc<dyn Runnable>>,
}

/// What a seed number is relative to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Build {
    /// The commit, with `-dirty` if the tree had changes; or the crate version outside git.
    pub(crate) commit: String,
    pub(crate) toolchain: String,
}

impl Suite {
    /// An empty suite. `name` is that of its program, and `build` is printed beside every seed
    /// ID: the commit if it is known, or the crate's version.
    pub fn new(name: &'static str, build: &str) -> Self {
        let build = Build { commit: build.into(), toolchain: env!("CRASHLAB_TOOLCHAIN").into() };
        Self { name, build, scenarios: Vec::new() }
    }

    /// Adds a scenario.
    pub fn with<S: Scenario>(mut self) -> Self {
        self.scenarios.push(Arc::new(Typed::<S> { about: S::about(), scenario: PhantomData }));
        self
    }

    pub(crate) fn scenario(&self, name: &str) -> Result<&Arc<dyn Runnable>, Error> {
        lookup("scenario", name, &self.scenarios, |scenario| scenario.about().name)
    }

    pub(crate) fn bug(&self, name: &str) -> Result<Bug, Error> {
        let bugs = self.scenarios.iter().flat_map(|scenario| &scenario.about().bugs);
        lookup("bug", name, bugs.map(|(bug, _)| *bug), |bug| bug.name())
    }

    /// The scenario and bug that an ID names.
    pub(crate) fn subject(&self, id: &SeedId) -> Result<Subject, Error> {
        let scenario = self.scenario(&id.scenario)?.clone();
        let bug = id.bug.as_deref().map(|name| self.bug(name)).transpose()?;
        let subject = Subject { scenario, bug, seed: id.seed };
        match bug {
            Some(bug) if !subject.scenario.has_bug(bug) => Err(Error::Usage(format!(
                "scenario `{}` has no bug `{}`; `list` shows where each belongs",
                id.scenario,
                bug.name()
            ))),
            _ => Ok(subject),
        }
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.scenarios.iter().map(|scenario| scenario.about().name)).finish()
    }
}

/// A seed ID whose names are known to exist.
#[derive(Clone)]
pub(crate) struct Subject {
    pub(crate) scenario: Arc<dyn Runnable>,
    pub(crate) bug: Option<Bug>,
    pub(crate) seed: u64,
}

impl Subject {
    pub(crate) fn id(&self) -> SeedId {
        let (scenario, bug) =
            (self.scenario.about().name.into(), self.bug.map(|b| b.name().into()));
        SeedId { scenario, seed: self.seed, bug }
    }

    pub(crate) fn without_bug(&self) -> Self {
        Self { bug: None, ..self.clone() }
    }

    pub(crate) fn run(&self, plan: &Plan, watch: Watch) -> Result<Outcome, Error> {
        self.scenario.run(self, plan, watch)
    }

    pub(crate) fn record(&self, plan: &Plan) -> Result<Outcome, Error> {
        self.run(plan, Watch { record: true, ..Watch::default() })
    }
}

pub(crate) trait Runnable: Send + Sync {
    fn about(&self) -> &About;
    /// The names that `--set` takes.
    fn setting_names(&self) -> Vec<String>;
    fn default_settings(&self) -> serde_json::Value;
    fn plan(&self, seed: u64, narrowing: &Narrowing, twists: &[Twist]) -> Result<Plan, Error>;
    /// Also validates.
    fn describe(&self, plan: &Plan) -> Result<PlanText, Error>;
    fn run(&self, subject: &Subject, plan: &Plan, watch: Watch) -> Result<Outcome, Error>;
    /// Draws and runs a plan without a detour through JSON. Also gives its number of steps.
    fn run_seed(
        &self,
        subject: &Subject,
        narrowing: &Narrowing,
        twists: &[Twist],
        watch: Watch,
    ) -> Result<(Outcome, usize), Error>;

    fn has_bug(&self, bug: Bug) -> bool {
        self.about().bugs.iter().any(|(known, _)| *known == bug)
    }
}

struct Typed<S> {
    about: About,
    scenario: PhantomData<fn() -> S>,
}

type TypedPlan<S> = Plan<<S as Scenario>::Settings, <S as Scenario>::Op>;

impl<S: Scenario> Typed<S> {
    fn validated(&self, plan: TypedPlan<S>) -> Result<TypedPlan<S>, Error> {
        let operations: Vec<&S::Op> = plan.operations.iter().map(|step| &step.op).collect();
        S::validate(&plan.settings, &operations).map_err(Error::Plan)?;
        plan.validate(&self.about.faults, &S::targets(&plan.settings)).map_err(Error::Plan)?;
        Ok(plan)
    }

    fn parse(&self, plan: &Plan) -> Result<TypedPlan<S>, Error> {
        self.validated(
            plan.convert(|v| Deserialize::deserialize(v), |v| Deserialize::deserialize(v))?,
        )
    }

    fn execute(&self, subject: &Subject, plan: TypedPlan<S>, watch: Watch) -> Outcome {
        let Plan { world, settings, operations, faults } = plan;
        let setup = Setup {
            world,
            faults,
            targets: S::targets(&settings).into_iter().map(|target| target.name).collect(),
            bug: subject.bug.map(Bug::name),
            time_limit: self.about.time_limit,
            converge_limit: self.about.converge_limit,
            watch,
        };
        let scenario = move |world| S::run(world, settings, Workload::new(operations));
        crate::run::execute(subject.id().to_string(), setup, scenario)
    }
}

impl<S: Scenario> Runnable for Typed<S> {
    fn about(&self) -> &About {
        &self.about
    }

    fn setting_names(&self) -> Vec<String> {
        let groups =
            [to_value(WorldSettings::default()).unwrap_or_default(), self.default_settings()];
        groups
            .iter()
            .filter_map(|group| group.as_object())
            .flat_map(|map| map.keys().cloned())
            .collect()
    }

    fn default_settings(&self) -> serde_json::Value {
        to_value(S::Settings::default()).unwrap_or_default()
    }

    fn plan(&self, seed: u64, narrowing: &Narrowing, twists: &[Twist]) -> Result<Plan, Error> {
        let plan = self.validated(draw::<S>(&self.about, seed, narrowing, twists)?)?;
        plan.convert(|settings| to_value(settings), |op| to_value(op))
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        Ok(PlanText::new(&self.parse(plan)?))
    }

    fn run(&self, subject: &Subject, plan: &Plan, watch: Watch) -> Result<Outcome, Error> {
        Ok(self.execute(subject, self.parse(plan)?, watch))
    }

    fn run_seed(
        &self,
        subject: &Subject,
        narrowing: &Narrowing,
        twists: &[Twist],
        watch: Watch,
    ) -> Result<(Outcome, usize), Error> {
        let plan = self.validated(draw::<S>(&self.about, subject.seed, narrowing, twists)?)?;
        let steps = plan.steps();
        Ok((self.execute(subject, plan, watch), steps))
    }
}
