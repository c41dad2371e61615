//! From a seed to a plan: settings, then operations with their pacing, then faults.

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fault_generator::{FaultGenerator, some_ticks};
use super::{
    About, DrawOptions, Micros, Mutation, Plan, Step, StepId, Tactic, Target, WorldSettings,
};
use crate::Error;
use crate::disk::Profile;
use crate::random::{Ratio, Rng, derive};

// A seed takes one entry of each list, so an entry that stands twice is twice as likely.
const PROFILES: [Profile; 4] = [Profile::Posix, Profile::Posix, Profile::Ext4, Profile::Ordered];
const DISK_LATENCIES_US: [u32; 4] = [50, 500, 500, 3_000];
const BUGGIFY_PERCENTS: [u8; 3] = [0, 5, 25];
const LATE_EFFECTS: Ratio = Ratio(3, 4);
const SMALL_LIMITS: Ratio = Ratio(2, 3);
const CLIENT_COUNTS: [u64; 5] = [1, 2, 3, 4, 8];
/// The share of operations that wait a while before they start.
const PAUSE_PERCENTS: [u8; 3] = [0, 10, 50];

/// Everything that decides which plan is drawn.
#[derive(Clone, Copy)]
pub(crate) struct Draw<'a> {
    pub(crate) seed: u64,
    pub(crate) options: &'a DrawOptions,
    /// How a guided search changes the seed's plan.
    pub(crate) mutations: &'a [Mutation],
}

impl<'a> Draw<'a> {
    /// The seed's own plan.
    pub(crate) fn new(seed: u64, options: &'a DrawOptions) -> Self {
        Self { seed, options, mutations: &[] }
    }

    pub(crate) fn settings<S>(&self, strategy: impl Strategy<Value = S>) -> Result<S, Error>
    where
        S: Serialize + DeserializeOwned,
    {
        self.options.pin(sample(&strategy, &mut self.stream("settings"))?)
    }

    /// The plan of the seed itself, before any mutation.
    pub(crate) fn plan<S, Op>(
        &self,
        about: &About,
        settings: S,
        workload: &impl Strategy<Value = Vec<Op>>,
        targets: &[Target],
    ) -> Result<Plan<S, Op>, Error> {
        let (options, mut rng) = (self.options, Rng::new(derive(self.seed, "world")));
        let world = world_settings(&mut rng, options)?;
        let (mut stream, mut ops) = (self.stream("operations"), Vec::new());
        for _ in 0..options.length.unwrap_or(1) {
            ops.extend(sample(workload, &mut stream)?);
        }
        let operations = paced(ops, StepId(1), &mut rng, about);
        let mut plan = Plan { world, settings, operations, faults: Vec::new() };
        let (seed, ids) = (derive(self.seed, "faults"), plan.ids().collect());
        plan.faults =
            FaultGenerator::new(seed, about, options, ids, plan.next_id()).faults(targets);
        Ok(plan)
    }

    /// Settings and operations each have a stream, so that pinning a setting disturbs the rest little.
    fn stream(&self, name: &str) -> TestRunner {
        stream(self.seed, name)
    }
}

fn world_settings(rng: &mut Rng, options: &DrawOptions) -> Result<WorldSettings, Error> {
    let oracle_budget = WorldSettings::default().oracle_budget;
    options.pin(WorldSettings {
        profile: rng.one_of(PROFILES),
        disk_latency: Micros(rng.one_of(DISK_LATENCIES_US)),
        late_effects: rng.chance(LATE_EFFECTS),
        small_limits: rng.chance(SMALL_LIMITS),
        buggify_percent: rng.one_of(BUGGIFY_PERCENTS),
        oracle_budget: if options.uses(Tactic::Oracle) { oracle_budget } else { 0 },
        schedule: rng.word() as u32,
    })
}

/// Gives each operation an id from `first` on, a client and perhaps a pause.
pub(super) fn paced<Op>(
    ops: Vec<Op>,
    first: StepId,
    rng: &mut Rng,
    about: &About,
) -> Vec<Step<Op>> {
    let (clients, pauses) = (rng.one_of(CLIENT_COUNTS), Ratio::percent(rng.one_of(PAUSE_PERCENTS)));
    let steps = (0..).zip(ops).map(|(index, op)| {
        let pause = if rng.chance(pauses) { some_ticks(rng, about) } else { Micros(0) };
        Step {
            id: StepId(first.0.wrapping_add(index)),
            client: rng.below(clients) as u8,
            pause,
            op,
        }
    });
    steps.collect()
}

fn stream(seed: u64, name: &str) -> TestRunner {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    key[8..16].copy_from_slice(&derive(0, name).to_le_bytes());
    let config = Config { failure_persistence: None, ..Config::default() };
    TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &key))
}

/// The value that a strategy gives for a seed.
pub(crate) fn draw_from<S: Strategy>(strategy: &S, seed: u64) -> Result<S::Value, Error> {
    sample(strategy, &mut stream(seed, "operations"))
}

fn sample<S: Strategy>(strategy: &S, stream: &mut TestRunner) -> Result<S::Value, Error> {
    let tree = strategy.new_tree(stream);
    tree.map(|tree| tree.current()).map_err(|why| Error::Plan(format!("a strategy gave up: {why}")))
}
