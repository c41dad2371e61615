//! The cause of a failure, found by experiment.
//!
//! Each change that the disk lost or tore is spared in turn. If the run then passes, the failure
//! needs that loss. If no loss matters, faults are deleted in turn instead.

use std::collections::{BTreeMap, BTreeSet};

use crate::Error;
use crate::disk::{Change, ChangeId, ChangeKind, Fate, site_text};
use crate::plan::{Plan, PlanText};
use crate::random::derive;
use crate::search::symptom;
use crate::trial::Trial;
use crate::world::record::{Event, Incident, IncidentKind, Kind, Lane};
use crate::world::{Outcome, RunOptions};

/// The most losses tried one by one; the latest are chosen.
const SUSPECTS_MAX: usize = 200;
const LOSSES_SHOWN: usize = 4;
const EVENTS_SHOWN: usize = 12;

type LossKey = (Lane, ChangeId);

#[derive(Clone, Debug, Default)]
pub(crate) struct Cause {
    pub(crate) text: String,
    /// The losses that the failure needs.
    pub(crate) losses: Vec<(Lane, ChangeId)>,
}

/// `outcome` is a recorded run of `plan`.
pub(crate) fn explain(
    trial: &dyn Trial,
    plan: &Plan,
    text: &PlanText,
    outcome: &Outcome,
) -> Result<Cause, Error> {
    let sparing = |keys: &[LossKey]| {
        trial.run(plan, RunOptions { spared: keys.to_vec(), ..RunOptions::default() })
    };
    match by_losses(outcome, sparing)? {
        Some(cause) => Ok(cause),
        None => Ok(Cause { text: without_loss(trial, plan, text, outcome)?, losses: Vec::new() }),
    }
}

/// The losses that `outcome` needs, if any. `sparing` runs it again with some changes kept.
fn by_losses(
    outcome: &Outcome,
    sparing: impl Fn(&[LossKey]) -> Result<Outcome, Error>,
) -> Result<Option<Cause>, Error> {
    let suspects = losses(outcome);
    let (needed, together) = needed_losses(&suspects, sparing, |run| mends(outcome, run))?;
    if needed.is_empty() {
        return Ok(None);
    }
    let shown = needed.iter().take(LOSSES_SHOWN).map(|key| describe(suspects[key], outcome));
    let mut lines: Vec<String> = shown.collect();
    if needed.len() > LOSSES_SHOWN {
        lines.push(format!("The report marks {} more.", needed.len() - LOSSES_SHOWN));
    }
    match needed.len() {
        1 => {}
        _ if together => lines.push("The failure goes only if all of these survive.".to_owned()),
        _ => lines.push("The failure goes if any one of these survives.".to_owned()),
    }
    Ok(Some(Cause { text: lines.join("\n"), losses: needed }))
}

/// A hash of the invariant and the lines whose work was lost, or else of the symptom.
pub(crate) fn fingerprint(outcome: &Outcome, cause: &Cause) -> String {
    let (invariant, lost) = (outcome.invariant().unwrap_or_default(), losses(outcome));
    let needed = cause.losses.iter().filter_map(|key| lost.get(key));
    let sites: BTreeSet<String> = needed.map(|(_, change)| site_text(change.site)).collect();
    let text = match &outcome.violation {
        Some(violation) if sites.is_empty() => symptom(invariant, &violation.message),
        _ => format!("{invariant} {sites:?}"),
    };
    format!("{:012x}", derive(0, &text) >> 16)
}

/// Whether `run` is rid of the failure of `original`. The same mistake may well lose something
/// else at a later moment, and that is another failure.
fn mends(original: &Outcome, run: &Outcome) -> bool {
    let last_loss = |run: &Outcome| run.record.incidents.last().map(|incident| incident.at);
    let supposed = run.record.supposed_crash().is_some();
    run.violation.is_none() || (supposed && last_loss(run) > last_loss(original))
}

type Losses<'a> = BTreeMap<LossKey, (&'a Incident, &'a Change)>;

fn losses(outcome: &Outcome) -> Losses<'_> {
    let mut found = Losses::new();
    for incident in &outcome.record.incidents {
        for change in incident.report.changes.iter().filter(|c| c.fate != Fate::Survived) {
            found.entry((incident.lane, change.id)).or_insert((incident, change));
        }
    }
    found
}

