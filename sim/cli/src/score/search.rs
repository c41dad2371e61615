//! How much searching it takes to catch each planted bug.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use crashlab_harness::Error;
use crashlab_harness::search::{Attempt, Batch, Search, Summary, in_order};
use crashlab_harness::terminal::Progress;
use crashlab_harness::trial::Suite;
use crashlab_harness::verdict::is_untrusted;
use serde::Serialize;

use crate::worker::{Worker, run_on};

/// The fields of a score are the JSON interface. A search that misses counts with all that it spent, so with
/// misses a median may be too low.
#[derive(Debug, Serialize)]
pub(crate) struct Score {
    pub(crate) name: String,
    pub(crate) scenario: String,
    /// Whether it was caught from every start.
    pub(crate) caught: bool,
    pub(crate) misses: usize,
    pub(crate) median_seeds: u64,
    pub(crate) most_seeds: u64,
    pub(crate) median_cpu_seconds: f64,
    /// A run that could not be trusted, and so is no catch.
    pub(crate) untrusted: Option<String>,
    /// The catch from the earliest start that has one.
    #[serde(skip)]
    pub(crate) first_catch: Option<Attempt>,
}

/// Scores each bug, from `starts` starts whose seeds do not overlap. Each search has one worker to
/// itself, so no result but the time depends on `jobs`.
pub(crate) fn score(
    suite: &Suite,
    bugs: &[Batch],
    starts: u64,
    jobs: NonZeroUsize,
) -> Result<Vec<Score>, Error> {
    let progress = Progress::new("searches", Some(starts * bugs.len() as u64));
    let worker = |_| {
        let mut worker = [Worker::default()];
        move |job: u64| {
            let mut seeds = bugs[(job / starts) as usize].clone();
            seeds.start.seed =
                seeds.start.seed.wrapping_add((job % starts).wrapping_mul(seeds.count));
            let search = Search { suite, seeds, deadline: None };
            Some(ControlFlow::Continue(run_on(&search, &mut worker, &Progress::hidden())))
        }
    };
    let mut results = Vec::new();
    in_order(starts * bugs.len() as u64, (0..jobs.get()).map(worker), |result| {
        progress.advance(1);
        results.push(result);
    });
    let summaries = results.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(bugs
        .iter()
        .zip(summaries.chunks(starts as usize))
        .map(|(bug, all)| Score::of(bug, all))
        .collect())
}

impl Score {
    fn of(bug: &Batch, searches: &[Summary]) -> Self {
        let finds = || searches.iter().filter_map(|search| search.failures.first());
        let catches = || finds().filter(|found| !is_untrusted(&found.invariant));
        let untrusted = finds().find(|found| is_untrusted(&found.invariant));
        let median = |figure: fn(&Summary) -> u64| {
            let mut figures: Vec<u64> = searches.iter().map(figure).collect();
            figures.sort_unstable();
            figures.get(figures.len() / 2).copied().unwrap_or_default()
        };
        Self {
            name: bug.start.bug.clone().unwrap_or_default(),
            scenario: bug.start.scenario.clone(),
            caught: catches().count() == searches.len(),
            misses: searches.len() - catches().count(),
            median_seeds: median(|search| search.seeds),
            most_seeds: searches.iter().map(|search| search.seeds).max().unwrap_or_default(),
            median_cpu_seconds: median(|search| search.cpu_micros) as f64 / 1e6,
            first_catch: catches().next().map(|found| found.attempt.clone()),
            untrusted: untrusted.map(|found| format!("{}: {}", found.attempt.id, found.message)),
        }
    }
}
