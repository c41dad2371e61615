//! A failure as the user reads it, in text and in JSON.

use std::fmt::{self, Display};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Violation;
use crate::trial::TrialId;
use crate::verdict::is_untrusted;
use crate::words::count;

const WIDTH: usize = 100;

/// Its fields are the JSON interface: add, but never rename or remove.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) id: TrialId,
    pub(crate) invariant: String,
    /// What `replay` reproduces.
    pub(crate) message: String,
    pub(crate) steps: usize,
    pub(crate) case: Option<PathBuf>,
    pub(crate) report: Option<PathBuf>,
    pub(crate) cause: Option<String>,
    pub(crate) replay: String,
    pub(crate) build: String,
    /// The same violation in the shrunk case.
    pub(crate) shrunk_message: Option<String>,
    /// The steps of the shrunk case, in words.
    pub(crate) shrunk_steps: Option<Vec<String>>,
    pub(crate) steps_before: usize,
    /// The same for failures with the same cause, on one build.
    pub(crate) fingerprint: Option<String>,
    /// The violation in the shrunk case, if this process has run it.
    #[serde(skip)]
    pub(crate) violation: Option<Violation>,
}

impl Failure {
    pub(crate) fn text(&self, colour: bool) -> impl Display {
        fmt::from_fn(move |f| {
            let word = if is_untrusted(&self.invariant) { "UNTRUSTED" } else { "FAILED" };
            let (on, off) = if colour { ("\x1b[1;31m", "\x1b[0m") } else { ("", "") };
            writeln!(f, "{on}{word}{off} {}   {}", self.id, self.invariant)?;
            paragraph(f, "  ", &self.message)?;
            if let Some(steps) = &self.shrunk_steps {
                writeln!(
                    f,
                    "\n  shrunk from {} to {}",
                    count(self.steps_before, "step"),
                    self.steps
                )?;
                let width = steps.len().to_string().len() + 4;
                (1..).zip(steps).try_for_each(|(n, step)| writeln!(f, "{n:>width$}  {step}"))?;
                if let Some(message) = self.shrunk_message.as_ref().filter(|m| **m != self.message)
                {
                    paragraph(f, "    =  ", message)?;
                }
            }
            if let Some(cause) = &self.cause {
                writeln!(f)?;
                paragraph(f, "  cause   ", cause)?;
            }
            write!(f, "\n  replay  {}", self.replay)?;
            for (label, path) in [("case  ", &self.case), ("report", &self.report)] {
                path.iter().try_for_each(|path| write!(f, "\n  {label}  {}", path.display()))?;
            }
            if self.build.is_empty() { Ok(()) } else { write!(f, "\n  build   {}", self.build) }
        })
    }
}

/// Writes `text` wrapped, with `lead` before its first line and as much space before the rest.
/// Indented lines are trace lines, and stay whole.
fn paragraph(f: &mut fmt::Formatter<'_>, lead: &str, text: &str) -> fmt::Result {
    let mut lines: Vec<String> = Vec::new();
    for source in text.lines() {
        if source.starts_with(' ') {
            lines.push(source.to_owned());
            continue;
        }
        let first = lines.len();
        for word in source.split(' ') {
            match lines[first..].last_mut() {
                Some(line) if lead.len() + line.len() + word.len() < WIDTH => {
                    *line += &format!(" {word}")
                }
                _ => lines.push(word.to_owned()),
            }
        }
    }
    let indent = " ".repeat(lead.len());
    let leads = std::iter::once(lead).chain(std::iter::repeat(indent.as_str()));
    leads.zip(lines).try_for_each(|(lead, line)| writeln!(f, "{lead}{line}"))
}
