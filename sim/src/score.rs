//! How much searching it takes to catch each planted bug.

use std::num::NonZeroUsize;

use parking_lot::Mutex;
use serde::Serialize;

use crate::console::Progress;
use crate::search::{Batch, Search, Summary, Worker};
use crate::verdict::voids_the_run;
use crate::{Error, Suite};

/// Its fields are the JSON interface. A search that misses counts with all that it spent, so with
/// misses a median may be too low.
#[derive(Debug, Serialize)]
pub(crate) struct Score {
    pub(crate) name: String,
    pub(crate) scenario: String,
    /// From every start.
    pub(crate) caught: bool,
    pub(crate) misses: usize,
    pub(crate) median_seeds: u64,
    pub(crate) most_seeds: u64,
    pub(crate) median_cpu_seconds: f64,
    /// A run that could not be trusted, and so is no catch.
    pub(crate) untrusted: Option<String>,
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
    let trials = (0..bugs.len()).flat_map(|bug| (0..starts).map(move |start| (bug, start)));
    let (trials, results) = (Mutex::new(trials), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..jobs.get() {
            scope.spawn(|| {
                let mut crew = [Worker::default()];
                let next = || trials.lock().next();
                while let Some((bug, start)) = next() {
                    let mut seeds = bugs[bug].clone();
                    seeds.start.seed =
                        seeds.start.seed.wrapping_add(start.wrapping_mul(seeds.count));
                    let search = Search { suite, seeds, deadline: None };
                    let result = search.run_on(&mut crew, &Progress::hidden());
                    results.lock().push((bug, result));
                    progress.advance(1);
                }
            });
        }
    });
    let mut summaries = vec![Vec::new(); bugs.len()];
    for (bug, result) in results.into_inner() {
        summaries[bug].push(result?);
    }
    Ok(bugs.iter().zip(summaries).map(|(bug, summaries)| Score::of(bug, &summaries)).collect())
}

impl Score {
    fn of(bug: &Batch, searches: &[Summary]) -> Self {
        let finds = || searches.iter().filter_map(|search| search.failures.first());
        let catches = finds().filter(|found| !voids_the_run(&found.invariant)).count();
        let untrusted = finds().find(|found| voids_the_run(&found.invariant));
        let median = |figure: fn(&Summary) -> u64| {
            let mut figures: Vec<u64> = searches.iter().map(figure).collect();
            figures.sort_unstable();
            figures.get(figures.len() / 2).copied().unwrap_or_default()
        };
        Self {
            name: bug.start.bug.clone().unwrap_or_default(),
            scenario: bug.start.scenario.clone(),
            caught: catches == searches.len(),
            misses: searches.len() - catches,
            median_seeds: median(|search| search.seeds),
            most_seeds: searches.iter().map(|search| search.seeds).max().unwrap_or_default(),
            median_cpu_seconds: median(|search| search.cpu_micros) as f64 / 1e6,
            untrusted: untrusted.map(|found| format!("{}: {}", found.attempt.id, found.message)),
        }
    }
}
