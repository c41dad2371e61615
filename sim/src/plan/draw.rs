//! From a seed to a plan: settings, then operations with their pacing, then faults.

use super::source::Source;
use super::striker::{Striker, span};
use super::{Micros, Narrowing, Plan, Step, StepId, Tactic, Twist, WorldSettings};
use crate::dice::{Dice, derive};
use crate::disk::Profile;
use crate::{About, Error, Scenario};

/// The plan of `seed`, changed by each of `twists` in turn.
pub(crate) fn draw<S: Scenario>(
    about: &About,
    seed: u64,
    narrowing: &Narrowing,
    twists: &[Twist],
) -> Result<Plan<S::Settings, S::Op>, Error> {
    let mut dice = Dice::new(derive(seed, "world"));
    let usual = WorldSettings::default();
    let world = narrowing.pin(WorldSettings {
        profile: dice.one_of([Profile::Posix, Profile::Posix, Profile::Ext4, Profile::Ordered]),
        disk_latency: Micros(dice.one_of([50, 500, 500, 3_000])),
        buggify_percent: dice.one_of([0, 5, 25]),
        oracle_budget: if narrowing.uses(Tactic::Oracle) { usual.oracle_budget } else { 0 },
        schedule: dice.word() as u32,
    })?;
    let settings = narrowing.pin(Source::new(seed, "settings").draw(S::settings())?)?;
    S::validate(&settings, &[]).map_err(Error::Plan)?;

    let (mut source, mut ops) = (Source::new(seed, "operations"), Vec::new());
    for _ in 0..narrowing.length.unwrap_or(1) {
        ops.extend(source.draw(S::operations(&settings))?);
    }
    let (clients, pausing) = (dice.one_of([1, 2, 3, 4, 8]), dice.one_of([0, 10, 50]));
    let paced = (1..).map(StepId).zip(ops).map(|(id, op)| {
        let pause = if dice.chance(pausing, 100) { span(&mut dice, about) } else { Micros(0) };
        Step { id, client: dice.below(clients) as u8, pause, op }
    });
    let operations: Vec<_> = paced.collect();

    let targets = S::targets(&settings);
    let mut striker = Striker::new(derive(seed, "faults"), about, narrowing, operations.len());
    let mut plan = Plan { world, settings, operations, faults: striker.faults(&targets) };
    twists.iter().for_each(|twist| twist.apply(&mut plan, &mut striker, &targets));
    Ok(plan)
}
