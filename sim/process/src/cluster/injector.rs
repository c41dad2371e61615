//! Waits for the trigger of each fault of the plan, makes it strike, and ends it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crashlab_disk::random::{Ratio, Rng};
use crashlab_disk::{DiskFault, Fate};
use crashlab_harness::plan::{Anchor, FaultKind, When};
use crashlab_harness::record::{
    Caller, Effect, IncidentKind, InjectedFault, Lane, Moment, Payload,
};
use crashlab_harness::run::FaultPosition;

use super::moments::{
    self, ACKNOWLEDGEMENT, DISK_CALL, REPLY, SYNC_START, UNSYNCED_ACKNOWLEDGEMENT,
    UNSYNCED_MESSAGE, UNSYNCED_REPLY,
};
use super::run::{Action, Flow, Run};
use crate::supervisor::{Failure, Impairment, NodeId, ThreadId};
use crate::trace::{Step, StepKind};

/// The calendar jumps by up to one of these, in milliseconds.
const JUMPS: [u64; 4] = [100, 2_000, 60_000, 3_600_000];

/// A fault whose anchor has come, and that counts the moments of its node.
struct Waiting {
    fault: usize,
    node: NodeId,
    hits: u32,
    /// The kinds of disk call that it has seen.
    kinds: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Injector {
    /// Whether faults strike now, and whether they ever could.
    pub(super) is_open: bool,
    pub(super) has_opened: bool,
    opened_at: Duration,
    waiting: Vec<Waiting>,
    /// The faults that go on, each with what it has done to the network.
    active: BTreeMap<usize, Vec<Impairment>>,
    /// The failures that are armed on a disk, and have not met a call.
    armed: Vec<usize>,
    /// The faults that have struck.
    struck: BTreeSet<usize>,
}

impl Run<'_, '_> {
    fn target_of(&self, fault: usize) -> NodeId {
        NodeId(
            self.spec
                .nodes
                .iter()
                .position(|node| node.name == self.plan.faults[fault].target)
                .unwrap_or_default(),
        )
    }

    pub(super) fn open_fault_phase(&mut self) -> Flow {
        self.injector.is_open = true;
        self.injector.has_opened = true;
        self.injector.opened_at = self.now();
        self.reach(Anchor::Start)
    }

    /// An anchor has come, from which some triggers count.
    pub(super) fn reach(&mut self, anchor: Anchor) -> Flow {
        for (index, fault) in
            self.plan.faults.iter().enumerate().filter(|(_, fault)| fault.after == anchor)
        {
            match fault.when {
                When::AT_ONCE => self.strike(index)?,
                When::Time(delay) => self.after(delay.into(), Action::Strike(index)),
                _ => self.injector.waiting.push(Waiting {
                    fault: index,
                    node: self.target_of(index),
                    hits: 0,
                    kinds: BTreeSet::new(),
                }),
            }
        }
        Ok(())
    }

    /// A node has had these moments. `call` is the kind of its disk call, if it has made one.
    fn note_moments(&mut self, node: NodeId, names: &[&str], call: Option<&str>) -> Flow {
        if self.is_surveying && self.injector.is_open {
            let seen = self.survey.moments.entry(node.0).or_default();
            names
                .iter()
                .chain(&call)
                .for_each(|name| *seen.entry((*name).to_owned()).or_default() += 1);
        }
        let due = self.injector.waiting.extract_if(.., |waiting| {
            let (is_hit, wanted) = match &self.plan.faults[waiting.fault].when {
                _ if waiting.node != node => return false,
                When::Probe { name, hit } => {
                    (names.contains(&name.as_str()) || call == Some(name), *hit)
                }
                When::NewProbe(hit) => {
                    (call.is_some_and(|call| waiting.kinds.insert(call.to_owned())), *hit)
                }
                When::Call(hit) | When::Unsynced(hit) => (call.is_some(), *hit),
                When::Request(hit) => (names.contains(&REPLY), *hit),
                When::Time(_) => return false,
            };
            waiting.hits += u32::from(is_hit);
            waiting.hits == wanted
        });
        Vec::from_iter(due).into_iter().try_for_each(|waiting| self.strike(waiting.fault))
    }

