//! From a seed to a plan: settings, then operations with their pacing, then faults.

use std::collections::BTreeMap;

use crashlab_disk::random::{Ratio, Rng, derive};
use crashlab_disk::{Edition, Profile};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::fault_generator::{draw_faults, some_ticks};
use super::{About, Cue, DrawOptions, Micros, Plan, Step, StepId, Tactic, Target, WorldSettings};
use crate::Error;

// A seed takes one entry of each list, so an entry that stands twice is twice as likely.
const PROFILES: [Profile; 8] = {
    use Profile::{Ext4, Linux, Ordered, Posix};
    [Posix, Posix, Posix, Posix, Linux, Ext4, Ordered, Ordered]
};
const DISK_LATENCIES_US: [u32; 4] = [50, 500, 500, 3_000];
const BUGGIFY_PERCENTS: [u8; 3] = [0, 5, 25];
const LATE_EFFECTS: Ratio = Ratio(3, 4);
const SMALL_LIMITS: Ratio = Ratio(2, 3);
const CLIENT_COUNTS: [u64; 5] = [1, 2, 3, 4, 8];
/// The share of operations that wait a while before they start.
const PAUSE_PERCENTS: [u8; 3] = [0, 10, 50];
/// The share of operations that wait for a cue, how far off that is, and for how many ticks they wait at most.
const CUE_PERCENTS: [u8; 4] = [0, 0, 0, 30];
const CUE_WRITES_MAX: u64 = 12;
const CUE_PROBES_MAX: u64 = 3;
const CUE_TICKS: u32 = 2;
/// In the other seeds, most faults follow the commonest kind of operation.
const AIMED_AT_KINDS: Ratio = Ratio(2, 3);

/// Everything that decides which plan is drawn.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    pub seed: u64,
    pub options: &'a DrawOptions,
}

impl<'a> Draw<'a> {
    pub fn new(seed: u64, options: &'a DrawOptions) -> Self {
        Self { seed, options }
    }

    pub fn settings<S>(&self, strategy: impl Strategy<Value = S>) -> Result<S, Error>
    where
        S: Serialize + DeserializeOwned,
    {
        self.options.pin(sample(&strategy, &mut self.stream("settings"))?)
    }

    pub fn operations<Op>(
        &self,
        workload: impl Strategy<Value = Vec<Op>>,
    ) -> Result<Vec<Op>, Error> {
        let mut stream = self.stream("operations");
        let mut operations = Vec::new();
        for _ in 0..self.options.length.unwrap_or(1) {
            operations.extend(sample(&workload, &mut stream)?);
        }
        Ok(operations)
    }

    /// The plan for this many operations, with null in place of the scenario's own settings and operations.
    /// `as_json` gives the operations, for the seeds that need their kinds.
    pub fn outline(
        &self,
        about: &About,
        (operations, as_json): (usize, &dyn Fn() -> Vec<Value>),
        targets: &[Target],
    ) -> Result<Plan, Error> {
        let mut rng = Rng::new(derive(self.seed, "world"));
        let world = world_settings(&mut rng, about, self.options)?;
        let mut operations = paced(operations, &mut rng, about);
        if self.options.uses(Tactic::Cues) {
            add_cues(&mut operations, &mut Rng::new(derive(self.seed, "cues")), about, targets);
        }
        let mut plan = Plan { world, settings: Value::Null, operations, faults: Vec::new() };
        let aims_at_kinds = rng.chance(AIMED_AT_KINDS) && self.options.uses(Tactic::Kinds);
        let groups = match aims_at_kinds {
            true => by_kind(plan.ids().zip(as_json())),
            false => vec![plan.ids().collect()],
        };
        plan.faults =
            draw_faults(derive(self.seed, "faults"), about, self.options, (&plan, groups), targets);
        Ok(plan)
    }

    /// Settings and operations each have a stream, so that pinning a setting disturbs the rest little.
    fn stream(&self, name: &str) -> TestRunner {
        stream(self.seed, name)
    }
}

