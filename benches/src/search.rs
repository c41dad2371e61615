//! Whole searches, through the command line.

use std::process::Command;

use serde::Deserialize;

use crate::measure::{Result, Row, ensure};

/// With this variable set, the benchmark's program is `crashlab`.
pub const AS_CRASHLAB: &str = "CRASHLAB_BENCH_CHILD";

#[derive(Deserialize)]
struct Run {
    seeds: f64,
    wall_seconds: f64,
    scenarios: [Scenario; 1],
}

#[derive(Deserialize)]
struct Scenario {
    operations: f64,
    cpu_seconds: f64,
}

pub fn rows() -> Vec<Row> {
    let long = |name, scenario, seeds: u32| Row {
        name,
        unit: "operations per CPU-second",
        target: 0.7,
        needs_quiet: false,
        ours: Box::new(move || operations(scenario, seeds / 10, 10)),
        peers: vec![("the usual length", Box::new(move || operations(scenario, seeds, 1)))],
    };
    let jobs = Row {
        name: "jobs",
        unit: "seeds per second",
        target: 1.7,
        needs_quiet: true,
        ours: Box::new(|| seeds_on(2)),
        peers: vec![("one job", Box::new(|| seeds_on(1)))],
    };
    vec![jobs, long("long-wal", "wal", 2_000), long("long-pipeline", "pipeline", 200)]
}

fn seeds_on(jobs: u32) -> Result<f64> {
    let run = search(&format!("wal --seeds 2000 --jobs {jobs}"))?;
    Ok(run.seeds / run.wall_seconds)
}

fn operations(scenario: &str, seeds: u32, length: u32) -> Result<f64> {
    let [run] =
        search(&format!("{scenario} --seeds {seeds} --length {length} --jobs 1"))?.scenarios;
    Ok(run.operations / run.cpu_seconds)
}

fn search(arguments: &str) -> Result<Run> {
    let out = tempfile::tempdir()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.env(AS_CRASHLAB, "1").args(["run", "--json", "--no-shrink", "--out"]).arg(out.path());
    let output = command.args(arguments.split(' ')).output()?;
    ensure(output.status.success(), &format!("`crashlab run {arguments}` passes"))?;
    Ok(serde_json::from_slice(&output.stdout)?)
}
