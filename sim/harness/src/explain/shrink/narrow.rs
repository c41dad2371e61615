//! Makes each power loss of a plan take as few changes as the failure allows.

use crashlab_disk::{ChangeId, Survival};

use super::Shrinker;
use crate::explain::losses::power_losses;

/// The most sets of changes that are tried for one power loss.
const TRIES_MAX: usize = 80;
const RANDOM_IMAGES: u64 = 24;

impl Shrinker<'_> {
    pub(super) fn narrow_losses(&mut self) {
        self.work = 0;
        for number in 0..power_losses(&self.best, &self.outcome).len() {
            let Some((index, lost)) = power_losses(&self.best, &self.outcome)
                .into_iter()
                .nth(number)
                .map(|loss| (loss.fault, loss.lost))
            else {
                return;
            };
            let own = self.best.faults[index].survival().of_changes_at_risk();
            // The choices of an exact image shift when a change is spared, and a random one's do not.
            let others = if matches!(own, Survival::Chosen(_)) { RANDOM_IMAGES } else { 0 };
            let mut fates = [Survival::Nothing]
                .into_iter()
                .chain((0..others).map(Survival::Random))
                .chain([own]);
            if let Some(fate) = fates.find(|fate| self.risk_only(index, &lost, fate)) {
                self.spare_chunks(index, lost, &fate);
            }
        }
    }

    /// Tries the plan with only these changes at risk in one power loss.
    fn risk_only(&mut self, fault: usize, at_risk: &[ChangeId], fate: &Survival) -> bool {
        let survival = Some(Survival::AllBut(at_risk.to_vec(), fate.clone().into()));
        self.best.faults[fault].survival == survival
            || self.edit(|plan| plan.faults[fault].survival = survival)
    }

    fn spare_chunks(&mut self, fault: usize, mut at_risk: Vec<ChangeId>, fate: &Survival) {
        let mut size = at_risk.len();
        let mut tries = 0;
        while size > 1 {
            size = size.div_ceil(2);
            for chunk in at_risk.clone().chunks(size) {
                let rest = Vec::from_iter(
                    at_risk.iter().copied().filter(|change| chunk.binary_search(change).is_err()),
                );
                tries += 1;
                if tries > TRIES_MAX {
                    return;
                } else if !rest.is_empty() && self.risk_only(fault, &rest, fate) {
                    at_risk = rest;
                }
            }
        }
        self.risk_only(fault, &at_risk, &Survival::Nothing);
    }
}
