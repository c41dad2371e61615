//! The simulated world of one run: nodes, faults, time and the record of events.
//!
//! A run has one thread. The lock exists to make handles `Send`; it is never held while code
//! under test runs.

mod clock;
mod env;
mod events;
mod fs;
mod host;
mod injector;
mod life;
mod links;
mod meta_store;
mod net;
mod node;
mod object_store;
mod oracle;
mod service;
mod shared_log;
mod task;
mod wait;
mod workload;

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use crashlab_env::{Probe, Task};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use env::SimEnv;
pub(crate) use events::{Event, EventKind, Incident, IncidentKind, Lane, Recorder};
pub use fs::{SimFile, SimFs};
pub use host::Host;
pub(crate) use life::{CrashPoint, LogLayer, Outcome, Setup, Watch, live};
pub use meta_store::{MetaChange, SimMeta};
pub(crate) use net::NET_PROBES;
pub use net::{SimConnection, SimListener, SimNet};
pub use node::{Crashed, Node};
pub use object_store::{ObjectChange, Objects, SimStore};
pub use shared_log::SimLog;
pub(crate) use task::{catching, install_panic_hook};
pub use wait::SharedState;
pub use workload::{Reply, Workload};

use crate::Violation;
use crate::dice::derive;
use crate::disk::Site;
use crate::engine::Engine;
use crate::plan::Anchor;
use events::{Holding, Sample};
use injector::Injector;
use node::NodeState;
use oracle::Oracle;

/// Hit by every scenario that declares power loss, to show that its crashes had something to take.
pub(crate) const DISK_PROBES: [Probe; 3] =
    [Probe::new("disk-write-lost"), Probe::new("disk-write-torn"), Probe::new("disk-name-lost")];

/// A scenario's handle on its run. Clones are cheap.
#[derive(Clone)]
pub struct World(Arc<Shared>);

struct Shared {
    engine: Engine,
    setup: Setup,
    state: Mutex<State>,
    /// Counts task polls, for the livelock check and for the watchdog outside.
    polls: Arc<AtomicU64>,
    /// The lane of the task being polled.
    current: AtomicUsize,
    /// Whether a stall is waiting for a task, so that a poll need not take the lock to ask.
    stall_armed: AtomicBool,
    /// Set with the verdict. No task is polled after that.
    over: AtomicBool,
    /// Wakes the supervisor when the run is over or has healed.
    changed: Notify,
}

#[derive(Default)]
struct State {
    recorder: Recorder,
    /// Indexed by lane. The scenario's own tasks run on the first, which no fault strikes.
    nodes: Vec<NodeState>,
    cuts: Vec<links::Cut>,
    network: net::Network,
    injector: Injector,
    oracle: Oracle,
    history: workload::History,
    tasks: task::Census,
    crash_points: Vec<CrashPoint>,
    probes: BTreeMap<&'static str, u64>,
    healed_at: Option<Duration>,
    excused: bool,
    waiting_for: String,
    violation: Option<Violation>,
    /// The state of the world at the event that the run was told to stop at.
    snapshot: Option<String>,
    /// A buffer for text that is only hashed.
    scratch: String,
}

impl World {
    /// The node of this name, with an empty disk on first use.
    pub fn node(&self, name: &str) -> Node {
        Node::new(self.clone(), self.lane(name))
    }

