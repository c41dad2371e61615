//! Runs the scenarios against each mutant, until one of them fails.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::sample::Mutant;
use super::suspects::{self, Ranks};
use super::tree::Build;
use crate::process;

/// A scenario, and the number of its seeds that a mutant must survive.
type Budget = (&'static str, u32);

/// The scenarios that exercise each folder of `core/src`. The first folder that matches counts.
const BUDGETS: [(&str, &[Budget]); 12] = [
    ("wal/local", &[("wal", 4000), ("binlog", 300)]),
    ("wal/object", &[("wal-shared", 3000), ("binlog", 300)]),
    ("wal/broker", &[("wal-shared", 3000), ("binlog", 300)]),
    ("wal", &[("wal", 2000), ("wal-shared", 1500), ("binlog", 300)]),
    ("region", &[("wal", 2000), ("wal-shared", 1500), ("binlog", 300)]),
    ("redo", &[("redo", 1200), ("pipeline", 150)]),
    ("sink", &[("sink", 1500), ("pipeline", 150)]),
    ("scheduler", &[("scheduler", 2000), ("pipeline", 150)]),
    ("capture", &[("scheduler", 2000), ("pipeline", 150)]),
    ("binlog", &[("binlog", 2000), ("pipeline", 150)]),
    ("pipeline", &[("pipeline", 600)]),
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

#[derive(Serialize)]
pub(super) struct Outcome {
    pub(super) mutant: Mutant,
    /// The failure that killed it, or `None` if it survived.
    pub(super) kill: Option<Failure>,
    /// Where the explanation of that failure put the mutant among its suspects.
    pub(super) ranks: Option<Ranks>,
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

fn budgets_for(file: &str) -> &'static [Budget] {
    let found = BUDGETS.iter().find(|(folder, _)| file.starts_with(&format!("core/src/{folder}/")));
    found.map_or(SHARED_BUDGETS, |(_, budgets)| budgets)
}

/// Each scenario with the most seeds that any mutant faces.
fn control_budgets() -> Vec<Budget> {
    let mut most = Vec::<Budget>::new();
    for &(scenario, seeds) in BUDGETS.iter().flat_map(|(_, budgets)| *budgets) {
        match most.iter_mut().find(|(name, _)| *name == scenario) {
            Some((_, known)) => *known = seeds.max(*known),
            None => most.push((scenario, seeds)),
        }
    }
    most
}

fn first_failure(
    build: &Build,
    mutant: Option<&Mutant>,
    budgets: &[Budget],
) -> Result<Option<Failure>> {
    // Most mutants die early, so every scenario gets a short turn before any gets its long one.
    for divisor in [20, 1] {
        for (scenario, seeds) in budgets {
            let mut command = build.crashlab(mutant);
            command.args(["run", scenario, "--seeds", &(seeds / divisor).to_string()]);
            command.args(["--jobs", "1", "--no-shrink", "--json", "--out"]).arg(build.out(mutant));
            if let Some(failure) = process::json::<Run>(&mut command)?.failures.into_iter().next() {
                return Ok(Some(failure));
            }
        }
    }
    Ok(None)
}

/// Tests one mutant of this build.
pub(super) fn run(build: &Build, mutant: &Mutant) -> Result<Outcome> {
    let kill = first_failure(build, Some(mutant), budgets_for(&mutant.file))?;
    let ranks = kill.as_ref().map(|kill| suspects::ranks(build, mutant, &kill.id)).transpose()?;
    Ok(Outcome { mutant: mutant.clone(), kill, ranks })
}

/// Tests the mutants on all cores, and calls `observe` as each ends. One more run has no mutant on
/// and must pass, since otherwise a kill would prove nothing.
pub(super) fn run_with_control(
    build: &Build,
    mutants: &[&Mutant],
    observe: impl Fn(&Outcome) + Sync,
) -> Result<Vec<Outcome>> {
    let next = AtomicUsize::new(0);
    let work = |runs_control: bool| -> Result<Vec<Outcome>> {
        if runs_control
            && let Some(Failure { id, invariant }) = first_failure(build, None, &control_budgets())?
        {
            bail!("the scenarios fail with no mutant on: {id} {invariant}");
        }
        std::iter::from_fn(|| mutants.get(next.fetch_add(1, Ordering::Relaxed)))
            .map(|mutant| run(build, mutant).inspect(&observe))
            .collect()
    };
    // After an error the other threads take no more mutants.
    let work = |runs_control| {
        work(runs_control).inspect_err(|_| next.store(mutants.len(), Ordering::Relaxed))
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..cores).map(|index| scope.spawn(move || work(index == 0))));
        let mut outcomes = Vec::new();
        for thread in threads {
            outcomes.extend(
                thread.join().map_err(|_| anyhow!("a thread that tests mutants panicked"))??,
            );
        }
        outcomes.sort_by_key(|outcome| outcome.mutant.number);
        Ok(outcomes)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gets_the_scenarios_of_its_innermost_folder() {
        assert_eq!(budgets_for("core/src/wal/local/writer.rs")[0], ("wal", 4000));
        assert_eq!(budgets_for("core/src/wal/mod.rs")[0], ("wal", 2000));
        assert_eq!(budgets_for("core/src/walrus/mod.rs"), SHARED_BUDGETS);
    }

    #[test]
    fn the_control_runs_every_seed_that_a_mutant_does() {
        let control = control_budgets();
        for (scenario, seeds) in
            BUDGETS.iter().flat_map(|(_, budgets)| *budgets).chain(SHARED_BUDGETS)
        {
            assert!(
                control.iter().any(|(name, most)| name == scenario && most >= seeds),
                "{scenario}"
            );
        }
    }
}
