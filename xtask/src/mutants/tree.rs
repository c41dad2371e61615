//! Writes mutants into a copy of the workspace, and compiles it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::sample::Mutant;
use super::schemata::{Rewritten, SWITCH};
use crate::workspace::{Profile, Sources, WorkspaceCopy};
use crate::{process, read, root, write};

const PACKAGE: &str = "crashlab-core";
pub(super) const CRATE_ROOT: &str = "core/src/lib.rs";
/// `cargo check` does not raise these, so a mutant that does would stop the build of all the others.
const LATE_LINTS: &str = "#![allow(arithmetic_overflow, unconditional_panic)] ";
/// The limit on a run's address space, which stops a mutant that allocates without end.
const MEMORY_KB_MAX: u64 = 6 << 20;
/// A mutant that hangs costs this long, and one that keeps a run busy costs 12 times as much.
/// With less, a healthy run on a busy machine can look hung, which would count as a kill.
const WATCHDOG: &str = "6s";

pub(super) struct Tree {
    copy: WorkspaceCopy,
    /// The original text of each file that may get a mutant.
    originals: BTreeMap<String, String>,
    /// What those files hold now.
    planted: BTreeMap<String, Rewritten>,
}

/// A built `crashlab` with mutants in it. It borrows the tree, because the next build overwrites
/// both the program and the line maps.
pub(super) struct Build<'a> {
    pub(super) tree: &'a Tree,
    program: PathBuf,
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
    pub(super) fn copy_workspace() -> Result<Self> {
        let mut sources = Sources::of_workspace()?;
        let crate_root =
            sources.0.get_mut(Path::new(CRATE_ROOT)).context("the core has no lib.rs")?;
        *crate_root = [LATE_LINTS.as_bytes(), crate_root, SWITCH.as_bytes()].concat();
        let copy = WorkspaceCopy::new(root(), "mutants", &sources, "")?;
        Ok(Self { copy, originals: BTreeMap::new(), planted: BTreeMap::new() })
    }

    /// The mutants of the whole core, with no exclusions. Call it before any mutant is planted.
    pub(super) fn list_mutants<T: DeserializeOwned>(&self) -> Result<T> {
        let words = ["mutants", "--no-config", "--list", "--json", "-p", PACKAGE];
        process::json(Command::new("cargo").args(words).current_dir(self.copy.tree()))
            .context("cannot list the mutants, which needs `cargo install cargo-mutants`")
    }

    /// Reads a file's text without mutants. Only files that were read so can get mutants.
    pub(super) fn original(&mut self, file: &str) -> Result<&str> {
        if !self.originals.contains_key(file) {
            self.originals.insert(file.to_owned(), read(&self.copy.tree().join(file))?);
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
            self.plant(&mutants, None)?;
            let checked = process::output(&mut self.copy.cargo(&[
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
            let blamed: BTreeSet<usize> =
                spans().flat_map(|span| self.blame(span, &mutants)).collect();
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

    /// The mutants to blame for an error. The compiler may report a failed [`Join`] anywhere in
    /// the function, and then all of that function's mutants are blamed.
    ///
    /// [`Join`]: super::schemata::Join
    fn blame(&self, span: &DiagnosticSpan, mutants: &[&Mutant]) -> Vec<usize> {
        let DiagnosticSpan { file_name, line_start, .. } = span;
        let planted = self.planted.get(file_name);
        if let Some(number) = planted.and_then(|planted| planted.mutant_at(*line_start)) {
            return vec![number];
        }
        let line = self.original_line(file_name, *line_start).unwrap_or_default();
        let joined = mutants.iter().filter(|mutant| {
            mutant.join.is_some()
                && mutant.file == *file_name
                && mutant.function_lines.contains(&line)
        });
        joined.map(|mutant| mutant.number).collect()
    }

    pub(super) fn compiles_alone(&mut self, switched: &[&Mutant], alone: &Mutant) -> Result<bool> {
        self.plant(switched, Some(alone))?;
        Ok(process::output(&mut self.copy.cargo(&["check", "-p", PACKAGE]))?.status.success())
    }

    pub(super) fn build(
        &mut self,
        switched: &[&Mutant],
        alone: Option<&Mutant>,
        profile: Profile,
    ) -> Result<Build<'_>> {
        self.plant(switched, alone)?;
        Ok(Build { program: self.copy.build(profile)?, tree: self })
    }

    /// Writes these mutants into the copy, and takes out all others. The switched ones stay beside
    /// a mutant that needs its own build, so that the compiler redoes one function and not all.
    fn plant(&mut self, switched: &[&Mutant], alone: Option<&Mutant>) -> Result<()> {
        let fits = |mutant: &&Mutant| alone.is_none_or(|alone| !alone.overlaps(mutant));
        let mutants = Vec::from_iter(switched.iter().copied().filter(fits).chain(alone));
        for (file, source) in &self.originals {
            let own = Vec::from_iter(mutants.iter().copied().filter(|mutant| mutant.file == *file));
            let rewritten = Rewritten::new(source, &own)?;
            write(&self.copy.tree().join(file), &rewritten.text)?;
            self.planted.insert(file.clone(), rewritten);
        }
        Ok(())
    }
}

impl Build<'_> {
    /// A `crashlab` command with one mutant switched on, or none.
    pub(super) fn crashlab(&self, mutant: Option<&Mutant>) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("ulimit -v {MEMORY_KB_MAX} && exec \"$0\" \"$@\"")])
            .arg(&self.program)
            .env("MUTANT", mutant.map_or(0, |mutant| mutant.number).to_string())
            .env("CRASHLAB_WATCHDOG", WATCHDOG);
        command
    }

    /// The folder for one mutant's reports. Two runs at once cannot share one.
    pub(super) fn out(&self, mutant: Option<&Mutant>) -> PathBuf {
        self.tree.copy.work.join("out").join(mutant.map_or(0, |mutant| mutant.number).to_string())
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
