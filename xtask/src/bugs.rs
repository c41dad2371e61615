//! Plants each bug of `bugs/` in a copy of the workspace, and checks that the ordinary search
//! catches it. The search is told the scenario, and nothing else about the bug.

mod explain;
pub(crate) mod patch;

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::patch::Patch;
use crate::workspace::{Profile, Sources, WorkspaceCopy};
use crate::{process, root};

const CPU_SECONDS_MAX: f64 = 60.0;
/// No search gets from one start to the next.
const START_STRIDE: u64 = 1_000_000_000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The patches in bugs/ to plant, without `.patch` [default: all but those in its folders]
    names: Vec<String>,
    /// How many searches each bug gets. They start a billion seeds apart
    #[arg(long, value_name = "N", default_value = "3")]
    starts: NonZeroU64,
    /// The first seed of the first search
    #[arg(long, value_name = "SEED", default_value = "0")]
    start: u64,
    /// Also shrink and explain each bug's first catch, and save the text beside the searches' reports
    #[arg(long)]
    explain: bool,
}

/// The output of `crashlab run --json`.
#[derive(Deserialize)]
struct Run {
    seeds: u64,
    scenarios: Vec<Cost>,
    failures: Vec<Failure>,
}

#[derive(Deserialize)]
struct Cost {
    cpu_seconds: f64,
}

/// The output of `crashlab replay --json`.
#[derive(Deserialize)]
struct Replay {
    failures: Vec<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    id: String,
    invariant: String,
}

/// One search for one bug.
struct Search {
    start: u64,
    seeds: u64,
    cpu_seconds: f64,
    ending: Ending,
}

enum Ending {
    Caught(Failure),
    /// The seed also fails without the patch, so it proves nothing.
    Unrelated(Failure),
    Missed,
}

impl Search {
    /// Why this search misses the target, if it does.
    fn problem(&self) -> Option<String> {
        let Self { start, seeds, cpu_seconds, ending } = self;
        let problem = match ending {
            Ending::Caught(_) if *cpu_seconds <= CPU_SECONDS_MAX => return None,
            Ending::Caught(Failure { id, .. }) => {
                format!("{id} catches it only after {cpu_seconds:.1} CPU-seconds")
            }
            Ending::Unrelated(Failure { id, invariant }) => {
                format!("{id} breaks {invariant}, but it also fails without the patch")
            }
            Ending::Missed => format!("missed in {seeds} seeds and {cpu_seconds:.1} CPU-seconds"),
        };
        Some(format!("from seed {start}, {problem}"))
    }
}

struct Programs {
    patched: PathBuf,
    unpatched: PathBuf,
}

impl Programs {
    fn search(&self, scenario: &str, start: u64, out: &Path) -> Result<Search> {
        let mut command = Command::new(&self.patched);
        command.args(["run", scenario, "--start", &start.to_string()]);
        // `--time` alone would go on after the first failure. It counts real time, of which a busy machine takes more.
        command.args(["--time", &format!("{}s", 2.0 * CPU_SECONDS_MAX), "--fail-fast"]);
        command.args(["--jobs", "1", "--no-shrink", "--json", "--out"]).arg(out);
        let Run { seeds, scenarios, failures } = process::json(&mut command)?;
        let ending = match failures.into_iter().next() {
            Some(failure) if self.passes_unpatched(&failure.id)? => Ending::Caught(failure),
            Some(failure) => Ending::Unrelated(failure),
            None => Ending::Missed,
        };
        let cpu_seconds = scenarios.iter().map(|cost| cost.cpu_seconds).sum();
        Ok(Search { start, seeds, cpu_seconds, ending })
    }

    fn passes_unpatched(&self, id: &str) -> Result<bool> {
        let mut command = Command::new(&self.unpatched);
        Ok(process::json::<Replay>(command.args(["replay", id, "--json"]))?.failures.is_empty())
    }
}

