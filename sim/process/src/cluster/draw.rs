//! From a seed to a cluster's plan.
//!
//! A run is costly, so its faults are few and aimed. They come in episodes, each of which is one way in which
//! distributed systems are known to break.

use std::time::Duration;

use crashlab_disk::random::{Ratio, Rng, derive};
use crashlab_disk::{Edition, Survival};
use crashlab_harness::Error;
use crashlab_harness::plan::{
    Anchor, Draw, Fault, FaultKind, Micros, Plan, Step, StepId, When, WorldSettings,
};
use proptest::strategy::Just;

use super::Machines;
use super::moments::{
    ACKNOWLEDGEMENT, DISK_CALL, REPLY, SYNC_START, Survey, UNSYNCED_ACKNOWLEDGEMENT,
    UNSYNCED_MESSAGE, UNSYNCED_REPLY,
};
use super::spec::{DAMAGE, Spec};

// A seed takes one entry of each list, so an entry that stands twice is twice as likely.
const SYNC_TIMES_US: [u32; 4] = [300, 2_000, 2_000, 8_000];
const CORES: [u8; 3] = [1, 2, 2];
const SWITCH_ONE_IN: [u32; 4] = [2, 8, 8, 64];
const STALL_ONE_IN: [u32; 4] = [0, 0, 200, 3_000];
const CLIENTS: [u64; 5] = [1, 1, 2, 3, 4];
/// The calls of a guest share one process, so more of them cost nothing.
const CLIENTS_OF_GUEST: [u64; 5] = [1, 2, 3, 4, 8];
/// Over how many tenths of the timeout the operations are spread.
const SPREADS: [u32; 6] = [0, 2, 10, 30, 60, 100];
const EPISODES: [u64; 6] = [1, 2, 2, 3, 4, 6];
/// The share of seeds that has each kind of fault, other than the crashes, which nearly all have.
const KIND_IN_SEED: Ratio = Ratio(1, 2);
const CRASH_IN_SEED: Ratio = Ratio(7, 8);
const DAMAGE_IN_SEED: Ratio = Ratio(1, 4);
const BLACKOUT_IN_SEED: Ratio = Ratio(1, 6);
/// A stall finds a race only if it falls into a narrow window while another thread has work. So a seed that has
/// any has several, and its calls come all at once.
const STALLS_IN_SEED: Ratio = Ratio(1, 3);
const STALLS_MAX: u64 = 8;
const CORES_IN_RACES: [u8; 3] = [2, 2, 4];
const CLIENTS_IN_RACES: u64 = 4;
/// How much likelier a kind is than the least likely.
const fn weight(kind: FaultKind) -> usize {
    match kind {
        FaultKind::PowerLoss => 8,
        FaultKind::Kill | FaultKind::Partition => 4,
        FaultKind::Pause
        | FaultKind::GracefulStop
        | FaultKind::SyncError
        | FaultKind::DatagramLoss => 2,
        _ => 1,
    }
}

fn ends_processes(kind: FaultKind) -> bool {
    kind.is_crash() || matches!(kind, FaultKind::GracefulStop | FaultKind::Upgrade)
}