    fn is_watched(&self, node: NodeId) -> bool {
        self.is_surveying || self.injector.waiting.iter().any(|waiting| waiting.node == node)
    }

    pub(super) fn note_acknowledgement(&mut self) -> Flow {
        if self.survey.acknowledgements == 0
            && (!self.injector.is_open || 2 * self.clients.ended() > self.plan.operations.len() + 2)
        {
            let waited = self.now() - self.injector.opened_at;
            self.survey.late_first_answer.get_or_insert(waited);
        }
        self.survey.acknowledgements += u32::from(self.injector.is_open);
        let mut nodes = (0..self.hosts.len()).map(NodeId);
        // Only a blackout is aimed at the second, and it needs no survey.
        let names: &[&str] =
            match !self.is_surveying && nodes.clone().any(|node| self.has_unsynced(node)) {
                true => &[ACKNOWLEDGEMENT, UNSYNCED_ACKNOWLEDGEMENT],
                false => &[ACKNOWLEDGEMENT],
            };
        nodes.try_for_each(|node| self.note_moments(node, names, None))
    }

    fn has_unsynced(&mut self, node: NodeId) -> bool {
        self.supervisor.volume(node).is_some_and(|volume| volume.disk().has_unsynced())
    }

    pub(super) fn note_message(&mut self, from: NodeId, to: NodeId) -> Flow {
        let client = self.spec.client_node();
        // A datagram can be sent to a port on which nothing listens.
        self.survey.has_contact |= from != to
            && (to == client || from == client && !self.supervisor.has_carried_datagrams());
        self.survey.has_activity |= from != client && from != to;
        if from == to || from == client || !self.is_watched(from) {
            return Ok(());
        }
        let names: &[&str] = match (to == client, self.has_unsynced(from)) {
            (true, true) => &[REPLY, UNSYNCED_REPLY],
            (true, false) => &[REPLY],
            (false, true) => &[UNSYNCED_MESSAGE],
            (false, false) => &[],
        };
        self.note_moments(from, names, None)
    }

    pub(super) fn note_step(&mut self, node: NodeId, step: &Step) -> Flow {
        self.survey.has_activity = true;
        match &step.kind {
            _ if !self.is_watched(node) => Ok(()),
            StepKind::Call { call, .. } => {
                self.note_moments(node, &[DISK_CALL], Some(&moments::of_call(call)))
            }
            StepKind::SyncBegins(_) => self.note_moments(node, &[SYNC_START], None),
            StepKind::Printed(_) => Ok(()),
        }
    }

    /// A failure that was armed on a disk has met a call.
    pub(super) fn note_failure(&mut self, node: NodeId, kind: FaultKind) -> Flow {
        let is_it =
            |fault: &usize| self.plan.faults[*fault].kind == kind && self.target_of(*fault) == node;
        let Some(place) = self.injector.armed.iter().position(is_it) else { return Ok(()) };
        let fault = self.injector.armed.remove(place);
        self.note_strike(fault, Effect::Plain)
    }

    fn note_strike(&mut self, index: usize, effect: Effect) -> Flow {
        self.note_strike_at(index, effect, None)
    }

    /// `struck` is the thread that it has struck, if it has struck only one.
    pub(super) fn note_strike_at(
        &mut self,
        index: usize,
        effect: Effect,
        struck: Option<(ThreadId, &Arc<Caller>)>,
    ) -> Flow {
        let (thread, caller) = struck.unzip();
        let fault = &self.plan.faults[index];
        let lane = self.target_of(index).lane();
        let strike = InjectedFault {
            at: Moment::Time(self.now()),
            lane,
            kind: fault.kind,
            step: Some(fault.id),
        };
        self.supervisor.record.strikes.push(strike);
        self.supervisor
            .emit(thread, lane, caller, fault.id.0.into(), || Payload::Fault(strike, effect));
        self.outcome.fault_positions.push(FaultPosition {
            fault: fault.id,
            after: fault.after,
            when: fault.when.clone(),
            probe: None,
        });
        self.reach(Anchor::Step(fault.id))
    }

