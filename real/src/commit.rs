//! A write, perhaps with its sync, on a blocking thread.
//!
//! Waking that thread and then the caller can take as long as a fast disk's sync. So while a
//! file's syncs are fast, each side polls for the other for a moment before it sleeps. Both yield
//! as they poll, and a slow sync never holds up the runtime. When other work wants the cores, a
//! yield gives away a whole time slice, so polling pauses after a yield that took long.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use crashlab_env::CommitError;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot::{self, error::TryRecvError};

/// A commit is fast below this, and its caller polls for no longer.
const FAST: Duration = Duration::from_micros(500);
/// A caller polls only for a commit of at most this size. A larger one usually serves many tasks,
/// and polling for it made their commits a fifth slower.
const POLLED_SIZE_MAX: usize = 4 << 10;
/// How long the thread waits for the next commit.
const LINGER: Duration = Duration::from_micros(250);
/// A yield that takes this long has lost its core to other work.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// Polling pauses for this many times as long as a slow yield took, which bounds what they cost.
const PAUSE_FACTOR: u32 = 30;
const PAUSE_MAX: Duration = Duration::from_secs(1);

static HAS_SPARE_CORE: LazyLock<bool> =
    LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1));

#[derive(Debug)]
struct Commit {
    offset: u64,
    data: Bytes,
    sync: bool,
    reply: oneshot::Sender<Result<(), CommitError>>,
}

#[derive(Debug, Default)]
struct State {
    /// Whether each of the latest two syncs was fast. One slow one is no reason to stop polling.
    fast: [bool; 2],
    /// A thread is waiting, and will take `next` before it goes.
    lingering: bool,
    next: Option<Commit>,
    paused_until: Option<Instant>,
}

impl State {
    fn polls(&self, now: Instant) -> bool {
        self.fast.contains(&true) && self.paused_until.is_none_or(|until| now >= until)
    }

    fn pause_after(&mut self, slow_yield: Duration, now: Instant) {
        let until = now + slow_yield.saturating_mul(PAUSE_FACTOR).min(PAUSE_MAX);
        self.paused_until = self.paused_until.max(Some(until));
    }
}

#[derive(Debug)]
pub(crate) struct Committer {
    pub(crate) file: File,
    state: Mutex<State>,
}

impl Committer {
    pub(crate) fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, state: Mutex::default() })
    }

    pub(crate) async fn commit(
        self: &Arc<Self>,
        runtime: &Handle,
        offset: u64,
        data: Bytes,
        sync: bool,
    ) -> Result<(), CommitError> {
        let (reply, mut answer) = oneshot::channel();
        let polls_until =
            Instant::now() + self.start(runtime, Commit { offset, data, sync, reply });
        while Instant::now() < polls_until {
            match answer.try_recv() {
                Ok(result) => return result,
                Err(TryRecvError::Empty) => tokio::task::yield_now().await,
                Err(TryRecvError::Closed) => return Err(lost()),
            }
            // The other thread may be waiting for this very core.
            self.yield_core();
        }
        answer.await.map_err(|_| lost())?
    }

    /// Gives how long the answer is worth polling for.
    fn start(self: &Arc<Self>, runtime: &Handle, commit: Commit) -> Duration {
        let (mut state, is_small) = (self.state.lock(), commit.data.len() <= POLLED_SIZE_MAX);
        if state.lingering && state.next.is_none() {
            state.next = Some(commit);
        } else {
            let this = self.clone();
            runtime.spawn_blocking(move || this.serve(commit));
        }
        if is_small && state.polls(Instant::now()) { FAST } else { Duration::ZERO }
    }

    fn serve(&self, first: Commit) {
        let mut next = Some(first);
        while let Some(Commit { offset, data, sync, reply }) = next {
            let began = Instant::now();
            let written = self.file.write_all_at(&data, offset).map_err(CommitError::Write);
            let result = match written {
                Ok(()) if sync => self.file.sync_data().map_err(CommitError::Sync),
                unsynced => unsynced,
            };
            let lingers = {
                let (mut state, fast) =
                    (self.state.lock(), began.elapsed() < FAST && *HAS_SPARE_CORE);
                let lingers = state.polls(Instant::now()) && !state.lingering;
                state.lingering |= lingers;
                if sync {
                    state.fast = [state.fast[1], fast];
                }
                lingers
            };
            // A caller that has gone needs no answer.
            _ = reply.send(result);
            next = if lingers { self.linger() } else { None };
        }
    }

    fn yield_core(&self) {
        let began = Instant::now();
        std::thread::yield_now();
        let took = began.elapsed();
        if took >= SLOW_YIELD {
            self.state.lock().pause_after(took, began + took);
        }
    }

    fn linger(&self) -> Option<Commit> {
        let until = Instant::now() + LINGER;
        loop {
            self.yield_core();
            let mut state = self.state.lock();
            if state.next.is_some() || Instant::now() >= until {
                state.lingering = false;
                return state.next.take();
            }
        }
    }
}

/// A lost thread may have got as far as the sync.
fn lost() -> CommitError {
    CommitError::Sync(io::Error::other("the runtime is shutting down"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polling_pauses_in_proportion_to_a_slow_yield_and_then_resumes() {
        let (now, millis) = (Instant::now(), Duration::from_millis);
        for (slow_yield, pause) in [(millis(4), millis(120)), (Duration::MAX, PAUSE_MAX)] {
            let mut state = State { fast: [false, true], ..State::default() };
            assert!(state.polls(now));
            state.pause_after(slow_yield, now);
            // A shorter yield on the other thread must not cut the pause short.
            state.pause_after(SLOW_YIELD, now);
            assert!(!state.polls(now + pause - millis(1)));
            assert!(state.polls(now + pause));
        }
    }
}
