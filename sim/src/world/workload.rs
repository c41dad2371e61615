//! Hands a plan's operations to the scenario, and keeps their history.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crashlab_env::{Env, Task};

use super::events::{EventKind, Lane};
use super::{SimEnv, World};
use crate::Violation;
use crate::plan::{Step, StepId};

/// How an operation ended, with a few words for the trace. One that never ends, because its
/// process crashed, is recorded as unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply {
    /// It took effect.
    Acknowledged(String),
    /// It certainly did not.
    Failed(String),
    /// It may or may not have.
    Unknown(String),
}

impl Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, detail) = match self {
            Self::Acknowledged(detail) => ("acknowledged", detail),
            Self::Failed(detail) => ("failed", detail),
            Self::Unknown(detail) => ("outcome unknown", detail),
        };
        if detail.is_empty() { f.write_str(word) } else { write!(f, "{word}, {detail}") }
    }
}

#[derive(Default)]
pub(super) struct History {
    pub(super) invoked: u64,
    pub(super) in_flight: BTreeMap<StepId, Arc<str>>,
}

/// The operations of a run that have not started yet. Clones share one position, so a restarted
/// process goes on where the crashed one stopped.
#[derive(Debug)]
pub struct Workload<Op> {
    steps: Arc<[Step<Op>]>,
    next: Arc<AtomicUsize>,
}

impl<Op> Clone for Workload<Op> {
    fn clone(&self) -> Self {
        Self { steps: self.steps.clone(), next: self.next.clone() }
    }
}

impl<Op: Clone + Display> Workload<Op> {
    pub(crate) fn new(steps: Vec<Step<Op>>) -> Self {
        Self { steps: steps.into(), next: Arc::default() }
    }

    /// Starts the remaining operations in order, each as a task of `env`, and waits for them.
    ///
    /// The plan gives each operation to a client. One client's operations run one after another,
    /// and different clients' overlap. A violation from `perform` ends the run.
    pub async fn drive<F>(&self, env: &SimEnv, perform: impl Fn(Op) -> F)
    where
        F: Future<Output = Result<Reply, Violation>> + Send + 'static,
    {
        let mut clients: BTreeMap<u8, Task<()>> = BTreeMap::new();
        while let Some(step) = self.steps.get(self.next.load(Ordering::Relaxed)) {
            if let Some(previous) = clients.remove(&step.client) {
                _ = previous.await;
            }
            if step.pause.0 > 0 {
                env.sleep(step.pause.into()).await;
            }
            if !env.process().is_alive() {
                return;
            }
            self.next.fetch_add(1, Ordering::Relaxed);
            let call = Invocation::new(env, step.id, step.op.to_string().into());
            let reply = perform(step.op.clone());
            clients.insert(step.client, env.spawn(async move { call.finish(reply.await) }));
        }
        for task in clients.into_values() {
            _ = task.await;
        }
    }
}

/// An operation in flight. Dropped unfinished, it records an unknown outcome.
struct Invocation {
    world: World,
    lane: Lane,
    id: StepId,
}

impl Invocation {
    fn new(env: &SimEnv, id: StepId, text: Arc<str>) -> Self {
        let (world, lane) = (env.world().clone(), env.process().lane);
        let mut state = world.0.state.lock();
        state.history.invoked += 1;
        state.history.in_flight.insert(id, text.clone());
        world.record_text(&mut state, lane, EventKind::Op, format_args!("{text}"));
        drop(state);
        world.on_operation(id);
        Self { world, lane, id }
    }

    fn finish(self, result: Result<Reply, Violation>) {
        match result {
            Ok(reply) => self.close(&reply),
            Err(violation) => self.world.fail(violation),
        }
    }

    fn close(&self, reply: &Reply) {
        let mut state = self.world.0.state.lock();
        if let Some(text) = state.history.in_flight.remove(&self.id) {
            let line = format_args!("{text}: {reply}");
            self.world.record_text(&mut state, self.lane, EventKind::Op, line);
        }
    }
}

impl Drop for Invocation {
    fn drop(&mut self) {
        self.close(&Reply::Unknown(String::new()));
    }
}
