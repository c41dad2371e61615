//! Runs numbered jobs on several threads, and takes their results in order.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;

/// Hands the jobs `0..count` to `workers`, each on a thread of its own, and passes the results to
/// `take` in the order of the jobs. What `take` sees therefore does not depend on the workers.
///
/// A worker returns `Break` to make a result the last one, or `None` to end before that job.
pub fn in_order<R: Send>(
    count: u64,
    workers: impl Iterator<Item = impl FnMut(u64) -> Option<ControlFlow<R, R>> + Send>,
    mut take: impl FnMut(R),
) {
    let next = &AtomicU64::new(0);
    let end = &AtomicU64::new(count);
    let (sender, results) = mpsc::channel();
    std::thread::scope(|scope| {
        for (mut work, _) in workers.zip(0..count) {
            let sender = sender.clone();
            scope.spawn(move || {
                let jobs = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                for job in jobs.take_while(|job| *job < end.load(Ordering::Relaxed)) {
                    let result = work(job);
                    if !matches!(result, Some(ControlFlow::Continue(_))) {
                        end.fetch_min(job, Ordering::Relaxed);
                    }
                    // This fails only once the last result has been taken.
                    _ = sender.send((job, result));
                }
            });
        }
        drop(sender);
        let mut early = BTreeMap::new();
        let mut wanted = 0;
        for (job, result) in results {
            early.insert(job, result);
            while let Some(result) = early.remove(&wanted) {
                match result {
                    Some(ControlFlow::Continue(result)) => take(result),
                    Some(ControlFlow::Break(last)) => return take(last),
                    None => return,
                }
                wanted += 1;
            }
        }
    });
}
