//! The mutations of a guided search. A seed and a list of these give a plan.

use serde::{Deserialize, Serialize};

use super::fault_generator::FaultGenerator;
use super::{Anchor, Plan, Target, When};
use crate::random::{Ratio, Rng};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mutation {
    pub(crate) seed: u64,
    /// A probe that the plan is known to reach.
    pub(crate) probe: Option<String>,
}

impl Mutation {
    /// Changes the schedule, moves a fault, adds one after another, or aims one at the probe.
    pub(super) fn apply<S, O>(
        &self,
        plan: &mut Plan<S, O>,
        generator: &mut FaultGenerator<'_>,
        targets: &[Target],
    ) {
        generator.rng = Rng::new(self.seed);
        let kinds = generator.kinds(targets);
        let chosen = generator.rng.below(plan.faults.len() as u64) as usize;
        match (generator.rng.below(8), plan.faults.get_mut(chosen), &self.probe) {
            (0, ..) => plan.world.schedule = generator.rng.word() as u32,
            (1, Some(fault), _) => {
                (fault.after, fault.seed) =
                    (generator.any_operation(), generator.rng.word() as u32);
            }
            (2 | 3, Some(fault), _) => {
                let follow_up = generator.follow_up(&kinds, fault);
                plan.faults.extend(follow_up);
            }
            (4.., _, Some(probe)) => {
                let Some(mut fault) = generator.independent(&kinds) else { return };
                fault.after = Anchor::Start;
                fault.when =
                    When::Probe { name: probe.clone(), hit: generator.rng.one_of([1, 1, 2, 3]) };
                let follow_up = generator
                    .follow_up(&kinds, &fault)
                    .filter(|_| generator.rng.chance(Ratio::HALF));
                plan.faults.push(fault);
                plan.faults.extend(follow_up);
            }
            _ => plan.faults.extend(generator.independent(&kinds)),
        }
    }
}
