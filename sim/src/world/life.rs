//! The life of a world: built from a plan, supervised until it has a verdict, and torn down.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing_subscriber::layer::{Context, Layer};

use super::events::{Lane, Recorder};
use super::injector::Firing;
use super::{Shared, State, World};
use crate::disk::{ChangeId, Fate, Survival, site_text};
use crate::engine::Engine;
use crate::plan::{Anchor, Fault, FaultKind, WorldSettings};
use crate::words::{count, time};
use crate::{Invariant, Violation};

/// Everything about a run but the scenario's own code.
pub(crate) struct Setup {
    pub(crate) world: WorldSettings,
    pub(crate) faults: Vec<Fault>,
    /// Made first and in this order, so that lanes do not shift when faults are deleted.
    pub(crate) targets: Vec<String>,
    pub(crate) bug: Option<&'static str>,
    pub(crate) time_limit: Duration,
    pub(crate) converge_limit: Duration,
    pub(crate) watch: Watch,
}

/// How a run is observed or experimented on.
#[derive(Clone, Debug, Default)]
pub(crate) struct Watch {
    /// Keep the events, and the `tracing` output of the code under test.
    pub(crate) record: bool,
    /// Stop at the event with this number.
    pub(crate) until: Option<u64>,
    /// Changes that survive whatever would have lost them.
    pub(crate) spared: Vec<(Lane, ChangeId)>,
    /// Note each disk call, with its crash images if they take at most this many attempts to find.
    pub(crate) survey: Option<usize>,
}

/// A disk call that a crash could precede.
#[derive(Clone, Debug)]
pub(crate) struct CrashPoint {
    pub(crate) lane: Lane,
    pub(crate) call: u32,
    /// How many operations had started.
    pub(crate) operations: u64,
    pub(crate) healed: bool,
    pub(crate) survivals: Option<Vec<Survival>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) violation: Option<Violation>,
    pub(crate) excused: bool,
    pub(crate) operations: u64,
    pub(crate) simulated: Duration,
    pub(crate) polls: u64,
    pub(crate) faults: BTreeMap<FaultKind, u64>,
    pub(crate) probes: BTreeMap<&'static str, u64>,
    pub(crate) firings: Vec<Firing>,
    pub(crate) lanes: Vec<String>,
    pub(crate) record: Recorder,
    pub(crate) crash_points: Vec<CrashPoint>,
    pub(crate) snapshot: Option<String>,
    /// It had no clock, and each microsecond stands for one disk call.
    pub(crate) counts_calls: bool,
}

impl Outcome {
    /// A run that gave no result of its own.
    pub(crate) fn void(reason: impl Into<String>) -> Self {
        Self { violation: Some(Invariant::SIMULATED.broken(reason)), ..Self::default() }
    }

    pub(crate) fn moment(&self, at: Duration) -> String {
        if self.counts_calls { format!("call {}", at.as_micros()) } else { time(at) }
    }

    pub(crate) fn invariant(&self) -> Option<&'static str> {
        self.violation.as_ref().map(|violation| violation.invariant.name())
    }
}

thread_local! {
    /// The recording world of this thread, for the `tracing` layer.
    static RECORDING: RefCell<Option<World>> = const { RefCell::new(None) };
}

/// Runs `scenario` in a new world.
pub(crate) async fn live<F>(
    engine: Engine,
    setup: Setup,
    polls: Arc<AtomicU64>,
    scenario: impl FnOnce(World) -> F + Send + 'static,
) -> Outcome
where
    F: Future<Output = Result<(), Violation>> + Send + 'static,
{
    let recorder = Recorder { recording: setup.watch.record, ..Recorder::default() };
    let world = World(Arc::new(Shared {
        engine,
        setup,
        state: Mutex::new(State { recorder, ..State::default() }),
        polls,
        current: Default::default(),
        stall_armed: Default::default(),
        over: Default::default(),
        changed: Default::default(),
    }));
    let setup = &world.0.setup;
    RECORDING.set(setup.watch.record.then(|| world.clone()));
    world.lane("scenario");
    setup.targets.iter().for_each(|name| _ = world.lane(name));
    world.load_faults(&setup.faults);
    world.reach(Anchor::Start);

    let inner = world.clone();
    let main = world.spawn(async move {
        let verdict = async {
            scenario(inner.clone()).await?;
            inner.stop_nodes(1);
            inner.consult_oracle().await
        };
        match verdict.await {
            Ok(()) => inner.end(),
            Err(violation) => inner.fail(violation),
        }
    });
    world.supervise().await;
    let simulated = world.now();
    drop(main);
    RECORDING.set(None);
    world.tear_down(simulated).await
}

impl World {
    async fn supervise(&self) {
        let setup = &self.0.setup;
        while !self.is_over() {
            let healed_at = self.0.state.lock().healed_at;
            let deadline = healed_at.map_or(setup.time_limit, |at| at + setup.converge_limit);
            tokio::select! {
                biased;
                () = self.0.changed.notified() => continue,
                () = self.0.engine.sleep_until(deadline) => {}
            }
            let left = describe_waiting(&self.0.state.lock());
            self.fail(match healed_at {
                None => Invariant::NO_DEADLOCK
                    .broken(format!("the workload had not ended after {}{left}", time(deadline))),
                Some(_) => Invariant::CONVERGES.broken(format!(
                    "the run had not settled {} after faults stopped{left}",
                    time(setup.converge_limit)
                )),
            });
        }
    }

