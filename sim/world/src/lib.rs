//! The simulated world of one run: nodes, faults, time, a network and services, in one process.
//!
//! This is the only crate of crashlab that names madsim, or needs a compiler flag. Users reach it through
//! `crashlab-sim`.
//!
//! A run has one thread. The locks exist to make handles `Send`, and none is held while a task is
//! polled. A user's `Display` or inspecting closure can run under one, and must not call into the world.
//! Recording an event can take the locks of the faults, the operations and the tasks, so none of those may be
//! held at that time.

mod bounds;
mod clock;
mod cues;
mod current;
mod engine;
mod env;
mod escape;
mod evidence;
mod fs;
mod guest;
mod heap;
mod host;
mod injector;
#[cfg(intercepts)]
mod intercept;
mod links;
mod net;
mod node;
mod oracle;
mod retries;
mod run;
mod scenario;
mod script;
mod services;
mod task;
mod wait;
mod workload;

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use crashlab_disk::random::hash_of;
use crashlab_env::{Probe, Task};
use crashlab_harness::Violation;
use crashlab_harness::guest::{Message, tell};
use crashlab_harness::plan::Anchor;
use crashlab_harness::record::{Lane, Moment, Origin, Payload, Record};
use crashlab_harness::run::CrashPoint;
use parking_lot::Mutex;
use tokio::sync::Notify;

use engine::Engine;
use fs::SimFs;
use guest::InProcess;
use injector::Injector;
use node::NodeState;
use oracle::Oracle;
use run::Setup;

pub use bounds::RestLimits;
pub use env::SimEnv;
pub use evidence::Disruption;
pub use heap::CountingAllocator;
pub use host::Host;
pub use node::{Crashed, Node};
pub use scenario::{Definition, Scenario, erase, erase_type};
pub use script::Script;
pub use services::{MetaChange, ObjectChange, Objects, SimLog, SimMeta, SimStore};
pub use wait::SharedState;
pub use workload::Workload;

/// Hit by every scenario that declares power loss, to show that its crashes had something to take.
pub(crate) const DISK_PROBES: [Probe; 3] =
    [Probe::new("disk-write-lost"), Probe::new("disk-write-torn"), Probe::new("disk-name-lost")];

/// A scenario's handle on its run. Clones are cheap.
///
/// In a `Simulation`, only `note`, `note_about`, `now`, `is_healed`, `fail` and `node(name).promise` work.
#[derive(Clone)]
pub struct World(InProcess<Arc<Shared>>);

struct Shared {
    engine: Engine,
    setup: Setup,
    state: Mutex<State>,
    faults: Mutex<Injector>,
    evidence: Mutex<evidence::Evidence>,
    liveness: Mutex<bounds::Liveness>,
    oracle: Mutex<Oracle>,
    operations: Mutex<workload::Operations>,
    tasks: Mutex<task::TaskTable>,
    network: Mutex<net::Network>,
    /// Counts task polls, for the livelock check and for the watchdog outside.
    polls: Arc<AtomicU64>,
    /// The lane and the id of the task being polled.
    current: AtomicUsize,
    current_task: AtomicU64,
    /// Whether a stall is waiting for a task, so that a poll need not take the lock to ask.
    stall_armed: AtomicBool,
    /// Set with the verdict. No task is polled after that.
    over: AtomicBool,
    /// Wakes the supervisor when the run is over or has healed.
    changed: Notify,
}

/// The machines, and the record of what happens on them. Every other part of a world has its own state.
#[derive(Default)]
struct State {
    record: Record,
    /// Indexed by lane. The scenario's own tasks run on the first, which no fault strikes.
    nodes: Vec<NodeState>,
    services: Vec<(Lane, services::Contents)>,
    links: links::Links,
    crash_points: Vec<CrashPoint>,
    probes: BTreeMap<&'static str, u64>,
    violation: Option<Violation>,
    /// The state of the world at the event that the run was told to stop at.
    snapshot: Option<String>,
    /// Holds the text of a note while it is hashed.
    scratch: String,
}

impl World {
    /// The node of this name, with an empty disk on first use.
    pub fn node(&self, name: &str) -> Node {
        let is_guest = self.0.is_absent();
        let lane = if is_guest {
            Lane(tell(&Message::FindNode(name.into())) as usize)
        } else {
            self.lane(name)
        };
        Node::new(self.clone(), lane)
    }

    /// The simulated time since the run began.
    pub fn now(&self) -> Duration {
        if self.0.is_absent() { crashlab_harness::guest::now() } else { self.0.engine.now() }
    }

