//! The guided search: keeps the plans that reach a new pair of probes, and mutates them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Attempt;
use crate::plan::Mutation;
use crate::random::{Rng, derive};
use crate::trial::SeedId;
use crate::world::Outcome;

const KEPT_MAX: usize = 128;
const MUTATIONS_MAX: usize = 8;
/// Fresh plans are the better bet until this many have been seen.
const WARM_UP: u64 = 16;
/// A probe is rare if at most one run in this many reaches it.
const RARE: u64 = 50;
/// A mutation aims at the rarest of this many probes.
const PROBE_CANDIDATES: usize = 3;

/// A guide for each search that a worker has taken part in, by its first seed.
pub(super) type Guides = BTreeMap<SeedId, Guide>;

#[derive(Default)]
pub(super) struct Guide {
    runs: u64,
    /// In how many runs each probe was reached.
    reached: BTreeMap<&'static str, u64>,
    pairs: BTreeSet<[u64; 2]>,
    /// The plans that are worth mutating, each with the probes that it reached.
    kept: VecDeque<(Attempt, Vec<&'static str>)>,
}

impl Guide {
    /// `fresh` itself, or half of the time a kept plan with one more mutation.
    pub(super) fn steer(&self, fresh: Attempt) -> Attempt {
        let mut rng = Rng::new(derive(fresh.id.seed, "guide"));
        let chosen = self.kept.get(rng.below(2 * self.kept.len() as u64) as usize);
        let Some((parent, probes)) = chosen.filter(|_| self.runs >= WARM_UP) else { return fresh };
        let candidates = (0..PROBE_CANDIDATES).filter_map(|_| rng.pick(probes));
        let rarest = candidates.min_by_key(|probe| self.reached.get(*probe));
        let mut attempt = Attempt { place: fresh.place, ..parent.clone() };
        attempt
            .mutations
            .push(Mutation { seed: rng.word(), probe: rarest.map(|p| (*p).to_owned()) });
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
        // Once new pairs have dried up, plans that reach rare probes are still added.
        let is_rare = probes.iter().any(|probe| self.reached[probe] * RARE < self.runs);
        if (is_new || is_rare)
            && outcome.violation.is_none()
            && attempt.mutations.len() < MUTATIONS_MAX
        {
            self.kept.push_front((attempt.clone(), probes));
            self.kept.truncate(KEPT_MAX);
        }
    }
}
