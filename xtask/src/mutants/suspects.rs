//! A blind test of the explanations: whether the suspects of a kill name the mutant's place.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::sample::Mutant;
use super::tree::{Build, CRATE_ROOT};
use super::trial::Failure;
use crate::process;

/// Both count from 1, and are `None` if no suspect is there.
#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Ranks {
    /// The place of the mutant's file among the suspects' files.
    pub(super) file: Option<usize>,
    /// The place of the mutant's function among the suspects.
    pub(super) function: Option<usize>,
}

/// The output of `crashlab shrink --json`.
#[derive(Deserialize)]
struct Shrunk {
    failures: Vec<Explained>,
}

#[derive(Deserialize)]
struct Explained {
    suspects: Option<Vec<Suspect>>,
}

#[derive(Deserialize)]
struct Suspect {
    file: String,
    line: usize,
}

/// Shrinks and explains a kill. One that hangs or aborts has no suspects.
pub(super) fn ranks(build: &Build, mutant: &Mutant, kill: &Failure) -> Result<Ranks> {
    let Failure { id, invariant } = kill;
    if invariant == "simulated" {
        return Ok(Ranks::default());
    }
    let out = build.out(Some(mutant));
    let mut command = build.crashlab(Some(mutant));
    let output = process::output(command.args(["shrink", id, "--json", "--out"]).arg(out))?;
    let failures = process::parse::<Shrunk>(&command, &output).map(|shrunk| shrunk.failures);
    let suspects = failures.into_iter().flatten().filter_map(|failure| failure.suspects).flatten();
    // The switch between mutants is no part of the core.
    let suspects = suspects.filter(|suspect| suspect.file != CRATE_ROOT);
    let in_workspace = suspects.map(|Suspect { file, line }| Suspect {
        line: build.tree.original_line(&file, line).unwrap_or_default(),
        file,
    });
    Ok(Ranks::among(&Vec::from_iter(in_workspace), &mutant.file, &mutant.function_lines))
}

impl Ranks {
    fn among(suspects: &[Suspect], file: &str, lines: &std::ops::RangeInclusive<usize>) -> Self {
        let files_before = |index: usize| {
            std::collections::BTreeSet::from_iter(suspects[..index].iter().map(|s| &s.file)).len()
        };
        let in_file = suspects.iter().position(|suspect| suspect.file == file);
        let in_function = suspects.iter().position(|s| s.file == file && lines.contains(&s.line));
        Self {
            file: in_file.map(|index| files_before(index) + 1),
            function: in_function.map(|index| index + 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_counted_once_and_functions_each_time() {
        let places = [("a.rs", 5), ("a.rs", 50), ("b.rs", 5), ("b.rs", 50)];
        let suspects = places.map(|(file, line)| Suspect { file: file.into(), line });
        let ranks = |file, lines| Ranks::among(&suspects, file, &lines);
        assert_eq!(ranks("b.rs", 40..=60), Ranks { file: Some(2), function: Some(4) });
        assert_eq!(ranks("a.rs", 10..=20), Ranks { file: Some(1), function: None });
        assert_eq!(ranks("c.rs", 1..=99), Ranks::default());
    }
}
