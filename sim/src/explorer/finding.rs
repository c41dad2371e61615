//! From a story that fails to what the user reads, and from a saved case back to its story.

use std::fmt::{self, Debug, Display};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::Explorer;
use super::search::{Explored, Found};
use super::story::{Story, Telling};
use crate::corpus::workspace_root;
use crate::dice::derive;
use crate::explain::{Cause, LossKey, by_losses};
use crate::failure::{Failure, kept};
use crate::id::{SeedId, unwrap_pasted};
use crate::invocation::Invocation;
use crate::plan::{PlanText, StepId, StepText};
use crate::{Violation, report, stored};

const FORMAT: u64 = 1;
const VARIABLE: &str = "CRASHLAB_CASE";

/// Why an exploration did not pass. `Debug` prints it for people, so `unwrap` reads well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ExploreError {
    /// An invariant was broken.
    #[error("{0}")]
    Failed(Box<Finding>),
    /// The workload cannot be explored, or `CRASHLAB_CASE` is no case of it.
    #[error("{0}")]
    Usage(String),
}

impl Debug for ExploreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}\n")
    }
}

/// A broken invariant, shrunk and explained.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was broken.
    pub violation: Violation,
    /// The operations and faults that it takes, in words.
    pub steps: Vec<String>,
    /// The lost changes that it needs, each with its source line.
    pub cause: String,
    /// The saved case, unless it could not be written.
    pub case: Option<PathBuf>,
    /// The report, unless it could not be written.
    pub report: Option<PathBuf>,
    text: String,
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Case {
    format: u64,
    explorer: String,
    invariant: String,
    message: String,
    /// In words, to tell if the story still means the same.
    settings: Vec<String>,
    steps: Vec<String>,
    story: Story,
}

impl<Op: Clone + Debug> Explorer<'_, Op> {
    /// The case that the user has asked for, if that is one of this explorer's.
    pub(super) fn chosen_case(&self) -> Result<Option<Case>, ExploreError> {
        let text = std::env::var(VARIABLE).unwrap_or_default();
        let path = Path::new(unwrap_pasted(&text));
        if path.as_os_str().is_empty() {
            return Ok(None);
        }
        let path = if path.exists() { path.to_owned() } else { workspace_root().join(path) };
        let path = if path.is_dir() { path.join("case.json") } else { path };
        let bad = |reason: String| ExploreError::Usage(format!("{VARIABLE}: {reason}"));
        let case: Case = stored::load(&path, "case", FORMAT).map_err(|e| bad(e.to_string()))?;
        Ok(Some(case).filter(|case| case.explorer == self.name))
    }

    pub(super) fn replay(
        &self,
        Case { story, settings, steps, .. }: Case,
    ) -> Result<Explored, ExploreError> {
        let life = Rc::new(self.work(&self.ops_of(&story), story.bad_call, &[]));
        let telling = self.tell(&story, &life, &[]);
        let now = self.plan(&telling);
        if now.settings != settings || !now.steps.iter().map(|step| &step.text).eq(&steps) {
            return Err(ExploreError::Usage(format!(
                "the operations, disk calls or settings have changed since the case was saved; explore without {VARIABLE}"
            )));
        }
        match telling.outcome.violation {
            Some(violation) => Err(self.report(story.steps(), Found { story, life, violation })),
            None => {
                Ok(Explored { calls: life.calls.len() as u64, images: 1, ..Explored::default() })
            }
        }
    }

    fn explain(&self, Found { story, life, violation }: &Found, telling: &Telling) -> Cause {
        let ops = self.ops_of(story);
        let sparing = |keys: &[LossKey]| {
            let spared: Vec<_> = keys.iter().map(|(_, id)| *id).collect();
            // What a failed sync drops is settled before the first crash.
            let again = story.bad_call.map(|bad| self.work(&ops, Some(bad), &spared));
            Ok(self.tell(story, again.as_ref().unwrap_or(life), &spared).outcome)
        };
        let mut cause = by_losses(&telling.outcome, sparing).ok().flatten().unwrap_or_else(|| {
            let text = match (story.crashes.is_empty(), story.bad_call) {
                (true, None) => "it needs no crash and no failed call.",
                (true, Some(_)) => "it needs no crash, only the failed call.",
                _ => "no lost write explains it: the calls made by then leave this state by themselves.",
            };
            Cause { text: text.to_owned(), losses: Vec::new() }
        });
        let again = self.tell(story, &self.work(&ops, story.bad_call, &[]), &[]).outcome;
        if again.invariant() != Some(violation.invariant.name()) {
            cause.text += "\nA second run went otherwise, so the case may not replay.";
        }
        cause
    }

    pub(super) fn report(&self, steps_before: usize, found: Found) -> ExploreError {
        let Found { story, life, violation } = &found;
        let telling = self.tell(story, life, &[]);
        let cause = self.explain(&found, &telling);
        let out = self.out.clone().unwrap_or_else(|| workspace_root().join("reports"));
        let dir = out.join(directory_name(&self.name));
        let (invariant, message) =
            (violation.invariant.name().to_owned(), violation.message.clone());
        let steps: Vec<String> = telling.steps.iter().map(|(text, _)| text.clone()).collect();
        let case = Case {
            format: FORMAT,
            explorer: self.name.clone(),
            invariant: invariant.clone(),
            message: message.clone(),
            settings: self.plan(&telling).settings,
            steps: steps.clone(),
            story: story.clone(),
        };
        let path = dir.join("case.json");
        let mut failure = Failure {
            id: SeedId { scenario: self.name.clone(), seed: 0, bug: None },
            invariant,
            message,
            steps: steps.len(),
            replay: Invocation::of_test().with_variable(VARIABLE, &path),
            case: kept(stored::save(&path, &case), path),
            report: None,
            cause: Some(cause.text.clone()),
            build: String::new(),
            shrunk_message: None,
            shrunk_steps: Some(steps.clone()),
            steps_before,
            fingerprint: None,
            seedless: true,
        };
        let (path, replay) = (dir.join("index.html"), Some(failure.replay.clone()));
        let page = report::render(&failure, replay, &self.plan(&telling), &telling.outcome, &cause);
        failure.report = kept(page.and_then(|page| stored::write_file(&path, &page)), path);
        let text = failure.text(false).to_string();
        let (violation, Failure { case, report, .. }) = (found.violation, failure);
        ExploreError::Failed(Box::new(Finding {
            violation,
            steps,
            cause: cause.text,
            case,
            report,
            text,
        }))
    }

    fn plan(&self, telling: &Telling) -> PlanText {
        let step = |(id, (text, is_fault)): (u32, &(String, bool))| StepText {
            id: StepId(id),
            is_fault: *is_fault,
            text: text.clone(),
        };
        let profile = format!("profile={:?}", self.profile).to_lowercase();
        let settings = vec![profile, format!("tear_sectors={}", self.tears_sectors)];
        PlanText { settings, steps: (1..).zip(&telling.steps).map(step).collect() }
    }
}

/// The name itself if it is plain, and else one that is safe and still its own.
fn directory_name(name: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    let plain: String = name.chars().take(100).map(safe).collect();
    match plain == name && !name.is_empty() {
        true => plain,
        false => format!("{plain}-{:06x}", derive(0, name) >> 40),
    }
}
