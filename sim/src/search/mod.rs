//! Runs many seeds of one scenario on all cores.
//!
//! Batches are handed out in order and merged in order, so the result, and which failure counts as
//! the first, do not depend on the number of jobs.

mod batch;
mod guide;
mod interrupt;
mod shard;
mod summary;
mod symptom;
pub(crate) mod worker;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::Instant;

pub(crate) use batch::Batch;
pub(crate) use interrupt::{catch_interrupts, interrupted};
pub(crate) use shard::{SHARDS_MAX, Shard};
pub(crate) use summary::{Alike, Attempt, Found, Summary};
pub(crate) use symptom::symptom;
pub(crate) use worker::Worker;

use crate::console::Progress;
use crate::{Error, Suite};

const BATCH_SEEDS: u64 = 16;

pub(crate) fn all_cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

pub(crate) struct Search<'a> {
    pub(crate) suite: &'a Suite,
    /// Every seed to run, time allowing.
    pub(crate) seeds: Batch,
    pub(crate) deadline: Option<Instant>,
}

impl Search<'_> {
    /// On threads of this process, where a debugger sees it.
    pub(crate) fn run_here(&self) -> Result<Summary, Error> {
        let run = |batch: &Batch| batch.run(self.suite, &mut guide::Guides::new(), |_| {});
        self.run(std::iter::repeat_n(run, all_cores().get()), &Progress::hidden())
    }

    pub(crate) fn run_on(
        &self,
        crew: &mut [Worker],
        progress: &Progress,
    ) -> Result<Summary, Error> {
        self.run(crew.iter_mut().map(|worker| |batch: &Batch| worker.run(batch)), progress)
    }

    /// The summary covers the first seeds, with no gap.
    fn run(
        &self,
        jobs: impl Iterator<Item = impl FnMut(&Batch) -> Result<Summary, Error> + Send>,
        progress: &Progress,
    ) -> Result<Summary, Error> {
        let mut total = Summary::default();
        let (next, stop) = (AtomicU64::new(0), AtomicBool::new(false));
        let (sender, results) = mpsc::channel();
        std::thread::scope(|scope| {
            for (job, _) in jobs.zip(0..self.seeds.count.div_ceil(BATCH_SEEDS)) {
                let (sender, next, stop) = (sender.clone(), &next, &stop);
                scope.spawn(move || self.work(job, next, stop, &sender));
            }
            drop(sender);
            let mut early = BTreeMap::new();
            for (skipped, result) in results {
                early.insert(skipped, result);
                while let Some(result) = early.remove(&total.seeds) {
                    let summary: Summary = result?;
                    progress.advance(summary.seeds);
                    total.merge(summary);
                    if total.failed > 0 && !self.seeds.keep_going {
                        return Ok(total);
                    }
                }
            }
            Ok(total)
        })
    }

    fn work(
        &self,
        mut job: impl FnMut(&Batch) -> Result<Summary, Error>,
        next: &AtomicU64,
        stop: &AtomicBool,
        results: &mpsc::Sender<(u64, Result<Summary, Error>)>,
    ) {
        while !stop.load(Ordering::Relaxed) {
            let skipped = next.fetch_add(BATCH_SEEDS, Ordering::Relaxed);
            let batch = self.seeds.slice(skipped, BATCH_SEEDS);
            if batch.count == 0 {
                return;
            }
            let result = job(&batch);
            let go_on = result.as_ref().is_ok_and(|summary| {
                summary.seeds == batch.count && (summary.failed == 0 || batch.keep_going)
            });
            let late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if results.send((skipped, result)).is_err() || !go_on || late {
                stop.store(true, Ordering::Relaxed);
            }
        }
    }
}
