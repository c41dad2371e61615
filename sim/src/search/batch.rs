//! A few consecutive seeds: the unit of work.

use serde::{Deserialize, Serialize};

use super::Summary;
use crate::Error;
use crate::id::SeedId;
use crate::plan::Narrowing;
use crate::run::{divergence, has_hung};
use crate::suite::{Subject, Suite};
use crate::world::Watch;

/// One seed in this many is run twice, so that a leak of nondeterminism cannot go unseen for long.
const RERUN_EVERY: u64 = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) first: SeedId,
    pub(crate) count: u64,
    pub(crate) narrowing: Narrowing,
    pub(crate) keep_going: bool,
    /// How many of the first seeds are run twice, besides the usual sample.
    pub(crate) rerun_first: u64,
}

impl Batch {
    /// At most `count` of its seeds, from the `offset`-th on. Seeds wrap round at the end of u64.
    pub(super) fn slice(&self, offset: u64, count: u64) -> Self {
        Self {
            first: SeedId { seed: self.first.seed.wrapping_add(offset), ..self.first.clone() },
            count: count.min(self.count.saturating_sub(offset)),
            rerun_first: self.rerun_first.saturating_sub(offset),
            ..self.clone()
        }
    }

    /// Runs it in this process. It ends early at a failure unless it keeps going, and at a hang.
    pub(crate) fn run(&self, suite: &Suite) -> Result<Summary, Error> {
        let first = suite.subject(&self.first)?;
        let mut summary = Summary::default();
        for offset in 0..self.count {
            let subject = Subject { seed: first.seed.wrapping_add(offset), ..first.clone() };
            let twice = offset < self.rerun_first || subject.seed.is_multiple_of(RERUN_EVERY);
            let watch = Watch { record: twice, ..Watch::default() };
            let run = || subject.scenario.run_seed(&subject, &self.narrowing, watch.clone());
            let (mut outcome, steps) = run()?;
            if twice && !has_hung() {
                outcome.violation = divergence(&outcome, &run()?.0).or(outcome.violation);
            }
            summary.add_run(subject.id(), &outcome, steps);
            if outcome.violation.is_some() && (!self.keep_going || has_hung()) {
                break;
            }
        }
        Ok(summary)
    }
}
