//! Follows cause and effect among a runtime's tasks while a run is being recorded.
//!
//! A task that a dependency spawns, such as the one that serves a request, has tokio's own waker. But tokio
//! empties each of its two queues in order. So whenever one of them has grown, the running poll joins a
//! queue here, and the two are emptied in step.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crashlab_harness::record::lineage::{self, Cause, Lineage};
use tokio::task::Id;

use crate::engine::queue_lengths;
use crate::env::Process;

#[derive(Default)]
pub(super) struct Causes {
    tasks: BTreeMap<Id, Arc<Lineage>>,
    /// What woke each ready task: first those that were woken from outside the runtime, then the others.
    queues: [VecDeque<Cause>; 2],
}

impl Causes {
    /// Makes the queues as long as tokio's.
    pub(super) fn fill(&mut self, lengths: [usize; 2], cause: fn() -> Cause) {
        for (queue, length) in
            self.queues.iter_mut().zip(lengths).filter(|(queue, length)| queue.len() < *length)
        {
            queue.resize(length, cause());
        }
    }

    /// The cause of the task that tokio has just taken, leaving queues of these lengths.
    fn take(&mut self, [outer, inner]: [usize; 2]) -> Cause {
        let is_inner = self.queues[0].len() <= outer;
        // The runtime's own timers have woken any that are not accounted for.
        self.fill([outer, inner + usize::from(is_inner)], Cause::default);
        self.queues[usize::from(is_inner)].pop_front().unwrap_or_default()
    }
}

pub(super) fn begin_poll(process: &Process, task: Id) {
    let Some(hosted) = process.hosted.get() else { return };
    let Some(mut causes) = hosted.causes.as_ref().map(|causes| causes.lock()) else { return };
    let cause = causes.take(queue_lengths(&hosted.handle));
    let lineage =
        causes.tasks.entry(task).or_insert_with(|| Lineage::new(process.world.next_task_id()));
    lineage.woken_by(cause);
    process.world.follow_poll(lineage, process.lane);
    lineage::set_running(Some(lineage.clone()));
}

pub(super) fn forget(process: &Process, task: Id) {
    if let Some(causes) = process.hosted.get().and_then(|hosted| hosted.causes.as_ref()) {
        causes.lock().tasks.remove(&task);
    }
}
