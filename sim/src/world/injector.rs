//! Fires a plan's faults when their triggers come, and counts those that take effect.

use std::collections::BTreeMap;
use std::time::Duration;

use crashlab_env::Probe;

use super::events::{EventKind, Incident, IncidentKind, Lane};
use super::service::Mishap;
use super::{State, World};
use crate::disk::{CrashReport, DiskFault, Notice, Site};
use crate::plan::{Anchor, Fault, FaultKind, StepId, When};

const DISK_FAULTS: [(FaultKind, DiskFault); 7] = [
    (FaultKind::SyncError, DiskFault::SyncError),
    (FaultKind::WriteError, DiskFault::WriteError),
    (FaultKind::ShortWrite, DiskFault::ShortWrite),
    (FaultKind::ReadError, DiskFault::ReadError),
    (FaultKind::DiskFull, DiskFault::Full),
    (FaultKind::BadBlock, DiskFault::BadBlock),
    (FaultKind::BitRot, DiskFault::BitRot),
];

/// Where a fault fired, counted from the latest operation to start. The shrinker aims with this.
#[derive(Clone, Debug)]
pub(crate) struct Firing {
    pub(crate) fault: StepId,
    pub(crate) after: Anchor,
    pub(crate) when: When,
    /// The probe that it fired at.
    pub(crate) probe: Option<&'static str>,
}

/// A fault that is counting calls or probe hits down.
struct Countdown {
    lane: Lane,
    fault: Fault,
    probes_seen: Vec<Probe>,
}

#[derive(Default)]
pub(super) struct Injector {
    /// Faults whose anchor has not come.
    waiting: BTreeMap<Anchor, Vec<(Lane, Fault)>>,
    counting: Vec<Countdown>,
    stopped: bool,
    /// The latest operation to start, when it did, and each lane's calls by then.
    latest: Option<(StepId, Duration, Vec<u32>)>,
    pub(super) firings: Vec<Firing>,
    pub(super) struck: BTreeMap<FaultKind, u64>,
}

impl Injector {
    pub(super) fn stop(&mut self) {
        self.stopped = true;
        self.waiting.clear();
        self.counting.clear();
    }

    pub(super) fn count(&mut self, kind: FaultKind) {
        *self.struck.entry(kind).or_default() += 1;
    }

    /// Counts down the faults that `counter` picks, and takes those that reach zero.
    fn count_down(
        &mut self,
        counter: impl Fn(&mut Countdown) -> Option<&mut u32>,
    ) -> Vec<Countdown> {
        let due = self.counting.extract_if(.., |countdown| {
            counter(countdown).is_some_and(|left| {
                *left -= 1;
                *left == 0
            })
        });
        due.collect()
    }
}

impl World {
    pub(super) fn load_faults(&self, faults: &[Fault]) {
        for fault in faults {
            let entry = (self.lane(&fault.target), fault.clone());
            self.0.state.lock().injector.waiting.entry(fault.after).or_default().push(entry);
        }
    }

    pub(super) fn on_operation(&self, id: StepId) {
        let mut state = self.0.state.lock();
        if !state.injector.counting.is_empty() || !state.injector.waiting.is_empty() {
            let calls = state.nodes.iter().map(|node| node.calls).collect();
            state.injector.latest = Some((id, self.now(), calls));
        }
        drop(state);
        self.reach(Anchor::Step(id));
    }

    /// Starts the triggers that count from `anchor`, and from the faults that fire at once.
    pub(super) fn reach(&self, anchor: Anchor) {
        let mut anchors = vec![anchor];
        while let Some(anchor) = anchors.pop() {
            let faults = self.0.state.lock().injector.waiting.remove(&anchor);
            for (lane, fault) in faults.unwrap_or_default() {
                match fault.when {
                    When::Time(delay) if delay.0 == 0 => {
                        self.strike(lane, &fault, None);
                        anchors.push(Anchor::Step(fault.id));
                    }
                    When::Time(delay) => {
                        self.later(delay.into(), move |w| w.fire(lane, &fault, None))
                    }
                    _ => {
                        let countdown = Countdown { lane, fault, probes_seen: Vec::new() };
                        self.0.state.lock().injector.counting.push(countdown);
                    }
                }
            }
        }
    }

    pub(super) fn later(&self, delay: Duration, action: impl FnOnce(&Self) + Send + 'static) {
        let world = self.clone();
        self.spawn(async move {
            world.sleep(delay).await;
            action(&world);
        })
        .detach();
    }

    pub(super) fn on_call(&self, lane: Lane) {
        let mut state = self.0.state.lock();
        state.nodes[lane.0].calls += 1;
        if self.0.setup.watch.survey.is_some() {
            self.survey_call(&mut state, lane);
        }
        let State { injector, nodes, .. } = &mut *state;
        let due = injector.count_down(|countdown| match &mut countdown.fault.when {
            _ if countdown.lane != lane => None,
            When::Call(left) => Some(left),
            When::Unsynced(left) if nodes[lane.0].disk.has_unsynced() => Some(left),
            _ => None,
        });
        drop(state);
        due.iter().for_each(|due| self.fire(due.lane, &due.fault, None));
    }

