//! The features of a run, by which a guided search tells a new kind of run from one that it has seen.
//!
//! A feature is a pair of probes or faults that came one after the other on a node, or a probe with the
//! number of its hits, rounded to a power of two.

use std::collections::BTreeMap;

use super::record::Lane;
use crate::plan::{FaultKind, StepId};
use crate::random::{derive, mix};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Feature(u64);

#[derive(Clone, Debug, Default)]
pub(crate) struct Trail {
    /// Each feature, with the latest operation to start before the run first had it.
    pub(crate) features: BTreeMap<Feature, Option<StepId>>,
    operation: Option<StepId>,
    /// The hashes of the latest probe anywhere, and of each lane's latest probe or fault.
    probe: u64,
    latest: BTreeMap<Lane, u64>,
}

impl Trail {
    pub(super) fn start_operation(&mut self, id: StepId) {
        self.operation = Some(id);
    }

    pub(super) fn hit_probe(&mut self, lane: Lane, name: &str, hits: u64) {
        self.probe = derive(0, name);
        let before = self.latest.insert(lane, self.probe).unwrap_or_default();
        self.add(mix(before, self.probe));
        // Larger counts say only that the run is long.
        if hits.is_power_of_two() && hits <= 8 {
            self.add(mix(self.probe, hits));
        }
    }

    pub(super) fn strike(&mut self, lane: Lane, kind: FaultKind) {
        let fault = derive(1, kind.name());
        let before = self.latest.insert(lane, fault).unwrap_or_default();
        // A service has no probes of its own, so its fault is paired with anyone's.
        self.add(mix(if kind.strikes_a_service() { self.probe } else { before }, fault));
    }

    fn add(&mut self, feature: u64) {
        self.features.entry(Feature(feature)).or_insert(self.operation);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn features(hits: &[(usize, &'static str)]) -> Vec<Feature> {
        let mut trail = Trail::default();
        hits.iter().for_each(|(lane, name)| trail.hit_probe(Lane(*lane), name, 3));
        trail.features.into_keys().collect()
    }

    #[test]
    fn the_order_on_one_node_counts_and_that_between_nodes_does_not() {
        assert_ne!(features(&[(1, "a"), (1, "b")]), features(&[(1, "b"), (1, "a")]));
        assert_eq!(features(&[(1, "a"), (2, "b")]), features(&[(2, "b"), (1, "a")]));
    }

    #[test]
    fn a_feature_keeps_the_place_where_it_came_first() {
        let mut trail = Trail::default();
        for step in [4, 5] {
            trail.start_operation(StepId(step));
            trail.strike(Lane(step as usize), FaultKind::Kill);
        }
        assert_eq!(Vec::from_iter(trail.features.into_values()), [Some(StepId(4))]);
    }
}