pub(super) fn plan(spec: &Spec, survey: &Survey, draw: Draw<'_>) -> Result<Plan, Error> {
    let mut rng = Rng::new(derive(draw.seed, "world"));
    let world = draw.settings(Just(WorldSettings {
        profile: spec.profile,
        profile_edition: Edition::LATEST,
        disk_latency: Micros(rng.one_of(SYNC_TIMES_US)),
        oracle_budget: 0,
        schedule: rng.word() as u32,
        ..WorldSettings::default()
    }))?;
    let is_drawn = Rng::new(derive(draw.seed, "races")).chance(STALLS_IN_SEED);
    let seeks_races =
        draw.options.faults.as_ref().map_or(is_drawn, |only| only.contains(&FaultKind::Stall))
            && spec.faults.contains(&FaultKind::Stall)
            && !survey.with_switch_points.is_empty();
    let machines = Machines {
        cores: rng.one_of(if seeks_races { CORES_IN_RACES } else { CORES }),
        switch_one_in: rng.one_of(SWITCH_ONE_IN),
        stall_one_in: rng.one_of(STALL_ONE_IN),
        warm_up_us: survey.warm_up.into(),
    };
    let ops =
        spec.client.workload().map(|workload| workload.draw(draw)).transpose()?.unwrap_or_default();
    let clients = rng.one_of(if spec.client.is_guest() { CLIENTS_OF_GUEST } else { CLIENTS });
    let clients = if seeks_races { clients.max(CLIENTS_IN_RACES) } else { clients };
    let spread = spec.timeout * rng.one_of(SPREADS) / 10 * u32::from(!seeks_races);
    let pause_max = Micros::from(2 * spread * clients as u32 / ops.len().max(1) as u32);
    let step = |(id, op)| {
        let pause = if rng.chance(Ratio(2, 3)) { rng.below(pause_max.0.into()) as u32 } else { 0 };
        Step {
            id: StepId(id),
            client: rng.below(clients) as u8,
            pause: Micros(pause),
            cue: None,
            op,
        }
    };
    let operations = Vec::from_iter((1..).zip(ops).map(step));

    let mut rng = Rng::new(derive(draw.seed, "faults"));
    let is_in_seed = |kind: &FaultKind| {
        let is_drawn = rng.chance(match kind {
            _ if DAMAGE.contains(kind) => DAMAGE_IN_SEED,
            _ if kind.is_crash() => CRASH_IN_SEED,
            _ => KIND_IN_SEED,
        });
        let has_a_use = *kind != FaultKind::DatagramLoss || survey.has_datagrams;
        draw.options.faults.as_ref().map_or(is_drawn && has_a_use, |only| only.contains(kind))
    };
    let kinds = spec
        .faults
        .iter()
        .copied()
        .filter(|kind| !matches!(kind, FaultKind::Stall | FaultKind::Upgrade))
        .filter(is_in_seed)
        .flat_map(|kind| vec![kind; weight(kind)])
        .collect();
    let mut episodes =
        Episodes { rng, spec, survey, operations: &operations, kinds, faults: Vec::new() };
    for _ in 0..episodes.rng.one_of(EPISODES) * u64::from(draw.options.length.unwrap_or(1)) {
        episodes.add_one();
    }
    if draw.options.faults.as_ref().unwrap_or(&spec.faults).contains(&FaultKind::Upgrade) {
        episodes.rolling_upgrade();
    }
    if seeks_races {
        let may_pause =
            draw.options.faults.as_ref().unwrap_or(&spec.faults).contains(&FaultKind::Pause);
        (0..=episodes.rng.below(STALLS_MAX)).for_each(|_| _ = episodes.stall(may_pause));
    }
    if episodes.rng.chance(BLACKOUT_IN_SEED) {
        episodes.blackout();
    }
    let faults = episodes.faults;
    Ok(Plan {
        world,
        settings: serde_json::to_value(draw.settings(Just(machines))?)?,
        operations,
        faults,
    })
}

struct Episodes<'a> {
    rng: Rng,
    spec: &'a Spec,
    survey: &'a Survey,
    operations: &'a [Step],
    /// The kinds of this seed, each as often as its weight says.
    kinds: Vec<FaultKind>,
    faults: Vec<Fault>,
}

