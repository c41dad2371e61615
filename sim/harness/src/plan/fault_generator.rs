//! Draws the faults of a plan: by the search's tactics, or uniformly for the baseline.

use crashlab_disk::Survival;
use crashlab_disk::random::{Ratio, Rng};

use super::{
    About, Anchor, DrawOptions, Fault, FaultKind, LONG_OUTAGE, Micros, Plan, StepId, Tactic,
    Target, When,
};

/// The seeds with no fault at all. In a run without faults, every error is a violation.
const CALM_SEEDS: Ratio = Ratio(1, 12);
/// A long outage lasts up to this many times the shortest.
const LONG_OUTAGE_FACTOR: u64 = 20;
/// Any other seed aims for this many faults, and up to one more for each few operations.
const FAULTS_MIN: u64 = 3;
const OPERATIONS_PER_FAULT: [u64; 4] = [2, 3, 5, 12];
const OPERATIONS_PER_FAULT_WITHOUT_SWARM: u64 = 4;
/// The faults that strike every target that takes their kind.
const ON_ALL_TARGETS: Ratio = Ratio(15, 100);
/// The faults that outlast the scenario's timeout. Pauses mostly do, because a pause does harm only
/// if the others give the process up for dead.
const LONG_FAULTS: Ratio = Ratio(8, 100);
const LONG_PAUSES: Ratio = Ratio(60, 100);
/// Within how many I/O calls a fault strikes, by what it follows.
const CALLS_AFTER_START: u64 = 30;
const CALLS_AFTER_OPERATION: u64 = 8;
const CALLS_AFTER_CRASH: u64 = 40;
const CALLS_AFTER_FAULT: u64 = 12;
const CALLS_BEFORE_STALL: u64 = 4;
const CALLS_BEFORE_REFUSAL: u64 = 6;

/// The faults that come soon after the previous one.
const FOLLOW_UPS: Ratio = Ratio(25, 100);
/// The plans that stall a task for every second operation.
const MANY_STALLS: Ratio = Ratio::HALF;
/// The seeds that have only a few kinds of fault. A bug that needs two or three kinds to meet is
/// otherwise diluted among dozens.
const FOCUSED_SEEDS: Ratio = Ratio(1, 3);
const FOCUSED_KINDS: [usize; 4] = [1, 2, 3, 3];
const OPERATIONS_PER_FOCUSED_FAULT: [u64; 3] = [1, 2, 3];
/// The faults that get a partner, of those whose kind has one.
const COMPOUNDS: Ratio = Ratio(1, 3);

/// The kinds that make a fault of this kind worse, if they come right after it.
fn partners_of(kind: FaultKind) -> &'static [FaultKind] {
    use FaultKind::*;
    match kind {
        // The write fails half way.
        ShortWrite => &[WriteError, DiskFull, DiskOutage, Kill],
        // The attempt to undo it fails too, or what it has left in the cache is all that a restart finds.
        WriteError | SyncError | CallError => &[CallError, SyncError, DiskOutage, Kill],
        // What the next process has trusted was only in the cache.
        Kill => &[PowerLoss, SyncError],
        // The request lands after its sender has been given up for dead.
        StoreLateWrite | MetaLateWrite | LogLateWrite | StoreSlow | MetaSlow | LogSlow => {
            &[Kill, Pause]
        }
        _ => &[],
    }
}

/// A time that is usually about one tick of the scenario, and sometimes far less or far more.
pub(super) fn some_ticks(rng: &mut Rng, about: &About) -> Micros {
    let tenths = rng.one_of([1, 10, 10, 30, 30, 200]);
    Micros(rng.below(u64::from(Micros::from(about.tick * tenths / 10).0) + 1) as u32)
}

/// Kinds of fault, each with the targets that take it.
type Kinds<'t> = Vec<(FaultKind, Vec<&'t Target>)>;

struct FaultGenerator<'a> {
    rng: Rng,
    about: &'a About,
    options: &'a DrawOptions,
    /// The operations that a fault may follow.
    operations: Vec<StepId>,
    /// The same operations. An aimed fault is as likely to follow one group as another.
    groups: Vec<Vec<StepId>>,
    last_id: StepId,
}