    pub(super) fn on_probe(&self, lane: Lane, probe: Probe) {
        let mut state = self.0.state.lock();
        let State { injector, nodes, .. } = &mut *state;
        // A service runs no code of its own, so its faults aim at anyone's probes.
        let watches = |target: Lane| target == lane || nodes[target.0].boots == 0;
        let due = injector.count_down(|countdown| match &mut countdown.fault.when {
            _ if !watches(countdown.lane) => None,
            When::Probe { name, hit } if name == probe.name() => Some(hit),
            When::NewProbe(left) if !countdown.probes_seen.contains(&probe) => {
                countdown.probes_seen.push(probe);
                Some(left)
            }
            _ => None,
        });
        drop(state);
        due.iter().for_each(|due| self.fire(due.lane, &due.fault, Some(probe)));
    }

    fn fire(&self, lane: Lane, fault: &Fault, probe: Option<Probe>) {
        self.strike(lane, fault, probe);
        self.reach(Anchor::Step(fault.id));
    }

    fn strike(&self, lane: Lane, fault: &Fault, probe: Option<Probe>) {
        let mut guard = self.0.state.lock();
        let state = &mut *guard;
        if state.injector.stopped {
            return;
        }
        state.injector.firings.push(self.locate(state, lane, fault, probe));
        let lasts = Duration::from(fault.lasts);
        let disk = state.nodes[lane.0].disk.clone();
        let struck = match fault.kind {
            FaultKind::Kill => self.kill(state, lane, lasts),
            FaultKind::PowerLoss => {
                self.cut_power(state, lane, &fault.survival(), lasts);
                true
            }
            FaultKind::DiskLoss => {
                self.stop_machine(state, lane, lasts);
                disk.wipe();
                self.record_text(state, lane, EventKind::Fault, format_args!("the disk is lost"));
                true
            }
            FaultKind::Pause => self.pause(state, lane, lasts),
            FaultKind::Stall => {
                // A call or a probe is the running task's own. A time is nobody's.
                let is_own = !matches!(fault.when, When::Time(_));
                self.arm_stall(state, lane, lasts, is_own);
                false
            }
            FaultKind::Partition => {
                self.partition(state, lane, fault);
                true
            }
            FaultKind::Clog => {
                self.clog(state, lane, fault);
                true
            }
            FaultKind::ConnectionReset => self.reset_connections(state, lane),
            FaultKind::ClockDrift => self.drift(state, lane, fault.seed),
            FaultKind::ClockJump => {
                // From a millisecond to hours, either way.
                let size = 1 << (fault.seed % 25);
                let millis: i64 = if fault.seed & 1 << 31 == 0 { size } else { -size };
                state.nodes[lane.0].clock_offset_ms += millis;
                self.record_text(
                    state,
                    lane,
                    EventKind::Fault,
                    format_args!("the calendar jumps by {millis} ms"),
                );
                true
            }
            kind if Mishap::of(kind).is_some() => {
                state.nodes[lane.0].trouble.push((fault.clone(), self.now() + lasts));
                false
            }
            FaultKind::SlowDisk => {
                state.nodes[lane.0].slow_until = self.now() + lasts;
                let text = format_args!("the disk stalls for {lasts:?}");
                self.record_text(state, lane, EventKind::Fault, text);
                true
            }
            kind => {
                // These count once the disk says that they struck.
                for (_, armed) in DISK_FAULTS.iter().filter(|(listed, _)| *listed == kind) {
                    disk.inject(*armed, fault.seed.into());
                }
                self.take_notices(state, lane, None);
                false
            }
        };
        if struck {
            state.injector.count(fault.kind);
        }
        drop(guard);
        if fault.kind == FaultKind::DiskFull {
            self.later(lasts, move |_| disk.free_space());
        }
    }

    fn locate(&self, state: &State, lane: Lane, fault: &Fault, probe: Option<Probe>) -> Firing {
        let (after, since, calls_before) = match &state.injector.latest {
            Some((id, at, calls)) => (Anchor::Step(*id), *at, calls.get(lane.0).copied()),
            None => (Anchor::Start, Duration::ZERO, None),
        };
        let calls = state.nodes[lane.0].calls - calls_before.unwrap_or_default();
        let when = match fault.when {
            When::Call(_) | When::Unsynced(_) => When::Call(calls.max(1)),
            When::Probe { .. } | When::NewProbe(_) => When::Call(calls + 1),
            When::Time(_) => When::Time((self.now() - since).into()),
        };
        Firing { fault: fault.id, after, when, probe: probe.map(Probe::name) }
    }

    /// Records what the disk's faults have done, during the call at `site` if there is one.
    pub(super) fn take_notices(&self, state: &mut State, lane: Lane, site: Option<Site>) {
        for notice in state.nodes[lane.0].disk.take_notices() {
            let (fault, place) = match notice {
                Notice::Struck(fault) => (fault, String::new()),
                Notice::Damaged(fault, path, range) => (fault, format!(" in {path} at {range:?}")),
                Notice::Dropped(changes) => {
                    let report = CrashReport { changes, files: Vec::new() };
                    let kind = IncidentKind::FailedSync(site);
                    state.recorder.incidents.push(Incident { at: self.now(), lane, kind, report });
                    continue;
                }
            };
            for (kind, _) in DISK_FAULTS.iter().filter(|(_, listed)| *listed == fault) {
                state.injector.count(*kind);
                self.record_text(state, lane, EventKind::Fault, format_args!("{kind}{place}"));
            }
        }
    }
}
