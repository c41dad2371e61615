//! Measures the search against its targets, and prints the figures of docs/figures.md.
//!
//! A missed target is printed and the measurements go on, so that one run shows every miss.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::PossibleValuesParser;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::process;

struct Target {
    scenario: &'static str,
    /// This many seeds must pass with no bug planted.
    passing_seeds: u64,
    /// Each planted bug must be caught within this many seeds.
    catching_seeds: u64,
    /// Each catch must shrink to at most this many steps.
    steps_max: u64,
}

#[rustfmt::skip]
const TARGETS: [Target; 8] = [
    Target { scenario: "local", passing_seeds: 10_000, catching_seeds: 10_000, steps_max: 20 },
    Target { scenario: "pipeline", passing_seeds: 20_000, catching_seeds: 10_000, steps_max: 20 },
    Target { scenario: "binlog", passing_seeds: 50_000, catching_seeds: 10_000, steps_max: 20 },
    Target { scenario: "scheduler", passing_seeds: 50_000, catching_seeds: 10_000, steps_max: 20 },
    Target { scenario: "sink", passing_seeds: 50_000, catching_seeds: 5_000, steps_max: 15 },
    Target { scenario: "redo", passing_seeds: 50_000, catching_seeds: 5_000, steps_max: 15 },
    Target { scenario: "wal-shared", passing_seeds: 50_000, catching_seeds: 10_000, steps_max: 20 },
    Target { scenario: "wal", passing_seeds: 100_000, catching_seeds: 5_000, steps_max: 15 },
];
/// Each bug is searched for from seed 0, and from this many random seeds.
const RANDOM_STARTS: usize = 2;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A release build of `crashlab`
    release: PathBuf,
    /// A debug build of `crashlab`
    debug: PathBuf,
    /// The scenarios to measure [default: all]
    #[arg(value_parser = PossibleValuesParser::new(TARGETS.map(|target| target.scenario)))]
    scenarios: Vec<String>,
}

/// The output of `crashlab run --json`.
#[derive(Deserialize)]
struct Run {
    seeds: u64,
    failed: u64,
    excused: u64,
    operations: u64,
    simulated_seconds: f64,
    digest: String,
    faults: BTreeMap<String, u64>,
    probes: BTreeMap<String, u64>,
    scenarios: Vec<Cost>,
    failures: Vec<Failure>,
}

#[derive(Deserialize)]
struct Cost {
    cpu_seconds: f64,
}

/// The output of `crashlab replay --json` and `crashlab shrink --json`.
#[derive(Deserialize)]
struct Replay {
    failures: Vec<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    id: String,
    message: String,
    steps: u64,
}

/// The output of `crashlab list --json`.
#[derive(Deserialize)]
struct List {
    bugs: Vec<Bug>,
}

#[derive(Deserialize)]
struct Bug {
    name: String,
    scenario: String,
}

/// The output of `crashlab score --json`.
#[derive(Deserialize)]
struct Score {
    start: serde_json::Value,
    cpu_seconds: f64,
    bugs: Vec<Scored>,
}

#[derive(Deserialize)]
struct Scored {
    caught: bool,
    explanation: Option<Explanation>,
}

#[derive(Deserialize)]
struct Explanation {
    cause: String,
    suspects: serde_json::Value,
    located: Option<bool>,
}

fn command(program: &Path, words: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(words).arg("--json").stdout(Stdio::piped()).stderr(Stdio::inherit());
    command
}

/// The memory of a process and its workers. One that has just exited counts as 0.
fn resident_mb(pid: u32) -> f64 {
    let own = process::kilobytes(pid, "VmRSS").unwrap_or(0) as f64 / 1024.0;
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String = threads
        .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok())
        .collect();
    own + children
        .split_whitespace()
        .filter_map(|child| child.parse().ok())
        .map(resident_mb)
        .sum::<f64>()
}

/// Runs a command, and samples its memory in MB five times a second.
fn run_sampling_memory(mut command: Command) -> Result<(Run, Vec<f64>)> {
    let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
    let (pid, mut samples) = (child.id(), Vec::new());
    let (sender, ended) = mpsc::channel();
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    loop {
        match ended.recv_timeout(Duration::from_millis(200)) {
            Err(RecvTimeoutError::Timeout) => samples.push(resident_mb(pid)),
            output => return Ok((process::parse(&command, &output??)?, samples)),
        }
    }
}

fn median(values: &mut [u64]) -> Option<f64> {
    values.sort_unstable();
    let lower = values.get(values.len().checked_sub(1)? / 2)?;
    Some((lower + values[values.len() / 2]) as f64 / 2.0)
}

