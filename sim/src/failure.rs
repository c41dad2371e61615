//! From a failing plan to what the user reads: the verdict, the shrunk steps, the cause and the
//! files.

use std::fmt::{self, Display};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::console::{Progress, warn};
use crate::dice::derive;
use crate::explain::{explain, fingerprint};
use crate::id::SeedId;
use crate::invocation::Invocation;
use crate::plan::Narrowing;
use crate::run::divergence;
use crate::search::{Attempt, Found};
use crate::shrink::shrink;
use crate::specimen::{Origin, Specimen};
use crate::stored::write_file;
use crate::suite::Suite;
use crate::verdict::voids_the_run;
use crate::words::count;
use crate::world::Outcome;
use crate::{Error, Invariant, Violation, report};

const WIDTH: usize = 100;

/// Its fields are the JSON interface: add, but never rename or remove.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) id: SeedId,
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
    /// It is an explorer's, so its ID has a name and no seed.
    #[serde(skip)]
    pub(crate) seedless: bool,
}

/// How failures are followed up.
pub(crate) struct Inquiry<'a> {
    pub(crate) suite: &'a Suite,
    pub(crate) invocation: Invocation,
    pub(crate) out: PathBuf,
    pub(crate) shrink: bool,
}

impl Inquiry<'_> {
    /// A failure as a search saw it, with nothing run again.
    pub(crate) fn listed(&self, found: &Found, narrowing: &Narrowing) -> Failure {
        Failure {
            id: found.attempt.id.clone(),
            invariant: found.invariant.clone(),
            message: found.message.clone(),
            steps: found.steps,
            case: None,
            report: None,
            cause: None,
            replay: self.invocation.replay_seed(&found.attempt.id, narrowing)
                + self.rerun_flag(found),
            build: self.suite.build.commit.clone(),
            shrunk_message: None,
            shrunk_steps: None,
            steps_before: found.steps,
            fingerprint: None,
            seedless: false,
        }
    }

    /// A failure as one run of `specimen` showed it.
    pub(crate) fn stated(&self, specimen: &Specimen, violation: &Violation) -> Failure {
        let attempt = Attempt { id: specimen.subject.id(), place: 0, twists: Vec::new() };
        let found = Found::new(attempt, violation, specimen.plan.steps());
        let mut failure = self.listed(&found, &specimen.narrowing);
        if let Origin::File(path, case) = &specimen.origin {
            failure.replay = self.invocation.replay_file(path) + self.rerun_flag(&found);
            if case.id.bug != failure.id.bug {
                failure.replay +=
                    &format!(" --bug {}", failure.id.bug.as_deref().unwrap_or("none"));
            }
            failure.case = Some(path.clone());
        }
        failure
    }

    /// One run alone cannot show that two differ.
    fn rerun_flag(&self, found: &Found) -> &'static str {
        let diverged = found.invariant == Invariant::DETERMINISTIC.name();
        if diverged && matches!(self.invocation, Invocation::Program(_)) {
            " --check-determinism"
        } else {
            ""
        }
    }

    /// Follows up what a search found.
    pub(crate) fn follow_up(&self, found: &Found, narrowing: &Narrowing) -> Result<Failure, Error> {
        if voids_the_run(&found.invariant) {
            return self.unexamined(found, narrowing);
        }
        self.investigate_failing(&Specimen::found(self.suite, found, narrowing)?)
    }

    /// A failure that is not to be run again. It gets a case only if its ID cannot reproduce it.
    pub(crate) fn unexamined(
        &self,
        found: &Found,
        narrowing: &Narrowing,
    ) -> Result<Failure, Error> {
        let mut failure = self.listed(found, narrowing);
        if !found.attempt.twists.is_empty() {
            let specimen = Specimen::found(self.suite, found, narrowing)?;
            let path = self.out.join(directory_name(&specimen)).join("unshrunk.json");
            self.save_case(&mut failure, &specimen, &Outcome::default(), path);
            failure.replay += self.rerun_flag(found);
        }
        Ok(failure)
    }

    /// Investigates a plan that has been seen to fail.
    pub(crate) fn investigate_failing(&self, specimen: &Specimen) -> Result<Failure, Error> {
        Ok(self.investigate(specimen)?.unwrap_or_else(|| {
            let message = "the run is not deterministic: it failed once, and then passed";
            self.stated(specimen, &Invariant::DETERMINISTIC.broken(message))
        }))
    }

    /// Runs `specimen`, and if it fails, shrinks, explains and saves it.
    pub(crate) fn investigate(&self, specimen: &Specimen) -> Result<Option<Failure>, Error> {
        let Specimen { subject, plan, .. } = specimen;
        let outcome = subject.record(plan)?;
        if let Some(void) = outcome.violation.as_ref().filter(|v| voids_the_run(v.invariant.name()))
        {
            return Ok(Some(self.stated(specimen, void)));
        }
        if let Some(diverged) = divergence(&outcome, &subject.record(plan)?) {
            return Ok(Some(self.stated(specimen, &diverged)));
        }
        let Some(violation) = &outcome.violation else { return Ok(None) };
        let mut failure = self.stated(specimen, violation);
        let dir = self.out.join(directory_name(specimen));
        if !self.shrink {
            self.save_case(&mut failure, specimen, &outcome, dir.join("unshrunk.json"));
            return Ok(Some(failure));
        }

        let progress = Progress::new(format_args!("shrinking {}", failure.id), None);
        let small = Specimen { plan: shrink(subject, plan, &progress)?, ..specimen.clone() };
        drop(progress);
        let outcome = subject.record(&small.plan)?;
        let text = subject.scenario.describe(&small.plan)?;
        let cause = explain(subject, &small.plan, &text, &outcome)?;
        failure.steps = small.plan.steps();
        failure.cause = Some(cause.text.clone());
        failure.shrunk_message = outcome.violation.as_ref().map(|v| v.message.clone());
        failure.shrunk_steps = Some(text.steps.iter().map(|step| step.text.clone()).collect());
        failure.fingerprint = Some(fingerprint(&outcome, &cause));
        self.save_case(&mut failure, &small, &outcome, dir.join("case.json"));
        let replay_case = failure.case.as_deref().map(|case| self.invocation.replay_file(case));
        let page = report::render(&failure, replay_case, &text, &outcome, &cause)?;
        let path = dir.join("index.html");
        failure.report = kept(write_file(&path, &page), path);
        Ok(Some(failure))
    }

    fn save_case(
        &self,
        failure: &mut Failure,
        specimen: &Specimen,
        outcome: &Outcome,
        path: PathBuf,
    ) {
        let Specimen { subject, narrowing, plan, origin } = specimen;
        let case = Case::new(self.suite, subject, narrowing, plan.clone(), outcome);
        failure.case = kept(case.save(&path), path);
        if let (Origin::Derived(_), Some(path)) = (origin, &failure.case) {
            failure.replay = self.invocation.replay_file(path);
        }
    }
}

