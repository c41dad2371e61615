//! The executor, on madsim. Nothing else in the workspace names it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crashlab_env::Abort;
use madsim::runtime::{Handle, NodeHandle, Runtime};
use madsim::time::TimeHandle;
use tokio::runtime::{Builder, RngSeed};

use super::Finished;

/// Later than any run ends, and near enough for `Instant` arithmetic.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Clone)]
pub(crate) struct Engine {
    handle: Handle,
    time: TimeHandle,
    origin: Instant,
}

/// Tasks that die together. Each boot of a node gets a new set, so nothing that an old
/// destructor spawns can run in the new process.
pub(crate) struct Tasks(NodeHandle);

/// Runs a simulation. The calling thread must be fresh, since madsim can seed `HashMap` only
/// before the thread's first one is made, and `main` must kill every task set before it ends,
/// since dropping the runtime leaks them.
pub(crate) fn block_on<F: Future>(
    seed: u64,
    main: impl FnOnce(Engine) -> F,
) -> io::Result<Finished<F::Output>> {
    let runtime = Runtime::with_seed_and_config(seed, madsim::Config::default());
    // `select!` and `watch` draw on tokio's generator, which only a tokio runtime can seed. That
    // runtime never gets a turn, so its task budget must be lifted.
    let tokio =
        Builder::new_current_thread().rng_seed(RngSeed::from_bytes(&seed.to_le_bytes())).build()?;
    let simulate = async {
        runtime.block_on(async {
            let time = TimeHandle::current();
            main(Engine { handle: Handle::current(), origin: time.now_instant(), time }).await
        })
    };
    let output = tokio.handle().block_on(tokio::task::unconstrained(simulate));
    Ok(Finished { output, stray_tasks: tokio.metrics().num_alive_tasks() })
}

/// The executor's monotonic clock and its calendar, if it is running on this thread.
#[cfg(intercepts)]
pub(crate) fn clocks() -> Option<(Duration, std::time::SystemTime)> {
    TimeHandle::try_current().map(|time| (time.elapsed(), time.now_time()))
}

impl Engine {
    pub(crate) fn now(&self) -> Duration {
        self.time.elapsed()
    }

    pub(crate) fn sleep_until(&self, deadline: Duration) -> Sleep {
        let deadline = self.origin + deadline.min(NEVER);
        let mut timer = self.time.sleep_until(deadline);
        // madsim rounds a new sleep up to 1 ms, but not one that is reset.
        Pin::new(&mut timer).reset(deadline);
        Sleep { timer, waker: None }
    }

    /// `at` must lie ahead.
    pub(crate) fn wake_at(&self, at: Duration, waker: &Waker) {
        // madsim's timer outlives the sleep that set it.
        _ = Pin::new(&mut self.sleep_until(at).timer).poll(&mut Context::from_waker(waker));
    }

    pub(crate) fn new_tasks(&self) -> Tasks {
        Tasks(self.handle.create_node().build())
    }

    pub(crate) fn kill(&self, tasks: &Tasks) {
        self.handle.kill(tasks.0.id());
    }

    /// Draws numbers from the generator that orders the tasks, which changes the order from now on.
    pub(crate) fn skip_random(&self, count: u64) {
        (0..count).for_each(|_| _ = madsim::rand::random::<u64>());
    }

    /// madsim keeps a record of each finished task until it is asked to count them.
    pub(crate) fn forget_finished_tasks(&self) {
        self.handle.metrics().num_tasks();
    }
}

impl Tasks {
    pub(crate) fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Abort {
        let task = self.0.spawn(future).abort_handle();
        Abort::new(move || task.abort())
    }
}

/// madsim's sleep sets a new timer at every poll. This sets one per waker.
pub(crate) struct Sleep {
    timer: madsim::time::Sleep,
    waker: Option<Waker>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            return if self.timer.is_elapsed() { Poll::Ready(()) } else { Poll::Pending };
        }
        self.waker = Some(cx.waker().clone());
        Pin::new(&mut self.timer).poll(cx)
    }
}
