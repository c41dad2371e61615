//! Prints reports/scoreboard.md: what each planted bug costs the default search, the uniform
//! baseline, and the search without each of its tactics.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process;

/// The baseline is tried with these numbers of faults in 100 operations, and gets its best.
const RATES: [u32; 4] = [10, 30, 60, 100];
/// The baseline may miss a bug however long it runs, so its searches are cut short.
const BASELINE_SEEDS: &str = "1,000";
const TACTICS: [&str; 10] = [
    "swarm",
    "probes",
    "unsynced",
    "bursts",
    "stalls",
    "oracle",
    "cues",
    "focus",
    "compounds",
    "kinds",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A release build of `crashlab`
    program: PathBuf,
    /// How many searches each figure is the median of
    #[arg(long, default_value_t = 9)]
    starts: u32,
}

/// The output of `crashlab score --json`.
#[derive(Deserialize)]
struct Score {
    bugs: Vec<Bug>,
}

#[derive(Deserialize)]
struct Bug {
    name: String,
    caught: bool,
    misses: u32,
    median_seeds: u64,
    median_cpu_seconds: f64,
}

impl Score {
    fn measure(program: &Path, starts: u32, options: &[&str]) -> Result<Self> {
        let mut command = Command::new(program);
        command
            .args(["score", "--no-shrink", "--json", "--starts", &starts.to_string()])
            .args(options);
        process::json(command.stderr(Stdio::inherit()))
    }

    fn bug(&self, name: &str) -> Result<&Bug> {
        self.bugs
            .iter()
            .find(|bug| bug.name == name)
            .with_context(|| format!("{name} was not scored"))
    }

    /// The geometric mean of the named bugs' CPU-seconds.
    fn mean(&self, names: &[&str]) -> Result<f64> {
        let logarithms = names.iter().map(|name| Ok(self.bug(name)?.median_cpu_seconds.ln()));
        Ok((logarithms.sum::<Result<f64>>()? / names.len() as f64).exp())
    }
}

impl Bug {
    fn cells(&self) -> String {
        let missed =
            if self.misses > 0 { format!(", {} missed", self.misses) } else { String::new() };
        format!("{}{missed} | {:.3}", self.median_seeds, self.median_cpu_seconds)
    }
}

/// The uniform search at one rate of faults.
struct Baseline {
    rate: u32,
    score: Score,
    mean: f64,
}

pub(crate) fn run(Args { program, starts }: &Args) -> Result<()> {
    print!("{}", page(*starts, |options| Score::measure(program, *starts, options))?);
    Ok(())
}