/// A file that cannot be written must not hide the failure that it was for.
pub(crate) fn kept(written: Result<(), Error>, path: PathBuf) -> Option<PathBuf> {
    written.map_err(|error| warn(format_args!("warning: {error}"))).ok().map(|()| path)
}

/// Distinct for each ID and way of deriving a plan from it, so that reports do not replace others.
fn directory_name(specimen: &Specimen) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() || c == '+' { c } else { '-' };
    let mut name: String = specimen.subject.id().to_string().chars().map(safe).collect();
    if !specimen.narrowing.is_empty() {
        name += &format!("-{:06x}", derive(0, &specimen.narrowing.arguments()) >> 40);
    }
    let plan = || derive(0, &serde_json::to_string(&specimen.plan).unwrap_or_default()) >> 40;
    match specimen.origin {
        Origin::Seed => name,
        Origin::File(..) => format!("{name}-case-{:06x}", plan()),
        Origin::Derived(command) => format!("{name}-{command}-{:06x}", plan()),
    }
}

impl Failure {
    pub(crate) fn name(&self) -> String {
        if self.seedless { self.id.scenario.clone() } else { self.id.to_string() }
    }

    pub(crate) fn text(&self, colour: bool) -> impl Display {
        fmt::from_fn(move |f| {
            let word = if voids_the_run(&self.invariant) { "UNTRUSTED" } else { "FAILED" };
            let (on, off) = if colour { ("\x1b[1;31m", "\x1b[0m") } else { ("", "") };
            writeln!(f, "{on}{word}{off} {}   {}", self.name(), self.invariant)?;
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
            if self.seedless { Ok(()) } else { write!(f, "\n  build   {}", self.build) }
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
