//! Small random variations of a plan, for failures that depend on timing.

use crate::dice::{Dice, mix};
use crate::plan::{Anchor, Micros, Plan, When};

/// The plan on another schedule, often with one more thing changed.
pub(super) fn jostled(plan: &Plan, round: u64) -> Plan {
    let mut plan = plan.clone();
    let mut dice = Dice::new(mix(mix(plan.world.schedule.into(), plan.steps() as u64), round));
    plan.world.schedule = dice.word() as u32;
    if dice.chance(1, 3) {
        // More unusual choices mean more delays, and so wider windows.
        plan.world.buggify_percent = 25 + 25 * dice.below(4) as u8;
    }
    if dice.chance(1, 2) {
        move_a_fault(&mut plan, &mut dice);
    }
    let count = plan.operations.len() as u64;
    if dice.chance(1, 2)
        && let Some(step) = plan.operations.get_mut(dice.below(count) as usize)
    {
        match dice.below(3) {
            0 => step.pause = Micros(dice.below(4 * u64::from(plan.world.disk_latency.0)) as u32),
            _ => step.client = dice.below(3) as u8,
        }
    }
    plan
}

fn move_a_fault(plan: &mut Plan, dice: &mut Dice) {
    let index = dice.below(plan.faults.len() as u64) as usize;
    let Some(fault) = plan.faults.get_mut(index) else { return };
    fault.seed = dice.word() as u32;
    match (dice.below(4), &mut fault.when) {
        (0, _) => (fault.after, fault.when) = (Anchor::End, When::AT_ONCE),
        (1, _) => {
            fault.after = dice.pick(&plan.operations).map_or(fault.after, |op| Anchor::Step(op.id))
        }
        (_, When::Call(call) | When::Unsynced(call)) => {
            *call = call.saturating_add(dice.below(9) as u32).saturating_sub(4).max(1)
        }
        _ => {}
    }
}