    pub(super) fn strike(&mut self, index: usize) -> Flow {
        let fault = &self.plan.faults[index];
        let node = self.target_of(index);
        let lasts = Duration::from(fault.lasts);
        let mut rng = Rng::new(fault.seed.into());
        if !self.injector.is_open || !self.injector.struck.insert(index) {
            return Ok(());
        }
        let effect = match fault.kind {
            FaultKind::Kill | FaultKind::GracefulStop if !self.is_up(node) => {
                return self.reach(Anchor::Step(fault.id));
            }
            FaultKind::Kill => {
                self.keep_down(node, lasts);
                self.supervisor.kill(node).map(|()| Effect::Plain)?
            }
            FaultKind::GracefulStop => self.stop_gracefully(node, lasts).map(|()| Effect::Plain)?,
            FaultKind::Upgrade => {
                self.hosts[node.0].is_upgraded = true;
                self.stop_gracefully(node, lasts).map(|()| Effect::Plain)?
            }
            FaultKind::PowerLoss => {
                self.keep_down(node, lasts);
                let report = self.supervisor.cut_power(node, &fault.survival())?;
                let lost =
                    report.changes.iter().filter(|change| change.fate != Fate::Survived).count();
                let effect = Effect::ChangesLost { lost, unsynced: report.changes.len() };
                let at = Moment::Time(self.now());
                self.supervisor.record.push_incident(
                    at,
                    node.lane(),
                    IncidentKind::PowerLoss,
                    report,
                );
                effect
            }
            FaultKind::DiskLoss => {
                self.keep_down(node, lasts);
                self.supervisor.wipe(node).map(|()| Effect::Plain)?
            }
            FaultKind::BadBlock | FaultKind::BitRot => {
                let damage = if fault.kind == FaultKind::BitRot {
                    DiskFault::BitRot
                } else {
                    DiskFault::BadBlock
                };
                let Some(effect) = self
                    .supervisor
                    .volume(node)
                    .and_then(|volume| volume.damage(damage, fault.seed.into()))
                else {
                    return self.reach(Anchor::Step(fault.id));
                };
                effect
            }
            FaultKind::Stall => {
                self.supervisor.arm_stall(node, index, lasts, rng);
                return Ok(());
            }
            FaultKind::ConnectionReset => {
                self.supervisor.reset_connections(node);
                Effect::Plain
            }
            FaultKind::ClockDrift => {
                let percent = 75 + rng.below(51) as u32;
                self.supervisor.set_clock_rate(node, percent);
                Effect::ClockRate { percent }
            }
            FaultKind::ClockJump => {
                let most = rng.one_of(JUMPS);
                let millis = (1 + rng.below(most) as i64) * rng.one_of([-1, 1]);
                self.supervisor.jump_calendar(node, millis);
                Effect::ClockJump { millis }
            }
            kind if kind.lasts() => self.begin_lasting(index, node, rng),
            kind => {
                let failure = Failure { kind, call: None, seed: fault.seed.into() };
                self.supervisor
                    .volume(node)
                    .into_iter()
                    .for_each(|volume| volume.failures.push(failure));
                self.injector.armed.push(index);
                return Ok(());
            }
        };
        self.note_strike(index, effect)
    }

