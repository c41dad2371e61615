//! A machine: one disk, and at most one process at a time.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use crashlab_disk::random::{Rng, derive};
use crashlab_disk::{Disk, Fate, Survival};
use crashlab_env::Env;
use crashlab_harness::Invariant;
use crashlab_harness::plan::{Fault, FaultKind};
use crashlab_harness::record::{Effect, IncidentKind, Lane, Moment, Payload};
use crashlab_harness::words::lookup;
use tokio::sync::Notify;

use super::bounds::Failures;
use super::clock::Calendar;
use super::env::{Process, SimEnv};
use super::{DISK_PROBES, State, World};

/// Long enough for a dead process's destructors to have run.
pub(crate) const RESTART_MIN: Duration = Duration::from_micros(200);
/// How far a node's calendar starts from the true one, either way.
const SKEW_MAX_MS: u64 = 250;

/// A machine in the simulated world.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) world: World,
    pub(crate) lane: Lane,
}

/// The process was killed, or its node lost power.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the process crashed")]
#[non_exhaustive]
pub struct Crashed;

pub(crate) struct NodeState {
    /// Drawn from its name, and the source of all its randomness.
    pub(crate) seed: u64,
    pub(crate) is_service: bool,
    pub(crate) disk: Disk,
    pub(crate) process: Option<Arc<Process>>,
    pub(crate) boots: u64,
    pub(crate) down_until: Duration,
    /// Until then the machine itself is off, and answers no packet.
    pub(crate) off_until: Duration,
    pub(crate) slow_until: Duration,
    /// Until then every call to its disk fails.
    pub(crate) failing_until: Duration,
    /// Signals each time that rot or a bad block strikes its disk.
    pub(crate) damage: Arc<Notify>,
    /// Draws the disk's latencies.
    pub(crate) rng: Rng,
    /// Counts its I/O calls, and its requests to services.
    pub(crate) calls: u32,
    pub(crate) requests: u32,
    pub(crate) failures: Failures,
    pub(crate) calendar: Calendar,
    /// The faults that have yet to meet a call, and when each ends.
    pub(crate) armed: Vec<(Fault, Duration)>,
}

impl NodeState {
    pub(crate) fn heal(&mut self) {
        self.disk.heal();
        self.armed.clear();
        self.slow_until = Duration::ZERO;
        self.failing_until = Duration::ZERO;
    }
}

impl Node {
    pub(crate) fn new(world: World, lane: Lane) -> Self {
        Self { world, lane }
    }

    /// Boots a process, once the node is up, and runs `main` in it. When `main` returns the
    /// process exits and its other tasks die. To restart it after crashes, use
    /// [`host`](Self::host).
    pub async fn run<F>(&self, main: impl FnOnce(SimEnv) -> F) -> Result<F::Output, Crashed>
    where
        F: Future + Send + 'static,
        F::Output: Send + 'static,
    {
        self.world.stop_process(&mut self.world.0.state.lock(), self.lane, Duration::ZERO);
        loop {
            let down_until = self.world.0.state.lock().nodes[self.lane.0].down_until;
            if down_until <= self.world.now() {
                break;
            }
            self.world.0.engine.sleep_until(down_until).await;
        }
        self.world.event(self.lane, 0, || Payload::ProcessStarted);
        let env = self.world.process_on(self.lane);
        let _exit = Exit(self, &env);
        let main = env.fs().0.enter(|| main(env.clone()));
        env.spawn(main).await.map_err(|_| Crashed)
    }

    /// The node's disk, for checkers to inspect and scripts to damage.
    pub fn disk(&self) -> Disk {
        self.world.0.state.lock().nodes[self.lane.0].disk.clone()
    }

    /// The date and time that the node's process would read now.
    pub fn wall_clock(&self) -> SystemTime {
        let now = self.world.now();
        let state = self.world.0.state.lock();
        let node = &state.nodes[self.lane.0];
        node.calendar.read(node.process.as_ref().map_or(now, |process| process.clock.read(now)))
    }

    /// Moves the node's calendar forward. Its monotonic clock and its timers stay as they are.
    pub fn advance_calendar(&self, by: Duration) {
        let millis = i64::try_from(by.as_millis()).unwrap_or(i64::MAX);
        self.world.0.state.lock().nodes[self.lane.0].calendar.jump(millis);
    }

    /// Kills the process now. If the caller is one of its tasks, it stops at its next await.
    pub fn kill(&self) {
        self.inject(FaultKind::Kill, |state| {
            self.world.stop_process(state, self.lane, Duration::ZERO).then_some(Effect::Plain)
        });
    }

    /// Cuts the power now.
    pub fn power_loss(&self, survival: &Survival) {
        self.inject(FaultKind::PowerLoss, |state| {
            Some(self.world.cut_power(state, self.lane, survival, Duration::ZERO))
        });
    }

    /// Makes a fault that is not in the plan.
    fn inject(&self, kind: FaultKind, fault: impl FnOnce(&mut State) -> Option<Effect>) {
        let state = &mut *self.world.0.state.lock();
        if let Some(effect) = fault(state) {
            self.world.struck(state, self.lane, kind, None, effect);
        }
    }
}

/// Ends a process whose `run` has returned or been dropped.
struct Exit<'a>(&'a Node, &'a SimEnv);

