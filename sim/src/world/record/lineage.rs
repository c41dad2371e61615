//! Follows cause and effect from task to task while a run is being recorded.
//!
//! Each task remembers the latest event that it could know of. It passes that on when it spawns or
//! wakes another task, and the next event of that task takes it as its parent.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use parking_lot::Mutex;

use super::{EventId, TaskId};

thread_local! {
    static RUNNING: RefCell<Option<Arc<Lineage>>> = const { RefCell::new(None) };
}

/// One task's place among the events. It is also the task's waker, and so sees who wakes it.
pub(crate) struct Lineage {
    task: TaskId,
    latest: Mutex<Option<EventId>>,
    executor: Mutex<Waker>,
}

impl Lineage {
    /// The lineage of a task that the running one has just spawned.
    pub(crate) fn new(task: TaskId) -> Arc<Self> {
        Arc::new(Self { task, latest: latest().into(), executor: Waker::noop().clone().into() })
    }

    /// Polls the task through `poll`.
    pub(crate) fn enter<T>(
        self: &Arc<Self>,
        executor: &Waker,
        poll: impl FnOnce(&mut Context<'_>) -> T,
    ) -> T {
        self.executor.lock().clone_from(executor);
        RUNNING.set(Some(self.clone()));
        let polled = poll(&mut Context::from_waker(&self.clone().into()));
        RUNNING.set(None);
        polled
    }

    fn learn_of(&self, event: Option<EventId>) {
        let mut latest = self.latest.lock();
        *latest = event.max(*latest);
    }
}

impl Wake for Lineage {
    fn wake(self: Arc<Self>) {
        self.learn_of(latest());
        self.executor.lock().wake_by_ref();
    }
}

/// The latest event that the running task knows of.
pub(crate) fn latest() -> Option<EventId> {
    RUNNING.with_borrow(|running| *running.as_ref()?.latest.lock())
}

/// Tells the running task of an event that has reached it without a wake, as a message does.
pub(crate) fn follow(event: Option<EventId>) {
    RUNNING.with_borrow(|running| running.iter().for_each(|running| running.learn_of(event)));
}

/// Makes `event` the running task's latest. Gives that task, and the event's parent.
pub(super) fn advance(event: EventId) -> (Option<TaskId>, Option<EventId>) {
    RUNNING.with_borrow(|running| match running {
        Some(running) => (Some(running.task), running.latest.lock().replace(event)),
        None => (None, event.0.checked_sub(1).map(EventId)),
    })
}
