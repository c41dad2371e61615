//! Draws the faults of a plan: by the search's tactics, or uniformly for the baseline.

use super::{Anchor, Fault, FaultKind, Micros, Narrowing, StepId, Tactic, When};
use crate::dice::Dice;
use crate::disk::Survival;
use crate::{About, Target};

/// Usually about a tick, sometimes far less or far more.
pub(super) fn span(dice: &mut Dice, about: &About) -> Micros {
    let tenths = dice.one_of([1, 10, 10, 30, 30, 200]);
    Micros(dice.below(u64::from(Micros::from(about.tick * tenths / 10).0) + 1) as u32)
}

/// Kinds of fault, each with the targets that take it.
pub(super) type Menu<'t> = Vec<(FaultKind, Vec<&'t Target>)>;

pub(super) struct Striker<'a> {
    pub(super) dice: Dice,
    about: &'a About,
    narrowing: &'a Narrowing,
    operations: u64,
    last_id: StepId,
}

impl<'a> Striker<'a> {
    pub(super) fn new(seed: u64, about: &'a About, narrowing: &'a Narrowing, ops: usize) -> Self {
        let (dice, last_id) = (Dice::new(seed), StepId(ops as u32));
        Self { dice, about, narrowing, operations: ops as u64, last_id }
    }

    pub(super) fn faults(&mut self, targets: &[Target]) -> Vec<Fault> {
        let menu = self.menu(targets);
        match self.narrowing.uniform {
            Some(rate) => self.uniform(&menu, rate),
            None => self.aimed(&menu),
        }
    }

