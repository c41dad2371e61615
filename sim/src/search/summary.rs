//! What a set of runs came to. Threads and worker processes merge these the same way.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::dice::{derive, mix};
use crate::id::SeedId;
use crate::plan::FaultKind;
use crate::world::{DISK_PROBES, NET_PROBES, Outcome};
use crate::{About, Violation};

/// The most failures listed. All are counted.
const LISTED_MAX: usize = 1_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub(crate) seeds: u64,
    pub(crate) failed: u64,
    pub(crate) excused: u64,
    /// A sum over the runs, so their order does not matter.
    pub(crate) digest: u64,
    pub(crate) operations: u64,
    pub(crate) simulated_micros: u64,
    pub(crate) faults: BTreeMap<String, u64>,
    pub(crate) probes: BTreeMap<String, u64>,
    pub(crate) failures: Vec<Found>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Found {
    pub(crate) id: SeedId,
    pub(crate) invariant: String,
    pub(crate) message: String,
    pub(crate) steps: usize,
}

impl Found {
    pub(crate) fn new(id: SeedId, violation: &Violation, steps: usize) -> Self {
        let (invariant, message) = (violation.invariant.name().into(), violation.message.clone());
        Self { id, invariant, message, steps }
    }
}

fn add(counts: &mut BTreeMap<String, u64>, name: &str, count: u64) {
    match counts.get_mut(name) {
        Some(total) => *total += count,
        None => _ = counts.insert(name.to_owned(), count),
    }
}

impl Summary {
    /// No runs yet, with a zero for every fault and probe that the scenario declares.
    pub(crate) fn declaring(about: &About) -> Self {
        let disk = DISK_PROBES.iter().filter(|_| about.faults.contains(&FaultKind::PowerLoss));
        let net = NET_PROBES.iter().filter(|_| about.faults.contains(&FaultKind::ConnectionReset));
        Self {
            faults: about.faults.iter().map(|kind| (kind.name().into(), 0)).collect(),
            probes: about
                .probes
                .iter()
                .chain(disk)
                .chain(net)
                .map(|probe| (probe.name().into(), 0))
                .collect(),
            ..Self::default()
        }
    }

    pub(crate) fn add_run(&mut self, id: SeedId, outcome: &Outcome, steps: usize) {
        self.seeds += 1;
        self.excused += u64::from(outcome.excused);
        let digest = mix(derive(id.seed, &id.scenario), outcome.record.digest);
        self.digest = self.digest.wrapping_add(digest);
        self.operations += outcome.operations;
        self.simulated_micros =
            self.simulated_micros.saturating_add(outcome.simulated.as_micros() as u64);
        outcome.faults.iter().for_each(|(kind, count)| add(&mut self.faults, kind.name(), *count));
        outcome.probes.iter().for_each(|(name, count)| add(&mut self.probes, name, *count));
        if let Some(violation) = &outcome.violation {
            self.failed += 1;
            self.failures.push(Found::new(id, violation, steps));
        }
    }

    /// Adds the runs of `later`, whose failures are listed after these.
    pub(crate) fn merge(&mut self, later: Self) {
        self.seeds += later.seeds;
        self.failed += later.failed;
        self.excused += later.excused;
        self.digest = self.digest.wrapping_add(later.digest);
        self.operations += later.operations;
        self.simulated_micros = self.simulated_micros.saturating_add(later.simulated_micros);
        later.faults.iter().for_each(|(name, count)| add(&mut self.faults, name, *count));
        later.probes.iter().for_each(|(name, count)| add(&mut self.probes, name, *count));
        for found in later.failures {
            let same_kind = |listed: &Found| listed.invariant == found.invariant;
            if self.failures.len() < LISTED_MAX || !self.failures.iter().any(same_kind) {
                self.failures.push(found);
            }
        }
    }
}
