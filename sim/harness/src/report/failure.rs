//! A failure as the user reads it, in text and in JSON.

use std::fmt::{self, Display};
use std::path::PathBuf;

use crashlab_disk::Profile;
use serde::{Deserialize, Serialize};

use crate::Violation;
use crate::explain::{Changes, Explanation, Link, LogLine, Place, brief_path};
use crate::trial::TrialId;
use crate::verdict::is_untrusted;
use crate::words::{count, shortened, without_middle};

const WIDTH: usize = 100;
/// The most characters of an event, and the most suspects, that the text shows. An event's result
/// comes at its end, so a longer one loses its middle.
const EVENT_SHOWN: usize = 700;
const SUSPECTS_SHOWN: usize = 5;
const LOG_LINE_SHOWN: usize = 160;

/// The report of one failure. Its fields are the JSON interface: add, but never rename or remove.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub id: TrialId,
    pub invariant: String,
    /// What `replay` reproduces.
    pub message: String,
    pub steps: usize,
    pub case: Option<PathBuf>,
    pub report: Option<PathBuf>,
    pub cause: Option<String>,
    /// For blocking code and recorded programs, the mildest crash that causes it: `kill`, or a profile.
    pub profile: Option<String>,
    /// For the same, the profiles of the real file systems on which it was found to happen.
    pub file_systems: Option<Vec<String>>,
    /// The events that led to the violation, in order.
    pub chain: Option<Vec<Link>>,
    /// Where to look, best first.
    pub suspects: Option<Vec<Place>>,
    /// Which of them have changed since the commit that passed, if one was given.
    #[serde(default)]
    pub changes: Option<Changes>,
    /// How the most similar passing run differs.
    pub nearest_pass: Option<String>,
    /// For a cluster, each node's log round the last fault and the violation.
    #[serde(default)]
    pub logs: Vec<LogLine>,
    /// What the explanation had to do without, and why.
    #[serde(default)]
    pub limits: Vec<String>,
    pub replay: String,
    pub build: String,
    /// The message of the same violation in the shrunk case.
    pub shrunk_message: Option<String>,
    /// The steps of the shrunk case, in words.
    pub shrunk_steps: Option<Vec<String>>,
    pub steps_before: usize,
    /// The settings that shrinking has changed to something other than their defaults, as `--set` takes them.
    #[serde(default)]
    pub lowered_settings: Vec<String>,
    /// A hash that failures with the same cause share, on one build.
    pub fingerprint: Option<String>,
    /// The violation in the shrunk case, if this process has run it.
    #[serde(skip)]
    pub violation: Option<Violation>,
}

impl Failure {
    pub(super) fn add(&mut self, explanation: &Explanation) {
        self.cause = Some(explanation.cause.clone());
        self.profile = explanation.profile.map(str::to_owned);
        let names = |all: &Vec<Profile>| all.iter().map(|one| one.name().to_owned()).collect();
        self.file_systems = explanation.file_systems.as_ref().map(names);
        self.chain = Some(explanation.chain.clone());
        self.suspects = Some(explanation.suspects.clone());
        self.nearest_pass = explanation.nearest_pass.as_ref().map(|pass| pass.text.clone());
        self.logs.clone_from(&explanation.logs);
        self.limits.clone_from(&explanation.limits);
        self.fingerprint = Some(explanation.fingerprint.clone());
    }

    /// The words that say that the suspect with this index has changed, if it has.
    pub(super) fn mark_of_suspect(&self, index: usize) -> Option<String> {
        self.changes.as_ref()?.mark(index)
    }

