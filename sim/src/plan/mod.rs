//! A plan is everything that decides a run, as data: settings, operations and faults.

mod about;
mod draw;
mod edit;
mod fault;
mod fault_generator;
mod mutation;
mod options;
mod text;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use about::{About, Target};
pub(crate) use draw::{Draw, draw_from};
pub use fault::FaultKind;
pub(crate) use fault::{Anchor, Fault, LONG_OUTAGE, When};
pub(crate) use mutation::{Change, Material, Mutation};
pub(crate) use options::{DrawOptions, Tactic};
pub(crate) use text::{PlanText, StepText};

use crate::Error;
use crate::disk::Profile;

/// The most operations and faults in one plan.
const STEPS_MAX: usize = 100_000;
const DISK_LATENCY_MAX: Micros = Micros(100_000);

/// Names an operation or a fault. It stays the same when other steps are deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct StepId(pub(crate) u32);

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub(crate) struct Micros(pub(crate) u32);

impl From<Micros> for Duration {
    fn from(micros: Micros) -> Self {
        Self::from_micros(micros.0.into())
    }
}

impl From<Duration> for Micros {
    fn from(duration: Duration) -> Self {
        Self(duration.as_micros().try_into().unwrap_or(u32::MAX))
    }
}

/// A search runs plans in the scenario's own types. Everything else handles them as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Plan<Settings = Value, Op = Value> {
    pub(crate) world: WorldSettings,
    pub(crate) settings: Settings,
    pub(crate) operations: Vec<Step<Op>>,
    pub(crate) faults: Vec<Fault>,
}

/// The settings that every scenario has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WorldSettings {
    pub(crate) profile: Profile,
    /// The usual time of a sync. Other disk calls take a tenth of it.
    #[serde(rename = "disk_latency_us")]
    pub(crate) disk_latency: Micros,
    /// A disk call takes effect at any moment before it returns, and still does if it is dropped.
    pub(crate) late_effects: bool,
    /// About half of the limits that code asks `Env::limit` for are lowered.
    pub(crate) small_limits: bool,
    /// How often an enabled buggify point says yes.
    pub(crate) buggify_percent: u8,
    /// How many promises the durability oracle tests.
    pub(crate) oracle_budget: u16,
    /// Seeds the task order and every background stream.
    pub(crate) schedule: u32,
}

impl Default for WorldSettings {
    fn default() -> Self {
        Self {
            profile: Profile::Posix,
            disk_latency: Micros(500),
            late_effects: false,
            small_limits: false,
            buggify_percent: 0,
            oracle_budget: 2,
            schedule: 0,
        }
    }
}

/// An operation with its pacing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Step<Op> {
    pub(crate) id: StepId,
    /// It waits for this client's previous operation, and runs beside the others'.
    #[serde(default)]
    pub(crate) client: u8,
    #[serde(default, rename = "pause_us")]
    pub(crate) pause: Micros,
    pub(crate) op: Op,
}

impl<Settings, Op> Plan<Settings, Op> {
    pub(crate) fn steps(&self) -> usize {
        self.operations.len() + self.faults.len()
    }

    /// The ids of its operations, and then of its faults.
    pub(crate) fn ids(&self) -> impl Iterator<Item = StepId> {
        self.operations.iter().map(|step| step.id).chain(self.faults.iter().map(|fault| fault.id))
    }

    pub(crate) fn next_id(&self) -> StepId {
        StepId(self.ids().max().map_or(1, |last| last.0.wrapping_add(1)))
    }

    /// How long the plan itself may keep a run waiting, with its pauses and its faults.
    pub(crate) fn waiting_time(&self) -> Duration {
        let pauses = self.operations.iter().map(|step| Duration::from(step.pause));
        let faults = self.faults.iter().map(|fault| match fault.when {
            When::Time(delay) => fault.effect_time() + delay.into(),
            _ => fault.effect_time(),
        });
        pauses.chain(faults).sum()
    }

    /// The same plan with its settings and operations in other types.
    pub(crate) fn convert<S, O>(
        &self,
        settings: impl FnOnce(&Settings) -> serde_json::Result<S>,
        op: impl Fn(&Op) -> serde_json::Result<O>,
    ) -> Result<Plan<S, O>, Error> {
        let step = |step: &Step<Op>| match op(&step.op) {
            Ok(op) => Ok(Step { id: step.id, client: step.client, pause: step.pause, op }),
            Err(error) => Err(Error::Plan(format!("operation {}: {error}", step.id.0))),
        };
        Ok(Plan {
            world: self.world.clone(),
            settings: settings(&self.settings)
                .map_err(|e| Error::Plan(format!("settings: {e}")))?,
            operations: self.operations.iter().map(step).collect::<Result<_, _>>()?,
            faults: self.faults.clone(),
        })
    }

    /// Checks what the harness relies on, and that each fault is one its target must survive.
    pub(crate) fn validate(
        &self,
        declared: &[FaultKind],
        targets: &[Target],
    ) -> Result<(), String> {
        if self.steps() > STEPS_MAX {
            return Err(format!("it has {} steps, and the limit is {STEPS_MAX}", self.steps()));
        }
        if self.world.disk_latency > DISK_LATENCY_MAX {
            return Err(format!("disk_latency_us is above {}", DISK_LATENCY_MAX.0));
        }
        if self.world.buggify_percent > 100 {
            return Err("buggify_percent is above 100".to_owned());
        }
        let mut ids = BTreeSet::new();
        for id in self.ids() {
            if !ids.insert(id) {
                return Err(format!("two steps have the id {}", id.0));
            }
        }
        for Fault { id, kind, target, after, when, .. } in &self.faults {
            let takes = |known: &Target| known.name == *target && known.kinds.contains(kind);
            let problem = match (after, when) {
                _ if !declared.contains(kind) || !targets.iter().any(takes) => {
                    format!("the scenario has no {kind} on {target:?}")
                }
                (Anchor::Step(anchor), _) if !ids.contains(anchor) => {
                    format!("it follows step {}, which is not in the plan", anchor.0)
                }
                (
                    _,
                    When::Call(0)
                    | When::Unsynced(0)
                    | When::Request(0)
                    | When::NewProbe(0)
                    | When::Probe { hit: 0, .. },
                ) => "counts start at 1".to_owned(),
                _ => continue,
            };
            return Err(format!("fault {}: {problem}", id.0));
        }
        Ok(())
    }
}
