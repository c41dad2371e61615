//! Small random variations of a plan, for failures that depend on timing.

use crashlab_disk::random::{Ratio, Rng, mix};

use crate::plan::{Anchor, Micros, Plan, When};

/// The variations that take more of the unusual choices.
const MORE_BUGGIFY: Ratio = Ratio(1, 3);

/// The plan on another schedule, often with one more thing changed.
pub fn perturbed(plan: &Plan, round: u64) -> Plan {
    let mut plan = plan.clone();
    let mut rng = Rng::new(mix(mix(plan.world.schedule.into(), plan.steps() as u64), round));
    plan.world.schedule = rng.word() as u32;
    if rng.chance(MORE_BUGGIFY) {
        // More unusual choices mean more delays, and so wider windows.
        plan.world.buggify_percent = 25 + 25 * rng.below(4) as u8;
    }
    if rng.chance(Ratio::HALF) {
        move_a_fault(&mut plan, &mut rng);
    }
    let count = plan.operations.len() as u64;
    if rng.chance(Ratio::HALF)
        && let Some(step) = plan.operations.get_mut(rng.below(count) as usize)
    {
        match rng.below(3) {
            0 => step.pause = Micros(rng.below(4 * u64::from(plan.world.disk_latency.0)) as u32),
            _ => step.client = rng.below(3) as u8,
        }
    }
    plan
}

fn move_a_fault(plan: &mut Plan, rng: &mut Rng) {
    let index = rng.below(plan.faults.len() as u64) as usize;
    let Some(fault) = plan.faults.get_mut(index) else { return };
    fault.seed = rng.word() as u32;
    match (rng.below(4), &mut fault.when) {
        (0, _) => (fault.after, fault.when) = (Anchor::End, When::AT_ONCE),
        (1, _) => {
            fault.after = rng.pick(&plan.operations).map_or(fault.after, |op| Anchor::Step(op.id))
        }
        (_, When::Call(call) | When::Unsynced(call) | When::Request(call)) => {
            *call = call.saturating_add(rng.below(9) as u32).saturating_sub(4).max(1)
        }
        _ => {}
    }
}
