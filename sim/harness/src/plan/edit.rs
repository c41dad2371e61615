//! Deleting steps from a plan.

use std::collections::{BTreeMap, BTreeSet};

use super::{Anchor, Plan, StepId};

impl Plan {
    /// The plan without these steps. A fault that followed a deleted operation follows the next
    /// one; a fault that followed a deleted fault takes that one's anchor.
    pub fn without(&self, ids: &[StepId]) -> Self {
        let gone: BTreeSet<StepId> = ids.iter().copied().collect();
        let mut heirs = BTreeMap::new();
        let mut next = Anchor::End;
        for step in self.operations.iter().rev() {
            if gone.contains(&step.id) {
                heirs.insert(step.id, next);
            } else {
                next = Anchor::Step(step.id);
            }
        }
        let inherit = |heirs: &BTreeMap<StepId, Anchor>, anchor| match anchor {
            Anchor::Step(id) if gone.contains(&id) => {
                heirs.get(&id).copied().unwrap_or(Anchor::End)
            }
            other => other,
        };
        let mut faults = Vec::new();
        for fault in &self.faults {
            let after = inherit(&heirs, fault.after);
            if gone.contains(&fault.id) {
                heirs.insert(fault.id, after);
            } else {
                faults.push(super::Fault { after, ..fault.clone() });
            }
        }
        let kept = self.operations.iter().filter(|step| !gone.contains(&step.id));
        Self {
            world: self.world.clone(),
            settings: self.settings.clone(),
            operations: kept.cloned().collect(),
            faults,
        }
    }
}
