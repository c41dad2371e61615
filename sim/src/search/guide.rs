//! The guided search: keeps the plans that reach a new pair of probes, and mutates them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Attempt;
use crate::dice::{Dice, derive};
use crate::id::SeedId;
use crate::plan::Twist;
use crate::world::Outcome;

const KEPT_MAX: usize = 128;
const TWISTS_MAX: usize = 8;
/// Fresh plans are the better bet until this many have been seen.
const WARM_UP: u64 = 16;

/// A guide for each search that a worker has taken part in, by its first seed.
pub(super) type Guides = BTreeMap<SeedId, Guide>;

#[derive(Default)]
pub(super) struct Guide {
    runs: u64,
    /// In how many runs each probe was reached.
    reached: BTreeMap<&'static str, u64>,
    pairs: BTreeSet<[u64; 2]>,
    /// Each with the probes that it reached.
    kept: VecDeque<(Attempt, Vec<&'static str>)>,
}

impl Guide {
    /// `fresh` itself, or half of the time a kept plan with one more twist.
    pub(super) fn steer(&self, fresh: Attempt) -> Attempt {
        let mut dice = Dice::new(derive(fresh.id.seed, "guide"));
        let chosen = self.kept.get(dice.below(2 * self.kept.len() as u64) as usize);
        let Some((parent, probes)) = chosen.filter(|_| self.runs >= WARM_UP) else { return fresh };
        let candidates = (0..3).filter_map(|_| dice.pick(probes));
        let rarest = candidates.min_by_key(|probe| self.reached.get(*probe));
        let mut attempt = Attempt { place: fresh.place, ..parent.clone() };
        attempt.twists.push(Twist { seed: dice.word(), probe: rarest.map(|p| (*p).to_owned()) });
        attempt
    }

    pub(super) fn learn(&mut self, attempt: &Attempt, outcome: &Outcome) {
        self.runs += 1;
        let probes: Vec<&'static str> = outcome.probes.keys().copied().collect();
        let hashes: Vec<u64> = probes.iter().map(|probe| derive(0, probe)).collect();
        let known = self.pairs.len();
        for (index, probe) in probes.iter().enumerate() {
            *self.reached.entry(probe).or_default() += 1;
            self.pairs.extend(hashes[index..].iter().map(|other| [hashes[index], *other]));
        }
        let is_new = self.pairs.len() > known;
        // Once new pairs have dried up, rare probes keep the stock from going stale.
        let is_rare = probes.iter().any(|probe| self.reached[probe] * 50 < self.runs);
        if (is_new || is_rare) && outcome.violation.is_none() && attempt.twists.len() < TWISTS_MAX {
            self.kept.push_front((attempt.clone(), probes));
            self.kept.truncate(KEPT_MAX);
        }
    }
}