    /// The kinds that exist in this seed.
    pub(super) fn menu<'t>(&mut self, targets: &'t [Target]) -> Menu<'t> {
        let mut menu = Menu::new();
        for kind in &self.about.faults {
            let drawn = self.dice.chance(kind.swarm_percent().into(), 100)
                || !self.narrowing.uses(Tactic::Swarm);
            let takers: Vec<_> = targets.iter().filter(|t| t.kinds.contains(kind)).collect();
            let wanted = self.narrowing.faults.as_ref().map_or(drawn, |only| only.contains(kind));
            if wanted && !takers.is_empty() {
                menu.push((*kind, takers));
            }
        }
        menu
    }

    /// At any time during the workload, and blind to what the code is doing.
    fn uniform(&mut self, menu: &Menu<'_>, rate: u8) -> Vec<Fault> {
        let mut faults = Vec::new();
        for op in 1..=self.operations as u32 {
            if self.dice.chance(rate.into(), 100)
                && let Some((kind, target)) = self.choose(menu)
            {
                let delay = self.dice.below(Micros::from(2 * self.about.tick).0.into());
                let when = When::Time(Micros(delay as u32));
                faults.push(self.fault(kind, target, (Anchor::Step(StepId(op)), when)));
            }
        }
        faults
    }

    fn aimed(&mut self, menu: &Menu<'_>) -> Vec<Fault> {
        let spacing = self.dice.one_of([2, 3, 5, 12]);
        let spacing = if self.narrowing.uses(Tactic::Swarm) { spacing } else { 4 };
        let wanted = 3 + self.dice.below(2 + self.operations / spacing);
        let mut faults: Vec<Fault> = Vec::new();
        for _ in 0..wanted {
            let bursts = self.narrowing.uses(Tactic::Bursts);
            let follows = self.dice.chance(25, 100) && bursts;
            let fault = match faults.last().filter(|_| follows) {
                Some(previous) => self.sequel(menu, previous),
                None => self.opener(menu),
            };
            let is_excess =
                |fault: &Fault| fault.kind.damages() && faults.iter().any(|f| f.kind.damages());
            let Some(fault) = fault.filter(|fault| !is_excess(fault)) else { continue };
            if self.dice.chance(15, 100) && bursts {
                faults.extend(self.echoes(menu, &fault));
            }
            faults.push(fault);
        }
        if self.dice.chance(1, 2) && self.narrowing.uses(Tactic::Stalls) {
            faults.extend(self.stalls(menu));
        }
        faults
    }

    /// Stalls cost a run little and open every race that they fall in, so they can come by the dozen.
    fn stalls(&mut self, menu: &Menu<'_>) -> Vec<Fault> {
        let targets = menu.iter().find(|(kind, _)| *kind == FaultKind::Stall).map(|(_, all)| all);
        let operations = self.operations;
        let stall = |_| {
            let target = *self.dice.pick(targets?)?;
            let when = match self.dice.chance(1, 2) {
                true => When::AT_ONCE,
                false => self.when(FaultKind::Stall, target, 4),
            };
            let (after, lasts) = (self.any_operation(), span(&mut self.dice, self.about));
            Some(Fault { lasts, ..self.fault(FaultKind::Stall, target, (after, when)) })
        };
        (0..operations / 2).filter_map(stall).collect()
    }

    /// The same fault on the other targets that take it. Nobody knows which node will reach a probe.
    fn echoes(&mut self, menu: &Menu<'_>, fault: &Fault) -> Vec<Fault> {
        let takers = menu.iter().filter(|(kind, _)| *kind == fault.kind).flat_map(|(_, all)| all);
        let others = takers.filter(|target| target.name != fault.target && !fault.kind.damages());
        others
            .map(|target| self.fault(fault.kind, target, (fault.after, fault.when.clone())))
            .collect()
    }

    pub(super) fn opener(&mut self, menu: &Menu<'_>) -> Option<Fault> {
        let (kind, target) = self.choose(menu)?;
        let trigger = match self.dice.below(20) {
            0 | 1 if kind.is_crash() => (Anchor::End, When::AT_ONCE),
            3.. if self.operations > 0 => (self.any_operation(), self.when(kind, target, 8)),
            _ => (Anchor::Start, self.when(kind, target, 30)),
        };
        Some(self.fault(kind, target, trigger))
    }

    /// Trouble comes in bursts: a crash soon after an error, or a fault during recovery.
    pub(super) fn sequel(&mut self, menu: &Menu<'_>, previous: &Fault) -> Option<Fault> {
        let (kind, targets) = self.dice.pick(menu)?;
        let same = targets.iter().find(|target| target.name == previous.target);
        let target = same.or(self.dice.pick(targets))?;
        let when = self.when(*kind, target, if previous.kind.is_crash() { 40 } else { 12 });
        Some(self.fault(*kind, target, (Anchor::Step(previous.id), when)))
    }

    pub(super) fn any_operation(&mut self) -> Anchor {
        match self.operations {
            0 => Anchor::Start,
            count => Anchor::Step(StepId(1 + self.dice.below(count) as u32)),
        }
    }

    fn choose<'t>(&mut self, menu: &Menu<'t>) -> Option<(FaultKind, &'t Target)> {
        let (kind, targets) = self.dice.pick(menu)?;
        Some((*kind, *self.dice.pick(targets)?))
    }

    fn when(&mut self, kind: FaultKind, target: &Target, calls: u64) -> When {
        let probes = if target.probes.is_empty() { &self.about.probes } else { &target.probes };
        let aims = self.narrowing.uses(Tactic::Probes) && !probes.is_empty();
        let waits = self.narrowing.uses(Tactic::Unsynced) && kind.preys_on_unsynced();
        let call = 1 + self.dice.below(calls) as u32;
        match (self.dice.below(10), self.dice.pick(probes)) {
            (0 | 1, _) => When::Time(span(&mut self.dice, self.about)),
            (2 | 3, Some(probe)) if aims => {
                When::Probe { name: probe.name().to_owned(), hit: self.dice.one_of([1, 1, 1, 2]) }
            }
            (4 | 5, _) if aims => When::NewProbe(1 + self.dice.below(6) as u32),
            (6 | 7, _) if waits => When::Unsynced(call.div_ceil(2)),
            _ => When::Call(call),
        }
    }

    fn fault(&mut self, kind: FaultKind, target: &Target, (after, when): (Anchor, When)) -> Fault {
        self.last_id.0 += 1;
        let survival = match (kind, self.dice.below(8)) {
            (FaultKind::PowerLoss, 0) => Some(Survival::Nothing),
            (FaultKind::PowerLoss, 1) => Some(Survival::NamesOnly),
            _ => None,
        };
        let (lasts, seed) = (self.duration(kind), self.dice.word() as u32);
        let (id, target) = (self.last_id, target.name.clone());
        Fault { id, kind, target, after, when, lasts, seed, survival }
    }

    fn duration(&mut self, kind: FaultKind) -> Micros {
        // A pause does harm only if the others give the process up for dead.
        let percent = if kind == FaultKind::Pause { 60 } else { 8 };
        match self.about.timeout {
            _ if !kind.lasts() => Micros(0),
            Some(timeout) if self.dice.chance(percent, 100) => {
                (timeout + timeout * self.dice.below(500) as u32 / 1000).into()
            }
            _ => span(&mut self.dice, self.about),
        }
    }
}