    fn begin_lasting(&mut self, index: usize, node: NodeId, rng: Rng) -> Effect {
        let fault = &self.plan.faults[index];
        let lasts = Duration::from(fault.lasts);
        let until = self.now() + lasts;
        let mut impairments = Vec::new();
        match (fault.kind, self.supervisor.volume(node)) {
            (FaultKind::SlowDisk, Some(volume)) => {
                volume.stalled_until = volume.stalled_until.max(until)
            }
            (FaultKind::DiskFull, Some(volume)) => volume.fillings += 1,
            (FaultKind::DiskOutage, Some(volume)) => volume.outages += 1,
            (FaultKind::Pause, _) => self.supervisor.pause(node, true),
            (FaultKind::Clog, _) => impairments.push(Impairment::Clog(node)),
            (FaultKind::DatagramLoss, _) => impairments.push(Impairment::Lossy(node)),
            _ => impairments = self.cuts(node, rng),
        }
        impairments.iter().for_each(|impairment| self.supervisor.impair(*impairment));
        let link = |found: &Impairment| {
            if let Impairment::Cut(from, to) = found {
                Some((from.lane(), to.lane()))
            } else {
                None
            }
        };
        let links: Vec<(Lane, Lane)> = impairments.iter().filter_map(link).collect();
        self.injector.active.insert(index, impairments);
        self.after(lasts, Action::Lift(index));
        if links.is_empty() { Effect::Lasts(lasts) } else { Effect::Cut(links, Some(lasts)) }
    }

    /// Mostly the node loses all its peers, and the client can still reach it, which is how stale answers come about.
    fn cuts(&self, node: NodeId, mut rng: Rng) -> Vec<Impairment> {
        let mut near = vec![node];
        let mut far =
            Vec::from_iter((0..self.hosts.len()).map(NodeId).filter(|other| *other != node));
        let shape = rng.below(8);
        match shape {
            // Only one link is cut.
            0 => far = Vec::from_iter(rng.pick(&far).copied()),
            // A minority goes with it.
            1 => (0..far.len().saturating_sub(2) / 2)
                .for_each(|_| near.push(far.remove(rng.below(far.len() as u64) as usize))),
            _ => {}
        }
        if far.is_empty() || rng.chance(Ratio(1, 6)) {
            far.push(self.spec.client_node());
        }
        let links = near.iter().flat_map(|one| {
            far.iter().map(|other| [Impairment::Cut(*one, *other), Impairment::Cut(*other, *one)])
        });
        // In one shape, the node can send and cannot hear.
        links.flat_map(|both| both.into_iter().skip(usize::from(shape == 2))).collect()
    }

    pub(super) fn lift(&mut self, index: usize) {
        let Some(impairments) = self.injector.active.remove(&index) else { return };
        let node = self.target_of(index);
        impairments.into_iter().for_each(|impairment| self.supervisor.repair(impairment));
        match (self.plan.faults[index].kind, self.supervisor.volume(node)) {
            (FaultKind::DiskFull, Some(volume)) => volume.fillings -= 1,
            (FaultKind::DiskOutage, Some(volume)) => volume.outages -= 1,
            (FaultKind::Pause, _) => self.supervisor.pause(node, false),
            _ => {}
        }
    }

    /// Ends every fault, and sets the clocks right.
    pub(super) fn heal(&mut self) -> Flow {
        self.injector.is_open = false;
        self.injector.waiting.clear();
        Vec::from_iter(self.injector.active.keys().copied())
            .into_iter()
            .for_each(|index| self.lift(index));
        let client = self.spec.client_node();
        for node in (0..self.hosts.len()).map(NodeId) {
            self.supervisor.set_clock_by(node, client);
            self.supervisor.restore_power(node);
            self.supervisor.cancel_stalls(node);
            if let Some(volume) = self.supervisor.volume(node) {
                volume.failures.clear();
                volume.stalled_until = Duration::ZERO;
            }
        }
        self.supervisor.retry_connections();
        self.supervisor.emit(None, Lane::SCENARIO, None, 0, || Payload::Healed);
        self.bring_hosts_back();
        self.finish_upgrade()
    }
}