/// Draws faults that follow the operations of `plan`.
pub(super) fn draw_faults(
    seed: u64,
    about: &About,
    options: &DrawOptions,
    (plan, groups): (&Plan, Vec<Vec<StepId>>),
    targets: &[Target],
) -> Vec<Fault> {
    let operations = plan.ids().collect();
    let last_id = StepId(plan.next_id().0.wrapping_sub(1));
    FaultGenerator { rng: Rng::new(seed), about, options, operations, groups, last_id }
        .faults(targets)
}

impl FaultGenerator<'_> {
    fn faults(&mut self, targets: &[Target]) -> Vec<Fault> {
        let mut kinds = self.kinds(targets);
        let is_focused = self.rng.chance(FOCUSED_SEEDS) && self.options.uses(Tactic::Focus);
        if is_focused && self.options.faults.is_none() {
            self.focus(&mut kinds);
        }
        match self.options.uniform {
            Some(rate) => self.uniform(&kinds, rate),
            None if self.rng.chance(CALM_SEEDS) && self.options.faults.is_none() => Vec::new(),
            None => {
                let mut faults = self.aimed(&kinds, is_focused);
                faults.extend(self.long_outage(&kinds));
                faults
            }
        }
    }

    /// An outage of many minutes, in as many seeds as the scenario asks for.
    fn long_outage(&mut self, kinds: &Kinds<'_>) -> Option<Fault> {
        let one_in = self.about.long_outages?;
        self.rng.chance(Ratio(1, one_in.into())).then_some(())?;
        let kinds = kinds.iter().filter(|(kind, _)| kind.can_be_long()).cloned().collect();
        let lasts = LONG_OUTAGE * (1 + self.rng.below(LONG_OUTAGE_FACTOR) as u32);
        Some(Fault { lasts: lasts.into(), ..self.independent(&kinds)? })
    }

    /// The kinds that exist in this seed.
    fn kinds<'t>(&mut self, targets: &'t [Target]) -> Kinds<'t> {
        let mut kinds = Kinds::new();
        for kind in &self.about.faults {
            let drawn = self.rng.chance(Ratio::percent(kind.swarm_percent()))
                || !self.options.uses(Tactic::Swarm);
            let victims: Vec<_> = targets.iter().filter(|t| t.kinds.contains(kind)).collect();
            let wanted = self.options.faults.as_ref().map_or(drawn, |only| only.contains(kind));
            if wanted && !victims.is_empty() {
                kinds.push((*kind, victims));
            }
        }
        kinds
    }

    /// Keeps one to three of the kinds. Most bugs need a process to lose its memory, so a crash is
    /// often one of them.
    fn focus(&mut self, kinds: &mut Kinds<'_>) {
        let mut kept = Kinds::new();
        let wanted = self.rng.one_of(FOCUSED_KINDS);
        while kept.len() < wanted && !kinds.is_empty() {
            let needs_crash = kept.len() == 1 && self.rng.chance(Ratio::HALF);
            let fits = |index: &usize| !needs_crash || kinds[*index].0.is_crash();
            let places = Vec::from_iter((0..kinds.len()).filter(fits));
            kept.push(kinds.swap_remove(self.rng.pick(&places).copied().unwrap_or_default()));
        }
        *kinds = kept;
    }

    /// The baseline strikes at any time during the workload, blind to what the code is doing.
    fn uniform(&mut self, kinds: &Kinds<'_>, rate: u8) -> Vec<Fault> {
        let mut faults = Vec::new();
        for op in self.operations.clone() {
            if self.rng.chance(Ratio::percent(rate))
                && let Some((kind, target)) = self.choose(kinds)
            {
                let delay = self.rng.below(Micros::from(2 * self.about.tick).0.into());
                let when = When::Time(Micros(delay as u32));
                faults.push(self.fault(kind, target, (Anchor::Step(op), when)));
            }
        }
        faults
    }

    fn aimed(&mut self, kinds: &Kinds<'_>, is_focused: bool) -> Vec<Fault> {
        let spacing = if is_focused {
            self.rng.one_of(OPERATIONS_PER_FOCUSED_FAULT)
        } else {
            self.rng.one_of(OPERATIONS_PER_FAULT)
        };
        let spacing = if self.options.uses(Tactic::Swarm) {
            spacing
        } else {
            OPERATIONS_PER_FAULT_WITHOUT_SWARM
        };
        let count = FAULTS_MIN + self.rng.below(2 + self.operations.len() as u64 / spacing);
        let mut faults: Vec<Fault> = Vec::new();
        for _ in 0..count {
            let bursts = self.options.uses(Tactic::Bursts);
            let follows = self.rng.chance(FOLLOW_UPS) && bursts;
            let fault = match faults.last().filter(|_| follows) {
                Some(previous) => self.follow_up(kinds, previous),
                None => self.independent(kinds),
            };
            // Damage can excuse a run, so a plan has it only once.
            let is_excess =
                |fault: &Fault| fault.kind.damages() && faults.iter().any(|f| f.kind.damages());
            let Some(mut fault) = fault.filter(|fault| !is_excess(fault)) else { continue };
            if self.rng.chance(ON_ALL_TARGETS) && bursts {
                faults.extend(self.on_other_targets(kinds, &fault));
            }
            let is_compound = self.rng.chance(COMPOUNDS) && self.options.uses(Tactic::Compounds);
            let partners = if is_compound { self.partners(kinds, &mut fault) } else { Vec::new() };
            faults.push(fault);
            faults.extend(partners);
        }
        if self.rng.chance(MANY_STALLS) && self.options.uses(Tactic::Stalls) {
            faults.extend(self.stalls(kinds));
        }
        faults
    }

    /// The faults that work together with `first`, if this seed has such a kind. A held request is made
    /// to outlast the timeout, and its sender is struck while it is on its way.
    fn partners(&mut self, kinds: &Kinds<'_>, first: &mut Fault) -> Vec<Fault> {
        let fitting = kinds.iter().filter(|(kind, _)| partners_of(first.kind).contains(kind));
        let Some((kind, targets)) = self.rng.pick(&Vec::from_iter(fitting)).copied() else {
            return Vec::new();
        };
        let after = Anchor::Step(first.id);
        if !first.kind.strikes_a_service() {
            let Some(target) = targets.iter().find(|target| target.name == first.target) else {
                return Vec::new();
            };
            let calls = if first.kind.is_crash() { CALLS_AFTER_CRASH } else { 2 };
            let when = When::Call(1 + self.rng.below(calls) as u32);
            return vec![self.fault(*kind, target, (after, when))];
        }
        let (Some(timeout), Some(sender)) = (self.about.timeout, self.rng.pick(targets)) else {
            return Vec::new();
        };
        let mut partner = self.fault(*kind, sender, (after, When::Request(1)));
        if *kind == FaultKind::Pause {
            partner.lasts = (timeout * 5 / 4).into();
        }
        first.lasts = timeout.into();
        let stretch = first.effect_time().div_duration_f32(timeout);
        first.lasts =
            (timeout + timeout * self.rng.below(1000) as u32 / 1000).div_f32(stretch).into();
        vec![partner]
    }

    /// A stall is cheap and widens any race that it falls in, so a plan can have dozens.
    fn stalls(&mut self, kinds: &Kinds<'_>) -> Vec<Fault> {
        let targets = kinds.iter().find(|(kind, _)| *kind == FaultKind::Stall).map(|(_, all)| all);
        let operations = self.operations.len();
        let stall = |_| {
            let target = *self.rng.pick(targets?)?;
            let when = if self.rng.chance(Ratio::HALF) {
                When::AT_ONCE
            } else {
                self.when(FaultKind::Stall, target, CALLS_BEFORE_STALL)
            };
            let after = self.any_operation();
            let lasts = some_ticks(&mut self.rng, self.about);
            Some(Fault { lasts, ..self.fault(FaultKind::Stall, target, (after, when)) })
        };
        (0..operations / 2).filter_map(stall).collect()
    }

    /// Copies `fault` to the other targets that take it. A plan cannot know which node will reach
    /// a probe.
    fn on_other_targets(&mut self, kinds: &Kinds<'_>, fault: &Fault) -> Vec<Fault> {
        let victims = kinds.iter().filter(|(kind, _)| *kind == fault.kind).flat_map(|(_, all)| all);
        let others = victims.filter(|target| target.name != fault.target && !fault.kind.damages());
        others
            .map(|target| self.fault(fault.kind, target, (fault.after, fault.when.clone())))
            .collect()
    }

    /// A fault that follows no other. One crash in ten comes at the end of the workload. Three
    /// refusals in ten meet the first calls, as when credentials were wrong from the start.
    fn independent(&mut self, kinds: &Kinds<'_>) -> Option<Fault> {
        let (kind, target) = self.choose(kinds)?;
        let trigger = match self.rng.below(20) {
            0 | 1 if kind.is_crash() => (Anchor::End, When::AT_ONCE),
            0..6 if kind == FaultKind::StoreRefusal => {
                (Anchor::Start, When::Call(1 + self.rng.below(CALLS_BEFORE_REFUSAL) as u32))
            }
            3.. if !self.operations.is_empty() => {
                (self.any_operation(), self.when(kind, target, CALLS_AFTER_OPERATION))
            }
            _ => (Anchor::Start, self.when(kind, target, CALLS_AFTER_START)),
        };
        Some(self.fault(kind, target, trigger))
    }

    /// Faults come in bursts: a crash soon after an error, or a fault during recovery.
    fn follow_up(&mut self, kinds: &Kinds<'_>, previous: &Fault) -> Option<Fault> {
        let (kind, targets) = self.rng.pick(kinds)?;
        let same = targets.iter().find(|target| target.name == previous.target);
        let target = same.or(self.rng.pick(targets))?;
        let calls = if previous.kind.is_crash() { CALLS_AFTER_CRASH } else { CALLS_AFTER_FAULT };
        let when = self.when(*kind, target, calls);
        Some(self.fault(*kind, target, (Anchor::Step(previous.id), when)))
    }

    fn any_operation(&mut self) -> Anchor {
        let group = self.rng.pick(&self.groups);
        group.and_then(|group| self.rng.pick(group)).map_or(Anchor::Start, |id| Anchor::Step(*id))
    }

    fn choose<'t>(&mut self, kinds: &Kinds<'t>) -> Option<(FaultKind, &'t Target)> {
        let (kind, targets) = self.rng.pick(kinds)?;
        Some((*kind, *self.rng.pick(targets)?))
    }

    /// Picks one of five kinds of trigger, which are about equally likely.
    fn when(&mut self, kind: FaultKind, target: &Target, calls: u64) -> When {
        let probes = if target.probes.is_empty() { &self.about.probes } else { &target.probes };
        let aims = self.options.uses(Tactic::Probes) && !probes.is_empty();
        let waits = self.options.uses(Tactic::Unsynced) && kind.needs_unsynced_data();
        let call = 1 + self.rng.below(calls) as u32;
        match (self.rng.below(10), self.rng.pick(probes)) {
            (0 | 1, _) => When::Time(some_ticks(&mut self.rng, self.about)),
            (2 | 3, Some(probe)) if aims => {
                When::Probe { name: probe.name().to_owned(), hit: self.rng.one_of([1, 1, 1, 2]) }
            }
            (4 | 5, _) if aims => When::NewProbe(1 + self.rng.below(6) as u32),
            (6 | 7, _) if waits => When::Unsynced(call.div_ceil(2)),
            (way, _) if self.aims_at_requests(kind, target, way) => When::Request(call),
            _ => When::Call(call),
        }
    }

    /// Whether a node's fault waits for a request to a service in place of an I/O call. It always
    /// does if the node's faults show that it uses neither a disk nor connections.
    fn aims_at_requests(&self, kind: FaultKind, target: &Target, way: u64) -> bool {
        let makes_calls = [FaultKind::WriteError, FaultKind::ConnectionReset]
            .iter()
            .any(|kind| target.kinds.contains(kind));
        !kind.strikes_a_service()
            && self.about.faults.iter().any(|kind| kind.strikes_a_service())
            && (way.is_multiple_of(2) || !makes_calls)
    }

    fn fault(&mut self, kind: FaultKind, target: &Target, (after, when): (Anchor, When)) -> Fault {
        self.last_id.0 = self.last_id.0.wrapping_add(1);
        let survival = match (kind, self.rng.below(8)) {
            (FaultKind::PowerLoss, 0) => Some(Survival::Nothing),
            (FaultKind::PowerLoss, 1) => Some(Survival::NamesOnly),
            _ => None,
        };
        let lasts = self.duration(kind);
        let seed = self.rng.word() as u32;
        let id = self.last_id;
        let target = target.name.clone();
        Fault { id, kind, target, after, when, lasts, seed, survival }
    }

    fn duration(&mut self, kind: FaultKind) -> Micros {
        let long = if kind == FaultKind::Pause { LONG_PAUSES } else { LONG_FAULTS };
        match self.about.timeout {
            _ if !kind.lasts() => Micros(0),
            Some(timeout) if self.rng.chance(long) => {
                (timeout + timeout * self.rng.below(500) as u32 / 1000).into()
            }
            _ => some_ticks(&mut self.rng, self.about),
        }
    }
}
