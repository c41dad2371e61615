//! A machine: one disk, and at most one process at a time.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crashlab_env::Env;

use super::env::{Process, SimEnv};
use super::events::{EventKind, Incident, IncidentKind, Lane};
use super::{DISK_PROBES, State, World};
use crate::dice::{Dice, derive};
use crate::disk::{Disk, Fate, Survival};
use crate::plan::Fault;

/// Long enough for a dead process's destructors to have run.
const RESTART_MIN: Duration = Duration::from_micros(200);

/// A machine in the simulated world.
#[derive(Clone, Debug)]
pub struct Node {
    pub(super) world: World,
    pub(super) lane: Lane,
}

/// The process was killed, or its node lost power.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the process crashed")]
#[non_exhaustive]
pub struct Crashed;

pub(super) struct NodeState {
    pub(super) name: String,
    pub(super) disk: Disk,
    pub(super) process: Option<Arc<Process>>,
    pub(super) boots: u64,
    pub(super) down_until: Duration,
    /// Until then the machine itself is off, and answers no packet.
    pub(super) off_until: Duration,
    pub(super) slow_until: Duration,
    /// Draws the disk's latencies.
    pub(super) dice: Dice,
    pub(super) calls: u32,
    /// How far its calendar is from the true one.
    pub(super) clock_offset_ms: i64,
    /// The faults that a service has yet to act on, and when each ends.
    pub(super) trouble: Vec<(Fault, Duration)>,
}

impl NodeState {
    pub(super) fn heal(&mut self) {
        self.disk.heal();
        self.trouble.clear();
        self.slow_until = Duration::ZERO;
    }
}

impl Node {
    pub(super) fn new(world: World, lane: Lane) -> Self {
        Self { world, lane }
    }

    /// Boots a process, once the node is up, and runs `main` in it. When `main` returns the
    /// process exits and its other tasks die. Call it in a loop to restart after crashes.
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
        self.world.event(self.lane, EventKind::Node, format_args!("process starts"));
        let env = self.world.process_on(self.lane);
        let _exit = Exit(self, &env);
        env.spawn(main(env.clone())).await.map_err(|_| Crashed)
    }

    /// The node's disk, for checkers to inspect and scripts to damage.
    pub fn disk(&self) -> Disk {
        self.world.0.state.lock().nodes[self.lane.0].disk.clone()
    }

    /// Kills the process now. If the caller is one of its tasks, it stops at its next await.
    pub fn kill(&self) {
        self.world.kill(&mut self.world.0.state.lock(), self.lane, Duration::ZERO);
    }

    /// Cuts the power now.
    pub fn power_loss(&self, survival: &Survival) {
        self.world.cut_power(&mut self.world.0.state.lock(), self.lane, survival, Duration::ZERO);
    }
}

/// Ends a process whose `run` has returned or been dropped.
struct Exit<'a>(&'a Node, &'a SimEnv);

impl Drop for Exit<'_> {
    fn drop(&mut self) {
        let Self(Node { world, lane }, env) = self;
        if env.process().is_alive() {
            let mut state = world.0.state.lock();
            world.record_text(&mut state, *lane, EventKind::Node, format_args!("process exits"));
            world.stop_process(&mut state, *lane, Duration::ZERO);
        }
    }
}

impl World {
    /// The lane of this name, made on first use.
    pub(super) fn lane(&self, name: &str) -> Lane {
        let mut state = self.0.state.lock();
        Lane(state.nodes.iter().position(|node| node.name == name).unwrap_or_else(|| {
            let setup = &self.0.setup;
            let disk = Disk::new(setup.world.profile);
            let lane = Lane(state.nodes.len());
            disk.spare(setup.watch.spared.iter().filter(|(on, _)| *on == lane).map(|(_, id)| *id));
            let skew = (derive(setup.world.schedule.into(), name) % 501) as i64 - 250;
            state.nodes.push(NodeState {
                name: name.to_owned(),
                disk,
                process: None,
                boots: 0,
                down_until: Duration::ZERO,
                off_until: Duration::ZERO,
                slow_until: Duration::ZERO,
                dice: Dice::new(derive(setup.world.schedule.into(), name)),
                calls: 0,
                clock_offset_ms: if lane == Lane::SCENARIO { 0 } else { skew },
                trouble: Vec::new(),
            });
            lane.0
        }))
    }

    /// Whether there was a process to stop. Its handles die before its tasks do, so that their
    /// destructors reach nothing.
    pub(super) fn stop_process(&self, state: &mut State, lane: Lane, down: Duration) -> bool {
        let node = &mut state.nodes[lane.0];
        let Some(process) = node.process.take() else { return false };
        node.disk.kill_process();
        node.down_until = self.now() + down.max(RESTART_MIN);
        process.kill(&self.0.engine);
        true
    }

    /// Stops the process along with its machine, which leaves its connections half open.
    pub(super) fn stop_machine(&self, state: &mut State, lane: Lane, down: Duration) {
        let node = &mut state.nodes[lane.0];
        if let Some(process) = &node.process {
            process.vanished.store(true, Ordering::Relaxed);
            node.off_until = self.now() + down;
        }
        self.stop_process(state, lane, down);
    }

    /// Sets the process's clock to run at 75 to 125% of the true rate.
    pub(super) fn drift(&self, state: &mut State, lane: Lane, seed: u32) -> bool {
        let Some(process) = &state.nodes[lane.0].process else { return false };
        let percent = 75 + seed % 51;
        process.clock.drift(self.now(), percent);
        let text = format_args!("the clock runs at {percent}% of its rate");
        self.record_text(state, lane, EventKind::Fault, text);
        true
    }

    pub(super) fn kill(&self, state: &mut State, lane: Lane, down: Duration) -> bool {
        let killed = self.stop_process(state, lane, down);
        if killed {
            self.record_text(state, lane, EventKind::Fault, format_args!("process killed"));
        }
        killed
    }

    pub(super) fn pause(&self, state: &mut State, lane: Lane, lasts: Duration) -> bool {
        let Some(process) = state.nodes[lane.0].process.clone() else { return false };
        process.pause_until(self.now() + lasts);
        self.record_text(
            state,
            lane,
            EventKind::Fault,
            format_args!("process paused for {lasts:?}"),
        );
        true
    }

    pub(super) fn cut_power(
        &self,
        state: &mut State,
        lane: Lane,
        survival: &Survival,
        down: Duration,
    ) {
        let report = state.nodes[lane.0].disk.power_loss(survival);
        self.stop_machine(state, lane, down);
        let [write_lost, write_torn, name_lost] = DISK_PROBES;
        let mut taken = 0;
        for change in report.changes.iter().filter(|change| change.fate != Fate::Survived) {
            let probe = match change.fate {
                _ if change.is_name() => name_lost,
                Fate::Torn(_) => write_torn,
                _ => write_lost,
            };
            *state.probes.entry(probe.name()).or_default() += 1;
            taken += 1;
        }
        let unsynced = report.changes.len();
        let text = format_args!("power loss: {taken} of {unsynced} unsynced changes lost or torn");
        self.record_text(state, lane, EventKind::Fault, text);
        let kind = IncidentKind::PowerLoss;
        state.recorder.incidents.push(Incident { at: self.now(), lane, kind, report });
    }
}
