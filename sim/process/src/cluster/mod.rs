//! A cluster of unmodified programs as a scenario. It gets the harness's search, shrinking, cases and reports.
//!
//! Each node's `setup` runs once, and one run without faults then shows where faults can be aimed.

mod adapter;
mod calls;
mod draw;
mod file;
mod guests;
mod hosts;
mod injector;
mod log;
mod models;
mod moments;
mod oracle;
mod run;
mod script;
mod spec;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use crashlab_disk::Tree;
use crashlab_harness::plan::{About, Draw, DrawOptions, Micros, Plan, PlanText, Target};
use crashlab_harness::run::{Outcome, RunOptions};
use crashlab_harness::search::interrupted;
use crashlab_harness::trial::{AnyScenario, ScenarioTrial};
use crashlab_harness::verdict::is_untrusted;
use crashlab_harness::{Error, Invariant};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::scratch::{Folder, Scratch};
use crate::supervisor::{FIRST_PID, Settings, Supervisor};
use moments::Survey;
use run::Run;

pub use spec::{Client, Command, DAMAGE, FAULTS, NodeSpec, Spec};

pub const CLIENT: Invariant = Invariant::new("client", "The client ends without an error");
pub const CHECK: Invariant = Invariant::new("check", "The check passes once faults have stopped");
pub const STAYS_UP: Invariant =
    Invariant::new("stays-up", "Once faults stop, every node comes back and stays up");

/// The calendar at the start of each run, which is 18 May 2033. No real file has a time near that.
const EPOCH: Duration = Duration::from_secs(2_000_000_000);

/// What a seed draws of the machines.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Machines {
    cores: u8,
    switch_one_in: u32,
    stall_one_in: u32,
    /// How much longer the client waits before it begins, for nodes that start slowly and have no `ready`.
    warm_up_us: Micros,
}

impl Default for Machines {
    fn default() -> Self {
        Self { cores: 2, switch_one_in: 8, stall_one_in: 0, warm_up_us: Micros(0) }
    }
}

impl Machines {
    /// A stored case need not have any settings.
    fn of(plan: &Plan) -> Result<Self, Error> {
        Ok(Option::deserialize(&plan.settings)?.unwrap_or_default())
    }
}

/// What every run starts from.
struct Prepared {
    /// What the setup has left on each node.
    images: Vec<Tree>,
    programs: BTreeSet<PathBuf>,
}

pub struct Cluster {
    spec: Spec,
    about: About,
    scratch: Scratch,
    /// An error is a reason why no run can tell anything.
    prepared: OnceLock<Result<Prepared, String>>,
    survey: OnceLock<Result<Survey, String>>,
}

fn once<T>(
    cell: &OnceLock<Result<T, String>>,
    make: impl FnOnce() -> Result<T, Error>,
) -> Result<&T, Error> {
    let made = cell.get_or_init(|| make().map_err(|error| error.to_string())).as_ref();
    made.map_err(
        |why| if interrupted() { Error::Interrupted } else { Error::CannotTell(why.clone()) },
    )
}

impl Cluster {
    /// Reads a cluster's file. A worker is given the scratch folder of the search that has started it.
    pub fn load(path: &Path, scratch: Option<&Path>) -> Result<Self, Error> {
        let spec = file::load(path)?;
        let mut about =
            About::new(spec.name.clone().leak(), "A cluster of programs, and its client");
        about.source_file = "";
        Self::new(spec, about, scratch)
    }

    pub fn new(spec: Spec, about: About, scratch: Option<&Path>) -> Result<Self, Error> {
        let about = about.faults(&spec.faults).invariants(&[CLIENT, CHECK, STAYS_UP]);
        let scratch = scratch.map_or_else(Scratch::new, |root| Ok(Scratch::within(root)))?;
        Ok(Self { spec, about, scratch, prepared: OnceLock::new(), survey: OnceLock::new() })
    }

    pub fn scratch(&self) -> &Path {
        &self.scratch.root
    }

    fn settings(&self, seed: u64, machines: &Machines) -> Settings {
        Settings {
            seed,
            is_repeatable: true,
            epoch: EPOCH,
            first_pid: FIRST_PID,
            cores: machines.cores,
            switch_one_in: machines.switch_one_in.into(),
            stall_one_in: machines.stall_one_in.into(),
            sync_time: Duration::ZERO,
            takes_stacks: false,
            lines: None,
            pause_at: None,
            holds: Vec::new(),
            polling_loops: Vec::new(),
            absent_calls: self.spec.absent_calls.clone(),
            allowed: self.spec.allowed.clone(),
            runs_functions: false,
            is_interrupted: interrupted,
        }
    }

