//! The mutations of a guided search. A seed and a list of these give a plan.

use serde::{Deserialize, Serialize};

use super::striker::Striker;
use super::{Anchor, Plan, When};
use crate::Target;
use crate::dice::Dice;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Twist {
    pub(crate) seed: u64,
    /// A probe that the plan is known to reach.
    pub(crate) probe: Option<String>,
}

impl Twist {
    pub(super) fn apply<S, O>(
        &self,
        plan: &mut Plan<S, O>,
        striker: &mut Striker<'_>,
        targets: &[Target],
    ) {
        striker.dice = Dice::new(self.seed);
        let menu = striker.menu(targets);
        let chosen = striker.dice.below(plan.faults.len() as u64) as usize;
        match (striker.dice.below(8), plan.faults.get_mut(chosen), &self.probe) {
            (0, ..) => plan.world.schedule = striker.dice.word() as u32,
            (1, Some(fault), _) => {
                (fault.after, fault.seed) = (striker.any_operation(), striker.dice.word() as u32);
            }
            (2 | 3, Some(fault), _) => {
                let sequel = striker.sequel(&menu, fault);
                plan.faults.extend(sequel);
            }
            (4.., _, Some(probe)) => {
                let Some(mut fault) = striker.opener(&menu) else { return };
                fault.after = Anchor::Start;
                fault.when =
                    When::Probe { name: probe.clone(), hit: striker.dice.one_of([1, 1, 2, 3]) };
                let sequel = striker.sequel(&menu, &fault).filter(|_| striker.dice.chance(1, 2));
                plan.faults.push(fault);
                plan.faults.extend(sequel);
            }
            _ => plan.faults.extend(striker.opener(&menu)),
        }
    }
}
