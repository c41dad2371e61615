//! A tokio runtime that its owner drives. All that it uses exists only under `tokio_unstable`.

use std::io;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, RngSeed};
use tokio::task::block_in_place;

use super::Hooks;

/// The simulation runs inside another runtime's `block_on`. tokio lets this one be driven or dropped only
/// while `block_in_place` has left that.
pub(crate) struct EventLoop {
    handle: Handle,
    inner: Option<tokio::runtime::event_loop::EventLoop>,
}

impl EventLoop {
    pub(crate) fn new(seed: u64, hooks: Hooks) -> io::Result<Self> {
        let Hooks { on_work, before_poll, after_poll, on_end } = hooks;
        let inner = Builder::new_current_thread()
            .enable_time()
            // A task that wakes itself then goes behind all the others.
            .global_queue_interval(1)
            .rng_seed(RngSeed::from_bytes(&seed.to_le_bytes()))
            .on_work_available(move || on_work.wake())
            .on_before_task_poll(move |task| before_poll(task.id()))
            .on_after_task_poll(move |_| after_poll())
            .on_task_terminate(move |task| on_end(task.id()))
            .build_event_loop()?;
        Ok(Self { handle: inner.handle().clone(), inner: Some(inner) })
    }

    pub(crate) fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Fires the timers that are due, and polls up to this many tasks. Says how soon there is more to do.
    pub(crate) fn tick(&mut self, tasks: usize) -> Option<Duration> {
        let inner = self.inner.as_mut()?;
        block_in_place(|| inner.tick(tasks));
        inner.next_sleep()
    }
}

impl Drop for EventLoop {
    fn drop(&mut self) {
        block_in_place(|| self.inner = None);
    }
}

/// How many tasks are ready that were woken from outside the runtime, and how many from inside.
pub(crate) fn queue_lengths(runtime: &Handle) -> [usize; 2] {
    let metrics = runtime.metrics();
    [metrics.global_queue_depth(), metrics.worker_local_queue_depth(0)]
}