    /// The simulated time since the run began.
    pub fn now(&self) -> Duration {
        self.0.engine.now()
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
    /// until the next call.
    pub async fn heal(&self) {
        self.reach(Anchor::End);
        self.sleep(Duration::from_micros(1)).await;
        let mut state = self.0.state.lock();
        if state.healed_at.is_none() {
            state.healed_at = Some(self.now());
            state.injector.stop();
            state.cuts.clear();
            state.nodes.iter_mut().for_each(NodeState::heal);
            self.record_text(
                &mut state,
                Lane::SCENARIO,
                EventKind::Fault,
                format_args!("faults stop"),
            );
            self.0.changed.notify_one();
        }
    }

    /// Whether [`heal`](Self::heal) has ended the fault phase.
    pub fn is_healed(&self) -> bool {
        self.0.state.lock().healed_at.is_some()
    }

    /// How many faults of the plan have taken effect so far.
    pub fn faults_struck(&self) -> u64 {
        self.0.state.lock().injector.struck.values().sum()
    }

    /// Ends the run with a violation, from any task. The first one stands.
    pub fn fail(&self, violation: Violation) {
        let mut state = self.0.state.lock();
        if !self.is_over() {
            let violation = state.oracle.put_in_context(violation);
            let lane = self.current_lane();
            // Messages can hold source paths, which must not reach the digest.
            let detail = derive(0, violation.invariant.name());
            self.record(&mut state, lane, EventKind::Violation, detail, None, || {
                violation.to_string()
            });
            state.violation = Some(violation);
            self.end();
        }
    }

    /// Records that a fault excused something which would otherwise be a violation. Such seeds are
    /// counted, so that excuses cannot quietly hollow out a search.
    pub fn excuse(&self, what: impl fmt::Display) {
        self.0.state.lock().excused = true;
        self.note(format_args!("excused: {what}"));
    }

    /// Adds a line to the trace and the digest.
    pub fn note(&self, text: impl fmt::Display) {
        self.event(self.current_lane(), EventKind::Note, format_args!("{text}"));
    }

    /// Adds a note about something that a violation may [name](Violation::about).
    pub fn note_about(&self, _subject: impl fmt::Display, text: impl fmt::Display) {
        self.note(text);
    }

    /// Adds a value to a named series, such as a watermark. Reports plot them over time.
    pub fn publish(&self, series: impl fmt::Display, value: u64) {
        self.note(format_args!("{series} = {value}"));
        let mut state = self.0.state.lock();
        if state.recorder.recording {
            state.recorder.samples.push(Sample {
                at: self.now(),
                series: series.to_string(),
                value,
            });
        }
    }

    /// Says who holds something from now on, such as a table or a lock. Reports show the holders
    /// over time.
    pub fn assign(&self, subject: impl fmt::Display, holder: Option<&str>) {
        self.note(format_args!("{subject} is held by {}", holder.unwrap_or("nobody")));
        let recorder = &mut self.0.state.lock().recorder;
        if recorder.recording {
            let (subject, holder) = (subject.to_string(), holder.map(str::to_owned));
            recorder.holdings.push(Holding { at: self.now(), subject, holder });
        }
    }

    /// Says what the scenario is waiting for, to be shown if time runs out.
    pub fn waiting_for(&self, what: impl fmt::Display) {
        self.0.state.lock().waiting_for = what.to_string();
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

    fn event(&self, lane: Lane, kind: EventKind, text: fmt::Arguments<'_>) {
        self.record_text(&mut self.0.state.lock(), lane, kind, text);
    }

    /// Records an event that is told apart by its text.
    fn record_text(
        &self,
        state: &mut State,
        lane: Lane,
        kind: EventKind,
        text: fmt::Arguments<'_>,
    ) {
        let mut scratch = std::mem::take(&mut state.scratch);
        scratch.clear();
        // Writing to a string fails only if a `Display` does, and then the text is merely short.
        _ = scratch.write_fmt(text);
        self.record(state, lane, kind, derive(0, &scratch), None, || scratch.clone());
        state.scratch = scratch;
    }

    fn record(
        &self,
        state: &mut State,
        lane: Lane,
        kind: EventKind,
        detail: u64,
        site: Option<Site>,
        text: impl FnOnce() -> String,
    ) {
        if self.is_over() {
            return;
        }
        state.recorder.record((self.now(), lane, kind), detail, site, text);
        if self.0.setup.watch.until == Some(state.recorder.count) {
            state.snapshot = Some(life::describe_world(state, self.now()));
            self.end();
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World").field("now", &self.now()).finish_non_exhaustive()
    }
}