    /// Supervises the nodes and the client's machine, whose folders start with these images. It starts again whenever
    /// a thread is found polling.
    fn supervise<T: Send>(
        &self,
        mut settings: Settings,
        images: &[Tree],
        drive: impl Fn(&mut Supervisor<'_>, &[Folder]) -> Result<T, Error> + Sync,
    ) -> Result<T, Error> {
        loop {
            let (result, found) =
                self.supervise_once(settings.clone(), images, |supervisor, folders| {
                    let result = drive(supervisor, folders);
                    Ok((result, supervisor.new_polling_loop.take()))
                })?;
            match found {
                Some(found) => settings.polling_loops.push(found),
                None => return result,
            }
        }
    }

    fn supervise_once<T: Send>(
        &self,
        settings: Settings,
        images: &[Tree],
        drive: impl FnOnce(&mut Supervisor<'_>, &[Folder]) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let folders = Vec::from_iter(self.spec.names().map(|_| self.scratch.new_folder()));
        let empty = Tree::default();
        let result = (|| {
            let images = images.iter().chain(std::iter::repeat(&empty));
            folders.iter().zip(images).try_for_each(|(folder, image)| folder.fill(image))?;
            let nodes = Vec::from_iter(self.spec.names().zip(&folders));
            Supervisor::with("supervisor", settings, &nodes, |supervisor| {
                drive(supervisor, &folders)
            })
        })();
        folders.into_iter().for_each(Folder::remove);
        result
    }

    fn prepared(&self) -> Result<&Prepared, Error> {
        once(&self.prepared, || {
            // The setup's files are older than any run, and its ids are no process's.
            let epoch = EPOCH - hosts::SETUP_TIME_MAX;
            let settings = Settings {
                epoch,
                first_pid: 2 * FIRST_PID - 1_000_000,
                ..self.settings(0, &Machines::default())
            };
            self.supervise(settings, &[], |supervisor, folders| {
                let images = hosts::set_up(supervisor, &self.spec, folders)?;
                Ok(Prepared { images, programs: supervisor.programs.clone() })
            })
        })
    }

    fn survey(&self) -> Result<&Survey, Error> {
        once(&self.survey, || {
            let options = DrawOptions { faults: Some(Vec::new()), ..DrawOptions::default() };
            let run_after = |warm_up| {
                let plan = draw::plan(
                    &self.spec,
                    &Survey { warm_up, ..Survey::default() },
                    Draw::new(0, &options),
                )?;
                let (outcome, survey) =
                    self.run_plan(&plan, RunOptions { survey: true, ..RunOptions::default() })?;
                Ok::<_, Error>((outcome, Survey { warm_up, ..survey }))
            };
            let (mut outcome, mut survey) = run_after(Duration::ZERO)?;
            if let Some(warm_up) = survey.late_first_answer {
                (outcome, survey) = run_after(warm_up)?;
            }
            let doubt = match outcome.violation {
                Some(violation) if is_untrusted(violation.invariant.name()) => {
                    Some(violation.message)
                }
                Some(violation) if survey.was_stopped => {
                    Some(format!("with no fault at all, {}", violation.message))
                }
                Some(_) => None,
                None => survey.doubt(&self.spec),
            };
            doubt.map_or(Ok(survey), |doubt| Err(Error::CannotTell(doubt)))
        })
    }

    fn run_plan(&self, plan: &Plan, options: RunOptions) -> Result<(Outcome, Survey), Error> {
        self.describe(plan)?;
        let prepared = self.prepared()?;
        let settings = Settings {
            sync_time: plan.world.disk_latency.into(),
            takes_stacks: options.follow_polls && options.lines.is_none()
                || options.at_event.is_some() && options.record,
            lines: options.lines.clone(),
            holds: options.holds.clone(),
            pause_at: options.at_event.map(|(event, _)| event),
            ..self.settings(plan.world.schedule.into(), &Machines::of(plan)?)
        };
        self.supervise(settings, &prepared.images, |supervisor, folders| {
            let run = Run::new(supervisor, &self.spec, plan, &options, folders, &prepared.images)?;
            let (mut outcome, survey) = run.finish(Machines::of(plan)?.warm_up_us.into())?;
            outcome.programs.extend(prepared.programs.iter().chain(&self.spec.files).cloned());
            outcome.programs.retain(|path| !path.starts_with(self.scratch()));
            Ok((outcome, survey))
        })
    }
}

impl AnyScenario for Cluster {
    fn about(&self) -> &About {
        &self.about
    }

    fn check_build(&self) -> Result<(), Error> {
        Ok(())
    }

    fn runs_programs(&self) -> bool {
        true
    }

    fn device_probes(&self) -> Vec<crashlab_env::Probe> {
        Vec::new()
    }

    fn default_settings(&self) -> Value {
        serde_json::to_value(Machines::default()).unwrap_or_default()
    }

    fn plan(&self, draw: Draw<'_>) -> Result<Plan, Error> {
        draw::plan(&self.spec, self.survey()?, draw)
    }

    fn describe(&self, plan: &Plan) -> Result<PlanText, Error> {
        let targets = Vec::from_iter(
            self.spec.nodes.iter().map(|node| Target::new(&node.name, spec::FAULTS)),
        );
        plan.validate(spec::FAULTS, &targets).map_err(Error::Plan)?;
        let machines = Machines::of(plan)?;
        if !(1..=16).contains(&machines.cores)
            || machines.switch_one_in == 0
            || machines.stall_one_in == 1
        {
            return Err(Error::Plan("`cores` must be from 1 to 16, `switch_one_in` at least 1, and `stall_one_in` not 1".to_owned()));
        }
        let workload = || {
            self.spec.client.workload().ok_or_else(|| {
                Error::Plan("it has operations, and this client is a script".to_owned())
            })
        };
        let operations = plan.operations.iter().map(|step| workload()?.describe(&step.op));
        let mut text = PlanText::new(plan, operations.collect::<Result<_, _>>()?);
        let of_scenarios = ["late_effects=", "small_limits=", "buggify_percent=", "oracle_budget="];
        text.settings.retain(|setting| !of_scenarios.iter().any(|name| setting.starts_with(name)));
        Ok(text)
    }

    fn run(&self, _: &ScenarioTrial, plan: &Plan, options: RunOptions) -> Result<Outcome, Error> {
        self.run_plan(plan, options).map(|(outcome, _)| outcome)
    }

    fn run_seed(
        &self,
        trial: &ScenarioTrial,
        draw: Draw<'_>,
        options: RunOptions,
    ) -> Result<(Outcome, usize), Error> {
        let plan = self.plan(draw)?;
        self.run(trial, &plan, options).map(|outcome| (outcome, plan.steps()))
    }
}