/// The losses whose sparing mends the run, and whether it takes all of them together.
fn needed_losses(
    suspects: &Losses<'_>,
    sparing: impl Fn(&[LossKey]) -> Result<Outcome, Error>,
    mended: impl Fn(&Outcome) -> bool,
) -> Result<(Vec<LossKey>, bool), Error> {
    let mut keys: Vec<LossKey> = suspects.keys().copied().collect();
    keys.drain(..keys.len().saturating_sub(SUSPECTS_MAX));
    // Sparing a change spares those it depends on, so each one that mends the run is listed with
    // the earlier ones that it saved too.
    let mut cures: Vec<(LossKey, BTreeSet<LossKey>)> = Vec::new();
    for key in &keys {
        let outcome = sparing(&[*key])?;
        if mended(&outcome) {
            let (incident, _) = suspects[key];
            let same = |other: &&Incident| (other.lane, other.at) == (incident.lane, incident.at);
            let twin = outcome.record.incidents.iter().find(same);
            let earlier = suspects.keys().filter(|other| other.0 == key.0 && other.1 < key.1);
            let still_lost = |id| {
                twin.is_some_and(|twin| {
                    twin.report.changes.iter().any(|c| c.id == id && c.fate != Fate::Survived)
                })
            };
            cures.push((*key, earlier.filter(|other| !still_lost(other.1)).copied().collect()));
        }
    }
    let by_proxy = |saved: &BTreeSet<LossKey>| cures.iter().any(|(other, _)| saved.contains(other));
    let direct: Vec<LossKey> =
        cures.iter().filter(|(_, saved)| !by_proxy(saved)).map(|(key, _)| *key).collect();
    if !direct.is_empty() || keys.len() < 2 || !mended(&sparing(&keys)?) {
        return Ok((direct, false));
    }
    for index in (0..keys.len()).rev() {
        let key = keys.remove(index);
        if !mended(&sparing(&keys)?) {
            keys.insert(index, key);
        }
    }
    Ok((keys, true))
}

fn describe((incident, change): (&Incident, &Change), outcome: &Outcome) -> String {
    let (site, at) = (site_text(change.site), incident.at);
    let node = outcome.record.name(incident.lane);
    let verb = match change.kind {
        ChangeKind::Write(_) => "written",
        ChangeKind::Resize { .. } => "resized",
        ChangeKind::Create => "created",
        ChangeKind::Rename(_) => "renamed",
        ChangeKind::Remove => "removed",
    };
    let fate = match &change.fate {
        Fate::Torn(kept) if !kept.is_empty() => {
            let ranges: Vec<String> = kept.iter().map(|range| format!("{range:?}")).collect();
            format!("torn, leaving {}", ranges.join(", "))
        }
        Fate::Torn(_) => "left half done, with both names in place".to_owned(),
        _ => "lost".to_owned(),
    };
    let sync = match change.path.rsplit_once('/') {
        _ if !change.is_name() => format!("the file {}", change.path),
        Some((dir, _)) => format!("the directory {dir}/"),
        None => "the root directory".to_owned(),
    };
    let reason = match incident.kind {
        IncidentKind::PowerLoss => {
            format!("{sync} was not synced before {node} lost power at {at}")
        }
        IncidentKind::Supposed => format!("{sync} was not synced before the promise made at {at}"),
        IncidentKind::FailedSync(call) => format!(
            "the sync of {sync}{} failed at {at}. That marked its pages clean, so no later sync \
             writes them: only writing them again does",
            call.map(|call| format!(" at {}", site_text(call))).unwrap_or_default()
        ),
    };
    format!("{change} was {fate}. It was {verb} at {site}, and {reason}.")
}

fn without_loss(
    trial: &dyn Trial,
    plan: &Plan,
    text: &PlanText,
    outcome: &Outcome,
) -> Result<String, Error> {
    let mut needed = Vec::new();
    for (number, step) in (1..).zip(&text.steps).filter(|(_, step)| step.is_fault) {
        let without = trial.run(&plan.without(&[step.id]), RunOptions::default())?;
        if without.invariant() != outcome.invariant() {
            needed.push(format!("step {number} ({})", step.text));
        }
    }
    let has_crash = plan.faults.iter().any(|fault| fault.kind.is_crash());
    let mut lines = vec![match (needed.join(" and "), trial.is_scheduled() || has_crash) {
        (needed, _) if needed.is_empty() => {
            "no lost write explains it, and it needs no planned fault.".to_owned()
        }
        (needed, false) => format!("it needs no crash, only the failed call of {needed}."),
        (needed, true) => format!("no lost write explains it. It needs {needed}."),
    }];

    let (record, violation) = (&outcome.record, outcome.violation.as_ref());
    let about = violation.and_then(|violation| violation.subject.as_deref());
    // A scenario that does not say what its operations are about gets the latest of them all.
    let touches = |event: &Event, name| event.payload.entities().iter().any(|e| e.is_named(name));
    let about = about.filter(|name| record.events.iter().any(|event| touches(event, name)));
    let events = record.events.iter().filter(|event| {
        let relevant = match (event.payload.kind(), about) {
            (Kind::Fault, _) => true,
            (_, Some(about)) => touches(event, about),
            (kind, None) => matches!(kind, Kind::Op | Kind::Node | Kind::Note),
        };
        relevant && record.supposed_crash().is_none_or(|supposed| event.at <= supposed.at)
    });
    let events: Vec<_> = events.collect();
    if !events.is_empty() {
        lines.push(match about {
            Some(about) => format!("The last faults, and events that touched {about}:"),
            None => "The last events:".to_owned(),
        });
        for event in &events[events.len().saturating_sub(EVENTS_SHOWN)..] {
            lines.push(format!(" {:>9}  {}", event.at, record.text(&event.payload)));
        }
    }
    Ok(lines.join("\n"))
}