/// The names of an operation's variant, and of those inside it.
fn kind_of(operation: &Value) -> String {
    match operation {
        Value::String(name) => name.clone(),
        Value::Object(fields) if fields.len() == 1 => {
            fields.iter().map(|(name, inner)| format!("{name} {}", kind_of(inner))).collect()
        }
        _ => String::new(),
    }
}

fn by_kind(operations: impl Iterator<Item = (StepId, Value)>) -> Vec<Vec<StepId>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    operations.for_each(|(id, operation)| groups.entry(kind_of(&operation)).or_default().push(id));
    groups.into_values().collect()
}

fn world_settings(
    rng: &mut Rng,
    about: &About,
    options: &DrawOptions,
) -> Result<WorldSettings, Error> {
    let oracle_budget = WorldSettings::default().oracle_budget;
    options.pin(WorldSettings {
        profile: about.profile.unwrap_or(rng.one_of(PROFILES)),
        profile_edition: Edition::LATEST,
        disk_latency: Micros(rng.one_of(DISK_LATENCIES_US)),
        late_effects: rng.chance(LATE_EFFECTS),
        small_limits: rng.chance(SMALL_LIMITS),
        buggify_percent: rng.one_of(BUGGIFY_PERCENTS),
        oracle_budget: if options.uses(Tactic::Oracle) { oracle_budget } else { 0 },
        schedule: rng.word() as u32,
    })
}

/// Gives each of `count` operations an id, a client and perhaps a pause.
fn paced(count: usize, rng: &mut Rng, about: &About) -> Vec<Step> {
    let clients = rng.one_of(CLIENT_COUNTS);
    let pauses = Ratio::percent(rng.one_of(PAUSE_PERCENTS));
    let step = |id| {
        let pause = if rng.chance(pauses) { some_ticks(rng, about) } else { Micros(0) };
        Step { id: StepId(id), client: rng.below(clients) as u8, pause, cue: None, op: Value::Null }
    };
    (1..).take(count).map(step).collect()
}

/// Makes some operations wait for a probe or for a write, as faults do.
fn add_cues(operations: &mut [Step], rng: &mut Rng, about: &About, targets: &[Target]) {
    let share = Ratio::percent(rng.one_of(CUE_PERCENTS));
    let of_targets = targets.iter().flat_map(|target| &target.probes);
    let probes = Vec::from_iter(about.probes.iter().chain(of_targets));
    let has_services = about.faults.iter().any(|kind| kind.strikes_a_service());
    for step in operations {
        if !rng.chance(share) {
            continue;
        }
        step.cue = match (rng.below(4), rng.pick(&probes)) {
            (0 | 1, _) if has_services => Some(Cue::Write(1 + rng.below(CUE_WRITES_MAX) as u32)),
            (2, Some(probe)) => Some(Cue::Probe(probe.name().to_owned())),
            (_, Some(_)) => Some(Cue::NewProbe(1 + rng.below(CUE_PROBES_MAX) as u32)),
            (_, None) => continue,
        };
        step.pause = (about.tick * CUE_TICKS).into();
    }
}

fn stream(seed: u64, name: &str) -> TestRunner {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    key[8..16].copy_from_slice(&derive(0, name).to_le_bytes());
    let config = Config { failure_persistence: None, ..Config::default() };
    TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &key))
}

/// The value that a strategy gives for a seed.
pub fn draw_from<S: Strategy>(strategy: &S, seed: u64) -> Result<S::Value, Error> {
    sample(strategy, &mut stream(seed, "operations"))
}

fn sample<S: Strategy>(strategy: &S, stream: &mut TestRunner) -> Result<S::Value, Error> {
    let tree = strategy.new_tree(stream);
    tree.map(|tree| tree.current()).map_err(|why| Error::Plan(format!("a strategy gave up: {why}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn operations_are_grouped_by_their_variants_and_not_by_their_fields() {
        let write = |key| json!({ "source": { "write": { "key": key, "size": 1 } } });
        let all =
            [write(1), json!("restart"), write(2), json!({ "source": { "drop": { "table": 1 } } })];
        let groups = by_kind((1..).map(StepId).zip(all));
        assert_eq!(groups, [vec![StepId(2)], vec![StepId(4)], vec![StepId(1), StepId(3)]]);
    }
}
