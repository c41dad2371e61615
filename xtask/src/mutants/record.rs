//! Keeps the outcomes of a sample on disk, so that they outlive an interrupted run.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::sample::Mutant;
use super::trial::Outcome;

#[derive(Deserialize, Serialize)]
pub(super) struct Record {
    /// The seed that drew the sample.
    pub(super) seed: u32,
    pub(super) outcomes: Vec<Outcome>,
    /// The mutants of the sample that have no outcome yet.
    pub(super) untested: Vec<Mutant>,
}

impl Record {
    pub(super) fn load(file: &Path) -> Result<Self> {
        crate::read(file)
            .and_then(|text| Ok(serde_json::from_str(&text)?))
            .context("there are no usable outcomes; `cargo xtask mutants SEED` saves them")
    }

    /// The rename keeps an interrupt from leaving half a file.
    pub(super) fn save(&self, file: &Path) -> Result<()> {
        let fresh = file.with_extension("new");
        crate::write(&fresh, serde_json::to_vec_pretty(self)?)?;
        std::fs::rename(fresh, file).with_context(|| format!("cannot write {}", file.display()))
    }

    /// The survivors and the untested mutants.
    pub(super) fn alive(&self) -> Vec<Mutant> {
        let survivors = self.outcomes.iter().filter(|outcome| outcome.kill.is_none());
        survivors.map(|outcome| &outcome.mutant).chain(&self.untested).cloned().collect()
    }

    /// Adds an outcome, in place of any earlier one of that mutant.
    pub(super) fn merge(&mut self, outcome: Outcome) {
        self.remove(&outcome.mutant);
        self.outcomes.push(outcome);
        self.outcomes.sort_by_key(|outcome| outcome.mutant.number);
    }

    pub(super) fn remove(&mut self, mutant: &Mutant) {
        self.outcomes.retain(|outcome| outcome.mutant.key != mutant.key);
        self.untested.retain(|untested| untested.key != mutant.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_outcome_replaces_the_saved_one() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("outcomes.json");
        assert!(Record::load(&file).is_err());
        let untested = Vec::from_iter((1..=3).map(|n| Outcome::example(n, false).mutant));
        let mut record = Record { seed: 7, outcomes: Vec::new(), untested };
        record.merge(Outcome::example(2, false));
        record.merge(Outcome::example(1, false));
        record.save(&file).unwrap();

        let mut record = Record::load(&file).unwrap();
        record.merge(Outcome::example(1, true));
        assert_eq!(record.outcomes.len(), 2);
        assert_eq!(Vec::from_iter(record.alive().iter().map(|mutant| mutant.number)), [2, 3]);
    }
}
