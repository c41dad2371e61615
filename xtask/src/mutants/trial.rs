//! Runs the scenarios against each mutant, until one of them fails.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::sample::Mutant;
use super::suspects::{self, Ranks};
use super::tree::Build;
use crate::process;

/// A scenario, and the number of its seeds that a mutant must survive.
type Budget = (&'static str, u32);

/// The scenarios that exercise each file or folder of `core/src`. The first that matches counts.
const BUDGETS: [(&str, &[Budget]); 18] = [
    ("server", &[("local", 600)]),
    ("meta", &[("local", 600)]),
    ("sink/uri.rs", &[("local", 400)]),
    ("store/directory.rs", &[("local", 600)]),
    ("store", &[("sink", 800), ("redo", 400), ("wal-shared", 800), ("local", 200)]),
    ("rpc.rs", &[("binlog", 1500), ("local", 300), ("pipeline", 150)]),
    ("wal/local", &[("wal", 4000), ("binlog", 300)]),
    ("wal/object", &[("wal-shared", 3000), ("binlog", 300)]),
    ("wal/broker", &[("wal-shared", 3000), ("binlog", 300)]),
    ("wal", &[("wal", 2000), ("wal-shared", 1500), ("binlog", 300)]),
    ("region", &[("wal", 2000), ("wal-shared", 1500), ("binlog", 300)]),
    ("redo", &[("redo", 1200), ("pipeline", 150)]),
    ("sink", &[("sink", 1500), ("pipeline", 150), ("local", 300)]),
    ("scheduler", &[("scheduler", 2000), ("pipeline", 150)]),
    ("capture", &[("scheduler", 2000), ("pipeline", 150)]),
    ("binlog", &[("binlog", 2000), ("pipeline", 150), ("local", 200)]),
    ("pipeline", &[("pipeline", 600), ("local", 400)]),
    ("change", &[("redo", 400), ("sink", 600), ("binlog", 400), ("pipeline", 150)]),
];
/// For the code that all parts share.
const SHARED_BUDGETS: &[Budget] = &[
    ("wal", 600),
    ("wal-shared", 600),
    ("redo", 300),
    ("sink", 300),
    ("binlog", 300),
    ("pipeline", 100),
];
/// These run the whole core, so every mutant faces them after its own scenarios.
const CLOSING_BUDGETS: [Budget; 2] = [("local", 100), ("pipeline", 100)];
/// A mutant that only slows the runs down gets no longer than this for each turn.
const TURN_TIME_MAX: &str = "60s";

#[derive(Deserialize, Serialize)]
pub(super) struct Outcome {
    pub(super) mutant: Mutant,
    /// The failure that killed it, or `None` if it survived.
    pub(super) kill: Option<Failure>,
    /// Where the explanation of that failure put the mutant among its suspects, if it was explained.
    pub(super) ranks: Option<Ranks>,
    pub(super) wall_seconds: f64,
}

/// A failure in the output of `crashlab run --json`.
#[derive(Deserialize, Serialize)]
pub(super) struct Failure {
    /// The seed ID, such as `wal:17`. It replays only in the same build, with the same mutant on.
    pub(super) id: String,
    pub(super) invariant: String,
}

#[derive(Deserialize)]
struct Run {
    failures: Vec<Failure>,
}

fn budgets_for(file: &str) -> Vec<Budget> {
    let holds = |place: &str| Path::new(file).starts_with(Path::new("core/src").join(place));
    let found = BUDGETS.iter().find(|(place, _)| holds(place));
    let own = found.map_or(SHARED_BUDGETS, |(_, budgets)| budgets);
    most_of_each(own.iter().copied().chain(CLOSING_BUDGETS))
}

/// The scenario that exercises a file most.
pub(super) fn main_scenario(file: &str) -> &'static str {
    budgets_for(file)[0].0
}

/// Each scenario once, in the order of first mention, with its largest number of seeds.
fn most_of_each(budgets: impl Iterator<Item = Budget>) -> Vec<Budget> {
    let mut most = Vec::<Budget>::new();
    for (scenario, seeds) in budgets {
        match most.iter_mut().find(|(name, _)| *name == scenario) {
            Some((_, known)) => *known = seeds.max(*known),
            None => most.push((scenario, seeds)),
        }
    }
    most
}

/// Most mutants die early, so every scenario gets a short turn before any gets its long one.
fn turns(budgets: &[Budget]) -> impl Iterator<Item = (&'static str, Range<u32>)> {
    let short = budgets.iter().map(|&(scenario, seeds)| (scenario, 0..seeds / 20));
    short.chain(budgets.iter().map(|&(scenario, seeds)| (scenario, seeds / 20..seeds)))
}

