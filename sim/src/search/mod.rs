//! Runs many seeds of one scenario on all cores.
//!
//! Batches are handed out in order and merged in order, so the result, and which failure counts as
//! the first, do not depend on the number of jobs.

mod batch;
mod summary;
pub(crate) mod worker;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::Instant;

pub(crate) use batch::Batch;
pub(crate) use summary::{Found, Summary};

use crate::console::Progress;
use crate::{Error, Suite};
use worker::Worker;

const BATCH_SEEDS: u64 = 16;

pub(crate) fn all_cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

pub(crate) struct Search<'a> {
    pub(crate) suite: &'a Suite,
    /// Every seed to run, time allowing.
    pub(crate) seeds: Batch,
    pub(crate) deadline: Option<Instant>,
    pub(crate) jobs: NonZeroUsize,
    /// Use worker processes, and not threads of this one.
    pub(crate) supervised: bool,
}

impl Search<'_> {
    pub(crate) fn run(&self, progress: &Progress) -> Result<Summary, Error> {
        let mut total =
            Summary::declaring(self.suite.scenario(&self.seeds.first.scenario)?.about());
        let (next, stop) = (AtomicU64::new(0), AtomicBool::new(false));
        let (sender, results) = mpsc::channel();
        let batches = usize::try_from(self.seeds.count.div_ceil(BATCH_SEEDS)).unwrap_or(usize::MAX);
        std::thread::scope(|scope| {
            for _ in 0..self.jobs.get().min(batches) {
                let (sender, next, stop) = (sender.clone(), &next, &stop);
                scope.spawn(move || self.work(next, stop, &sender));
            }
            drop(sender);
            let mut early = BTreeMap::new();
            let mut due = 0;
            for (index, result) in results {
                early.insert(index, result);
                while let Some(result) = early.remove(&due) {
                    let summary: Summary = result?;
                    progress.advance(summary.seeds);
                    total.merge(summary);
                    due += 1;
                    if total.failed > 0 && !self.seeds.keep_going {
                        return Ok(total);
                    } else if total.failed > 0 {
                        progress.describe(format_args!("{} failed", total.failed));
                    }
                }
            }
            Ok(total)
        })
    }

    fn work(
        &self,
        next: &AtomicU64,
        stop: &AtomicBool,
        results: &mpsc::Sender<(u64, Result<Summary, Error>)>,
    ) {
        let mut worker = Worker::default();
        while !stop.load(Ordering::Relaxed) {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let batch = self.seeds.slice(index.saturating_mul(BATCH_SEEDS), BATCH_SEEDS);
            if batch.count == 0 {
                return;
            }
            let result = if self.supervised { worker.run(&batch) } else { batch.run(self.suite) };
            let go_on =
                result.as_ref().is_ok_and(|summary| summary.failed == 0 || batch.keep_going);
            let late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if results.send((index, result)).is_err() || !go_on || late {
                stop.store(true, Ordering::Relaxed);
            }
        }
    }
}
