//! Keeps a copy of the workspace, writes mutants into it, and compiles it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::sample::Mutant;
use super::schemata::{Layout, Rewritten, SWITCH};
use crate::{process, read, root, write};

const PACKAGE: &str = "crashlab-core";
pub(super) const CRATE_ROOT: &str = "core/src/lib.rs";
/// `cargo check` does not raise these, so a mutant that does would stop the build of all the others.
const LATE_LINTS: &str = "#![allow(arithmetic_overflow, unconditional_panic)] ";
/// The limit on a run's address space, which stops a mutant that allocates without end.
const MEMORY_KB_MAX: u64 = 6 << 20;

pub(super) struct Tree {
    /// This holds the copy in `tree/`, its build in `target/`, and the runs' reports in `out/`.
    work: PathBuf,
    /// The original text of each file that may get a mutant.
    originals: BTreeMap<String, String>,
    /// What those files hold now.
    planted: BTreeMap<String, Rewritten>,
}

/// A built `crashlab` with mutants in it. It borrows the tree, because the next build overwrites
/// both the program and the line maps.
pub(super) struct Build<'a> {
    pub(super) tree: &'a Tree,
}

/// A line of `cargo check --message-format=json`.
#[derive(Deserialize)]
struct CargoMessage {
    message: Option<Diagnostic>,
}

#[derive(Deserialize)]
struct Diagnostic {
    level: String,
    rendered: Option<String>,
    spans: Vec<DiagnosticSpan>,
}

#[derive(Deserialize)]
struct DiagnosticSpan {
    file_name: String,
    line_start: usize,
    is_primary: bool,
}

impl Tree {
    /// Copies every file that git does not ignore. Unchanged files keep their times, so that the
    /// last run's build is reused.
    pub(super) fn copy_workspace(work: &Path) -> Result<Self> {
        let mut git = Command::new("git");
        git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
            .current_dir(root());
        let listing = String::from_utf8(process::stdout(&mut git)?)?;
        let mut copies = BTreeSet::new();
        for file in listing.split_terminator('\0').filter(|file| root().join(file).is_file()) {
            let mut content =
                std::fs::read(root().join(file)).with_context(|| format!("cannot read {file}"))?;
            if file == CRATE_ROOT {
                content = [LATE_LINTS.as_bytes(), &content, SWITCH.as_bytes()].concat();
            }
            let copy = work.join("tree").join(file);
            write(&copy, content)?;
            copies.insert(copy);
        }
        remove_others(&work.join("tree"), &copies)
            .context("cannot remove files of an earlier run")?;
        Ok(Self { work: work.to_owned(), originals: BTreeMap::new(), planted: BTreeMap::new() })
    }

    /// The mutants that `.cargo/mutants.toml` selects. Call it before any mutant is planted.
    pub(super) fn list_mutants<T: DeserializeOwned>(&self) -> Result<T> {
        process::json(&mut self.cargo(&["mutants", "--list", "--json", "-p", PACKAGE]))
            .context("cannot list the mutants, which needs `cargo install cargo-mutants`")
    }

    /// Reads a file's text without mutants. Only files that were read so can get mutants.
    pub(super) fn original(&mut self, file: &str) -> Result<&str> {
        if !self.originals.contains_key(file) {
            self.originals.insert(file.to_owned(), read(&self.work.join("tree").join(file))?);
        }
        Ok(&self.originals[file])
    }

    /// Maps a line of the copy, as it is now, back to the workspace's file.
    pub(super) fn original_line(&self, file: &str, line: usize) -> Option<usize> {
        self.planted.get(file).map_or(Some(line), |planted| planted.original_line(line))
    }

