//! The failures of a search over crash points, one for each cause.
//!
//! One mistake fails at many crash points, and an explanation takes dozens of checks. So a failure is
//! explained only if it does not look like one whose cause is known.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Duration;

use crashlab_disk::{Change, Fate, site_text};

use super::CrashOptions;
use crate::Error;
use crate::explain::{LossKey, explain, shrink, step_before_the_crash};
use crate::plan::Plan;
use crate::report::{Failure, Reporter, Reproducer, Source};
use crate::run::{Outcome, RunOptions};
use crate::search::{Deadline, symptom_of};
use crate::terminal::Progress;
use crate::trial::Trial;

/// A search ends once it has found this many causes.
const CAUSES_MAX: usize = 30;
/// Without a time of its own, a search looks for further causes for this long after its first.
const TIME_FOR_MORE_CAUSES: Duration = Duration::from_secs(30);

/// Changes of one sort are made in the same way to files of the same pattern.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Sort {
    is_name: bool,
    shows_garbage: bool,
    path_pattern: String,
    site: String,
}

/// Each change that a run lost or tore, with its sort. With a trial, the files of a family share their sorts.
fn losses<'a>(
    outcome: &'a Outcome,
    families: Option<&'a dyn Trial>,
) -> impl Iterator<Item = (LossKey, Sort)> {
    let sort = move |change: &Change| Sort {
        is_name: change.is_name(),
        shows_garbage: change.shows_garbage,
        path_pattern: (families.and_then(|trial| trial.family_of(&change.path)))
            .map_or_else(|| change.path_pattern(), str::to_owned),
        site: site_text(change.site),
    };
    outcome.record.incidents.iter().flat_map(move |incident| {
        let lost = incident.report.changes.iter().filter(|change| change.fate != Fate::Survived);
        lost.map(move |change| ((incident.lane, change.id), sort(change)))
    })
}

/// What can be seen of a failure without an experiment.
struct Appearance {
    symptom: Option<String>,
    /// How many crashes and how many failed calls it has.
    faults: (usize, usize),
    /// The sorts of change that it loses.
    losses: BTreeSet<Sort>,
    /// If it loses nothing, the likeness of the step that its last crash follows.
    last_step: Option<u64>,
}

impl Appearance {
    /// Only the `needed` losses count, if there are any.
    fn of(
        plan: &Plan,
        outcome: &Outcome,
        needed: &[LossKey],
        families: Option<&dyn Trial>,
    ) -> Self {
        let counted =
            losses(outcome, families).filter(|(key, _)| needed.is_empty() || needed.contains(key));
        let crashes = plan.faults.iter().filter(|fault| fault.kind.is_crash()).count();
        let faults = (crashes, plan.faults.len() - crashes);
        let losses = BTreeSet::from_iter(counted.map(|(_, sort)| sort));
        let last_step = step_before_the_crash(&outcome.record).filter(|_| losses.is_empty());
        let last_step = last_step.map(|event| event.payload.likeness());
        Self { symptom: symptom_of(outcome), faults, losses, last_step }
    }

    /// Of two failures with one cause, the one that needs less is easier to understand.
    fn severity(&self) -> ((usize, usize), bool) {
        (self.faults, !self.losses.is_empty())
    }

    /// Whether the cause of this failure would account for the other, which may have further faults.
    fn accounts_for(&self, other: &Self) -> bool {
        let has_the_faults = self.faults.0 <= other.faults.0 && self.faults.1 <= other.faults.1;
        let has_a_loss = self.losses == other.losses || !self.losses.is_disjoint(&other.losses);
        self.symptom == other.symptom
            && has_the_faults
            && has_a_loss
            && self.last_step == other.last_step
    }
}

/// A failure that has been explained and not accepted.
struct Cause {
    appearance: Appearance,
    fingerprint: String,
    /// The index of the finding that stands for it. A failure with the same cause and fewer faults takes
    /// that place.
    finding: usize,
}

pub(super) struct Findings<'a> {
    reporter: &'a Reporter,
    /// A failure is accepted if its message or its cause contains one of these.
    accepted_texts: &'a [String],
    keeps_going: bool,
    /// Once this has passed and there is a finding, no further failure is explained.
    deadline: &'a Deadline,
    has_own_time: bool,
    known: Vec<Cause>,
    /// The failures that have been accepted for their causes.
    accepted_causes: Vec<Appearance>,
    /// The texts that have accepted something.
    used_texts: BTreeSet<&'a String>,
    pub(super) failures: Vec<Failure>,
}

impl<'a> Findings<'a> {
    pub(super) fn new(
        reporter: &'a Reporter,
        options: &'a CrashOptions,
        deadline: &'a Deadline,
    ) -> Self {
        Self {
            reporter,
            accepted_texts: &options.accepted,
            keeps_going: options.keeps_going(),
            deadline,
            has_own_time: options.time.is_some(),
            known: Vec::new(),
            accepted_causes: Vec::new(),
            used_texts: BTreeSet::new(),
            failures: Vec::new(),
        }
    }

