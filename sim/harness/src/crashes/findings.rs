//! The failures of a search over crash points, one for each cause.
//!
//! One mistake fails at many crash points, and an explanation takes dozens of checks. So a failure is
//! explained only if it does not look like one whose cause is known.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Instant;

use crashlab_disk::{Change, Fate, site_text};

use super::CrashOptions;
use crate::Error;
use crate::explain::{KILL, LossKey, explain, shrink};
use crate::plan::Plan;
use crate::report::{Failure, Reporter, Reproducer, Source};
use crate::run::{Outcome, RunOptions};
use crate::search::symptom_of;
use crate::terminal::Progress;
use crate::trial::Trial;

/// A search ends once it has found this many causes.
const CAUSES_MAX: usize = 10;

/// Changes of one sort are made in the same way to files of the same pattern.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Sort {
    is_name: bool,
    shows_garbage: bool,
    path_pattern: String,
    site: String,
}

/// Each change that a run lost or tore, with its sort.
fn losses(outcome: &Outcome) -> impl Iterator<Item = (LossKey, Sort)> {
    let sort = |change: &Change| Sort {
        is_name: change.is_name(),
        shows_garbage: change.shows_garbage,
        path_pattern: change.path_pattern(),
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
}

impl Appearance {
    /// Only the `needed` losses count, if there are any.
    fn of(plan: &Plan, outcome: &Outcome, needed: &[LossKey]) -> Self {
        let counted = losses(outcome).filter(|(key, _)| needed.is_empty() || needed.contains(key));
        let crashes = plan.faults.iter().filter(|fault| fault.kind.is_crash()).count();
        let faults = (crashes, plan.faults.len() - crashes);
        Self {
            symptom: symptom_of(outcome),
            faults,
            losses: counted.map(|(_, sort)| sort).collect(),
        }
    }

    /// Of two failures with one cause, the one that needs less is easier to understand.
    fn severity(&self) -> ((usize, usize), bool) {
        (self.faults, !self.losses.is_empty())
    }

    /// Whether the cause of this failure would account for the other, which may have further faults.
    fn accounts_for(&self, other: &Self) -> bool {
        let has_the_faults = self.faults.0 <= other.faults.0 && self.faults.1 <= other.faults.1;
        let has_a_loss = self.losses == other.losses || !self.losses.is_disjoint(&other.losses);
        self.symptom == other.symptom && has_the_faults && has_a_loss
    }
}

/// A failure that has been explained and not accepted.
struct Cause {
    appearance: Appearance,
    fingerprint: String,
    /// Whether a kill is enough. Whatever a power loss takes beside that is then no part of the cause.
    needs_only_a_kill: bool,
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
    deadline: Option<Instant>,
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
        deadline: Option<Instant>,
    ) -> Self {
        Self {
            reporter,
            accepted_texts: &options.accepted,
            keeps_going: options.keeps_going(),
            deadline,
            known: Vec::new(),
            accepted_causes: Vec::new(),
            used_texts: BTreeSet::new(),
            failures: Vec::new(),
        }
    }

    /// A note for each accepted text that has matched nothing, since its finding may have been mended.
    pub(super) fn notes(&self) -> Vec<String> {
        let unused = self.accepted_texts.iter().filter(|text| !self.used_texts.contains(text));
        unused.map(|text| format!("no finding matched the accepted text {text:?}")).collect()
    }

    /// How many of the known findings have come up.
    pub(super) fn accepted(&self) -> u64 {
        self.used_texts.len() as u64
    }

    /// Whether the search should end.
    pub(super) fn are_enough(&self) -> bool {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.failures.len() >= if self.keeps_going && !is_late { CAUSES_MAX } else { 1 }
    }

    /// Takes a plan that has failed, and says whether the search should go on.
    pub(super) fn add(&mut self, failing: Reproducer<'_>) -> Result<ControlFlow<()>, Error> {
        match self.examine(&failing) {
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
        let appearance = Appearance::of(plan, outcome, &[]);
        let alike =
            self.accepted_causes.iter().filter(|accepted| accepted.accounts_for(&appearance));
        let sorts = BTreeSet::from_iter(alike.flat_map(|accepted| &accepted.losses));
        let spared = Vec::from_iter(
            losses(outcome).filter(|(_, sort)| sorts.contains(sort)).map(|(key, _)| key),
        );
        Ok(!spared.is_empty()
            && trial.run(plan, RunOptions { spared, ..RunOptions::default() })?.violation.is_none())
    }

    fn examine(&mut self, failing: &Reproducer<'_>) -> Result<(), Error> {
        let Reproducer { trial, ref plan, ref source, .. } = *failing;
        let outcome = trial.run(plan, RunOptions::default())?;
        // A plan that passes this time has still failed once, and the reporter says so.
        let Some(violation) =
            outcome.violation.as_ref().filter(|_| matches!(source, Source::OneOfMany))
        else {
            self.failures.push(self.reporter.investigate_failing(failing)?);
            return Ok(());
        };
        let appearance = Appearance::of(plan, &outcome, &[]);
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
        let appearance = Appearance::of(&shrunk, &explanation.outcome, &explanation.losses);
        if self.accepts(&explanation.cause) {
            self.accepted_causes.push(appearance);
            return Ok(());
        }
        let needs_only_a_kill = explanation.profile == Some(KILL);
        let is_same = |known: &&Cause| {
            let has_the_faults = known.appearance.faults == appearance.faults;
            let has_the_symptom = known.appearance.symptom == appearance.symptom;
            known.fingerprint == explanation.fingerprint && (has_the_faults || has_the_symptom)
                || known.needs_only_a_kill && needs_only_a_kill && has_the_faults && has_the_symptom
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
        self.known.push(Cause { appearance, fingerprint, needs_only_a_kill, finding });
        Ok(())
    }
}
