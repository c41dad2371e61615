//! The failures of a campaign over crashes, one for each cause.
//!
//! One mistake fails at many crash points, and an explanation takes dozens of checks. So a failure is
//! explained only if it does not look like one whose cause is known.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Instant;

use super::{Failure, Reporter, Reproducer, Source};
use crate::Error;
use crate::disk::{Change, Fate, site_text};
use crate::explain::{LossKey, explain, shrink};
use crate::plan::{DrawOptions, Plan};
use crate::search::symptom_of;
use crate::terminal::Progress;
use crate::trial::Trial;
use crate::world::{Outcome, RunOptions};

/// A campaign ends once it has found this many causes.
const CAUSES_MAX: usize = 10;

/// What can be seen of a failure without an experiment.
struct Appearance {
    symptom: Option<String>,
    /// How many crashes and how many failed calls it has.
    faults: (usize, usize),
    /// The sorts of change that it loses.
    losses: BTreeSet<String>,
}

impl Appearance {
    /// Only the `needed` losses count, if there are any.
    fn of(plan: &Plan, outcome: &Outcome, needed: &[LossKey]) -> Self {
        let changes = outcome.record.incidents.iter().flat_map(|incident| &incident.report.changes);
        let counts = |change: &&Change| {
            change.fate != Fate::Survived
                && (needed.is_empty() || needed.iter().any(|(_, id)| *id == change.id))
        };
        let sort = |change: &Change| {
            format!("{} {} {}", change.is_name(), change.path_pattern(), site_text(change.site))
        };
        let crashes = plan.faults.iter().filter(|fault| fault.kind.is_crash()).count();
        let faults = (crashes, plan.faults.len() - crashes);
        Self {
            symptom: symptom_of(outcome),
            faults,
            losses: changes.filter(counts).map(sort).collect(),
        }
    }

    /// Whether the cause of this failure would account for the other, which may have further faults.
    fn accounts_for(&self, other: &Self) -> bool {
        let has_the_faults = self.faults.0 <= other.faults.0 && self.faults.1 <= other.faults.1;
        let has_a_loss = self.losses == other.losses || !self.losses.is_disjoint(&other.losses);
        self.symptom == other.symptom && has_the_faults && has_a_loss
    }
}

pub(crate) struct Findings<'a> {
    reporter: &'a Reporter,
    /// A finding is accepted if its message or its cause contains one of these.
    accepted_texts: &'a [String],
    keeps_going: bool,
    /// Once this has passed and there is a finding, no further failure is explained.
    deadline: Option<Instant>,
    known: Vec<Appearance>,
    causes: BTreeSet<(String, (usize, usize))>,
    pub(crate) failures: Vec<Failure>,
    /// How many causes have been accepted.
    pub(crate) accepted: u64,
}

impl<'a> Findings<'a> {
    pub(crate) fn new(
        reporter: &'a Reporter,
        accepted_texts: &'a [String],
        keeps_going: bool,
        deadline: Option<Instant>,
    ) -> Self {
        let (known, causes, failures) = Default::default();
        Self {
            reporter,
            accepted_texts,
            keeps_going,
            deadline,
            known,
            causes,
            failures,
            accepted: 0,
        }
    }

    /// Whether the campaign should end.
    pub(crate) fn are_enough(&self) -> bool {
        let is_late = self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.failures.len() >= if self.keeps_going && !is_late { CAUSES_MAX } else { 1 }
    }

    /// Takes a plan that has failed, and says whether the campaign should go on.
    pub(crate) fn add(&mut self, trial: &impl Trial, plan: Plan) -> Result<ControlFlow<()>, Error> {
        match self.examine(trial, plan) {
            Err(Error::Interrupted) => Ok(ControlFlow::Break(())),
            Ok(()) if self.are_enough() => Ok(ControlFlow::Break(())),
            examined => examined.map(ControlFlow::Continue),
        }
    }

    fn examine(&mut self, trial: &impl Trial, plan: Plan) -> Result<(), Error> {
        let outcome = trial.run(&plan, RunOptions::default())?;
        let appearance = Appearance::of(&plan, &outcome, &[]);
        let is_known = self.known.iter().any(|known| known.accounts_for(&appearance));
        let Some(violation) = outcome.violation.filter(|_| !is_known) else { return Ok(()) };
        let shrunk = shrink(trial, &plan, &Progress::hidden())?;
        let text = trial.describe(&shrunk)?;
        let explanation = explain(trial, &shrunk, &text)?;
        let cause = Appearance::of(&shrunk, &explanation.outcome, &explanation.losses);
        let is_new = self.causes.insert((explanation.fingerprint.clone(), cause.faults));
        self.known.push(cause);
        let is_named =
            |text: &String| violation.message.contains(text) || explanation.cause.contains(text);
        if is_new && self.accepted_texts.iter().any(is_named) {
            self.accepted += 1;
        } else if is_new {
            let reproducer = Reproducer {
                trial,
                options: DrawOptions::default(),
                plan,
                source: Source::Campaign,
            };
            let mut failure = self.reporter.failure_of_run(&reproducer, &violation);
            self.reporter.save_explained(&mut failure, &reproducer, shrunk, &text, &explanation)?;
            self.failures.push(failure);
        }
        Ok(())
    }
}
