//! A scenario behind the harness's [`AnyScenario`].
//!
//! Only [`Inputs`] and [`InputSource`] are compiled for each scenario. They draw its settings and
//! operations, convert them to and from JSON, and start its `run`.

use std::sync::Arc;

use crashlab_env::{Bug, Probe};
use crashlab_harness::Error;
use crashlab_harness::plan::{About, Draw, FaultKind, Plan, PlanText, Step, Target};
use crashlab_harness::record::Decoder;
use crashlab_harness::run::{Outcome, RunOptions};
use crashlab_harness::trial::{AnyScenario, ScenarioTrial, Trial};
use serde::Deserialize;
use serde_json::{Value, to_value};

use super::Definition;
use crate::net::NET_PROBES;
use crate::run::{Main, Setup, execute};
use crate::{DISK_PROBES, Workload, engine};

/// The settings and operations of one run, in the scenario's own types.
trait Inputs {
    fn count(&self) -> usize;
    fn targets(&self) -> Vec<Target>;
    fn validate(&self) -> Result<(), String>;
    /// The settings, and then each operation.
    fn to_json(&self) -> serde_json::Result<(Value, Vec<Value>)>;
    fn operations_in_words(&self) -> Vec<String>;
    /// `steps` gives each operation its id and its pacing.
    fn into_main(self: Box<Self>, steps: &[Step], is_recorded: bool) -> Main;
}

trait InputSource: Send + Sync {
    fn default_settings(&self) -> Value;
    fn draw(&self, draw: Draw<'_>) -> Result<Box<dyn Inputs>, Error>;
    fn parse(&self, plan: &Plan) -> Result<Box<dyn Inputs>, Error>;
}

struct TypedInputs<D: Definition> {
    definition: Arc<D>,
    settings: D::Settings,
    operations: Vec<D::Op>,
}

impl<D: Definition> Inputs for TypedInputs<D> {
    fn count(&self) -> usize {
        self.operations.len()
    }

    fn targets(&self) -> Vec<Target> {
        self.definition.targets(&self.settings)
    }

    fn validate(&self) -> Result<(), String> {
        self.definition.validate(&self.settings, &Vec::from_iter(&self.operations))
    }

    fn to_json(&self) -> serde_json::Result<(Value, Vec<Value>)> {
        let mut operations = Vec::new();
        for op in &self.operations {
            operations.push(to_value(op)?);
        }
        Ok((to_value(&self.settings)?, operations))
    }

    fn operations_in_words(&self) -> Vec<String> {
        self.operations.iter().map(ToString::to_string).collect()
    }

    fn into_main(self: Box<Self>, steps: &[Step], is_recorded: bool) -> Main {
        let Self { definition, settings, operations } = *self;
        let subjects = |op: &D::Op| if is_recorded { definition.subjects(op) } else { Vec::new() };
        let workload = Workload::new(steps, operations, subjects);
        Box::new(|world| Box::pin(definition.run(world, settings, workload)))
    }
}

impl<D: Definition> InputSource for Arc<D> {
    fn default_settings(&self) -> Value {
        let settings = D::Settings::default();
        to_value(&settings).unwrap_or_default()
    }

    fn draw(&self, draw: Draw<'_>) -> Result<Box<dyn Inputs>, Error> {
        let settings = draw.settings(self.settings())?;
        self.validate(&settings, &[]).map_err(Error::Plan)?;
        let operations = draw.operations(self.operations(&settings))?;
        Ok(Box::new(TypedInputs { definition: self.clone(), settings, operations }))
    }