/// Makes the page. `measure` runs `crashlab score` with the options that it is given.
fn page(starts: u32, measure: impl Fn(&[&str]) -> Result<Score>) -> Result<String> {
    let seeds = BASELINE_SEEDS.replace(',', "");
    let ours = measure(&[])?;
    let mut names = Vec::from_iter(ours.bugs.iter().map(|bug| &*bug.name));
    let mut baselines = Vec::new();
    for rate in RATES {
        let score =
            measure(&["--search", "uniform", "--rate", &rate.to_string(), "--seeds", &seeds])?;
        baselines.push(Baseline { rate, mean: score.mean(&names)?, score });
    }
    let best =
        baselines.iter().min_by(|a, b| a.mean.total_cmp(&b.mean)).context("no rate was tried")?;
    let cost = |name: &str| best.score.bug(name).map_or(0.0, |bug| bug.median_cpu_seconds);
    names.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
    let hardest = &names[..names.len().min(10)];
    let ours_on_hardest = ours.mean(hardest)?;

    let ratio_for = |name: &&str| Ok(cost(name) / ours.bug(name)?.median_cpu_seconds);
    let mut ratios = names.iter().map(ratio_for).collect::<Result<Vec<f64>>>()?;
    ratios.sort_by(f64::total_cmp);
    let [worst, median, most] = [ratios.first(), ratios.get(ratios.len() / 2), ratios.last()]
        .map(|ratio| ratio.copied().unwrap_or(f64::NAN));

    let mut page = format!(
        "# Scoreboard

`cargo xtask scoreboard target/release/crashlab --starts {starts} > reports/scoreboard.md` makes this page.
[The score](../CONTRIBUTING.md#the-score) explains the terms. Each figure is the median of {starts} searches, so
differences below about a third are noise.

- {caught} of {all} bugs are caught from every start.
- The medians add up to {total:.1} CPU-seconds.
- Over all the bugs, the baseline needs {overall:.1} times the CPU time of the default search (geometric mean).
  The median bug gives {median:.1}, our worst {worst:.2}, and our best {most:.1}.
- On the baseline's ten hardest bugs it needs {ratio:.1} times as much. Choosing those favours us.
- A search that misses is stopped after {BASELINE_SEEDS} seeds and counts with the time that it spent, which
  favours the baseline.

## Each bug

The baseline's hardest come first.

| Bug | Seeds | CPU-seconds | Baseline's seeds | Baseline's CPU-seconds |
|---|--:|--:|--:|--:|
",
        caught = ours.bugs.iter().filter(|bug| bug.caught).count(),
        all = ours.bugs.len(),
        total = ours.bugs.iter().map(|bug| bug.median_cpu_seconds).sum::<f64>(),
        overall = best.mean / ours.mean(&names)?,
        ratio = best.score.mean(hardest)? / ours_on_hardest,
    );
    for name in &names {
        writeln!(
            page,
            "| `{name}` | {} | {} |",
            ours.bug(name)?.cells(),
            best.score.bug(name)?.cells()
        )?;
    }

    page += "\n## The baseline's rate\n\n";
    page += "| Faults in 100 operations | CPU-seconds, geometric mean of all bugs |\n|--:|--:|\n";
    for Baseline { rate, mean, .. } in &baselines {
        let note = if *rate == best.rate { " (used above)" } else { "" };
        writeln!(page, "| {rate}{note} | {mean:.4} |")?;
    }

    page += "\n## Each tactic\n\n";
    page += "| Search | CPU time on those ten bugs, against the default |\n|---|--:|\n";
    for tactic in TACTICS {
        let score =
            measure(&["--bug", &hardest.join(","), "--seeds", &seeds, "--without", tactic])?;
        writeln!(page, "| `--without {tactic}` | {:.2} |", score.mean(hardest)? / ours_on_hardest)?;
    }
    Ok(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_uses_the_best_baseline_and_puts_its_hardest_bug_first() {
        let bug = |name: &str, median_cpu_seconds, misses| Bug {
            name: name.to_owned(),
            caught: misses == 0,
            misses,
            median_seeds: 5,
            median_cpu_seconds,
        };
        let page = page(9, |options| {
            let (easy, hard, misses) = match options {
                [] => (1.0, 1.0, 0),
                [_, "uniform", _, "10", "--seeds", "1000"] => (2.0, 8.0, 3),
                ["--bug", "hard,easy", .., "swarm"] => (3.0, 3.0, 0),
                _ => (9.0, 9.0, 0),
            };
            Ok(Score { bugs: vec![bug("easy", easy, 0), bug("hard", hard, misses)] })
        })
        .unwrap();
        for expected in [
            "- 2 of 2 bugs are caught",
            "it needs 4.0 times",
            "| `hard` | 5 | 1.000 | 5, 3 missed | 8.000 |\n| `easy` | 5 | 1.000 | 5 | 2.000 |\n",
            "our worst 2.00, and our best 8.0",
            "| 10 (used above) | 4.0000 |\n| 30 | 9.0000 |\n",
            "| `--without swarm` | 3.00 |\n",
        ] {
            assert!(page.contains(expected), "{expected:?} is not in:\n{page}");
        }
    }
}
