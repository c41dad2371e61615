//! The mutations of a guided search. A seed and a list of these give a plan.
//!
//! A scenario's own settings are never mutated, because only its strategy knows which of them go together.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::draw::paced;
use super::fault_generator::{FaultGenerator, Intensity};
use super::{About, Anchor, DrawOptions, Fault, Plan, StepId, Tactic, Target};
use crate::Error;
use crate::random::Rng;

/// A plan goes on from its prefix with up to one of these numbers of operations.
const CONTINUATIONS: [usize; 3] = [4, 12, 40];
/// The faults in 100 operations that [`Change::Scatter`] draws.
const SCATTER_RATES: [u8; 2] = [30, 60];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Change {
    /// Draws all the faults again, as a [storm](Intensity::STORM).
    #[default]
    Storm,
    /// Draws all the faults again, as the baseline does, but without damage.
    Scatter,
    /// Keeps what comes up to this operation, and goes on with other operations and a storm.
    Continue(Option<StepId>),
    /// Keeps only the settings, and draws another workload and a storm.
    Restart,
    /// Takes this plan, which an earlier search kept, in place of the seed's.
    Carry(Arc<Plan>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mutation {
    pub(crate) seed: u64,
    #[serde(default)]
    pub(crate) change: Change,
}

/// What a mutation draws from.
pub(crate) struct Material<'a, Op> {
    pub(crate) about: &'a About,
    pub(crate) options: &'a DrawOptions,
    pub(crate) targets: &'a [Target],
    /// Gives the scenario's workload for a seed, under the plan's settings.
    pub(crate) workload: &'a dyn Fn(u64) -> Result<Vec<Op>, Error>,
}

impl Mutation {
    pub(crate) fn carried(&self) -> Option<&Plan> {
        match &self.change {
            Change::Carry(plan) => Some(plan),
            _ => None,
        }
    }

    pub(crate) fn apply<S, Op>(
        &self,
        plan: &mut Plan<S, Op>,
        &Material { about, options, targets, workload }: &Material<'_, Op>,
    ) -> Result<(), Error> {
        let mut rng = Rng::new(self.seed);
        // The last operation of the prefix that is kept. No new fault comes before it.
        let mut cut = None;
        match self.change {
            Change::Carry(_) => return Ok(()),
            Change::Storm | Change::Scatter => plan.faults.clear(),
            Change::Restart => {
                plan.operations = paced(workload(rng.word())?, StepId(1), &mut rng, about);
                plan.faults.clear();
            }
            Change::Continue(after) => {
                let at = plan.operations.iter().position(|step| Some(step.id) == after);
                let later = plan.operations.split_off(at.map_or(0, |at| at + 1));
                let mut more = match about.joins_workloads {
                    true => workload(rng.word())?,
                    false => later.into_iter().map(|step| step.op).collect(),
                };
                more.drain(..more.len().saturating_sub(rng.one_of(CONTINUATIONS)));
                let prefix = plan.operations.iter().map(|step| step.id).collect();
                (cut, plan.faults) = (at, following(&plan.faults, prefix));
                let more = paced(more, plan.next_id(), &mut rng, about);
                plan.operations.extend(more);
            }
        }
        let anchors = plan.operations[cut.unwrap_or(0)..].iter().map(|step| step.id).collect();
        let mut options = options.clone();
        options.without.extend((self.change == Change::Scatter).then_some(Tactic::Swarm));
        let mut generator =
            FaultGenerator::new(rng.word(), about, &options, anchors, plan.next_id());
        generator.intensity = Intensity::STORM;
        let mut kinds = generator.kinds(targets);
        // Damage can excuse a run. Most scattered plans would have some, and a prefix may have it already.
        if self.change == Change::Scatter || plan.faults.iter().any(|fault| fault.kind.damages()) {
            kinds.retain(|(kind, _)| !kind.damages());
        }
        if self.change == Change::Scatter {
            plan.faults = generator.uniform(&kinds, rng.one_of(SCATTER_RATES));
            return Ok(());
        }
        let start = cut.map_or(Anchor::Start, |cut| Anchor::Step(plan.operations[cut].id));
        for mut fault in generator.aimed(&kinds).into_iter().chain(generator.long_outage(&kinds)) {
            if fault.after == Anchor::Start {
                fault.after = start;
            }
            plan.faults.push(fault);
        }
        Ok(())
    }
}

/// The faults that count from the start, from one of these steps, or from another such fault.
fn following(faults: &[Fault], mut steps: BTreeSet<StepId>) -> Vec<Fault> {
    let stays = |fault: &&Fault| match fault.after {
        Anchor::Step(id) if !steps.contains(&id) => false,
        Anchor::End => false,
        _ => steps.insert(fault.id),
    };
    faults.iter().filter(stays).cloned().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::plan::{Draw, FaultKind};

    const KINDS: &[FaultKind] = &[FaultKind::Kill, FaultKind::PowerLoss, FaultKind::Stall];

    /// The seed's own operations count up from 0, and those of any other workload from 100.
    fn mutated(about: &About, seed: u64, mutations: &[Mutation]) -> Plan<(), u8> {
        let (options, targets) = (&DrawOptions::default(), &[Target::new("node", &about.faults)]);
        let own = Just(Vec::from_iter(0..20));
        let mut plan = Draw::new(seed, options).plan(about, (), &own, targets).unwrap();
        let material =
            Material { about, options, targets, workload: &|_| Ok((100..120).collect()) };
        mutations.iter().for_each(|mutation| mutation.apply(&mut plan, &material).unwrap());
        assert_eq!(plan.validate(&about.faults, targets), Ok(()));
        plan
    }

    fn mutation() -> impl Strategy<Value = Mutation> {
        let others = prop::sample::select(vec![Change::Storm, Change::Scatter, Change::Restart]);
        let going_on = prop::option::of((0..40_u32).prop_map(StepId)).prop_map(Change::Continue);
        (any::<u64>(), prop_oneof![others, going_on])
            .prop_map(|(seed, change)| Mutation { seed, change })
    }

    #[test]
    fn a_storm_has_more_faults_of_fewer_kinds() {
        let about = About::new("s", "").faults(KINDS);
        let totals = |mutations: fn(u64) -> Vec<Mutation>| {
            (0..200).map(|seed| mutated(&about, seed, &mutations(seed)).faults).fold(
                (0, 0),
                |sum, faults| {
                    (
                        sum.0 + faults.len(),
                        sum.1 + BTreeSet::from_iter(faults.iter().map(|f| f.kind)).len(),
                    )
                },
            )
        };
        let (usual, storm) =
            (totals(|_| Vec::new()), totals(|seed| vec![Mutation { seed, change: Change::Storm }]));
        assert!(storm.0 > usual.0 * 3 / 2 && storm.1 < usual.1, "{usual:?} {storm:?}");
    }

    #[test]
    fn a_storm_has_damage_no_more_often_than_other_plans() {
        const KINDS: &[FaultKind] =
            &[FaultKind::BitRot, FaultKind::Kill, FaultKind::PowerLoss, FaultKind::Pause];
        let (about, targets) = (About::new("s", "").faults(KINDS), [Target::new("node", KINDS)]);
        let options = DrawOptions { faults: Some(KINDS.to_vec()), ..DrawOptions::default() };
        let damaged = |intensity| {
            let has_damage = |seed: &u64| {
                let mut generator =
                    FaultGenerator::new(*seed, &about, &options, Vec::new(), StepId(1));
                generator.intensity = intensity;
                let kinds = generator.kinds(&targets);
                generator.aimed(&kinds).iter().any(|fault| fault.kind.damages())
            };
            (0..1_000).filter(has_damage).count()
        };
        let (usual, storm) = (damaged(Intensity::USUAL), damaged(Intensity::STORM));
        assert!(storm * 10 < usual * 11 && usual < 800, "{usual} {storm}");
    }

    #[test]
    fn a_mutation_can_have_damage_once_unless_it_scatters_its_faults() {
        let about = About::new("s", "").faults(&[FaultKind::BitRot, FaultKind::Kill]);
        let most_damage = |change: Change| {
            let damage = |seed| {
                let plan = mutated(&about, seed, &[Mutation { seed, change: change.clone() }]);
                plan.faults.iter().filter(|fault| fault.kind.damages()).count()
            };
            (0..2_000).map(damage).max()
        };
        assert_eq!(most_damage(Change::Scatter), Some(0));
        for change in [Change::Storm, Change::Restart, Change::Continue(Some(StepId(10)))] {
            assert_eq!(most_damage(change.clone()), Some(1), "{change:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn workloads_are_only_thinned_unless_the_scenario_lets_them_be_joined(
            seed: u64,
            mutations in prop::collection::vec(mutation(), 0..8),
        ) {
            let about = About::new("s", "").faults(KINDS);
            let ops = Vec::from_iter(mutated(&about, seed, &mutations).operations.iter().map(|step| step.op));
            prop_assert!(ops.is_sorted_by(|a, b| a < b && b - a < 50), "{ops:?}");
            mutated(&about.joins_workloads(), seed, &mutations);
        }

        #[test]
        fn a_chain_of_mutations_has_damage_at_most_once(
            seed: u64,
            mutations in prop::collection::vec(mutation(), 0..8),
        ) {
            let about = About::new("s", "").faults(&[FaultKind::BitRot, FaultKind::Kill]);
            let faults = mutated(&about, seed, &mutations).faults;
            prop_assert!(faults.iter().filter(|fault| fault.kind.damages()).count() <= 1);
        }

        #[test]
        fn going_on_keeps_the_prefix_and_its_faults(seed: u64, cut in 1..=20_u32) {
            let about = About::new("s", "").faults(KINDS).joins_workloads();
            let go_on = Mutation { seed, change: Change::Continue(Some(StepId(cut))) };
            let (before, after) = (mutated(&about, seed, &[]), mutated(&about, seed, &[go_on]));
            let (prefix, rest) = after.operations.split_at(cut as usize);
            prop_assert_eq!(prefix, &before.operations[..cut as usize]);
            prop_assert!(!rest.is_empty() && rest.iter().all(|step| step.op >= 100));
            let is_early = |fault: &&Fault| matches!(fault.after, Anchor::Step(id) if id.0 <= cut);
            prop_assert!(before.faults.iter().filter(is_early).all(|fault| after.faults.contains(fault)));
            let is_in_prefix = |fault: &&Fault| match fault.after {
                Anchor::Step(id) => id.0 < cut,
                anchor => anchor == Anchor::Start,
            };
            prop_assert!(after.faults.iter().filter(is_in_prefix).all(|fault| before.faults.contains(fault)));
        }
    }
}