    /// Drops the mutants that the compiler rejects, until the rest compile together.
    pub(super) fn keep_viable<'m>(
        &mut self,
        mut mutants: Vec<&'m Mutant>,
    ) -> Result<Vec<&'m Mutant>> {
        loop {
            self.plant(&mutants, Layout::Switched)?;
            let checked = process::output(&mut self.cargo(&[
                "check",
                "-p",
                PACKAGE,
                "--message-format=json",
            ]))?;
            if checked.status.success() {
                return Ok(mutants);
            }
            let errors = errors(&checked.stdout)?;
            let spans =
                || errors.iter().flat_map(|error| &error.spans).filter(|span| span.is_primary);
            let blamed: BTreeSet<usize> = spans()
                .filter_map(|span| self.planted.get(&span.file_name)?.mutant_at(span.line_start))
                .collect();
            if blamed.is_empty() {
                let mut text: String =
                    errors.iter().filter_map(|error| error.rendered.as_deref()).collect();
                for DiagnosticSpan { file_name, line_start, .. } in spans() {
                    if let Some(line) = self.original_line(file_name, *line_start) {
                        writeln!(text, "{file_name}:{line_start} is line {line} of the original")?;
                    }
                }
                let stderr = String::from_utf8_lossy(&checked.stderr);
                bail!("the copy does not compile, and no mutant is to blame:\n{text}{stderr}");
            }
            mutants.retain(|mutant| !blamed.contains(&mutant.number));
        }
    }

    pub(super) fn compiles_alone(&mut self, mutant: &Mutant) -> Result<bool> {
        self.plant(&[mutant], Layout::Alone)?;
        Ok(process::output(&mut self.cargo(&["check", "-p", PACKAGE]))?.status.success())
    }

    pub(super) fn build(&mut self, mutants: &[&Mutant], layout: Layout) -> Result<Build<'_>> {
        self.plant(mutants, layout)?;
        process::stdout(&mut self.cargo(&["build", "--bin", "crashlab"]))?;
        Ok(Build { tree: self })
    }

    /// Writes these mutants into the copy, and takes out all others.
    fn plant(&mut self, mutants: &[&Mutant], layout: Layout) -> Result<()> {
        for (file, source) in &self.originals {
            let own = Vec::from_iter(mutants.iter().copied().filter(|mutant| mutant.file == *file));
            let rewritten = Rewritten::new(source, &own, layout)?;
            write(&self.work.join("tree").join(file), &rewritten.text)?;
            self.planted.insert(file.clone(), rewritten);
        }
        Ok(())
    }

    fn cargo(&self, words: &[&str]) -> Command {
        let mut command = Command::new("cargo");
        command
            .args(words)
            .current_dir(self.work.join("tree"))
            .env("CARGO_TARGET_DIR", self.work.join("target"));
        command
    }
}

impl Build<'_> {
    /// A `crashlab` command with one mutant switched on, or none.
    pub(super) fn crashlab(&self, mutant: Option<&Mutant>) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("ulimit -v {MEMORY_KB_MAX} && exec \"$0\" \"$@\"")])
            .arg(self.tree.work.join("target/debug/crashlab"))
            .env("MUTANT", mutant.map_or(0, |mutant| mutant.number).to_string())
            .env("CRASHLAB_WATCHDOG", "3s");
        command
    }

    /// The folder for one mutant's reports. Two runs at once cannot share one.
    pub(super) fn out(&self, mutant: Option<&Mutant>) -> PathBuf {
        self.tree.work.join("out").join(mutant.map_or(0, |mutant| mutant.number).to_string())
    }
}

fn errors(messages: &[u8]) -> Result<Vec<Diagnostic>> {
    let mut errors = Vec::new();
    for line in serde_json::Deserializer::from_slice(messages).into_iter::<CargoMessage>() {
        let diagnostic = line.context("cannot parse cargo's messages")?.message;
        errors.extend(diagnostic.filter(|diagnostic| diagnostic.level == "error"));
    }
    Ok(errors)
}

/// Removes the files under `dir` that are not in `kept`. A stale `wal.rs` beside a new
/// `wal/mod.rs` would not compile.
fn remove_others(dir: &Path, kept: &BTreeSet<PathBuf>) -> std::io::Result<()> {
    for entry in std::fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_others(&entry.path(), kept)?;
        } else if !kept.contains(&entry.path()) {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_errors_are_taken_from_the_compiler_messages() {
        let messages = br#"{"reason":"compiler-artifact"}
{"message":{"level":"warning","rendered":"unused","spans":[]}}
{"message":{"level":"error","rendered":"mismatched","spans":[{"file_name":"a.rs","line_start":4,"is_primary":true}]}}
"#;
        let errors = errors(messages).unwrap();
        assert_eq!(errors.len(), 1);
        assert_eq!((&*errors[0].spans[0].file_name, errors[0].spans[0].line_start), ("a.rs", 4));
    }
}
