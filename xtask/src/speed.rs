//! Compares the working tree with the released commit: the CPU time of a first release build, and
//! that of running the same plans.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::workspace::extract_commit;
use crate::{RELEASED, process, root, write};

/// How many of the released commit's first seeds give the plans.
const PLANS: [(&str, u64); 2] = [("wal", 600), ("pipeline", 150)];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How often each program runs the plans
    #[arg(long, default_value = "7")]
    rounds: std::num::NonZeroUsize,
    /// Use the builds of the last time again, and do not time them
    #[arg(long)]
    warm: bool,
}

fn cpu_seconds_of(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let before = process::children_cpu_seconds()?;
    work()?;
    Ok(process::children_cpu_seconds()? - before)
}

/// Runs `cargo build --release` on a tree. Gives `crashlab`, and the CPU time.
fn build(tree: &Path, target: &Path, warm: bool) -> Result<(PathBuf, f64)> {
    if target.exists() && !warm {
        std::fs::remove_dir_all(target)
            .with_context(|| format!("cannot remove {}", target.display()))?;
    }
    // Inside the released tree, cargo would join the flags of both `.cargo/config.toml` files.
    let mut cargo = Command::new("cargo");
    cargo
        .args(["build", "--release", "--locked", "--quiet", "--manifest-path"])
        .arg(tree.join("Cargo.toml"));
    cargo.arg("--target-dir").arg(target).current_dir(root());
    Ok((target.join("release/crashlab"), cpu_seconds_of(|| process::succeed(&mut cargo))?))
}

/// Saves the plan of each seed as a case, which both programs read.
fn save_plans(released: &Path, scenario: &str, seeds: u64, dir: &Path) -> Result<()> {
    (0..seeds).try_for_each(|seed| {
        let id = format!("{scenario}:{seed}");
        let shown: Value = process::json(Command::new(released).args(["show", &id, "--json"]))?;
        let build = json!({ "commit": RELEASED, "toolchain": "" });
        let case =
            json!({ "format": 1, "id": id, "build": build, "digest": "", "plan": shown["plan"] });
        write(&dir.join(format!("{seed}.json")), case.to_string())
    })
}

fn run_plans(program: &Path, dir: &Path, count: u64) -> Result<f64> {
    cpu_seconds_of(|| {
        let output =
            process::output(Command::new(program).args(["corpus", "check", "--corpus"]).arg(dir))?;
        // It also complains that the planted bugs have no cases here.
        let text = String::from_utf8_lossy(&output.stdout);
        let passed = text.lines().filter(|line| line.starts_with("ok ")).count();
        ensure!(
            passed as u64 == count,
            "{} passes only {passed} plans:\n{text}",
            program.display()
        );
        Ok(())
    })
}

pub(crate) fn run(Args { rounds, warm }: &Args) -> Result<()> {
    let work = root().join("target/speed");
    let tree = work.join("released");
    if !warm {
        extract_commit(RELEASED, &tree, &["."])?;
    }
    let (released, then) = build(&tree, &work.join("target-released"), *warm)?;
    let (current, now) = build(root(), &work.join("target"), *warm)?;
    if !warm {
        println!(
            "a first build takes {now:.0} CPU-seconds, and {then:.0} at {RELEASED}: {:.2} times as long",
            now / then
        );
    }
    for (scenario, count) in PLANS {
        let dir = &work.join("plans").join(scenario);
        save_plans(&released, scenario, count, dir)?;
        let round = |_| Ok(run_plans(&released, dir, count)? / run_plans(&current, dir, count)?);
        let mut ratios = (0..rounds.get()).map(round).collect::<Result<Vec<_>>>()?;
        ratios.sort_by(f64::total_cmp);
        let [least, median, most] = [0, ratios.len() / 2, ratios.len() - 1].map(|at| ratios[at]);
        println!(
            "{count} {scenario} plans run {median:.2} times as fast as at {RELEASED} ({least:.2} to {most:.2})"
        );
    }
    Ok(())
}
