//! Shortens a plan that fails only once something is full, by making that thing smaller.

use std::collections::{BTreeMap, BTreeSet};

use super::Shrinker;
use super::values::replaced;
use crate::plan::Plan;
use crate::trial::Trial;

/// The settings of this many seeds show which values the scenario uses.
const SEEDS: u64 = 16;

/// The settings of a shrunk plan that are neither the original's nor the defaults, as `--set` takes them.
pub(crate) fn lowered_settings(trial: &dyn Trial, original: &Plan, shrunk: &Plan) -> Vec<String> {
    let known = [&original.settings, &trial.default_settings()];
    (shrunk.settings.as_object().into_iter().flatten())
        .filter(|(key, value)| known.iter().all(|settings| settings.get(key) != Some(value)))
        .map(|(key, value)| format!("{key}={value}"))
        .collect()
}

impl Shrinker<'_> {
    /// Tries each numeric setting at the lower values that the scenario draws for it. A value stays only if
    /// it lets operations be deleted, since a setting that differs from its default needs explaining.
    pub(super) fn lower_sizes(&mut self) {
        for (key, values) in self.drawn_numbers() {
            let current = self.best.settings.get(&key).and_then(|value| value.as_u64());
            for value in values.into_iter().filter(|value| Some(*value) < current) {
                let (plan, outcome) = (self.best.clone(), self.outcome.clone());
                if self.edit(|plan| plan.settings = replaced(&plan.settings, &key, value.into())) {
                    self.delete_operations();
                }
                if self.best.steps() < plan.steps() {
                    break;
                }
                (self.best, self.outcome) = (plan, outcome);
            }
        }
    }

    fn drawn_numbers(&self) -> BTreeMap<String, BTreeSet<u64>> {
        let mut numbers = BTreeMap::<_, BTreeSet<_>>::new();
        for plan in (0..SEEDS).filter_map(|seed| self.trial.drawn_plan(seed)) {
            for (key, value) in plan.settings.as_object().into_iter().flatten() {
                numbers.entry(key.clone()).or_default().extend(value.as_u64());
            }
        }
        numbers
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde::{Deserialize, Serialize};
    use serde_json::json;

    use super::lowered_settings;
    use crate::explain::shrink::shrink;
    use crate::terminal::Progress;
    use crate::trial::{SeedId, Trial};
    use crate::{About, Invariant, Scenario, Suite, Violation, Workload, World};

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
            let held = crate::SharedState::new(0);
            let add = |_| {
                held.update(|held| *held += 1);
                async { Ok(crate::Reply::Acknowledged(String::new())) }
            };
            workload.drive(&world.env(), add).await;
            world.heal().await;
            let is_full = *held.lock() >= settings.capacity && settings.bystander < 200;
            if is_full { Err(FITS.broken("it is full")) } else { Ok(()) }
        }
    }

    #[test]
    fn only_the_size_that_makes_the_plan_long_is_lowered_and_only_to_a_drawn_value() {
        let suite = Suite::new("test", "1").with::<Fills>();
        let trial = suite.trial(&SeedId { scenario: "fills".into(), seed: 0, bug: None }).unwrap();
        let mut plan = trial.drawn_plan(0).unwrap();
        plan.settings = json!({"capacity": 20, "bystander": 9});
        let shrunk = shrink(&trial, &plan, &Progress::hidden()).unwrap();
        assert_eq!(lowered_settings(&trial, &plan, &shrunk), ["capacity=3"]);
        assert_eq!((shrunk.steps(), shrunk.settings), (3, json!({"capacity": 3, "bystander": 9})));
    }
}
