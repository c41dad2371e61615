//! The deep bugs: the patches and mutants that the baseline search needs a thousand seeds to catch.
//!
//! `screen` finds them, [`set`] reads the list that was made so, `compare` measures what each costs
//! each search, and [`table`] prints that.

mod set;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::set::Half;
use self::table::Cost;
use super::equivalents;
use super::sample::{self, Mutant, Patched};
use super::tree::{Build, Tree};
use super::trial::{main_scenario, on_all_cores};
use crate::bugs::patch;
use crate::workspace::{Profile, Sources};
use crate::{process, root};

/// A bug is deep if the baseline needs this many seeds for it.
const DEEP_SEEDS: u64 = 1_000;
const BASELINE: &str = "--search uniform";
/// A thousand seeds of these take most of a minute, which is too long for each of hundreds of mutants.
const SLOW_SCENARIOS: [&str; 2] = ["pipeline", "local"];
/// No search gets from one start to the next.
const START_STRIDE: u64 = 1_000_000_000;

#[derive(clap::Subcommand)]
pub(crate) enum Action {
    /// Print the patches, and those of a sample of mutants, that the baseline misses in its first
    /// 1,000 seeds and that some search catches
    Screen {
        /// The seed that shuffles the list of mutants
        seed: u32,
        /// How many mutants to look at, of which about two thirds compile
        count: usize,
        /// How long the baseline and the default search each get for a mutant that was missed
        #[arg(long, default_value_t = 8.0)]
        seconds: f64,
    },
    /// Print what each bug in one half of bugs/deep.txt costs each search
    Compare {
        half: Half,
        /// The options of each search, such as '--search uniform'. The others are compared with the first
        #[arg(last = true, required = true)]
        searches: Vec<String>,
        /// A search starts afresh until it has caught the bug this often
        #[arg(long, default_value_t = 5)]
        catches: u64,
        /// The CPU time after which a search gives up on one bug
        #[arg(long, default_value_t = 60.0)]
        seconds: f64,
        /// The first seed. The screening used lower ones
        #[arg(long, default_value_t = 100 * START_STRIDE)]
        start: u64,
    },
}

/// The output of `crashlab run --json`, and in part that of `replay`.
#[derive(Deserialize)]
struct Run {
    #[serde(default)]
    scenarios: Vec<Spent>,
    failures: Vec<Failure>,
}

#[derive(Deserialize)]
struct Spent {
    seeds: u64,
    cpu_seconds: f64,
}

#[derive(Deserialize)]
struct Failure {
    id: String,
    case: Option<PathBuf>,
}

/// One bug of a build, and the scenario that is searched for it.
struct Hunt<'a> {
    build: &'a Build<'a>,
    mutant: &'a Mutant,
    scenario: &'a str,
    /// Takes the failures that are not this bug's. They are reported last, so that they cost no results.
    unplanted: &'a Sender<String>,
}

impl Hunt<'_> {
    /// Searches from `start` until the first catch, or for this long.
    fn once(&self, options: &str, start: u64, seconds: f64) -> Result<Cost> {
        let mut command = self.build.crashlab(Some(self.mutant));
        command.args(["run", self.scenario, "--start", &start.to_string(), "--fail-fast"]);
        command.args(["--time", &format!("{}ms", (seconds * 1e3).ceil())]);
        command.args(options.split_whitespace()).args(["--jobs", "1", "--no-shrink", "--json"]);
        let run: Run = process::json(command.arg("--out").arg(self.build.out(Some(self.mutant))))?;
        let Spent { seeds, cpu_seconds } = *run.scenarios.first().context("no scenario ran")?;
        let mut catches = run.failures.len().min(1) as u64;
        if let Some(Failure { id, case: Some(case) }) = run.failures.first() {
            let mut replay = self.build.crashlab(None);
            let control: Run = process::json(replay.args(["replay", "--json"]).arg(case))?;
            if !control.failures.is_empty() {
                catches = 0;
                _ = self
                    .unplanted
                    .send(format!("{id} fails without any mutant: see {}", case.display()));
            }
        }
        Ok(Cost { seeds, cpu_seconds, catches })
    }

    fn repeatedly(&self, options: &str, start: u64, catches: u64, seconds: f64) -> Result<Cost> {
        let (mut cost, mut start) = (Cost::default(), start);
        while cost.catches < catches && cost.cpu_seconds < seconds {
            cost += self.once(options, start, seconds - cost.cpu_seconds)?;
            start = start.wrapping_add(START_STRIDE);
        }
        Ok(cost)
    }

    /// Says whether it is deep, and gives the cost of the baseline's first seeds. After those, both
    /// searches get the same time, so that the choice favours neither.
    fn screen(&self, seconds: f64) -> Result<(bool, Cost)> {
        let first = self.once(&format!("{BASELINE} --seeds {DEEP_SEEDS}"), 0, 10.0 * seconds)?;
        let catches =
            |options| anyhow::Ok(self.repeatedly(options, START_STRIDE, 1, seconds)?.catches > 0);
        Ok((first.catches == 0 && (catches("")? || catches(BASELINE)?), first))
    }
}

