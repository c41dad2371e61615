//! A real tokio runtime inside each simulated process.
//!
//! The runtime has no thread and no I/O driver, and it reads the node's clock. So `tokio::spawn` and
//! `tokio::time` are tokio's own, for the code under test and for its dependencies alike. One task of the
//! simulation drives it: each poll of that task polls one of the runtime's.

mod causes;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use crashlab_env::Env;
use crashlab_harness::Invariant;
use crashlab_harness::record::lineage::{self, Cause};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::Id;

use super::engine::{self, EventLoop, Hooks};
use super::env::Process;
use super::{SimEnv, current, tcp};
use causes::Causes;

/// A process's handle on its runtime.
pub(super) struct Hosted {
    handle: Handle,
    /// Wakes the task that drives it.
    driver: Arc<AtomicWaker>,
    /// Present while the run is being recorded.
    causes: Option<Mutex<Causes>>,
}

impl Hosted {
    /// Runs `body` with this as tokio's current runtime.
    pub(super) fn enter<T>(&self, body: impl FnOnce() -> T) -> T {
        let _entered = self.handle.enter();
        self.blame_wakeups(Cause::default);
        let result = body();
        self.blame_wakeups(Cause::here);
        result
    }

    /// Has the runtime look at its timers again.
    pub(super) fn wake(&self) {
        self.driver.wake();
    }

    #[cfg(feature = "tokio")]
    pub(super) fn has_ready_tasks(&self) -> bool {
        engine::queue_lengths(&self.handle) != [0, 0]
    }

    /// Gives a cause to the tasks that have become ready since the last call.
    fn blame_wakeups(&self, cause: fn() -> Cause) {
        if let Some(causes) = &self.causes {
            causes.lock().fill(engine::queue_lengths(&self.handle), cause);
        }
    }
}

/// Owns a runtime. It is dropped, and all of its tasks with it, when the process ends.
struct Driver {
    runtime: EventLoop,
    process: Arc<Process>,
    waker: Arc<AtomicWaker>,
    /// The true time of the earliest wakeup that has been asked for.
    alarm: Option<Duration>,
}

impl Driver {
    fn new(process: &Arc<Process>) -> io::Result<Self> {
        let seed = process.rng.lock().word();
        let waker = Arc::<AtomicWaker>::default();
        let hooks = Hooks { on_work: waker.clone(), before_poll, after_poll, on_end };
        let runtime = current::enter(Some(process), || EventLoop::new(seed, hooks))?;
        let causes = process.world.is_recording().then(Mutex::default);
        process.hosted.get_or_init(|| Hosted {
            handle: runtime.handle(),
            driver: waker.clone(),
            causes,
        });
        Ok(Self { runtime, process: process.clone(), waker, alarm: None })
    }

    fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let process @ Process { world, clock, .. } = &*self.process;
        // Once the run is over, this is polled only once, and each task is to say what it waits for.
        let tasks =
            if world.is_over() { self.runtime.handle().metrics().num_alive_tasks() } else { 1 };
        // What the runtime's tasks do is not the doing of the one that drives them.
        let wait = lineage::outside(|| self.runtime.tick(tasks));
        self.waker.register(waker);
        match wait.map(|wait| clock.reaches(process.now().saturating_add(wait))) {
            Some(_) if wait == Some(Duration::ZERO) => waker.wake_by_ref(),
            Some(due) if self.alarm.is_none_or(|alarm| alarm <= world.now() || due < alarm) => {
                self.alarm = Some(due);
                world.0.engine.wake_at(due, waker);
            }
            _ => {}
        }
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        tcp::close_streams(&self.process);
    }
}

fn before_poll(task: Id) {
    current::with(|process| causes::begin_poll(process, task));
}

fn after_poll() {
    current::with(|process| {
        process.report_caught_panic();
        process.hosted.get().into_iter().for_each(|hosted| hosted.blame_wakeups(Cause::here));
    });
    lineage::set_running(None);
}

fn on_end(task: Id) {
    current::with(|process| causes::forget(process, task));
}

/// Gives a process that has just booted its runtime.
pub(super) fn start(env: &SimEnv) {
    let refuse = |why: String| env.world().fail(Invariant::SIMULATED.broken(why));
    match Driver::new(&env.fs().0) {
        _ if !cfg!(intercepts) => {
            refuse("tokio can be simulated only on Linux with glibc".to_owned())
        }
        Ok(mut driver) => drop(env.launch(poll_fn(move |cx| driver.poll(cx.waker())))),
        Err(error) => refuse(format!("cannot build a tokio runtime: {error}")),
    }
}
