//! Hands a plan's operations to the scenario, and keeps their history.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crashlab_env::{Env, Task};

use super::record::{Lane, Operation, Payload, Reply};
use super::{SimEnv, World};
use crate::Violation;
use crate::plan::{Step, StepId};
use crate::random::hash_of;

#[derive(Default)]
pub(super) struct History {
    pub(super) invoked: u64,
    pub(super) in_flight: BTreeMap<StepId, Arc<Operation>>,
}

/// A step, and how the record names it.
type NamedStep<Op> = (Step<Arc<Op>>, Arc<Operation>);

/// The operations of a run that have not started yet. Clones share one position, so a restarted
/// process goes on where the crashed one stopped.
#[derive(Debug)]
pub struct Workload<Op> {
    steps: Arc<[NamedStep<Op>]>,
    next: Arc<AtomicUsize>,
}

impl<Op> Clone for Workload<Op> {
    fn clone(&self) -> Self {
        Self { steps: self.steps.clone(), next: self.next.clone() }
    }
}

impl<Op: Clone + Display> Workload<Op> {
    pub(crate) fn new(steps: Vec<Step<Op>>, subjects: impl Fn(&Op) -> Vec<String>) -> Self
    where
        Op: Send + Sync + 'static,
    {
        let shared = |Step { id, client, pause, op }| {
            let (subjects, op) = (subjects(&op), Arc::new(op));
            let operation = Arc::new(Operation { step: id, op: op.clone(), subjects });
            (Step { id, client, pause, op }, operation)
        };
        Self { steps: steps.into_iter().map(shared).collect(), next: Arc::default() }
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
        while let Some((step, operation)) = self.steps.get(self.next.load(Ordering::Relaxed)) {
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
            let call = InFlight::new(env, operation);
            let reply = perform(Op::clone(&step.op));
            clients.insert(step.client, env.spawn(async move { call.finish(reply.await) }));
        }
        for task in clients.into_values() {
            _ = task.await;
        }
    }
}

/// An operation in flight. Dropped unfinished, it records an unknown outcome.
struct InFlight {
    world: World,
    lane: Lane,
    id: StepId,
}

impl InFlight {
    fn new(env: &SimEnv, operation: &Arc<Operation>) -> Self {
        let (world, lane, id) = (env.world().clone(), env.process().lane, operation.step);
        {
            let history = &mut world.0.state.lock().history;
            history.invoked += 1;
            history.in_flight.insert(id, operation.clone());
        }
        world.event(lane, id.0.into(), || Payload::Invoked(operation.clone()));
        world.on_operation(id);
        Self { world, lane, id }
    }

    fn finish(self, result: Result<Reply, Violation>) {
        match result {
            Ok(reply) => self.close(reply),
            Err(violation) => self.world.fail(violation),
        }
    }

    fn close(&self, reply: Reply) {
        let operation = self.world.0.state.lock().history.in_flight.remove(&self.id);
        if let Some(operation) = operation {
            let detail = hash_of((self.id, &reply));
            self.world.event(self.lane, detail, || Payload::Replied(operation, reply));
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.close(Reply::Unknown(String::new()));
    }
}