/// The patches that change one file of the core, each with its scenario.
fn patches() -> Result<(Vec<Patched>, BTreeMap<String, String>)> {
    let (sources, mut patched, mut scenarios) =
        (Sources::of_workspace()?, Vec::new(), BTreeMap::new());
    for patch in patch::load(&root().join("bugs"), &[])? {
        let after = patch.applied_to(&sources)?.0.into_iter();
        let changed =
            Vec::from_iter(after.filter(|(file, text)| sources.0.get(file) != Some(text)));
        if let Ok([(file, text)]) = <[_; 1]>::try_from(changed) {
            let (key, file) = (format!("bugs/{}.patch", patch.name), file.display().to_string());
            scenarios.insert(key.clone(), patch.scenario);
            patched.push(Patched { key, file, text: String::from_utf8(text)? });
        }
    }
    Ok((patched, scenarios))
}

pub(crate) fn run(action: &Action) -> Result<()> {
    let (sender, unplanted) = mpsc::channel();
    perform(action, &sender)?;
    let unplanted = Vec::from_iter(unplanted.try_iter());
    ensure!(unplanted.is_empty(), "{}", unplanted.join("\n"));
    Ok(())
}

fn perform(action: &Action, unplanted: &Sender<String>) -> Result<()> {
    let (mut tree, (mut patched, scenarios)) = (Tree::copy_workspace()?, patches()?);
    let scenario_of = |mutant: &Mutant| {
        scenarios.get(&mutant.key).map_or_else(|| main_scenario(&mutant.file), String::as_str)
    };
    match action {
        Action::Screen { seed, count, seconds } => {
            let equivalents = equivalents::load()?;
            let wanted = |key: &str| {
                let file = key.split(':').next().unwrap_or(key);
                !equivalents.contains_key(key) && !SLOW_SCENARIOS.contains(&main_scenario(file))
            };
            let mut mutants = sample::switched(&mut tree, (*seed, *count), wanted, &patched)?;
            mutants.retain(|mutant| !SLOW_SCENARIOS.contains(&scenario_of(mutant)));
            let build = &tree.build(&Vec::from_iter(&mutants), None, Profile::Release)?;
            let screen = |mutant: &Mutant| {
                let hunt = Hunt { build, mutant, scenario: scenario_of(mutant), unplanted };
                Ok((mutant.clone(), hunt.screen(*seconds)?))
            };
            on_all_cores(&mutants, screen, |(Mutant { key, number, .. }, (is_deep, first))| {
                eprintln!("MUTANT={number}, {key}: {first:?}");
                is_deep.then(|| println!("{key}"));
                Ok(())
            })
        }
        Action::Compare { half, searches, catches, seconds, start } => {
            let set = set::load()?;
            // Both halves are built, so that one build serves both.
            patched.retain(|patch| set.contains_key(&patch.key));
            let wanted = |key: &str| set.contains_key(key);
            let mut mutants = sample::switched(&mut tree, (0, set.len()), wanted, &patched)?;
            for key in set.keys() {
                ensure!(
                    mutants.iter().any(|mutant| mutant.key == *key),
                    "`{key}` no longer exists or compiles"
                );
            }
            let build = &tree.build(&Vec::from_iter(&mutants), None, Profile::Release)?;
            mutants.retain(|mutant| set[&mutant.key] == *half);
            let measure = |mutant: &Mutant| {
                let hunt = Hunt { build, mutant, scenario: scenario_of(mutant), unplanted };
                let costs =
                    searches.iter().map(|how| hunt.repeatedly(how, *start, *catches, *seconds));
                Ok((mutant.key.clone(), costs.collect::<Result<Vec<_>>>()?))
            };
            let mut rows = BTreeMap::new();
            on_all_cores(&mutants, measure, |(key, costs)| {
                eprintln!("{key}: {costs:?}");
                rows.insert(key, costs);
                Ok(())
            })?;
            print!("{}", table::page(searches, &rows));
            Ok(())
        }
    }
}