fn search(
    build: &Build,
    mutant: Option<&Mutant>,
    scenario: &str,
    seeds: Range<u32>,
) -> Result<Option<Failure>> {
    let mut command = build.crashlab(mutant);
    command.args(["run", scenario, "--start", &seeds.start.to_string()]);
    command.args(["--seeds", &seeds.len().to_string(), "--fail-fast"]);
    if mutant.is_some() {
        command.args(["--jobs", "1", "--time", TURN_TIME_MAX]);
    }
    command.args(["--no-shrink", "--json", "--out"]).arg(build.out(mutant));
    Ok(process::json::<Run>(&mut command)?.failures.into_iter().next())
}

/// Runs every seed that these mutants face, with none of them on. Unless that passes, a kill
/// proves nothing.
pub(super) fn control(build: &Build, mutants: &[Mutant]) -> Result<()> {
    let budgets = mutants.iter().flat_map(|mutant| budgets_for(&mutant.file));
    for (scenario, seeds) in most_of_each(budgets) {
        if let Some(Failure { id, invariant }) = search(build, None, scenario, 0..seeds)? {
            bail!("the scenarios fail with no mutant on: {id} {invariant}");
        }
    }
    Ok(())
}

/// Tests one mutant of this build.
pub(super) fn run(build: &Build, mutant: &Mutant, kills_only: bool) -> Result<Outcome> {
    let began = Instant::now();
    let kill = turns(&budgets_for(&mutant.file))
        .find_map(|(scenario, seeds)| search(build, Some(mutant), scenario, seeds).transpose())
        .transpose()?;
    let explained = kill.as_ref().filter(|_| !kills_only);
    let ranks = explained.map(|kill| suspects::ranks(build, mutant, kill)).transpose()?;
    Ok(Outcome { mutant: mutant.clone(), kill, ranks, wall_seconds: began.elapsed().as_secs_f64() })
}

/// Tests the mutants on all cores, and passes each outcome to `keep` as it arrives.
pub(super) fn run_all(
    build: &Build,
    mutants: &[&Mutant],
    kills_only: bool,
    keep: impl FnMut(Outcome) -> Result<()>,
) -> Result<()> {
    on_all_cores(mutants, |mutant| run(build, mutant, kills_only), keep)
}

/// Does `work` for each job, and passes each result to `keep` as it arrives.
pub(super) fn on_all_cores<Job: Sync, T: Send>(
    jobs: &[Job],
    work: impl Fn(&Job) -> Result<T> + Sync,
    mut keep: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let (next, work) = (&AtomicUsize::new(0), &work);
    std::thread::scope(|scope| {
        let (sender, results) = mpsc::channel();
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            let sender = sender.clone();
            // After an error nobody receives, and so the threads take no more jobs.
            scope.spawn(move || {
                std::iter::from_fn(|| jobs.get(next.fetch_add(1, Ordering::Relaxed)))
                    .all(|job| sender.send(work(job)).is_ok())
            });
        }
        drop(sender);
        results.into_iter().try_for_each(|result| keep(result?))
    })
}

#[cfg(test)]
impl Outcome {
    pub(super) fn example(number: usize, is_killed: bool) -> Self {
        let kill = is_killed.then(|| Failure { id: "wal:1".into(), invariant: "durable".into() });
        Self { mutant: Mutant::example(number), kill, ranks: None, wall_seconds: 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gets_the_scenarios_of_its_innermost_folder() {
        assert_eq!(budgets_for("core/src/wal/local/writer.rs")[0], ("wal", 4000));
        assert_eq!(budgets_for("core/src/wal/mod.rs")[0], ("wal", 2000));
        assert_eq!(budgets_for("core/src/sink/uri.rs")[0], ("local", 400));
        assert!(budgets_for("core/src/walrus/mod.rs").starts_with(SHARED_BUDGETS));
    }

    #[test]
    fn every_mutant_faces_local_and_pipeline_once() {
        let budgets = budgets_for("core/src/redo/log.rs");
        assert_eq!(budgets, [("redo", 1200), ("pipeline", 150), ("local", 100)]);
    }

    #[test]
    fn the_short_turns_come_first_and_no_seed_runs_twice() {
        let turns = Vec::from_iter(turns(&[("wal", 200), ("local", 100)]));
        assert_eq!(turns, [("wal", 0..10), ("local", 0..5), ("wal", 10..200), ("local", 5..100)]);
    }
}
