//! What goes into a run, and what comes out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::disk::{ChangeId, LazyDisk};
use crate::plan::{Fault, StepId, WorldSettings};
use crate::world::record::{Decoder, Lane, PollId, Record};
use crate::world::{Firing, Trail};
use crate::{Invariant, Violation};

/// Everything about a simulated run but the scenario's own code.
pub(crate) struct Setup {
    pub(crate) world: WorldSettings,
    pub(crate) faults: Vec<Fault>,
    /// Their lanes are made first and in this order, so that none shifts when a fault is deleted.
    pub(crate) targets: Vec<String>,
    pub(crate) bug: Option<&'static str>,
    pub(crate) time_limit: Duration,
    pub(crate) converge_limit: Duration,
    pub(crate) failed_calls_max: Option<u32>,
    /// Whether each process has a tokio runtime.
    pub(crate) uses_tokio: bool,
    pub(crate) decoder: Decoder,
    pub(crate) options: RunOptions,
}

/// How a run is observed or experimented on.
#[derive(Clone, Debug, Default)]
pub(crate) struct RunOptions {
    /// Keep the events, and the `tracing` output of the code under test.
    pub(crate) record: bool,
    /// Keep the polls of tasks too, and list what each task waits for if time runs out.
    pub(crate) follow_polls: bool,
    /// Keep a stack for each event and wakeup of these polls. Blocking code keeps them all.
    pub(crate) stacks: Option<Arc<BTreeSet<PollId>>>,
    /// Called before each poll that is followed.
    pub(crate) on_poll: Option<fn(PollId)>,
    /// What to do at the event with this number.
    pub(crate) at_event: Option<(u64, Intervention)>,
    /// Changes that survive whatever would have lost them.
    pub(crate) spared: Vec<(Lane, ChangeId)>,
    /// List the features that guide a search.
    pub(crate) trail: bool,
    /// List the crash points.
    pub(crate) survey: bool,
    /// Run everything again, even if the trial has kept part of an earlier run.
    pub(crate) afresh: bool,
}

impl RunOptions {
    pub(crate) fn following_polls() -> Self {
        Self { record: true, follow_polls: true, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intervention {
    /// Ends the run, and describes the state of the world.
    Stop,
    /// Stops in the debugger.
    Break,
    /// Goes on with another schedule, which this number picks.
    Reschedule(u64),
}

/// The moment just before an I/O call, at which a crash could strike.
#[derive(Clone, Debug)]
pub(crate) struct CrashPoint {
    pub(crate) lane: Lane,
    /// Counts the lane's calls from the start of the run.
    pub(crate) call: u32,
    /// Where several points come before one call, the operation whose start tells this one apart.
    pub(crate) before: Option<StepId>,
    /// How many operations had started.
    pub(crate) operations: u64,
    /// Whether something has just been acknowledged, or the process has ended.
    pub(crate) follows_promise: bool,
    pub(crate) disk: LazyDisk,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) violation: Option<Violation>,
    pub(crate) record: Record,
    pub(crate) excused: bool,
    pub(crate) excuses: BTreeMap<&'static str, u64>,
    /// How many operations started.
    pub(crate) operations: u64,
    pub(crate) simulated: Duration,
    pub(crate) polls: u64,
    pub(crate) probes: BTreeMap<&'static str, u64>,
    /// It is empty unless it was asked for.
    pub(crate) trail: Trail,
    pub(crate) firings: Vec<Firing>,
    /// The crash points of the fault phase, if a survey was asked for.
    pub(crate) crash_points: Vec<CrashPoint>,
    /// The state of the world at the event that the run was told to stop at.
    pub(crate) snapshot: Option<String>,
    /// Whether the verdict was taken from an earlier run that reached the same state.
    pub(crate) reused: bool,
}

impl Outcome {
    /// A run that gave no result of its own.
    pub(crate) fn untrusted(reason: impl Into<String>) -> Self {
        Self { violation: Some(Invariant::SIMULATED.broken(reason)), ..Self::default() }
    }

    /// Roughly what the run cost, in events. Budgets count this and not time, so that one input
    /// always gives one result.
    pub(crate) fn work(&self) -> u64 {
        const PER_RUN: u64 = 1_000;
        PER_RUN + self.record.count + self.polls / 4
    }

    pub(crate) fn invariant(&self) -> Option<&'static str> {
        self.violation.as_ref().map(|violation| violation.invariant.name())
    }
}
