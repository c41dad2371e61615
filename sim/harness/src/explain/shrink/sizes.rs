//! Shortens a plan that fails only once something is full, by making that thing smaller.

use std::collections::{BTreeMap, BTreeSet};

use super::Shrinker;
use super::values::replaced;
use crate::plan::Plan;
use crate::trial::Trial;

/// The settings of this many seeds show which values the scenario uses.
const SEEDS: u64 = 16;

/// The settings of a shrunk plan that are neither the original's nor the defaults, as `--set` takes them.
pub fn lowered_settings(trial: &dyn Trial, original: &Plan, shrunk: &Plan) -> Vec<String> {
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
                let plan = self.best.clone();
                let outcome = self.outcome.clone();
                if self.edit(|plan| plan.settings = replaced(&plan.settings, &key, value.into())) {
                    self.delete_operations();
                }
                if self.best.steps() < plan.steps() {
                    break;
                }
                self.best = plan;
                self.outcome = outcome;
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
