//! The repository's own slow checks and measurements, run as `cargo xtask TASK`.
//!
//! The tasks run the built programs as a user would, and link to none of the crashlab crates.

mod bugs;
mod coverage;
mod million;
mod mutants;
mod process;
mod scoreboard;
mod search;
mod tutorial;
mod workspace;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// The repository's own slow checks and measurements
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Plant each patch of bugs/ in a copy of the workspace, and check that the search catches it
    Bugs(bugs::Args),
    /// Measure which lines of core/src the search runs (needs Debian's `llvm-22`)
    Coverage(coverage::Args),
    /// Choose the deep bugs, or compare the searches on them (needs `cargo install cargo-mutants`)
    #[command(subcommand)]
    Deep(mutants::deep::Action),
    /// Pass a million rows through `crashlab-cdc local`, and fail if its memory grows with them
    Million(million::Args),
    /// Run the scenarios against a seeded sample of mutants (needs `cargo install cargo-mutants`)
    Mutants(mutants::Args),
    /// Print reports/scoreboard.md
    Scoreboard(scoreboard::Args),
    /// Measure the search against its targets, and print the figures of docs/figures.md
    Search(search::Args),
    /// Follow docs/tutorial.md in an empty folder, with no compiler flags
    Tutorial(tutorial::Args),
}

/// The root of the repository.
fn root() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().unwrap_or(package)
}

/// Reads a text file, and names it in the error.
fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Writes a file and makes its folder. A file that already holds `content` is left alone, so that
/// cargo does not rebuild it.
fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    if std::fs::read(path).is_ok_and(|present| present == content.as_ref()) {
        return Ok(());
    }
    path.parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::fs::write(path, content))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Bugs(args) => bugs::run(&args),
        Task::Coverage(args) => coverage::run(&args),
        Task::Deep(action) => mutants::deep::run(&action),
        Task::Million(args) => million::run(&args),
        Task::Mutants(args) => mutants::run(&args),
        Task::Scoreboard(args) => scoreboard::run(&args),
        Task::Search(args) => search::run(&args),
        Task::Tutorial(args) => tutorial::run(&args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