    /// Stops the faults, and the processes from lane `first` on.
    fn stop_nodes(&self, first: usize) {
        let mut state = self.0.state.lock();
        state.injector.stop();
        for lane in (first..state.nodes.len()).map(Lane) {
            self.stop_process(&mut state, lane, Duration::ZERO);
        }
    }

    /// Processes and checks refer back to the world, and the executor leaks unfinished tasks, so
    /// all of them are dropped here.
    async fn tear_down(self, simulated: Duration) -> Outcome {
        loop {
            self.stop_nodes(0);
            self.sleep(Duration::from_micros(100)).await;
            let state = self.0.state.lock();
            let no_tasks = state.tasks.live.values().all(|count| *count == 0);
            if no_tasks && state.nodes.iter().all(|node| node.process.is_none()) {
                break;
            }
        }
        let state = std::mem::take(&mut *self.0.state.lock());
        Outcome {
            violation: state.violation,
            excused: state.excused,
            operations: state.history.invoked,
            simulated,
            polls: self.0.polls.load(Ordering::Relaxed),
            faults: state.injector.struck,
            probes: state.probes,
            firings: state.injector.firings,
            lanes: state.nodes.into_iter().map(|node| node.name).collect(),
            record: state.recorder,
            crash_points: state.crash_points,
            snapshot: state.snapshot,
            counts_calls: false,
        }
    }

    pub(super) fn survey_call(&self, state: &mut State, lane: Lane) {
        let node = &state.nodes[lane.0];
        state.crash_points.push(CrashPoint {
            lane,
            call: node.calls,
            operations: state.history.invoked,
            healed: state.healed_at.is_some(),
            survivals: self.0.setup.watch.survey.and_then(|limit| node.disk.survivals(limit)),
        });
    }
}

fn describe_waiting(state: &State) -> String {
    let mut text = String::new();
    if !state.waiting_for.is_empty() {
        text += &format!("; it waits for {}", state.waiting_for);
    }
    let in_flight: Vec<&str> = state.history.in_flight.values().map(|op| &**op).collect();
    if !in_flight.is_empty() {
        text += &format!("; unfinished: {}", in_flight.join("; "));
    }
    let tasks = describe_tasks(state);
    // A scenario's own word says more than a list of every task.
    if !tasks.is_empty() && state.waiting_for.is_empty() {
        text += &format!("; live tasks: {}", tasks.join(", "));
    }
    text
}

/// The tasks of the code under test. The harness's own would only be noise.
fn describe_tasks(state: &State) -> Vec<String> {
    let ours = file!().trim_end_matches("life.rs");
    let live = state.tasks.live.iter();
    live.filter(|((_, site), count)| **count > 0 && !site.file().starts_with(ours))
        .map(|((lane, site), n)| {
            format!("{n} on {} from {}", state.nodes[lane.0].name, site_text(site))
        })
        .collect()
}

/// The state of the world, for `--until`.
pub(super) fn describe_world(state: &State, now: Duration) -> String {
    let phase = if state.healed_at.is_some() { "after" } else { "in" };
    let mut lines = vec![format!("at {}, {phase} the fault phase", time(now))];
    lines.extend(state.history.in_flight.values().map(|op| format!("in flight: {op}")));
    lines.extend(describe_tasks(state).iter().map(|tasks| format!("tasks: {tasks}")));
    for node in &state.nodes[1..] {
        let status = if node.process.is_some() { "running" } else { "down" };
        lines.push(format!("{}: {status}, {}", node.name, count(node.boots, "boot")));
        let (_, report) = node.disk.image(&Survival::Nothing);
        for file in &report.files {
            if let Some(len) = file.cached {
                lines.push(format!("  {}: {len} B, {} B durable", file.path, file.durable));
            }
        }
        for change in report.changes.iter().filter(|change| change.fate != Fate::Survived) {
            lines.push(format!("  unsynced: {change} ({})", site_text(change.site)));
        }
    }
    lines.join("\n")
}

/// Copies the `tracing` events of the code under test into the recording.
pub(crate) struct LogLayer;

impl<S: tracing::Subscriber> Layer<S> for LogLayer {
    fn enabled(&self, metadata: &tracing::Metadata<'_>, _: Context<'_, S>) -> bool {
        // The executor's own spans and events hold process-wide task ids.
        !metadata.target().starts_with(crate::engine::LOG_TARGET)
    }

    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        struct Fields(String);
        impl Visit for Fields {
            fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
                _ = match field.name() {
                    "message" => write!(self.0, " {value:?}"),
                    name => write!(self.0, " {name}={value:?}"),
                };
            }
        }
        let Some(world) = RECORDING.with_borrow(Clone::clone).filter(|w| !w.is_over()) else {
            return;
        };
        let from = event.metadata();
        let mut fields = Fields(format!("{} {}:", from.level(), from.target()));
        event.record(&mut fields);
        world.0.state.lock().recorder.log(world.now(), world.current_lane(), from, fields.0);
    }
}