    fn parse(&self, plan: &Plan) -> Result<Box<dyn Inputs>, Error> {
        let settings = D::Settings::deserialize(&plan.settings)
            .map_err(|error| Error::Plan(format!("settings: {error}")))?;
        let mut operations = Vec::new();
        for Step { id, op, .. } in &plan.operations {
            let refuse = |error| Error::Plan(format!("operation {}: {error}", id.0));
            operations.push(D::Op::deserialize(op).map_err(refuse)?);
        }
        Ok(Box::new(TypedInputs { definition: self.clone(), settings, operations }))
    }
}

struct Erased {
    about: About,
    source: Box<dyn InputSource>,
    decoder: Decoder,
}

/// The scenario in the form that a suite holds.
#[doc(hidden)]
pub fn erase<D: Definition>(about: About, definition: D) -> Arc<dyn AnyScenario> {
    Arc::new(Erased { about, source: Box::new(Arc::new(definition)), decoder: D::decode })
}

impl Erased {
    fn validate(&self, plan: &Plan, inputs: &dyn Inputs) -> Result<(), Error> {
        inputs.validate().map_err(Error::Plan)?;
        plan.validate(&self.about.faults, &inputs.targets()).map_err(Error::Plan)
    }

    /// The plan has null in place of the inputs.
    fn draw(&self, draw: Draw<'_>) -> Result<(Plan, Box<dyn Inputs>), Error> {
        let inputs = self.source.draw(draw)?;
        let as_json = || inputs.to_json().map(|(_, operations)| operations).unwrap_or_default();
        let plan = draw.outline(&self.about, (inputs.count(), &as_json), &inputs.targets())?;
        self.validate(&plan, &*inputs)?;
        Ok((plan, inputs))
    }

    fn parse(&self, plan: &Plan) -> Result<Box<dyn Inputs>, Error> {
        let inputs = self.source.parse(plan)?;
        self.validate(plan, &*inputs)?;
        Ok(inputs)
    }

    fn execute(
        &self,
        trial: &ScenarioTrial,
        plan: &Plan,
        inputs: Box<dyn Inputs>,
        options: RunOptions,
    ) -> Outcome {
        let targets = inputs.targets().into_iter().map(|target| target.name).collect();
        let main = inputs.into_main(&plan.operations, options.record);
        let setup = Setup {
            world: plan.world.clone(),
            faults: plan.faults.clone(),
            targets,
            bug: trial.bug.map(Bug::name),
            time_limit: self.about.time_limit.saturating_add(plan.waiting_time()),
            converge_limit: self.about.converge_limit,
            failed_calls_max: self.about.failed_calls_max,
            decoder: self.decoder,
            options,
        };
        execute(trial.id().to_string(), setup, main)
    }
}

/// Puts the inputs into `plan`, with every default written out.
fn fill(mut plan: Plan, inputs: &dyn Inputs) -> Result<Plan, Error> {
    let (settings, operations) = inputs.to_json()?;
    plan.settings = settings;
    plan.operations.iter_mut().zip(operations).for_each(|(step, op)| step.op = op);
    Ok(plan)
}

impl AnyScenario for Erased {
    fn about(&self) -> &About {
        &self.about
    }

    fn check_build(&self) -> Result<(), Error> {
        if engine::AVAILABLE { Ok(()) } else { Err(Error::Usage(engine::FLAGS_MISSING.to_owned())) }
    }

    fn device_probes(&self) -> Vec<Probe> {
        let declares = |kind| self.about.faults.contains(&kind);
        let disk = DISK_PROBES.into_iter().filter(|_| declares(FaultKind::PowerLoss));
        let net = NET_PROBES.into_iter().filter(|_| declares(FaultKind::ConnectionReset));
        disk.chain(net).collect()
    }

    fn default_settings(&self) -> Value {
        self.source.default_settings()
    }

    fn plan(&self, draw: Draw<'_>) -> Result<Plan, Error> {
        let (plan, inputs) = self.draw(draw)?;
        fill(plan, &*inputs)
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        let inputs = self.parse(plan)?;
        Ok(PlanText::new(&fill(plan.clone(), &*inputs)?, inputs.operations_in_words()))
    }

    fn run(
        &self,
        trial: &ScenarioTrial,
        plan: &Plan,
        options: RunOptions,
    ) -> Result<Outcome, Error> {
        Ok(self.execute(trial, plan, self.parse(plan)?, options))
    }

    fn run_seed(
        &self,
        trial: &ScenarioTrial,
        draw: Draw<'_>,
        options: RunOptions,
    ) -> Result<(Outcome, usize), Error> {
        let (plan, inputs) = self.draw(draw)?;
        Ok((self.execute(trial, &plan, inputs, options), plan.steps()))
    }
}
