//! Measures which lines of `core/src` the search runs, with no unit test and no planted bug.

mod async_trait;
mod lines;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::lines::{Lines, Tally};
use crate::workspace::{Profile, Sources, WorkspaceCopy, files_under};
use crate::{process, read, root};

const COVERED_PERCENT_MIN: usize = 90;
const CORE: &str = "core/src";
/// Their version is that of the LLVM in `rust-version`.
const PROFDATA: &str = "llvm-profdata-22";
const COV: &str = "llvm-cov-22";
/// Each process gets a file, which `%c` keeps up to date while it runs.
const PROFILE_NAME: &str = "%p%c.profraw";

/// Instruments the core, and the package in which its few generic functions are instantiated.
///
/// Workers are killed and never exit, so the counters must be relocated into a mapped file. The
/// records of functions that nobody instantiates lie in one codegen unit of the core, which the
/// linker is sure to keep only if there is no other.
const INSTRUMENT: &str = r#"flags="-C instrument-coverage -C llvm-args=-runtime-counter-relocation"
case "$CARGO_CRATE_NAME" in
  crashlab_core) set -- "$@" $flags -C codegen-units=1 ;;
  crashlab) set -- "$@" $flags ;;
esac"#;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How long to search each scenario
    #[arg(long, default_value = "20s")]
    time: String,
}

/// The output of `crashlab list --json`.
#[derive(Deserialize)]
struct List {
    scenarios: Vec<Scenario>,
}

#[derive(Deserialize)]
struct Scenario {
    name: String,
}

/// The output of `crashlab run --json`.
#[derive(Deserialize)]
struct Run {
    seeds: u64,
    failed: u64,
    failures: Vec<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    id: String,
}

/// Searches every scenario, leaves the raw profiles in `profiles`, and returns failing seed IDs.
fn search(program: &Path, time: &str, profiles: &Path, out: &Path) -> Result<Vec<String>> {
    let crashlab = |words: &[&str]| {
        let mut command = Command::new(program);
        command.args(words).env("LLVM_PROFILE_FILE", profiles.join(PROFILE_NAME));
        command
    };
    let List { scenarios } = process::json(&mut crashlab(&["list", "--json"]))?;
    let mut failing = Vec::new();
    for Scenario { name } in scenarios {
        let mut command = crashlab(&["run", &name, "--time", time, "--no-shrink", "--json"]);
        let Run { seeds, failed, failures } =
            process::json(command.arg("--out").arg(out.join(&name)))?;
        eprintln!("{name}: {seeds} seeds, {failed} failed");
        failing.extend(failures.into_iter().map(|failure| failure.id));
    }
    Ok(failing)
}

/// Merges the raw profiles, and returns them in the lcov format.
fn export(program: &Path, profiles: &Path, merged: &Path) -> Result<String> {
    let raw = files_under(profiles)?.into_iter().map(|file| profiles.join(file));
    process::stdout(
        Command::new(PROFDATA).args(["merge", "--sparse", "-o"]).arg(merged).args(raw),
    )?;
    let mut command = Command::new(COV);
    command.args(["export", "--format=lcov", "--skip-functions", "--instr-profile"]);
    Ok(String::from_utf8(process::stdout(command.arg(merged).arg(program))?)?)
}

/// The lines of each file under `core`, by its path from there, without those of tests.
fn core_lines(lcov: &str, core: &Path) -> Result<BTreeMap<String, Lines>> {
    let mut files = BTreeMap::new();
    for (path, mut lines) in lines::parse_lcov(lcov)? {
        if let Ok(file) = Path::new(path).strip_prefix(core)
            && !file.ends_with("tests.rs")
        {
            lines.remove_tests(&read(path.as_ref())?);
            files.insert(file.display().to_string(), lines);
        }
    }
    Ok(files)
}

fn print(files: &BTreeMap<String, Lines>, total: Tally) {
    let mut folders = BTreeMap::<&str, Tally>::new();
    for (file, lines) in files {
        let folder = file.split_once('/').map_or("(top level)", |(folder, _)| folder);
        folders.entry(folder).or_default().add(lines);
    }
    println!("| Folder | Lines run | Lines | Share |\n|---|--:|--:|--:|");
    for (folder, tally) in [(CORE, total)].into_iter().chain(folders) {
        println!("| {folder} | {} | {} | {:.1}% |", tally.run, tally.all, tally.percent());
    }
    println!("\nNever run:");
    for (file, lines) in files {
        let ranges = lines.never_run();
        if !ranges.is_empty() {
            println!("{CORE}/{file}: {ranges}");
        }
    }
}