    pub fn text(&self, colour: bool) -> impl Display {
        fmt::from_fn(move |f| {
            let word = if is_untrusted(&self.invariant) { "UNTRUSTED" } else { "FAILED" };
            let (on, off) = if colour { ("\x1b[1;31m", "\x1b[0m") } else { ("", "") };
            writeln!(f, "{on}{word}{off} {}   {}", self.id, self.invariant)?;
            paragraph(f, "  ", &self.message)?;
            if let Some(steps) = &self.shrunk_steps {
                match self.steps_before {
                    before if before == self.steps => {
                        writeln!(f, "\n  it takes {}", count(before, "step"))?
                    }
                    before => {
                        write!(f, "\n  shrunk from {} to {}", count(before, "step"), self.steps)?;
                        match self.lowered_settings.join(", ") {
                            lowered if lowered.is_empty() => writeln!(f)?,
                            lowered => writeln!(f, ", after lowering to {lowered}")?,
                        }
                    }
                }
                if steps.is_empty() {
                    writeln!(f, "       it fails in what the test does before or after its steps")?;
                }
                let width = steps.len().to_string().len() + 4;
                (1..)
                    .zip(steps)
                    .try_for_each(|(n, step)| writeln!(f, "{n:>width$}  {}", printable(step)))?;
                if let Some(message) = self.shrunk_message.as_ref().filter(|m| **m != self.message)
                {
                    paragraph(f, "    =  ", message)?;
                }
            }
            if let Some(cause) = &self.cause {
                writeln!(f)?;
                paragraph(f, "  cause   ", cause)?;
            }
            write_chain(f, self.chain.as_deref().unwrap_or_default())?;
            write_suspects(f, self)?;
            write_logs(f, &self.logs)?;
            if let Some(pass) = &self.nearest_pass {
                writeln!(f)?;
                paragraph(f, "  nearest ", pass)?;
            }
            self.limits.iter().try_for_each(|limit| paragraph(f, "  note    ", limit))?;
            write!(f, "\n  replay  {}", self.replay)?;
            for (label, path) in [("case  ", &self.case), ("report", &self.report)] {
                path.iter().try_for_each(|path| write!(f, "\n  {label}  {}", path.display()))?;
            }
            if self.build.is_empty() { Ok(()) } else { write!(f, "\n  build   {}", self.build) }
        })
    }
}

/// The text without control characters, which a file's name could use to take over the terminal.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}")
}

/// The leads of a section's lines: its label, and then as much space.
fn leads(label: &'static str) -> impl Iterator<Item = String> {
    std::iter::once(format!("\n  {label:<8}")).chain(std::iter::repeat(" ".repeat(10)))
}

fn write_chain(f: &mut fmt::Formatter<'_>, chain: &[Link]) -> fmt::Result {
    let widest = |text: fn(&Link) -> &str| {
        chain.iter().map(|link| text(link).chars().count()).max().unwrap_or_default()
    };
    let time_width = widest(|link| &link.time);
    let node_width = widest(|link| &link.node);
    for (lead, Link { time, node, text, file, line, .. }) in leads("how").zip(chain) {
        let lead = format!("{lead}{time:>time_width$}  {node:node_width$}  ");
        let place =
            file.as_ref().zip(*line).map(|(file, line)| format!("  ({}:{line})", brief_path(file)));
        paragraph(f, &lead, &(without_middle(text, EVENT_SHOWN) + &place.unwrap_or_default()))?;
    }
    Ok(())
}

fn write_logs(f: &mut fmt::Formatter<'_>, logs: &[LogLine]) -> fmt::Result {
    let width = logs.iter().map(|line| line.node.chars().count()).max().unwrap_or_default();
    leads("logs").zip(logs).try_for_each(|(lead, LogLine { node, time, text })| {
        writeln!(
            f,
            "{lead}{node:width$}  {time:>8}  {}",
            printable(&shortened(text, LOG_LINE_SHOWN))
        )
    })
}

fn write_suspects(f: &mut fmt::Formatter<'_>, failure: &Failure) -> fmt::Result {
    let suspects = failure.suspects.as_deref().unwrap_or_default();
    let shown = &suspects[..suspects.len().min(SUSPECTS_SHOWN)];
    let lines = Vec::from_iter(shown.iter().map(Place::brief));
    let width = lines.iter().map(|line| line.chars().count()).max().unwrap_or_default();
    for (index, (lead, (line, place))) in leads("look at").zip(lines.iter().zip(shown)).enumerate()
    {
        let mark =
            failure.mark_of_suspect(index).map(|mark| format!("  ({mark})")).unwrap_or_default();
        writeln!(
            f,
            "{}",
            format!("{lead}{line:width$}  {}{}", place.function, printable(&mark)).trim_end()
        )?;
    }
    Ok(())
}

/// Writes `text` wrapped, with `lead` before its first line and as much space before the rest.
/// Indented lines are trace lines, and stay whole.
fn paragraph(f: &mut fmt::Formatter<'_>, lead: &str, text: &str) -> fmt::Result {
    let indent = " ".repeat(lead.trim_start_matches('\n').chars().count());
    let mut lines: Vec<String> = Vec::new();
    let text = printable(text);
    for source in text.lines() {
        if source.starts_with(' ') {
            lines.push(source.to_owned());
            continue;
        }
        let first = lines.len();
        for word in source.split(' ') {
            match lines[first..].last_mut() {
                Some(line) if indent.len() + line.len() + word.len() < WIDTH => {
                    *line += &format!(" {word}")
                }
                _ => lines.push(word.to_owned()),
            }
        }
    }
    let leads = std::iter::once(lead).chain(std::iter::repeat(indent.as_str()));
    leads.zip(lines).try_for_each(|(lead, line)| writeln!(f, "{lead}{}", line.trim_end()))
}
