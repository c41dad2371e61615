//! The plans that one guided search hands on to the next, in a file for each scenario.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::stored::{self, JsonFile};
use crate::Error;
use crate::plan::Plan;
use crate::search::CARRIED_MAX;

const FORMAT: u64 = 1;
/// These keep the file far below the size at which it could not be read again.
const PLAN_STEPS_MAX: usize = 400;
const STEPS_MAX: usize = 20_000;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    format: u64,
    scenario: String,
    plans: Vec<Plan>,
}

pub(crate) struct SearchCorpus {
    path: PathBuf,
    stored: Stored,
}

impl SearchCorpus {
    /// Reads a scenario's corpus. It is empty if `dir` has no file for it yet.
    pub(crate) fn open(dir: &Path, scenario: &str) -> Result<Self, Error> {
        let path = dir.join(format!("{scenario}.json"));
        let stored: Stored = match path.try_exists().map_err(Error::io("read", &path))? {
            true => JsonFile::read(&path, "search corpus")?.parse(FORMAT)?,
            false => Stored { format: FORMAT, scenario: scenario.to_owned(), plans: Vec::new() },
        };
        if stored.scenario != scenario {
            let reason = format!("it is the search corpus of the scenario {:?}", stored.scenario);
            return Err(Error::File { path, reason });
        }
        let steps = || stored.plans.iter().map(Plan::steps);
        if steps().len() > CARRIED_MAX
            || steps().sum::<usize>() > STEPS_MAX
            || steps().max() > Some(PLAN_STEPS_MAX)
        {
            let reason = format!(
                "a search corpus may have {CARRIED_MAX} plans, of {PLAN_STEPS_MAX} steps each and {STEPS_MAX} together"
            );
            return Err(Error::File { path, reason });
        }
        Ok(Self { path, stored })
    }

    pub(crate) fn plans(&self) -> &[Plan] {
        &self.stored.plans
    }

    /// Saves the plans that each worker has kept, the best of each first. The earlier plans fill what room is left.
    pub(crate) fn save(&mut self, kept: &[Vec<Plan>]) -> Result<(), Error> {
        let ranks = 0..kept.iter().map(Vec::len).max().unwrap_or_default();
        let newer = ranks.flat_map(|rank| kept.iter().filter_map(move |plans| plans.get(rank)));
        let (mut plans, mut steps) = (Vec::new(), 0);
        for plan in newer.chain(&self.stored.plans) {
            let fits = plan.steps() <= PLAN_STEPS_MAX.min(STEPS_MAX - steps);
            if fits && plans.len() < CARRIED_MAX && !plans.contains(plan) {
                steps += plan.steps();
                plans.push(plan.clone());
            }
        }
        self.stored.plans = plans;
        stored::save_readable(&self.path, &self.stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::WorldSettings;

    fn plan(schedule: u32) -> Plan {
        let world = WorldSettings { schedule, ..WorldSettings::default() };
        Plan { world, settings: ().into(), operations: Vec::new(), faults: Vec::new() }
    }

    #[test]
    fn workers_take_turns_and_earlier_plans_fill_the_room_that_is_left() {
        let dir = tempfile::tempdir().unwrap();
        let save = |kept: &[Vec<Plan>]| {
            SearchCorpus::open(dir.path(), "s").unwrap().save(kept).unwrap();
            let again = SearchCorpus::open(dir.path(), "s").unwrap();
            Vec::from_iter(again.plans().iter().map(|plan| plan.world.schedule))
        };
        assert_eq!(save(&[vec![plan(1), plan(2), plan(3)], vec![plan(4), plan(1)]]), [1, 4, 2, 3]);
        assert_eq!(save(&[vec![plan(5), plan(2)]]), [5, 2, 1, 4, 3]);
        assert_eq!(save(&[]), [5, 2, 1, 4, 3]);
        assert_eq!(save(&[(10..1_000).map(plan).collect()]).len(), CARRIED_MAX);

        let mut corpus = SearchCorpus::open(dir.path(), "s").unwrap();
        corpus.stored.plans.push(plan(0));
        stored::save(&corpus.path, &corpus.stored).unwrap();
        let refusal = SearchCorpus::open(dir.path(), "s").err().unwrap();
        assert!(refusal.to_string().contains("may have 256 plans"), "{refusal}");
    }
}