fn row(Patch { name, scenario, .. }: &Patch, searches: &[Search]) -> String {
    let verdicts = BTreeSet::from_iter(searches.iter().map(|search| match &search.ending {
        Ending::Caught(failure) => format!("`{}`", failure.invariant),
        Ending::Unrelated(_) | Ending::Missed => "MISSED".to_owned(),
    }));
    format!(
        "| `{name}` | `{scenario}` | {} | {} | {:.2} |",
        Vec::from_iter(verdicts).join(", "),
        searches.iter().map(|search| search.seeds).max().unwrap_or(0),
        searches.iter().map(|search| search.cpu_seconds).fold(0.0, f64::max),
    )
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut patches = patch::load(&root().join("bugs"), &args.names)?;
    // The deep set has a task of its own, and no limit on its time. The blind set is for explanations.
    patches.retain(|patch| !args.names.is_empty() || !patch.name.contains('/'));
    ensure!(!patches.is_empty(), "bugs/ holds no patch");
    let sources = Sources::of_workspace()?;
    // It is better to learn of a stale patch now than after minutes of building.
    patches.iter().try_for_each(|patch| patch.applied_to(&sources).map(drop))?;

    let copy = WorkspaceCopy::new(root(), "bugs", &sources, "")?;
    eprintln!("building crashlab without a patch");
    let programs = Programs {
        patched: copy.build(Profile::Incremental)?,
        unpatched: copy.work.join("unpatched"),
    };
    std::fs::copy(&programs.patched, &programs.unpatched)
        .context("cannot keep the unpatched program")?;

    println!("| Bug | Scenario | Invariant | Most seeds | Most CPU-seconds |");
    println!("|---|---|---|--:|--:|");
    let starts = (0..args.starts.get())
        .map(|index| args.start.wrapping_add(index.wrapping_mul(START_STRIDE)));
    let mut problems = Vec::new();
    let mut grades = Vec::new();
    for patch in &patches {
        let Patch { name, scenario, report, .. } = patch;
        patch.applied_to(&sources)?.write_to(&copy.tree())?;
        let searches = copy.build(Profile::Incremental).and_then(|_| {
            let out = |start: u64| copy.work.join("out").join(name).join(start.to_string());
            let searches =
                starts.clone().map(|start| programs.search(scenario, start, &out(start)));
            searches.collect::<Result<Vec<_>>>()
        });
        match searches {
            Ok(searches) => {
                println!("{}", row(patch, &searches));
                let caught = searches.iter().find_map(|search| match &search.ending {
                    Ending::Caught(failure) => Some(&failure.id),
                    _ => None,
                });
                if let Some(id) = caught.filter(|_| args.explain) {
                    let out = copy.work.join("out").join(name);
                    grades.push(explain::grade(&programs.patched, id, patch, &out)?);
                }
                let own = searches.iter().filter_map(Search::problem);
                problems.extend(own.map(|problem| format!("{name} ({report}): {problem}")));
            }
            // One patch that does not compile must not cost the results of the others.
            Err(error) => {
                println!("| `{name}` | `{scenario}` | ERROR | | |");
                problems.push(format!("{name}: {error:#}"));
            }
        }
    }
    if !grades.is_empty() {
        println!(
            "\n| Bug | The faulty file's place | Seconds to shrink and explain |\n|---|--:|--:|"
        );
        println!("{}", grades.join("\n"));
    }
    ensure!(
        problems.is_empty(),
        "each search must catch its bug within {CPU_SECONDS_MAX} CPU-seconds:\n{}",
        problems.join("\n")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure() -> Failure {
        Failure { id: "wal:7".to_owned(), invariant: "durable".to_owned() }
    }

    fn search(seeds: u64, cpu_seconds: f64, ending: Ending) -> Search {
        Search { start: 0, seeds, cpu_seconds, ending }
    }

    #[test]
    fn only_a_prompt_catch_of_the_patch_itself_counts() {
        assert_eq!(search(8, 60.0, Ending::Caught(failure())).problem(), None);
        assert!(search(8, 60.1, Ending::Caught(failure())).problem().is_some());
        assert!(search(8, 1.0, Ending::Unrelated(failure())).problem().is_some());
        assert!(search(8, 1.0, Ending::Missed).problem().is_some());
    }

    #[test]
    fn a_row_shows_the_worst_of_the_searches() {
        let patch =
            Patch::parse("lost", "Scenario: wal\nReport: a/b#1\n--- a/f\n+++ b/f\n").unwrap();
        let searches = [search(8, 2.5, Ending::Caught(failure())), search(90, 1.0, Ending::Missed)];
        assert_eq!(row(&patch, &searches), "| `lost` | `wal` | MISSED, `durable` | 90 | 2.50 |");
    }
}