struct Measurement<'a> {
    args: &'a Args,
    /// A scratch folder for the reports.
    out: &'a str,
    misses: usize,
}

impl Measurement<'_> {
    fn require(&mut self, holds: bool, target: &str) {
        if !holds {
            self.misses += 1;
            println!("MISSED: {target}");
        }
    }

    fn crashlab<T: DeserializeOwned>(&self, words: &[&str]) -> Result<T> {
        process::json(&mut command(&self.args.release, words))
    }

    /// With no bug planted, a long run passes, covers everything and stays in flat memory.
    fn long_run(&mut self, &Target { scenario, passing_seeds, .. }: &Target) -> Result<()> {
        let words = ["run", scenario, "--seeds", &passing_seeds.to_string(), "--out", self.out];
        // Explaining a failure takes memory, which would look like a leak.
        let words = [&words[..], &["--keep-going", "--no-shrink"]].concat();
        let (run, memory) = run_sampling_memory(command(&self.args.release, &words))?;
        // A few seeds are far larger than the rest, so a leak shows in the least memory, not the most.
        // The first samples and the last are taken while the workers start and stop.
        let tenths = Vec::from_iter(memory.chunks(memory.len() / 10 + 1));
        let [_, early, .., late, _] = tenths[..] else {
            bail!("the run ended before its memory was read")
        };
        let least = |samples: &[f64]| samples.iter().copied().fold(f64::MAX, f64::min);
        let (early, late) = (least(early), least(late));
        let peak = memory.iter().copied().fold(0.0, f64::max);
        let seeds = run.seeds as f64;
        println!(
            "{scenario}: {} seeds, {} failed, {:.1}% excused, {:.0} seeds/CPU-second, {:.0} operations \
             and {:.1} simulated seconds a seed, at least {early:.0} MB early and {late:.0} MB late, \
             and at most {peak:.0} MB",
            run.seeds,
            run.failed,
            100.0 * run.excused as f64 / seeds,
            seeds / run.scenarios.first().context("the run lists no scenario")?.cpu_seconds,
            run.operations as f64 / seeds,
            run.simulated_seconds / seeds,
        );
        let failed = Vec::from_iter(run.failures.iter().map(|failure| &failure.id));
        self.require(failed.is_empty(), &format!("{scenario} passes: {failed:?}"));
        let counts = run.faults.iter().chain(&run.probes);
        let unseen = Vec::from_iter(counts.filter(|(_, count)| **count == 0).map(|(name, _)| name));
        self.require(
            unseen.is_empty(),
            &format!("{scenario} fires every fault and reaches every probe: {unseen:?}"),
        );
        self.require(
            run.excused * 10 < run.seeds,
            &format!("{scenario} excuses under 10% of its seeds"),
        );
        if scenario == "pipeline" {
            let probe = "checkpoint-passed-a-row-under-faults";
            let share =
                *run.probes.get(probe).with_context(|| format!("no probe is named {probe}"))?
                    as f64
                    / seeds;
            println!(
                "pipeline: the checkpoint passed a row under faults in {:.1}% of seeds",
                100.0 * share
            );
            self.require(share >= 0.9, "90% of pipeline seeds do real work under faults");
        }
        self.require(late - early < 20.0, &format!("{scenario} runs in flat memory"));
        Ok(())
    }

    /// The results depend on neither the number of workers nor the build profile.
    fn one_digest(&mut self, scenario: &str) -> Result<()> {
        let Args { release, debug, .. } = self.args;
        let mut results = BTreeSet::new();
        for (program, options) in [
            (release, &["--jobs", "1"][..]),
            (release, &["--jobs", "2"]),
            (release, &["--jobs", "2", "--check-determinism"]),
            (debug, &["--jobs", "2"]),
        ] {
            let run: Run = process::json(
                command(program, &["run", scenario, "--seeds", "300"]).args(options),
            )?;
            results.insert((run.digest, run.failed));
        }
        self.require(results.len() == 1, &format!("{scenario} has one digest"));
        Ok(())
    }

    /// A bug is caught from each start, replays and shrinks. Returns each shrunk case's steps.
    fn catch(&mut self, bug: &str, target: &Target) -> Result<Vec<u64>> {
        let &Target { scenario, catching_seeds, steps_max, .. } = target;
        let mut starts = vec![0];
        for _ in 0..RANDOM_STARTS {
            starts
                .push(getrandom::u64().map_err(|error| anyhow!("no random start: {error}"))? >> 1);
        }
        let (mut steps, mut seeds_most, mut slowest) = (Vec::new(), 0, Duration::ZERO);
        for start in starts {
            let range = ["--start", &start.to_string(), "--seeds", &catching_seeds.to_string()];
            let words = ["run", scenario, "--bug", bug, "--no-shrink", "--out", self.out];
            let run: Run = self.crashlab(&[&words[..], &range].concat())?;
            self.require(
                !run.failures.is_empty(),
                &format!("{bug} is caught within {catching_seeds} seeds from {start}"),
            );
            for Failure { id, message, .. } in &run.failures {
                let again: Replay = self.crashlab(&["replay", id])?;
                self.require(
                    again.failures.iter().map(|failure| &failure.message).eq([message]),
                    &format!("{id} replays"),
                );
                let began = Instant::now();
                let shrunk: Replay = self.crashlab(&["shrink", id, "--out", self.out])?;
                let shrunk = shrunk
                    .failures
                    .first()
                    .with_context(|| format!("{id} passes when shrunk"))?
                    .steps;
                self.require(
                    shrunk <= steps_max,
                    &format!("{id} shrinks to {steps_max} steps, not {shrunk}"),
                );
                steps.push(shrunk);
                seeds_most = seeds_most.max(run.seeds);
                slowest = slowest.max(began.elapsed());
            }
        }
        if let Some(longest) = steps.iter().max() {
            let seconds = slowest.as_secs_f64();
            println!(
                "{bug}: caught within {seeds_most} seeds, shrunk to at most {longest} steps in {seconds:.1} s"
            );
        }
        Ok(steps)
    }

    /// `all_bugs` counts the planted bugs of every scenario, chosen or not.
    fn score(&mut self, all_bugs: usize) -> Result<()> {
        let mut words = vec!["score", "--start", "random"];
        words.extend(self.args.scenarios.iter().map(String::as_str));
        let Score { start, cpu_seconds, bugs } = self.crashlab(&words)?;
        let start = start.as_str().map_or_else(|| start.to_string(), str::to_owned);
        println!("score from {start}: the medians add up to {cpu_seconds:.1} CPU-seconds");
        let all_caught = bugs.iter().all(|bug| bug.caught);
        self.require(
            all_caught && cpu_seconds < 120.0,
            "score catches every bug in 120 CPU-seconds",
        );
        let explanations = || bugs.iter().filter_map(|bug| bug.explanation.as_ref());
        let located = explanations().filter(|found| found.located == Some(true)).count();
        println!("the suspects lead to the faulty file for {located} of {}", bugs.len());
        // The target is for all the bugs together. One scenario has too few for a share to mean anything.
        if bugs.len() == all_bugs {
            self.require(10 * located >= 7 * bugs.len(), "the suspects locate 70% of the bugs");
        }
        let texts = explanations().map(|found| format!("{} {}", found.cause, found.suspects));
        let distinct = std::collections::BTreeSet::from_iter(texts).len();
        self.require(distinct == bugs.len(), "no two bugs get the same explanation");
        Ok(())
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let out = scratch.path().to_str().context("the temporary folder's name is not UTF-8")?;
    let mut measurement = Measurement { args, out, misses: 0 };
    let List { bugs } = measurement.crashlab(&["list"])?;
    let is_chosen = |target: &&Target| {
        args.scenarios.is_empty() || args.scenarios.iter().any(|name| name == target.scenario)
    };
    let mut steps = Vec::new();
    for target in TARGETS.iter().filter(is_chosen) {
        measurement.long_run(target)?;
        measurement.one_digest(target.scenario)?;
        for bug in bugs.iter().filter(|bug| bug.scenario == target.scenario) {
            steps.extend(measurement.catch(&bug.name, target)?);
        }
    }
    // A scenario may have no planted bug, and then there is nothing to score.
    let mut chosen = TARGETS.iter().filter(is_chosen);
    if chosen.any(|target| bugs.iter().any(|bug| bug.scenario == target.scenario)) {
        measurement.score(bugs.len())?;
        let median = median(&mut steps).context("no bug was caught")?;
        println!("median shrunk case: {median:.0} steps");
        measurement.require(median <= 6.0, "the median shrunk case has at most 6 steps");
    }
    ensure!(measurement.misses == 0, "targets missed: {}", measurement.misses);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_is_between_the_middle_two() {
        assert_eq!(median(&mut [9, 1, 2]), Some(2.0));
        assert_eq!(median(&mut [7, 1, 9, 6]), Some(6.5));
        assert_eq!(median(&mut []), None);
    }
}
