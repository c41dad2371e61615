//! Records the build that a seed ID is relative to: the commit, or the version outside git.

use std::path::Path;
use std::process::Command;

/// What a run's behaviour depends on, from the workspace's root.
const SOURCES: [&str; 10] = [
    "Cargo.lock",
    "core/src",
    "env/src",
    "scenarios/src",
    "sim/src",
    "sim/cli",
    "sim/disk",
    "sim/harness",
    "sim/process",
    "sim/world",
];

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git")
        .args(["--no-optional-locks", "-C", ".."])
        .args(arguments)
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn commit() -> Option<String> {
    // A packaged copy may be unpacked inside some other repository.
    git(&["ls-files", "--error-unmatch", "scenarios/build.rs"])?;
    let commit = git(&["rev-parse", "--short=10", "HEAD"])?;
    let head_log = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    for path in SOURCES.iter().chain([&head_log.as_str()]).map(|path| Path::new("..").join(path)) {
        if path.exists() {
            println!("cargo::rerun-if-changed={}", path.display());
        }
    }
    let changes = git(&[&["status", "--porcelain", "--"], &SOURCES[..]].concat())?;
    Some(if changes.is_empty() { commit } else { format!("{commit}-dirty") })
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let build = commit().unwrap_or_else(|| env!("CARGO_PKG_VERSION").to_owned());
    println!("cargo::rustc-env=CRASHLAB_BUILD={build}");
}
