//! Every task is wrapped, so that a panic or a livelock ends the run whether or not anyone joins
//! the task, and so that a deadlock can list the tasks that are left.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Once};
use std::task::{Context, Poll};
use std::time::Duration;

use super::env::Process;
use super::events::{EventKind, Lane};
use super::{State, World};
use crate::disk::{Site, site_text};
use crate::{FaultKind, Invariant};

/// Livelock is judged over this many polls.
const WINDOW: u64 = 1 << 19;
/// The executor charges 75 ns a poll on average, so a window shorter than this had no idle time.
const BUSY_WINDOW: Duration = Duration::from_nanos(WINDOW * 80);
/// A run that takes more polls than this is spinning, even if it sleeps between turns.
const POLLS_MAX: u64 = 100 * WINDOW;

thread_local! {
    /// `Some` while a task runs on this thread, holding the text of its latest panic.
    static CAUGHT: Cell<Option<String>> = const { Cell::new(None) };
}

/// Makes panics of simulated tasks silent, and keeps their text. Others print as before.
pub(crate) fn install_panic_hook() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            let caught = CAUGHT.try_with(Cell::take).ok().flatten();
            // A second panic while unwinding aborts, so it must be printed now.
            if caught.as_ref().is_none_or(|earlier| !earlier.is_empty()) {
                previous(info);
            }
            if caught.is_some() {
                let place = info.location().map(|at| format!("{}:{}", at.file(), at.line()));
                let message = info.payload_as_str().unwrap_or("no message");
                CAUGHT.set(Some(format!("panicked at {}: {message}", place.unwrap_or_default())));
            }
        }));
    });
}

pub(crate) fn catching<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    let outer = CAUGHT.replace(Some(String::new()));
    let result = catch_unwind(AssertUnwindSafe(body));
    let caught = CAUGHT.replace(outer);
    // A panic of another thread, passed on by `resume_unwind`, never reaches this thread's hook.
    result.map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        caught.filter(|own| !own.is_empty()).unwrap_or_else(|| format!("panicked: {text}"))
    })
}

/// The live tasks, by where they run and where they were spawned.
#[derive(Default)]
pub(super) struct Census {
    pub(super) live: BTreeMap<(Lane, Site), usize>,
    window_start: Duration,
    stalls: Vec<Stall>,
}

/// It holds the first task of its lane to wait, from a certain poll on.
struct Stall {
    lane: Lane,
    from_poll: u64,
    lasts: Duration,
}

impl World {
    /// Stalls the running task, or else the next to run on `lane`.
    pub(super) fn arm_stall(&self, state: &mut State, lane: Lane, lasts: Duration, running: bool) {
        let from_poll = self.0.polls.load(Ordering::Relaxed) + u64::from(!running);
        state.tasks.stalls.push(Stall { lane, from_poll, lasts });
        self.0.stall_armed.store(true, Ordering::Relaxed);
    }

    /// Until when the task that has just been polled is held, if it is.
    #[cold]
    fn take_stall(&self, lane: Lane, poll: u64) -> Option<Duration> {
        let state = &mut *self.0.state.lock();
        let stalls = &mut state.tasks.stalls;
        let due = stalls.iter().position(|stall| stall.lane == lane && stall.from_poll <= poll)?;
        let Stall { lasts, .. } = stalls.remove(due);
        self.0.stall_armed.store(!stalls.is_empty(), Ordering::Relaxed);
        state.healed_at.is_none().then(|| {
            state.injector.count(FaultKind::Stall);
            self.record_text(
                state,
                lane,
                EventKind::Fault,
                format_args!("a task stalls for {lasts:?}"),
            );
            self.now() + lasts
        })
    }
}

pub(super) struct Watched<F> {
    future: Option<Pin<Box<F>>>,
    process: Arc<Process>,
    key: (Lane, Site),
    stalled_until: Option<Duration>,
}

impl<F> Watched<F> {
    pub(super) fn new(process: Arc<Process>, site: Site, future: F) -> Self {
        let key = (process.lane, site);
        *process.world.0.state.lock().tasks.live.entry(key).or_default() += 1;
        Self { future: Some(Box::pin(future)), process, key, stalled_until: None }
    }

    #[cold]
    fn check_progress(&self, polls: u64) {
        let now = self.process.world.now();
        let start =
            std::mem::replace(&mut self.process.world.0.state.lock().tasks.window_start, now);
        self.process.world.0.engine.forget_finished_tasks();
        let spun = match now - start < BUSY_WINDOW {
            true => format!("{WINDOW} polls in a row without waiting for time to pass"),
            false if polls >= POLLS_MAX => format!("{POLLS_MAX} polls without finishing"),
            false => return,
        };
        let site = site_text(self.key.1);
        let message = format!("tasks ran {spun}; the last was spawned at {site}");
        self.process.world.fail(Invariant::NO_LIVELOCK.broken(message));
    }
}

impl<F: Future<Output = ()>> Future for Watched<F> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = &mut *self;
        let (world, lane) = (&this.process.world, this.key.0);
        let shared = &world.0;
        let polls = shared.polls.load(Ordering::Relaxed) + 1;
        shared.polls.store(polls, Ordering::Relaxed);
        shared.current.store(lane.0, Ordering::Relaxed);
        if polls.is_multiple_of(WINDOW) {
            this.check_progress(polls);
        }
        this.stalled_until.take_if(|end| *end <= world.now());
        if let Some(end) = this.process.pause_end().or(this.stalled_until) {
            shared.engine.wake_at(end, cx.waker());
            return Poll::Pending;
        }
        let Some(future) = this.future.as_mut().filter(|_| !world.is_over()) else {
            return Poll::Pending;
        };
        let polled = catching(|| future.as_mut().poll(cx)).unwrap_or_else(|panic| {
            world.fail(Invariant::NO_PANIC.broken(panic));
            Poll::Ready(())
        });
        if polled.is_pending() && shared.stall_armed.load(Ordering::Relaxed) {
            this.stalled_until = world.take_stall(lane, polls);
        }
        polled
    }
}

impl<F> Drop for Watched<F> {
    fn drop(&mut self) {
        // The executor would abort the process on a panic here.
        if let Err(panic) = catching(|| self.future = None) {
            self.process.world.fail(Invariant::NO_PANIC.broken(format!("a destructor {panic}")));
        }
        let live = &mut self.process.world.0.state.lock().tasks.live;
        if let Some(count) = live.get_mut(&self.key) {
            *count -= 1;
        }
    }
}
