//! Shrinking a failure that needs something to be full.

use crashlab_harness::explain::{lowered_settings, shrink};
use crashlab_harness::terminal::Progress;
use crashlab_harness::trial::{ScenarioTrial, Trial};
use crashlab_sim::{About, Invariant, Reply, Scenario, SharedState, Violation, Workload, World};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;

const FITS: Invariant = Invariant::new("fits", "The buffer never fills");

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Settings {
    capacity: u8,
    bystander: u8,
}

impl Default for Settings {
    fn default() -> Self {
        Self { capacity: 100, bystander: 200 }
    }
}

/// Fails if it has as many operations as its capacity. Any `bystander` but the default will do.
struct Fills;

impl Scenario for Fills {
    type Settings = Settings;
    type Op = u8;

    fn about() -> About {
        About::new("fills", "").invariants(&[FITS])
    }

    fn settings() -> impl Strategy<Value = Settings> {
        (prop::sample::select(vec![3, 20]), 0..9_u8)
            .prop_map(|(capacity, bystander)| Settings { capacity, bystander })
    }

    fn operations(_: &Settings) -> impl Strategy<Value = Vec<u8>> {
        Just(vec![0; 30])
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<u8>,
    ) -> Result<(), Violation> {
        let held = SharedState::new(0);
        let add = |_| {
            held.update(|held| *held += 1);
            async { Ok(Reply::Acknowledged(String::new())) }
        };
        workload.drive(&world.env(), add).await;
        world.heal().await;
        let is_full = *held.lock() >= settings.capacity && settings.bystander < 200;
        if is_full { Err(FITS.broken("it is full")) } else { Ok(()) }
    }
}

#[test]
fn only_the_size_that_makes_the_plan_long_is_lowered_and_only_to_a_drawn_value() {
    let trial =
        ScenarioTrial { scenario: crashlab_world::erase_type::<Fills>(), bug: None, seed: 0 };
    let mut plan = trial.drawn_plan(0).unwrap();
    plan.settings = json!({"capacity": 20, "bystander": 9});
    let shrunk = shrink(&trial, &plan, &Progress::hidden()).unwrap();
    assert_eq!(lowered_settings(&trial, &plan, &shrunk), ["capacity=3"]);
    assert_eq!((shrunk.steps(), shrunk.settings), (3, json!({"capacity": 3, "bystander": 9})));
}