    /// A note for each accepted text that has matched nothing, since its finding may have been mended.
    /// There is one more if the search has found as many causes as it reports.
    pub(super) fn notes(&self) -> Vec<String> {
        let unused = self.accepted_texts.iter().filter(|text| !self.used_texts.contains(text));
        let unused = unused.map(|text| format!("no finding matched the accepted text {text:?}"));
        let is_full = self.failures.len() >= CAUSES_MAX;
        let full = is_full
            .then(|| format!("the search ended at {CAUSES_MAX} causes, and there may be more"));
        unused.chain(full).collect()
    }

    /// How many of the known findings have come up.
    pub(super) fn accepted(&self) -> u64 {
        self.used_texts.len() as u64
    }

    /// Whether the search should end.
    pub(super) fn are_enough(&self) -> bool {
        let is_late = self.deadline.has_passed();
        self.failures.len() >= if self.keeps_going && !is_late { CAUSES_MAX } else { 1 }
    }

    /// Takes a plan that has failed, and says whether the search should go on.
    pub(super) fn add(&mut self, failing: Reproducer<'_>) -> Result<ControlFlow<()>, Error> {
        let examined = self.examine(&failing);
        if !self.failures.is_empty() && !self.has_own_time {
            self.deadline.bring_within(TIME_FOR_MORE_CAUSES);
        }
        match examined {
            Err(Error::Interrupted) => Ok(ControlFlow::Break(())),
            Ok(()) if self.are_enough() => Ok(ControlFlow::Break(())),
            examined => examined.map(ControlFlow::Continue),
        }
    }

    fn accepts(&mut self, text: &str) -> bool {
        let matching = self.accepted_texts.iter().find(|accepted| text.contains(*accepted));
        matching.map(|accepted| self.used_texts.insert(accepted)).is_some()
    }

    /// To take a failure for an accepted one would turn it into a pass. So looking alike is not enough
    /// here: the failure must go when the accepted losses are spared.
    fn has_accepted_cause(
        &self,
        trial: &dyn Trial,
        plan: &Plan,
        outcome: &Outcome,
    ) -> Result<bool, Error> {
        let appearance = Appearance::of(plan, outcome, &[], None);
        let alike =
            self.accepted_causes.iter().filter(|accepted| accepted.accounts_for(&appearance));
        let sorts = BTreeSet::from_iter(alike.flat_map(|accepted| &accepted.losses));
        let spared = Vec::from_iter(
            losses(outcome, None).filter(|(_, sort)| sorts.contains(sort)).map(|(key, _)| key),
        );
        Ok(!spared.is_empty()
            && trial.run(plan, RunOptions { spared, ..RunOptions::default() })?.violation.is_none())
    }

    fn examine(&mut self, failing: &Reproducer<'_>) -> Result<(), Error> {
        let Reproducer { trial, ref plan, ref source, .. } = *failing;
        let outcome = trial.record(plan)?;
        // A plan that passes this time has still failed once, and the reporter says so.
        let Some(violation) =
            outcome.violation.as_ref().filter(|_| matches!(source, Source::OneOfMany))
        else {
            self.failures.push(self.reporter.investigate_failing(failing)?);
            return Ok(());
        };
        // To accept the loss of one file is not to accept that of its whole family.
        let families = self.accepted_texts.is_empty().then_some(trial);
        let appearance = Appearance::of(plan, &outcome, &[], families);
        if self.known.iter().any(|known| known.appearance.accounts_for(&appearance))
            || self.accepts(&violation.message)
            || self.has_accepted_cause(trial, plan, &outcome)?
        {
            return Ok(());
        }
        let explained = shrink(trial, plan, &Progress::hidden()).and_then(|shrunk| {
            let text = trial.describe(&shrunk)?;
            let explanation = explain(trial, &shrunk, &text)?;
            Ok((shrunk, text, explanation))
        });
        // Without a cause, nobody can say whether an accepted text would have matched.
        if matches!(explained, Err(Error::Interrupted)) && self.accepted_texts.is_empty() {
            self.failures.push(self.reporter.failure_of_run(failing, violation));
        }
        let (shrunk, text, explanation) = explained?;
        let appearance =
            Appearance::of(&shrunk, &explanation.outcome, &explanation.losses, families);
        if self.accepts(&explanation.cause) {
            self.accepted_causes.push(appearance);
            return Ok(());
        }
        let is_same = |known: &&Cause| {
            let has_the_faults = known.appearance.faults == appearance.faults;
            let has_the_symptom = known.appearance.symptom == appearance.symptom;
            known.fingerprint == explanation.fingerprint && (has_the_faults || has_the_symptom)
        };
        let same = Vec::from_iter(self.known.iter().filter(is_same));
        let finding = same.first().map_or(self.failures.len(), |known| known.finding);
        if same.iter().all(|known| appearance.severity() < known.appearance.severity()) {
            let mut failure = self.reporter.failure_of_run(failing, violation);
            self.reporter.save_explained(&mut failure, failing, shrunk, &text, &explanation)?;
            match self.failures.get_mut(finding) {
                Some(earlier) => *earlier = failure,
                None => self.failures.push(failure),
            }
        }
        let fingerprint = explanation.fingerprint;
        self.known.push(Cause { appearance, fingerprint, finding });
        Ok(())
    }
}