pub(crate) fn run(Args { time }: &Args) -> Result<()> {
    for tool in [PROFDATA, COV] {
        process::output(Command::new(tool).arg("--version"))
            .with_context(|| format!("{tool} is missing; on Debian, `apt-get install llvm-22`"))?;
    }
    let mut sources = Sources::of_workspace()?;
    for (file, content) in &mut sources.0 {
        if file.starts_with(CORE) && file.extension().is_some_and(|extension| extension == "rs") {
            *content = async_trait::expose_bodies(str::from_utf8(content)?).into_bytes();
        }
    }
    let copy = WorkspaceCopy::new(root(), "coverage", &sources, INSTRUMENT)?;
    eprintln!("building crashlab with coverage counters");
    let program = copy.build(Profile::Incremental)?;
    let profiles = tempfile::tempdir_in(&copy.work)?;
    let failing = search(&program, time, profiles.path(), &copy.work.join("out"))?;
    let lcov = export(&program, profiles.path(), &copy.work.join("merged.profdata"))?;

    let files = core_lines(&lcov, &copy.tree().join(CORE).canonicalize()?)?;
    let mut total = Tally::default();
    files.values().for_each(|lines| total.add(lines));
    ensure!(total.run > 0, "the profiles show no line of {CORE} as run");
    print(&files, total);
    ensure!(failing.is_empty(), "the search failed: {}", failing.join(", "));
    ensure!(
        100 * total.run >= COVERED_PERCENT_MIN * total.all,
        "the target for lines is {COVERED_PERCENT_MIN}%"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As in the real workspace, the dependencies keep their number of codegen units when a copy changes its own.
    const ROOT_MANIFEST: &str = "\
workspace = { resolver = '3', members = ['core', 'scenarios'] }
profile.release.package.'*'.codegen-units = 1
";
    const CORE_SOURCE: &str = "\
pub fn used<T>(_: T) {
    plain();
}
pub async fn unused<T>(_: T) {
    dependency::call();
}
#[inline(never)]
fn plain() {
    dependency::call();
}
";
    /// Like a worker, it is killed and never exits.
    const MAIN_SOURCE: &str = r#"fn main() {
    crashlab_core::used(1);
    _ = std::process::Command::new("sh").args(["-c", "kill -9 $PPID"]).status();
}"#;

    /// A workspace of the same shape as the real one, with a dependency beside it.
    fn write_toy(dir: &Path) -> Result<()> {
        let manifest = |name: &str, dependency: &str| {
            format!("[package]\nname = '{name}'\nedition = '2024'\n[dependencies]\n{dependency}")
        };
        let dependency = format!("dependency.path = '{}/dependency'", dir.display());
        let files = [
            ("dependency/Cargo.toml", &*manifest("dependency", "")),
            ("dependency/src/lib.rs", "pub fn call() {}"),
            ("toy/Cargo.toml", ROOT_MANIFEST),
            ("toy/.cargo/config.toml", "target.'cfg(all())'.rustflags = ['--cfg', 'toy']"),
            ("toy/core/Cargo.toml", &manifest("crashlab-core", &dependency)),
            ("toy/core/src/lib.rs", "pub mod wal; pub use wal::used;"),
            ("toy/core/src/wal.rs", CORE_SOURCE),
            ("toy/scenarios/Cargo.toml", &manifest("crashlab", "crashlab-core.path = '../core'")),
            ("toy/scenarios/src/main.rs", MAIN_SOURCE),
        ];
        files.iter().try_for_each(|(file, text)| crate::write(&dir.join(file), text))
    }

    #[test]
    #[ignore = "it compiles a toy workspace, and needs llvm-22"]
    fn a_killed_copy_is_measured_and_shares_only_its_dependencies() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = scratch.path().canonicalize().unwrap();
        write_toy(&dir).unwrap();
        let (toy, profiles) = (dir.join("toy"), dir.join("profiles"));
        let sources = Sources::of_folder(&toy).unwrap();
        let copy = WorkspaceCopy::new(&toy, "coverage", &sources, INSTRUMENT).unwrap();
        let program = copy.build(Profile::Incremental).unwrap();

        let mut command = Command::new(&program);
        process::output(command.env("LLVM_PROFILE_FILE", profiles.join(PROFILE_NAME))).unwrap();
        let lcov = export(&program, &profiles, &dir.join("merged")).unwrap();
        let files = core_lines(&lcov, &copy.tree().join(CORE)).unwrap();
        assert_eq!(files["wal.rs"].never_run(), "4-6");

        let mut cargo = Command::new("cargo");
        cargo.args(["build", "--release", "--verbose", "--color=never"]).current_dir(&toy);
        let log = process::output(cargo.env("CARGO_PROFILE_RELEASE_INCREMENTAL", "true")).unwrap();
        let log = String::from_utf8(log.stderr).unwrap();
        assert!(
            log.contains("Fresh dependency") && log.contains("Compiling crashlab-core"),
            "{log}"
        );
        assert!(!log.contains("Dirty"), "{log}");
    }
}
