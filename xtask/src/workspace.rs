//! Keeps a copy of the workspace that a task may change, and builds `crashlab` from it.
//!
//! The copy shares the workspace's compiled dependencies, and nothing else. Its own crates are
//! compiled through a wrapper, whose path cargo hashes into their file names, and its program goes
//! to a target folder of its own. So a planted bug never reaches the workspace's `crashlab`.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{process, root, write};

/// The content of each source file, by its path from the workspace's root.
pub(crate) struct Sources(pub(crate) BTreeMap<PathBuf, Vec<u8>>);

impl Sources {
    /// Reads every file of the workspace that git does not ignore.
    pub(crate) fn of_workspace() -> Result<Self> {
        let mut git = Command::new("git");
        git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
            .current_dir(root());
        let listing = String::from_utf8(process::stdout(&mut git)?)?;
        let files = listing.split_terminator('\0').map(PathBuf::from);
        Self::read(root(), files.filter(|file| root().join(file).is_file()))
    }

    pub(crate) fn of_folder(dir: &Path) -> Result<Self> {
        Self::read(dir, files_under(dir)?.into_iter())
    }

    fn read(dir: &Path, files: impl Iterator<Item = PathBuf>) -> Result<Self> {
        let entries = files.map(|file| {
            let content = std::fs::read(dir.join(&file))
                .with_context(|| format!("cannot read {}", file.display()))?;
            Ok((file, content))
        });
        entries.collect::<Result<_>>().map(Self)
    }

    /// Makes `dir` hold these files and no others, since a stale `wal.rs` beside a new `wal/mod.rs`
    /// would not compile. Unchanged files keep their times, so that the last build is reused.
    pub(crate) fn write_to(&self, dir: &Path) -> Result<()> {
        self.0.iter().try_for_each(|(file, content)| write(&dir.join(file), content))?;
        for file in files_under(dir)?.iter().filter(|file| !self.0.contains_key(*file)) {
            std::fs::remove_file(dir.join(file))
                .with_context(|| format!("cannot remove the copy of {}", file.display()))?;
        }
        Ok(())
    }
}

/// The files at any depth under `dir`, by their paths from there.
pub(crate) fn files_under(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if entry.file_type()?.is_dir() {
            files.extend(files_under(&entry.path())?.into_iter().map(|file| name.join(file)));
        } else {
            files.push(name);
        }
    }
    Ok(files)
}

#[derive(Clone, Copy)]
pub(crate) enum Profile {
    Dev,
    Release,
    /// As `Release`, but quicker to build again after a small change, and a little slower to run.
    Incremental,
}

pub(crate) struct WorkspaceCopy {
    /// The root of the real workspace.
    root: PathBuf,
    /// This holds the copy in `tree/`, its program in `target/`, and whatever the task adds.
    pub(crate) work: PathBuf,
    /// Where the workspace keeps its compiled dependencies.
    build_directory: PathBuf,
    wrapper: PathBuf,
    _lock: File,
}

/// The output of `cargo metadata`.
#[derive(Deserialize)]
struct Metadata {
    build_directory: PathBuf,
}

impl WorkspaceCopy {
    /// Writes `sources` under `target/TASK`. `prelude` is shell code that runs before each call of
    /// the compiler on a crate of the copy, and may change that call's arguments.
    pub(crate) fn new(root: &Path, task: &str, sources: &Sources, prelude: &str) -> Result<Self> {
        let work = root.join("target").join(task);
        write(&work.join("lock"), "")?;
        let lock = File::open(work.join("lock"))?;
        lock.try_lock().with_context(|| format!("another `cargo xtask {task}` is running"))?;

        // Cargo notices a change of the wrapper's path, but not of its text.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(prelude);
        let wrapper = work.join(format!("rustc-{hash:016x}"));
        write(&wrapper, format!("#!/bin/sh\n{prelude}\nexec \"$@\"\n"))?;
        std::fs::set_permissions(&wrapper, Permissions::from_mode(0o755))?;

        let mut cargo = Command::new("cargo");
        cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(root);
        let Metadata { build_directory } = process::json(&mut cargo)?;
        let copy = Self { root: root.to_owned(), work, build_directory, wrapper, _lock: lock };
        sources.write_to(&copy.tree())?;
        Ok(copy)
    }

    pub(crate) fn tree(&self) -> PathBuf {
        self.work.join("tree")
    }

    /// A cargo command for the copy. It runs in the real workspace: inside the copy, cargo would
    /// join the flags of both `.cargo/config.toml` files, and so rebuild every dependency.
    pub(crate) fn cargo(&self, words: &[&str]) -> Command {
        let mut command = Command::new("cargo");
        command
            .args(words)
            .arg("--manifest-path")
            .arg(self.tree().join("Cargo.toml"))
            .current_dir(&self.root)
            .env("CARGO_TARGET_DIR", self.work.join("target"))
            .env("CARGO_BUILD_BUILD_DIR", &self.build_directory)
            .env("RUSTC_WORKSPACE_WRAPPER", &self.wrapper);
        command
    }

    /// Builds `crashlab` and returns its path. The next build overwrites it.
    pub(crate) fn build(&self, profile: Profile) -> Result<PathBuf> {
        // The chosen packages decide the dependencies' features, so they are those of `.ci/full`.
        let (folder, options) = match profile {
            Profile::Dev => ("debug", &[][..]),
            _ => ("release", &["--release", "--workspace", "--exclude=xtask"][..]),
        };
        let mut cargo = self.cargo(&["build", "--bin", "crashlab"]);
        if matches!(profile, Profile::Incremental) {
            cargo.env("CARGO_PROFILE_RELEASE_INCREMENTAL", "true");
            cargo.env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "256");
        }
        process::stdout(cargo.args(options))?;
        Ok(self.work.join("target").join(folder).join("crashlab"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn writing_leaves_unchanged_files_alone_and_removes_stale_ones() {
        let dir = tempfile::tempdir().unwrap();
        let sources = |files: [&str; 2]| Sources(files.map(|file| (file.into(), vec![1])).into());
        sources(["lib.rs", "wal.rs"]).write_to(dir.path()).unwrap();
        let kept = dir.path().join("lib.rs");
        File::open(&kept).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();

        let later = sources(["lib.rs", "wal/mod.rs"]);
        later.write_to(dir.path()).unwrap();
        assert_eq!(Sources::of_folder(dir.path()).unwrap().0, later.0);
        assert_eq!(kept.metadata().unwrap().modified().unwrap(), SystemTime::UNIX_EPOCH);
    }
}