impl Episodes<'_> {
    fn kind(&mut self, is_wanted: impl Fn(FaultKind) -> bool) -> Option<FaultKind> {
        let wanted = Vec::from_iter(self.kinds.iter().copied().filter(|kind| is_wanted(*kind)));
        self.rng.pick(&wanted).copied()
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.rng.below(most.as_micros() as u64 + 1))
    }

    fn add_one(&mut self) {
        let node = self.rng.below(self.spec.nodes.len() as u64) as usize;
        let is_cluster = self.spec.nodes.len() > 1;
        let added = match self.rng.below(10) {
            0 | 1 if is_cluster => self.outage_while_others_change(node),
            2 if is_cluster => self.several_at_once(node),
            3 => self.fault_inside_recovery(node),
            4 => self.crash_after_disk_fault(node),
            _ => None,
        };
        if added.is_none()
            && let Some(kind) = self.kind(|_| true)
        {
            let trigger = self.trigger(kind, node);
            self.add(kind, node, trigger);
        }
    }

    /// The nodes that have a later version are restarted into it, one after another and in any order. Some
    /// crash during their first start, which is when stored data is converted.
    fn rolling_upgrade(&mut self) {
        let nodes = 0..self.spec.nodes.len();
        let mut left =
            Vec::from_iter(nodes.filter(|node| self.spec.nodes[*node].upgrade.is_some()));
        let mut previous = None;
        while !left.is_empty() {
            let node = left.swap_remove(self.rng.below(left.len() as u64) as usize);
            let gap = self.up_to(self.fitting(3 * self.spec.timeout));
            let trigger = match previous {
                Some(anchor) => (anchor, When::Time(gap.into())),
                None => self.trigger(FaultKind::Upgrade, node),
            };
            let upgrade = self.add(FaultKind::Upgrade, node, trigger);
            previous = Some(upgrade);
            let crash = self.kind(FaultKind::is_crash).filter(|_| self.rng.chance(Ratio(1, 3)));
            if let Some(crash) = crash {
                let when = self.probe(DISK_CALL, 30);
                self.add(crash, node, (upgrade, when));
            }
        }
    }

    /// One node is away for long enough to fall behind. Meanwhile the others restart, or meet other faults.
    fn outage_while_others_change(&mut self, away: usize) -> Option<()> {
        use FaultKind::{Partition, Pause};
        let kind = self
            .kind(|kind| matches!(kind, Partition | Pause))
            .filter(|_| self.rng.chance(Ratio(3, 4)));
        let kind = kind.or_else(|| self.kind(ends_processes))?;
        let lasts =
            self.fitting(3 * self.spec.timeout) + self.up_to(self.fitting(5 * self.spec.timeout));
        let trigger = match self.operations {
            [] => (
                Anchor::Start,
                When::Time(self.up_to(self.survey.length.saturating_sub(lasts)).into()),
            ),
            _ => self.trigger(kind, away),
        };
        let outage = self.add(kind, away, trigger);
        self.faults.last_mut()?.lasts = lasts.into();
        let restarts = self.rng.chance(Ratio(3, 4));
        let Some(kind) = self.kind(|kind| ends_processes(kind) || !restarts) else {
            return Some(());
        };
        let is_rolling = self.rng.chance(Ratio::HALF);
        let mut delay = self.up_to(lasts * 2 / 3);
        for other in (0..self.spec.nodes.len()).filter(|other| *other != away) {
            self.add(kind, other, (outage, When::Time(delay.into())));
            self.faults.last_mut()?.lasts = self.up_to(self.spec.timeout / 4).into();
            delay = if is_rolling { self.up_to(lasts * 2 / 3) } else { delay };
        }
        Some(())
    }

    /// The same fault strikes all nodes, or most of them, at the moment that is aimed at on one.
    fn several_at_once(&mut self, node: usize) -> Option<()> {
        let kind = self.kind(ends_processes)?;
        let trigger = self.trigger(kind, node);
        let first = self.add(kind, node, trigger);
        let spared = self.rng.below(2 * self.spec.nodes.len() as u64) as usize;
        for other in (0..self.spec.nodes.len()).filter(|other| ![node, spared].contains(other)) {
            self.add(kind, other, (first, When::AT_ONCE));
        }
        Some(())
    }

    /// All nodes lose power and everything unsynced, just as the client is told that something is done. Replicas
    /// hide a missing sync from any lesser fault.
    fn blackout(&mut self) -> Option<()> {
        let kind = self.kind(|kind| kind == FaultKind::PowerLoss)?;
        let mut trigger = match self.rng.pick(self.operations) {
            Some(step) => (Anchor::Step(step.id), self.probe(UNSYNCED_ACKNOWLEDGEMENT, 1)),
            None => {
                let hits = self.survey.acknowledgements.max(1);
                (Anchor::Start, self.probe(UNSYNCED_ACKNOWLEDGEMENT, hits))
            }
        };
        for node in 0..self.spec.nodes.len() {
            let added = self.add(kind, node, trigger.clone());
            self.faults.last_mut()?.survival = Some(Survival::Nothing);
            if node == 0 {
                trigger = (added, When::AT_ONCE);
            }
        }
        Some(())
    }

    fn fault_inside_recovery(&mut self, node: usize) -> Option<()> {
        let kind = self.kind(ends_processes)?;
        let trigger = self.trigger(kind, node);
        let first = self.add(kind, node, trigger);
        self.faults.last_mut()?.lasts = self.up_to(self.spec.timeout / 10).into();
        let when = match self.rng.below(3) {
            0 => self.probe(DISK_CALL, 30),
            _ => When::NewProbe(1 + self.rng.below(8) as u32),
        };
        let kind = self.kind(|kind| kind.is_crash() || FaultKind::NODE_AND_DISK.contains(&kind))?;
        self.add(kind, node, (first, when));
        Some(())
    }

    /// What a program has done about an error shows only once it has lost its memory.
    fn crash_after_disk_fault(&mut self, node: usize) -> Option<()> {
        let kind =
            self.kind(|kind| !kind.is_crash() && FaultKind::NODE_AND_DISK.contains(&kind))?;
        let crash = self.kind(FaultKind::is_crash)?;
        let trigger = self.trigger(kind, node);
        let first = self.add(kind, node, trigger);
        let when = if self.rng.chance(Ratio::HALF) {
            self.probe(REPLY, 4)
        } else {
            When::Time(self.up_to(self.spec.timeout).into())
        };
        self.add(crash, node, (first, when));
        Some(())
    }

    /// One thread stands still in the midst of its work, mostly just long enough for another to overtake it.
    fn stall(&mut self, may_pause: bool) -> Option<()> {
        let node = *self.rng.pick(&self.survey.with_switch_points)?;
        let trigger = match self.rng.pick(self.operations).filter(|_| self.rng.chance(Ratio(3, 4)))
        {
            Some(step) => (Anchor::Step(step.id), When::AT_ONCE),
            None => self.trigger(FaultKind::Stall, node),
        };
        // A node that has been busy for a moment finds several requests, and shares them among its threads.
        if may_pause && self.rng.chance(Ratio(2, 3)) {
            self.add(FaultKind::Pause, node, trigger.clone());
            self.faults.last_mut()?.lasts = (self.spec.timeout / 200).into();
        }
        self.add(FaultKind::Stall, node, trigger);
        let longest = self.spec.timeout / self.rng.one_of([1, 10, 50, 50]);
        self.faults.last_mut()?.lasts = self.up_to(longest).into();
        Some(())
    }

    fn probe(&mut self, name: &str, hits: u32) -> When {
        When::Probe { name: name.to_owned(), hit: 1 + self.rng.below(hits.into()) as u32 }
    }

    /// An adapter's faults count from one of its operations, and a script's from its start.
    fn trigger(&mut self, kind: FaultKind, node: usize) -> (Anchor, When) {
        let seen = self.survey.moments.get(&node).into_iter().flatten();
        let named =
            [ACKNOWLEDGEMENT, REPLY, UNSYNCED_REPLY, UNSYNCED_MESSAGE, SYNC_START, DISK_CALL];
        let (general, calls): (Vec<_>, Vec<_>) =
            seen.partition(|(name, _)| named.contains(&name.as_str()));
        let replies = Vec::from_iter(
            general.iter().copied().filter(|(name, _)| named[..3].contains(&name.as_str())),
        );
        let aim = match self.rng.below(10) {
            0 if kind.is_crash() => return (Anchor::End, When::AT_ONCE),
            0 | 1 => None,
            2..5 if kind.is_crash() => self.rng.pick(&replies),
            2..7 => self.rng.pick(&general),
            _ => self.rng.pick(&calls),
        };
        match (self.rng.pick(self.operations), aim) {
            (Some(step), Some((name, _))) => (Anchor::Step(step.id), self.probe(name, 2)),
            (Some(step), None) => {
                (Anchor::Step(step.id), When::Time(self.up_to(self.spec.timeout / 100).into()))
            }
            (None, Some((name, hits))) => (Anchor::Start, self.probe(name, **hits)),
            (None, None) => (Anchor::Start, When::Time(self.up_to(self.survey.length).into())),
        }
    }

    /// A fault must leave a script time to meet what it has done.
    fn fitting(&self, span: Duration) -> Duration {
        if self.operations.is_empty() { span.min(self.survey.length / 3) } else { span }
    }

    /// Gives the anchor of whatever follows it.
    fn add(&mut self, kind: FaultKind, node: usize, (after, when): (Anchor, When)) -> Anchor {
        let timeout = self.spec.timeout;
        let lasts = match self.rng.below(8) {
            _ if !kind.lasts() => Duration::ZERO,
            0..4 if ends_processes(kind) => self.up_to(timeout / 10),
            0..2 => self.up_to(self.fitting(timeout)),
            // These two are long enough for the others to give the node up.
            2..7 => self.fitting(timeout) + self.up_to(self.fitting(2 * timeout)),
            _ => self.fitting(3 * timeout) + self.up_to(self.fitting(4 * timeout)),
        };
        let survival = match self.rng.below(4) {
            0 => Some(Survival::Nothing),
            1 => Some(Survival::NamesOnly),
            _ => None,
        };
        let id = StepId((self.operations.len() + self.faults.len()) as u32 + 1);
        self.faults.push(Fault {
            lasts: lasts.into(),
            seed: self.rng.word() as u32,
            survival: survival.filter(|_| kind == FaultKind::PowerLoss),
            ..Fault::new(id, kind, &self.spec.nodes[node].name, after, when)
        });
        Anchor::Step(id)
    }
}
