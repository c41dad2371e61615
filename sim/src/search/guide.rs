//! The guided search. Most of its runs are new plans with heavier faults than the seed's own. For each
//! [feature](Feature) that a run has had, it keeps the cheapest such run, and its other runs go on from
//! those with the rarest features.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Attempt;
use crate::plan::{Change, Mutation, Plan, StepId};
use crate::random::{Rng, derive};
use crate::trial::SeedId;
use crate::world::{Feature, Outcome};

/// The most plans of one scenario that go from one search to the next.
pub(crate) const CARRIED_MAX: usize = 256;
const MUTATIONS_MAX: usize = 8;
/// New plans are the better bet until this many have been seen.
const WARM_UP: u64 = 32;
/// The run to go on from is the best of those of this many features.
const CANDIDATES: usize = 16;

/// A guide for each search that a worker has taken part in, by its first seed.
pub(super) type Guides = BTreeMap<SeedId, Guide>;

/// What is known of one feature.
#[derive(Default)]
struct Seen {
    /// How many runs have had it, or have been made from its kept run.
    runs: u64,
    kept: Option<Kept>,
}

/// The cheapest run so far that had a feature.
struct Kept {
    attempt: Arc<Attempt>,
    work: u64,
    /// The latest operation to start before it had the feature.
    operation: Option<StepId>,
}

#[derive(Default)]
pub(super) struct Guide {
    runs: u64,
    seen: Vec<Seen>,
    /// The place of each feature in `seen`.
    places: BTreeMap<Feature, usize>,
    /// The plans of an earlier search that have yet to run again, with the next one last.
    carried: Vec<Plan>,
}

impl Guide {
    pub(super) fn new(mut carried: Vec<Plan>) -> Self {
        carried.reverse();
        Self { carried, ..Self::default() }
    }

    /// What to run in the place of `fresh`, which may be that itself.
    pub(super) fn steer(&mut self, fresh: Attempt) -> Attempt {
        let mut rng = Rng::new(derive(fresh.id.seed, "guide"));
        let (place, seed, way) = (fresh.place, rng.word(), rng.below(12));
        let (mut attempt, change) = match (self.carried.pop(), way) {
            (Some(plan), _) => (fresh, Change::Carry(Arc::new(plan))),
            (None, 0..2) => return fresh,
            (None, 2) => (fresh, Change::Scatter),
            (None, 3..9) => (fresh, Change::Storm),
            (None, _) => match self.choose_kept(&mut rng) {
                Some(kept) if way == 9 => (Attempt::clone(&kept.attempt), Change::Restart),
                Some(kept) => (Attempt::clone(&kept.attempt), Change::Continue(kept.operation)),
                None => (fresh, Change::Storm),
            },
        };
        attempt.mutations.push(Mutation { seed, change });
        Attempt { place, ..attempt }
    }

    /// A kept run that is cheap, and whose feature is rare. Choosing it makes it less likely next time.
    fn choose_kept(&mut self, rng: &mut Rng) -> Option<&Kept> {
        let candidates = (0..CANDIDATES).map(|_| rng.below(self.seen.len() as u64) as usize);
        let priced = candidates.filter_map(|place| {
            let Seen { runs, kept } = self.seen.get(place)?;
            Some((runs.saturating_mul(kept.as_ref()?.work), place))
        });
        let (_, place) = priced.min().filter(|_| self.runs >= WARM_UP)?;
        self.seen[place].runs += 1;
        self.seen[place].kept.as_ref()
    }

    pub(super) fn learn(&mut self, attempt: &Attempt, outcome: &Outcome) {
        self.runs += 1;
        let can_be_kept = outcome.violation.is_none() && attempt.mutations.len() < MUTATIONS_MAX;
        let (attempt, work) = (Arc::new(attempt.clone()), outcome.work());
        for (feature, operation) in &outcome.trail.features {
            let place = *self.places.entry(*feature).or_insert_with(|| {
                self.seen.push(Seen::default());
                self.seen.len() - 1
            });
            let seen = &mut self.seen[place];
            seen.runs += 1;
            if can_be_kept && seen.kept.as_ref().is_none_or(|kept| work < kept.work) {
                seen.kept = Some(Kept { attempt: attempt.clone(), work, operation: *operation });
            }
        }
    }

    /// The runs that a later search should start from, with the rarest features first.
    pub(super) fn worth_carrying(&self) -> Vec<Attempt> {
        let mut seen = Vec::from_iter(&self.seen);
        seen.sort_by_key(|seen| seen.runs);
        let mut places = BTreeSet::new();
        let kept = seen.iter().filter_map(|seen| Some(&*seen.kept.as_ref()?.attempt));
        kept.filter(|attempt| places.insert(attempt.place)).take(CARRIED_MAX).cloned().collect()
    }
}
