//! One run on a fresh thread, with a watchdog outside the simulation.

pub(crate) mod abort;
mod intervention;
mod lifecycle;
mod log;
mod outcome;
mod panics;
mod snapshot;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tracing_subscriber::layer::SubscriberExt;

pub(crate) use outcome::{CrashPoint, Intervention, Outcome, RunOptions, Setup};
pub(crate) use panics::{Panic, catching, install_panic_hook, take_panic};

use super::escape::DECLARE_TOKIO;
use super::{World, engine, heap};
use crate::Violation;
use lifecycle::run_world;
use log::LogLayer;

const STACK_SIZE: usize = 8 << 20;
const WATCHDOG_TICK: Duration = Duration::from_millis(100);

/// A whole run may take this many times as long as one poll.
const RUN_LIMITS: u32 = 12;

/// How long one poll may take, from `CRASHLAB_WATCHDOG`.
pub(crate) static WATCHDOG: LazyLock<Result<Duration, String>> =
    LazyLock::new(|| match std::env::var("CRASHLAB_WATCHDOG") {
        Ok(text) if !text.trim().is_empty() => humantime::parse_duration(text.trim())
            .map_err(|error| format!("CRASHLAB_WATCHDOG={text:?}: {error}")),
        _ => Ok(Duration::from_secs(10)),
    });

static HUNG: AtomicBool = AtomicBool::new(false);

/// Whether a run has hung in this process. Its thread cannot be stopped, and still holds a core.
pub(crate) fn has_hung() -> bool {
    HUNG.load(Ordering::Relaxed)
}

/// A scenario's own code. Its type is erased, so that the executor is compiled once and not for each scenario.
pub(crate) type Main = Box<dyn FnOnce(World) -> BoxFuture<'static, Result<(), Violation>> + Send>;

/// Runs `scenario`. `label` names the run if it aborts the process.
pub(crate) fn execute(label: String, setup: Setup, scenario: Main) -> Outcome {
    let limit = match &*WATCHDOG {
        // Somebody who steps through a task may take as long as they like.
        Ok(_) if matches!(setup.options.at_event, Some((_, Intervention::Break))) => Duration::MAX,
        Ok(limit) => *limit,
        Err(error) => return Outcome::untrusted(error),
    };
    install_panic_hook();
    #[cfg(intercepts)]
    super::intercept::link();
    let polls = Arc::new(AtomicU64::new(0));
    let (sender, receiver) = mpsc::sync_channel(1);
    let counter = polls.clone();
    // Built here, because the run's thread must make no `HashMap` before the executor does.
    let subscriber = setup.options.record.then(|| tracing_subscriber::registry().with(LogLayer));
    let thread = std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
        let _named = abort::name_this_run(&label);
        // A subscriber doubles the cost of a poll, so only a recording gets one.
        let _logging = subscriber.map(tracing::subscriber::set_default);
        let seed = setup.world.schedule.into();
        let main = |engine| run_world(engine, setup, counter, scenario);
        let outcome = match heap::reusing_blocks(|| engine::block_on(seed, main)) {
            Ok(finished) if finished.stray_tasks == 0 => finished.output,
            Ok(finished) => {
                let why =
                    format!("a task was given to `tokio::spawn`, and never ran. {DECLARE_TOKIO}.");
                Outcome { violation: Outcome::untrusted(why).violation, ..finished.output }
            }
            Err(error) => Outcome::untrusted(error.to_string()),
        };
        // The watchdog may have given up on this run.
        _ = sender.send(outcome);
    });
    if let Err(error) = thread {
        return Outcome::untrusted(format!("cannot start a thread: {error}"));
    }
    // Counting ticks and not wall time keeps a stopped process from looking hung.
    let (mut seen, mut idle, mut spent) = (0, Duration::ZERO, Duration::ZERO);
    while idle < limit && spent / RUN_LIMITS < limit {
        match receiver.recv_timeout(WATCHDOG_TICK) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Disconnected) => {
                return Outcome::untrusted("the simulator panicked");
            }
            Err(RecvTimeoutError::Timeout) => {
                let now = polls.load(Ordering::Relaxed);
                idle = if now == seen { idle + WATCHDOG_TICK } else { Duration::ZERO };
                (seen, spent) = (now, spent + WATCHDOG_TICK);
            }
        }
    }
    HUNG.store(true, Ordering::Relaxed);
    Outcome::untrusted(match (idle < limit, humantime::format_duration(limit)) {
        (true, _) => format!("the run was still busy after {}", humantime::format_duration(spent)),
        (_, limit) => format!(
            "the run hung: one task ran for {limit} without yielding, in a loop or a blocking call"
        ),
    })
}
