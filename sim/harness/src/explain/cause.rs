//! The faults that a failure needs, found by deleting each in turn, and how steady the failure is.

use super::experiments::{Ending, Lab, Schedule, Variation};
use crate::plan::{PlanText, StepId};
use crate::words::count;

/// How many schedules each deletion is tried on, beside the plan's own.
const CONFIRMATIONS: usize = 4;
/// The most faults that are deleted in turn. The latest are chosen.
const FAULTS_MAX: usize = 20;
/// This many are deleted however long the run is, since the first of a few faults often does the damage.
const FAULTS_MIN: usize = 3;
/// More steps than this are given by their numbers alone.
const STEPS_SPELLED_OUT: usize = 2;

#[derive(Default)]
pub(super) struct Faults {
    /// Without one of these, the plan fails on no schedule that was tried.
    pub(super) needed: Vec<StepId>,
    /// Without one of these, it fails on another schedule or in another way.
    pub(super) helpful: Vec<StepId>,
    /// How many the budget did not reach.
    untried: usize,
}

pub(super) fn needed_faults(lab: &Lab<'_>) -> Faults {
    // Schedules on which the whole plan fails say the most, so they come first.
    let others = Schedule::from_event(1, lab.schedules().tried);
    let others = others.filter(|schedule| !lab.schedules().failing.contains(schedule));
    let schedules = lab.schedules().failing.iter().copied().chain(others);
    let tried = lab.affordable(FAULTS_MAX).max(FAULTS_MIN).min(lab.plan.faults.len());
    let confirmations = lab.affordable(CONFIRMATIONS * tried).div_ceil(tried.max(1));
    let schedules = Vec::from_iter(schedules.take(confirmations));
    let mut faults = Faults { untried: lab.plan.faults.len() - tried, ..Faults::default() };
    for fault in &lab.plan.faults[faults.untried..] {
        let ending = |schedule| lab.ending(&Variation { schedule, ..Variation::without(fault.id) });
        let fails_elsewhere = || schedules.iter().any(|other| ending(Some(*other)) == Ending::Same);
        match ending(None) {
            Ending::Same => {}
            Ending::Passed if !fails_elsewhere() => faults.needed.push(fault.id),
            _ => faults.helpful.push(fault.id),
        }
    }
    faults
}

impl Faults {
    /// Which faults a failure needs that loses no write. The sentence lacks its subject, "it".
    pub(super) fn sentence(&self, lab: &Lab<'_>, text: &PlanText) -> String {
        let steps = |ids: &[StepId]| {
            let steps = (1..).zip(&text.steps).filter(|(_, step)| ids.contains(&step.id));
            let steps = steps.map(|(number, step)| match ids.len() {
                ..=STEPS_SPELLED_OUT => format!("step {number} ({})", step.text),
                _ => format!("step {number}"),
            });
            steps.collect::<Vec<_>>().join(" and ")
        };
        let has_crash = lab.plan.faults.iter().any(|fault| fault.kind.is_crash());
        let mut sentence = match (steps(&self.needed), lab.trial.is_scheduled() || has_crash) {
            (needed, _) if needed.is_empty() && self.helpful.is_empty() && self.untried == 0 => {
                let schedules = lab.schedules();
                if schedules.tried > 0 && schedules.failing.len() == schedules.tried {
                    let others = count(schedules.tried, "other schedule");
                    format!("needs no fault, and also fails on the {others} that crashlab tried.")
                } else {
                    "needs no fault.".to_owned()
                }
            }
            (needed, _) if needed.is_empty() => "needs no one fault for certain.".to_owned(),
            (needed, false) => format!("needs no crash, only the failed call of {needed}."),
            (needed, true) => format!("needs {needed}."),
        };
        let schedules = lab.schedules();
        if !self.needed.is_empty() && schedules.tried > 0 && schedules.failing.is_empty() {
            sentence += " That is not certain, since no other schedule could confirm it.";
        }
        if !self.helpful.is_empty() {
            sentence += &format!(
                " It is not certain that it needs {}: without that it still fails, on another schedule \
                 or in another way.",
                steps(&self.helpful)
            );
        }
        if self.untried > 0 {
            let untried = count(self.untried, "earlier fault");
            sentence += &format!(" The run is too long to tell whether it needs the {untried}.");
        }
        sentence
    }
}

/// Says so if the failure depends on the schedule, or if the workload does not repeat.
pub(super) fn steadiness(lab: &Lab<'_>, repeats: bool) -> Option<String> {
    let failing = lab.schedules().failing.len();
    let tried = lab.schedules().tried;
    match failing {
        _ if !repeats => Some(
            "A second run went otherwise, so the workload does not repeat. The cause is not \
             certain, and the case may not replay."
                .to_owned(),
        ),
        _ if failing == tried => None,
        0 if tried == 1 => Some("It passes on the one other schedule that was tried.".to_owned()),
        0 => Some(format!("It depends on timing, and fails on none of {tried} other schedules.")),
        _ => Some(format!(
            "It depends on timing, and fails on {failing} of {tried} other schedules."
        )),
    }
}