    /// Waits for simulated time to pass.
    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        self.0.engine.sleep_until(self.now().saturating_add(duration))
    }

    /// Starts a task outside every node, such as a client or a checker.
    #[track_caller]
    pub fn spawn<F>(&self, future: F) -> Task<F::Output>
    where
        F: Future + Send + 'static,
        F::Output: Send + 'static,
    {
        crashlab_env::Env::spawn(&self.env(), future)
    }

    /// The environment of tasks outside every node.
    pub fn env(&self) -> SimEnv {
        self.process_on(Lane::SCENARIO)
    }

    /// Ends the fault phase: fires the faults planned for the end of the workload, then stops all
    /// faults and starts the clock on convergence.
    ///
    /// If those faults crash the caller's own node, the phase stays open through its recovery,
    /// until the next call. A [long outage](crashlab_harness::plan::About::long_outages) first runs its course.
    pub async fn heal(&self) {
        let outage_left = || self.0.faults.lock().long_outage_end.saturating_sub(self.now());
        while !outage_left().is_zero() {
            self.sleep(outage_left()).await;
        }
        self.reach(Anchor::End);
        self.sleep(Duration::from_micros(1)).await;
        if !self.is_healed() {
            self.0.faults.lock().heal(self.now());
            let mut state = self.0.state.lock();
            state.links.heal();
            state.nodes.iter_mut().for_each(NodeState::heal);
            self.record(&mut state, Lane::SCENARIO, Origin::Unknown, 0, || Payload::Healed);
            self.0.changed.notify_one();
        }
    }

    /// Whether [`heal`](Self::heal) has ended the fault phase.
    pub fn is_healed(&self) -> bool {
        if self.0.is_absent() {
            return tell(&Message::IsHealed) != 0;
        }
        self.0.faults.lock().healed_at.is_some()
    }

    /// How many faults of the plan have taken effect so far.
    pub fn faults_struck(&self) -> u64 {
        self.0.state.lock().record.faults().values().sum()
    }

    /// Ends the run with a violation, from any task. The first one stands.
    pub fn fail(&self, violation: Violation) {
        if self.0.is_absent() {
            tell(&violation.into());
        } else {
            self.fail_at(violation, Origin::Unknown);
        }
    }

    fn fail_at(&self, violation: Violation, origin: Origin) {
        let mut state = self.0.state.lock();
        if !self.is_over() {
            let violation = self.0.oracle.lock().put_in_context(&state.record, violation);
            // Messages can hold source paths, which must not reach the digest.
            let detail = hash_of(violation.invariant.name());
            let payload = || Payload::Violation(violation.clone());
            self.record(&mut state, self.current_lane(), origin, detail, payload);
            state.violation = Some(violation);
            self.end();
        }
    }

    /// Adds a line to the trace and the digest.
    pub fn note(&self, text: impl Display) {
        self.add_note(None, &text);
    }

    /// Adds a note about something that a violation may [name](Violation::about).
    pub fn note_about(&self, subject: impl Display, text: impl Display) {
        self.add_note(Some(&subject), &text);
    }

    fn add_note(&self, subject: Option<&dyn Display>, text: &dyn Display) {
        if self.0.is_absent() {
            tell(&Message::Note {
                subject: subject.map(ToString::to_string),
                text: text.to_string(),
            });
            return;
        }
        let mut buffer = std::mem::take(&mut self.0.state.lock().scratch);
        buffer.clear();
        // This fails only if the caller's `Display` does, and then the text is merely short.
        _ = write!(buffer, "{text}");
        let note =
            || Payload::Note { subject: subject.map(|s| s.to_string()), text: buffer.clone() };
        self.event(self.current_lane(), hash_of(&buffer), note);
        self.0.state.lock().scratch = buffer;
    }

    /// Adds a value to a named series, such as a watermark. Reports plot them over time.
    pub fn publish(&self, series: impl Display, value: u64) {
        let sample = || Payload::Published { series: series.to_string(), value };
        self.event(self.current_lane(), value, sample);
    }

    /// Says who holds something from now on, such as a table or a lock. Reports show the holders
    /// over time.
    pub fn assign(&self, subject: impl Display, holder: Option<&str>) {
        self.event(self.current_lane(), hash_of(holder), || Payload::Assigned {
            subject: subject.to_string(),
            holder: holder.map(str::to_owned),
        });
    }

    /// Says what the scenario is waiting for, to be shown if time runs out.
    pub fn waiting_for(&self, what: impl Display) {
        self.0.liveness.lock().waiting_for = what.to_string();
    }

    fn current_lane(&self) -> Lane {
        Lane(self.0.current.load(Ordering::Relaxed))
    }

    fn is_over(&self) -> bool {
        self.0.over.load(Ordering::Relaxed)
    }

    fn end(&self) {
        self.0.over.store(true, Ordering::Relaxed);
        self.0.changed.notify_one();
    }

    fn is_recording(&self) -> bool {
        self.0.setup.options.record
    }

    /// Records an event that has no source line.
    fn event(&self, lane: Lane, detail: u64, payload: impl FnOnce() -> Payload) {
        self.record(&mut self.0.state.lock(), lane, Origin::Unknown, detail, payload);
    }

    /// `detail` is a hash of whatever sets the event apart. Only a recording calls `payload`.
    fn record<P: Into<Option<Payload>>>(
        &self,
        state: &mut State,
        lane: Lane,
        origin: Origin,
        detail: u64,
        payload: impl FnOnce() -> P,
    ) {
        if !self.is_over() {
            state.record.push(Moment::Time(self.now()), lane, origin, detail, payload);
            self.intervene_if_asked(state);
        }
    }

    /// Keeps an event that only a recording has. It gets no number, and is not in the digest.
    fn annotate(&self, state: &mut State, lane: Lane, origin: Origin, payload: Payload) {
        if self.is_recording() && !self.is_over() {
            state.record.keep(None, Moment::Time(self.now()), lane, origin, payload);
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("now", &self.now()).finish_non_exhaustive()
    }
}

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