impl Drop for Exit<'_> {
    fn drop(&mut self) {
        let Self(Node { world, lane }, env) = self;
        if env.process().is_alive() {
            world.event(*lane, 0, || Payload::ProcessExited);
            world.stop_process(&mut world.0.state.lock(), *lane, Duration::ZERO);
        }
    }
}

impl World {
    /// Cuts the power of the node of this name, which loses everything that it had not synced.
    pub fn crash(&self, node: &str) {
        if let Some(lane) = self.known_lane(node) {
            Node::new(self.clone(), lane).power_loss(&Survival::Nothing);
        }
    }

    /// Stops the process on the node of this name for a time. It then goes on where it was.
    pub fn pause(&self, node: &str, duration: Duration) {
        if let Some(lane) = self.known_lane(node) {
            let pause = |state: &mut State| self.pause_process(state, lane, duration);
            Node::new(self.clone(), lane).inject(FaultKind::Pause, pause);
        }
    }

    /// A name that is not in use ends the run, so that a misspelt fault cannot pass unnoticed.
    pub(crate) fn known_lane(&self, name: &str) -> Option<Lane> {
        let names = self.0.state.lock().record.lanes.clone();
        if let Some(exact) = names.iter().position(|known| known == name) {
            return Some(Lane(exact));
        }
        let found = lookup("node or service", name, names.iter().enumerate(), |(_, name)| name);
        let refuse = |error: crashlab_harness::Error| {
            self.fail(Invariant::SIMULATED.broken(error.to_string()))
        };
        found.map(|(lane, _)| Lane(lane)).map_err(refuse).ok()
    }

    /// The lane of this name, made on first use.
    pub(crate) fn lane(&self, name: &str) -> Lane {
        let mut state = self.0.state.lock();
        Lane(state.record.lanes.iter().position(|known| known == name).unwrap_or_else(|| {
            let setup = &self.0.setup;
            let disk = setup.world.empty_disk();
            let lane = Lane(state.nodes.len());
            disk.spare(
                setup.options.spared.iter().filter(|(on, _)| *on == lane).map(|(_, id)| *id),
            );
            let seed = derive(setup.world.schedule.into(), name);
            let skew = (seed % (2 * SKEW_MAX_MS + 1)) as i64 - SKEW_MAX_MS as i64;
            let calendar = Calendar::default();
            calendar.jump(if lane == Lane::SCENARIO { 0 } else { skew });
            state.record.lanes.push(name.to_owned());
            state.nodes.push(NodeState {
                seed,
                is_service: false,
                disk,
                process: None,
                boots: 0,
                down_until: Duration::ZERO,
                off_until: Duration::ZERO,
                slow_until: Duration::ZERO,
                failing_until: Duration::ZERO,
                damage: Arc::default(),
                rng: Rng::new(seed),
                calls: 0,
                requests: 0,
                failures: Failures::default(),
                calendar,
                armed: Vec::new(),
            });
            lane.0
        }))
    }

    /// Stops the process, and says whether there was one. Its handles die before its tasks do, so that their
    /// destructors reach nothing.
    pub(crate) fn stop_process(&self, state: &mut State, lane: Lane, down: Duration) -> bool {
        let node = &mut state.nodes[lane.0];
        let Some(process) = node.process.take() else { return false };
        node.disk.kill_process();
        node.down_until = self.now() + down.max(RESTART_MIN);
        process.kill(&self.0.engine);
        true
    }

    /// Stops the process along with its machine, which leaves its connections half open.
    pub(crate) fn stop_machine(&self, state: &mut State, lane: Lane, down: Duration) {
        let node = &mut state.nodes[lane.0];
        if let Some(process) = &node.process {
            process.vanished.store(true, Ordering::Relaxed);
            node.off_until = self.now() + down;
        }
        self.stop_process(state, lane, down);
    }

    /// Sets the process's clock to run at 75 to 125% of the true rate.
    pub(crate) fn drift(&self, state: &mut State, lane: Lane, seed: u32) -> Option<Effect> {
        let percent = 75 + seed % 51;
        let process = state.nodes[lane.0].process.as_ref()?;
        process.clock.drift(self.now(), percent);
        Some(Effect::ClockRate { percent })
    }

    pub(crate) fn pause_process(
        &self,
        state: &State,
        lane: Lane,
        lasts: Duration,
    ) -> Option<Effect> {
        state.nodes[lane.0].process.as_ref()?.pause_until(self.now().saturating_add(lasts));
        Some(Effect::Lasts(lasts))
    }

    pub(crate) fn cut_power(
        &self,
        state: &mut State,
        lane: Lane,
        survival: &Survival,
        down: Duration,
    ) -> Effect {
        let report = state.nodes[lane.0].disk.power_loss(survival);
        self.stop_machine(state, lane, down);
        let [write_lost, write_torn, name_lost] = DISK_PROBES;
        let mut lost = 0;
        for change in report.changes.iter().filter(|change| change.fate != Fate::Survived) {
            let probe = match change.fate {
                _ if change.is_name() => name_lost,
                Fate::Torn(_) => write_torn,
                _ => write_lost,
            };
            *state.probes.entry(probe.name()).or_default() += 1;
            lost += 1;
        }
        let effect = Effect::ChangesLost { lost, unsynced: report.changes.len() };
        let at = Moment::Time(self.now());
        let kind = IncidentKind::PowerLoss;
        state.record.push_incident(at, lane, kind, report);
        effect
    }
}
