//! The lost writes that a failure needs, found by experiment.
//!
//! Each change that the disk lost or tore is spared in turn. If the run then passes, the failure
//! may need that loss. But sparing also shifts the schedule of all that follows, so a loss is named
//! only if sparing it mends the run on other schedules too.

use std::collections::{BTreeMap, BTreeSet};

use crashlab_disk::{Action, Call, Change, ChangeId, ChangeKind, Fate, site_text};

use super::experiments::{Lab, Schedule, Variation};
use super::source::Sources;
use crate::plan::{FaultKind, Plan};
use crate::record::{Caller, Entity, EventId, Incident, IncidentKind, Lane, Payload, Record};
use crate::run::Outcome;
use crate::trial::Trial;
use crate::words::count;

/// The most losses that are tried one by one. The latest are chosen.
const TRIED_MAX: usize = 200;
const SHOWN: usize = 4;
/// A torn write that left more pieces than this is summed up.
const PIECES_SHOWN: usize = 3;
/// How many other schedules are searched for ones that fail, and how many of those are used.
const SCHEDULES: usize = 8;
const CONFIRMATIONS: usize = 4;

pub type LossKey = (Lane, ChangeId);

type AllLosses<'a> = BTreeMap<LossKey, (&'a Incident, &'a Change)>;

#[derive(Default)]
pub(super) struct Losses {
    pub(super) keys: Vec<LossKey>,
    /// Whether the failure goes only if all of them survive.
    together: bool,
    /// Whether other schedules disagree about one of them.
    uncertain: bool,
    /// How many more mend the run on its own schedule, and could not be confirmed on another.
    unconfirmed: usize,
}

pub(super) fn needed(lab: &Lab<'_>) -> Losses {
    let all = all_losses(&lab.failure.record);
    let mut keys: Vec<LossKey> = all.keys().copied().collect();
    keys.sort_by_key(|key| (all[key].0.number, *key));
    let mended = |keys: &[LossKey]| {
        lab.run(&Variation::sparing(keys)).is_some_and(|run| mends(lab.failure, &run))
    };
    let most = lab.affordable(TRIED_MAX);
    // Where runs are costly, halving finds the few that are worth trying one by one.
    while lab.trial.runs_programs() && keys.len() > most {
        let (earlier, later) = keys.split_at(keys.len() / 2);
        let Some(half) = [later, earlier].into_iter().find(|half| mended(half)) else { break };
        keys = half.to_vec();
    }
    keys.drain(..keys.len() - most.min(keys.len()));

    let mut losses = Losses::default();
    for key in direct_cures(lab, &all, &keys) {
        losses.confirm(lab, &all, &[key]);
    }
    if losses.keys.is_empty() && losses.unconfirmed == 0 && keys.len() > 1 && mended(&keys) {
        for index in (0..keys.len()).rev() {
            let key = keys.remove(index);
            if !mended(&keys) {
                keys.insert(index, key);
            }
        }
        losses.confirm(lab, &all, &keys);
        losses.together = true;
    }
    losses
}

/// What one of a plan's power losses took.
pub(super) struct PowerLoss {
    /// The power loss's index among the plan's faults.
    pub(super) fault: usize,
    pub(super) lost: Vec<ChangeId>,
    /// The first change that it lost, and every unsynced one after that.
    pub(super) from_first_lost: Vec<ChangeId>,
}

/// The plan must be one whose faults strike in their order, as those of blocking code do.
pub(super) fn power_losses(plan: &Plan, outcome: &Outcome) -> Vec<PowerLoss> {
    let faults =
        (0..plan.faults.len()).filter(|index| plan.faults[*index].kind == FaultKind::PowerLoss);
    let incidents =
        outcome.record.incidents.iter().filter(|incident| incident.kind == IncidentKind::PowerLoss);
    let describe = |(fault, incident): (usize, &Incident)| {
        let changes = incident.report.changes.iter();
        let has_survived = |change: &&Change| change.fate == Fate::Survived;
        let lost = changes
            .clone()
            .filter(|change| !has_survived(change))
            .map(|change| change.id)
            .collect();
        PowerLoss {
            fault,
            lost,
            from_first_lost: changes.skip_while(has_survived).map(|change| change.id).collect(),
        }
    };
    faults.zip(incidents).map(describe).collect()
}

fn all_losses(record: &Record) -> AllLosses<'_> {
    let mut found = AllLosses::new();
    for incident in &record.incidents {
        for change in incident.report.changes.iter().filter(|c| c.fate != Fate::Survived) {
            found.entry((incident.lane, change.id)).or_insert((incident, change));
        }
    }
    found
}

/// Whether `run` is rid of the failure of `original`. The same mistake may well lose something
/// else at a later moment, and that is another failure.
fn mends(original: &Outcome, run: &Outcome) -> bool {
    let last_loss = |run: &Outcome| run.record.incidents.last().map(|incident| incident.at);
    let hypothetical = run.record.hypothetical_crash().is_some();
    run.violation.is_none() || (hypothetical && last_loss(run) > last_loss(original))
}

/// The losses whose sparing alone mends the run. Sparing a change also spares those that it depends
/// on, so one that merely saves another cure is left out.
fn direct_cures(lab: &Lab<'_>, all: &AllLosses<'_>, keys: &[LossKey]) -> Vec<LossKey> {
    let mut cures: Vec<(LossKey, BTreeSet<LossKey>)> = Vec::new();
    for key in keys {
        let run = lab.run(&Variation::sparing(&[*key]));
        let Some(run) = run.filter(|run| mends(lab.failure, run)) else { continue };
        let (incident, _) = all[key];
        let same = |other: &&Incident| (other.lane, other.at) == (incident.lane, incident.at);
        let twin = run.record.incidents.iter().find(same);
        let still_lost = |id| {
            let mut changes = twin.iter().flat_map(|twin| &twin.report.changes);
            changes.any(|change| change.id == id && change.fate != Fate::Survived)
        };
        let earlier = all.keys().filter(|other| other.0 == key.0 && other.1 < key.1);
        cures.push((*key, earlier.filter(|other| !still_lost(other.1)).copied().collect()));
    }
    let by_proxy = |saved: &BTreeSet<LossKey>| cures.iter().any(|(other, _)| saved.contains(other));
    cures.iter().filter(|(_, saved)| !by_proxy(saved)).map(|(key, _)| *key).collect()
}

impl Losses {
    /// Takes `keys`, whose sparing mends the run, unless other schedules show that to be chance.
    fn confirm(&mut self, lab: &Lab<'_>, all: &AllLosses<'_>, keys: &[LossKey]) {
        let incidents = keys.iter().map(|key| all[key].0);
        let Some(incident) = incidents.max_by_key(|incident| incident.number) else { return };
        // The oracle recovers outside the run's schedule, and blocking code has no schedule.
        if incident.kind == IncidentKind::Hypothetical || !lab.trial.is_scheduled() {
            return self.keys.extend(keys);
        }
        let mut results = Vec::new();
        for schedule in Schedule::from_event(incident.number + 1, lab.affordable(SCHEDULES)) {
            let plain = Variation::on(Some(schedule));
            let failing = lab.run(&plain).filter(|run| run.invariant() == lab.failure.invariant());
            let spared = |_: &Outcome| lab.run(&Variation { spared: keys.to_vec(), ..plain });
            if let Some((failing, spared)) = failing.as_ref().zip(failing.as_ref().and_then(spared))
            {
                results.push(mends(failing, &spared));
            }
            if results.len() == CONFIRMATIONS {
                break;
            }
        }
        let mended = results.iter().filter(|mended| **mended).count();
        // A loss that the rest of the run depends on makes most later schedules fail. If few do,
        // any disturbance would have mended the run.
        if results.len() < CONFIRMATIONS.min(lab.affordable(SCHEDULES))
            || 2 * mended <= results.len()
        {
            self.unconfirmed += keys.len();
        } else {
            self.uncertain |= mended < results.len();
            self.keys.extend(keys);
        }
    }

    /// Each needed loss, with the call that made the change if the record has it.
    pub(super) fn each<'a>(&self, record: &'a Record) -> Vec<Loss<'a>> {
        let all = all_losses(record);
        let loss = |(incident, change): &(&'a Incident, &'a Change)| Loss {
            incident,
            change,
            call: call_that_made(record, incident, change),
        };
        self.keys.iter().filter_map(|key| all.get(key)).map(loss).collect()
    }

    /// The lines whose work was lost. In a recorded program, they are the syncs that are missing.
    pub(super) fn lines(
        &self,
        trial: &dyn Trial,
        record: &Record,
        sources: &Sources,
    ) -> BTreeSet<String> {
        let line = |loss: &Loss<'_>| match loss.caller(record) {
            Some(_) if let Some(family) = trial.family_of(&loss.change.path) => family.to_owned(),
            Some(_) => format!("{} {}", loss.change.is_name(), loss.change.path_pattern()),
            None => loss.line(record, sources),
        };
        self.each(record).iter().map(line).collect()
    }

    pub(super) fn sentences(
        &self,
        trial: &dyn Trial,
        record: &Record,
        sources: &Sources,
    ) -> Vec<String> {
        let all = self.each(record);
        let mut lines = Vec::from_iter(all.iter().take(SHOWN).map(|l| l.sentence(record, sources)));
        if all.len() > SHOWN {
            lines.push(format!("The report marks {} more.", all.len() - SHOWN));
        }
        match all.len() {
            0 | 1 => {}
            _ if self.together => {
                lines.push("The failure goes only if all of these survive.".into())
            }
            _ => lines.push("The failure goes if any one of these survives.".into()),
        }
        let families = all.iter().filter_map(|loss| trial.family_of(&loss.change.path));
        lines.extend(BTreeSet::from_iter(families).into_iter().map(str::to_owned));
        lines
    }

    pub(super) fn doubt(&self) -> Option<String> {
        if self.uncertain {
            Some("This is not certain: on some schedules it fails even without the loss.".into())
        } else if self.keys.is_empty() && self.unconfirmed > 0 {
            Some(format!(
                "Sparing {} mends this one run, but other schedules do not confirm that.",
                count(self.unconfirmed, "lost change")
            ))
        } else {
            None
        }
    }
}

fn call_that_made(record: &Record, incident: &Incident, change: &Change) -> Option<EventId> {
    if let Some(call) = record.made_by.get(&(incident.lane, change.id)) {
        return Some(*call);
    }
    let candidates = record.iter().rev().filter(|(id, event)| {
        Some(*id) <= incident.event
            && event.lane == incident.lane
            && event.origin.site() == Some(change.site)
            && matches!(&event.payload, Payload::Disk(call, _) if !call.action.is_sync())
    });
    let fit = |payload: &Payload| {
        let same_range = match (payload, &change.kind) {
            (
                Payload::Disk(Call { action: Action::Write(asked), .. }, _),
                ChangeKind::Write(made),
            ) => asked.start == made.start,
            _ => false,
        };
        // The file may have been renamed since.
        (same_range, payload.entities().contains(&Entity::File(&change.path)))
    };
    candidates.max_by_key(|(id, event)| (fit(&event.payload), *id)).map(|(id, _)| id)
}

pub(super) struct Loss<'a> {
    pub(super) incident: &'a Incident,
    change: &'a Change,
    pub(super) call: Option<EventId>,
}

impl Loss<'_> {
    fn caller<'a>(&self, record: &'a Record) -> Option<&'a Caller> {
        record[self.call?].origin.caller()
    }

    /// Who made the change, and where.
    fn author(&self, record: &Record, sources: &Sources) -> String {
        let (Some(Caller { process, syscall, .. }), Some(call)) = (self.caller(record), self.call)
        else {
            return format!("at {}", self.line(record, sources));
        };
        let frames =
            record[call].origin.stack().map(|stack| sources.own_frames(stack)).unwrap_or_default();
        let users = frames.iter().find(|place| sources.is_users(place)).or(frames.first());
        if let Some(users) = users.filter(|_| process.is_empty()) {
            let inner = frames.first().filter(|inner| *inner != users);
            let inner = inner.map(|inner| format!(" (inside {})", inner.brief()));
            return format!("at {}{}", users.brief(), inner.unwrap_or_default());
        } else if process.is_empty() {
            return format!("by `{syscall}` at {}", record[call].at);
        }
        let line = frames.first().map(|place| format!(" at {}", place.brief()));
        format!("by `{process}` ({syscall}, {}){}", record[call].at, line.unwrap_or_default())
    }

    /// The line that made the change. Behind an adapter, that is the engine's line.
    fn line(&self, record: &Record, sources: &Sources) -> String {
        let stack = self.call.and_then(|call| record[call].origin.stack());
        let site = site_text(self.change.site);
        match stack.and_then(|stack| sources.caller_in_another_crate(self.change.site, stack)) {
            Some(caller) if sources.own_site(self.change.site).is_none() => {
                format!("{}:{}", caller.file, caller.line)
            }
            Some(engine) => format!("{}:{} (through {site})", engine.file, engine.line),
            None => site,
        }
    }

    fn sentence(&self, record: &Record, sources: &Sources) -> String {
        let Self { incident, change, .. } = self;
        let at = incident.at;
        let node = record.name(incident.lane);
        let verb = change.kind.past_participle();
        // A rename that is half done has saved its new name, and not the removal of the old one.
        let unsaved = match (&change.kind, &change.fate) {
            (ChangeKind::Rename(from), Fate::Torn(_)) => from,
            _ => &change.path,
        };
        let sync = match unsaved.rsplit_once('/') {
            _ if !change.is_name() => format!("the file {}", change.path),
            Some((dir, _)) => format!("the directory {dir}/"),
            None => "the root directory".to_owned(),
        };
        let reason = match incident.kind {
            IncidentKind::PowerLoss => {
                format!("{sync} was not synced before {node} lost power at {at}")
            }
            IncidentKind::Hypothetical => {
                format!("{sync} was not synced before the promise made at {at}")
            }
            IncidentKind::FailedSync(call) => format!(
                "the sync of {sync}{} failed at {at}. That marked its pages clean, so no later sync \
                 writes them: only writing them again does",
                call.map(|call| format!(" at {}", site_text(call))).unwrap_or_default()
            ),
        };
        let fate = fate_text(&change.fate);
        let author = self.author(record, sources);
        let garbage = if change.shows_garbage {
            " The file grew all the same, and shows garbage where the data is missing."
        } else {
            ""
        };
        format!("{change} was {fate}. It was {verb} {author}, and {reason}.{garbage}")
    }
}

fn fate_text(fate: &Fate) -> String {
    match fate {
        Fate::Torn(kept) if kept.is_empty() => {
            "left half done, with both names in place".to_owned()
        }
        Fate::Torn(kept) if kept.len() <= PIECES_SHOWN => {
            let ranges = Vec::from_iter(kept.iter().map(|range| format!("{range:?}")));
            format!("torn, leaving {}", ranges.join(", "))
        }
        Fate::Torn(kept) => {
            let bytes: u64 = kept.iter().map(|range| range.end - range.start).sum();
            format!("torn, leaving {bytes} of its bytes in {} pieces", kept.len())
        }
        _ => "lost".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_is_torn_into_many_pieces_is_summed_up() {
        let torn = |pieces| Fate::Torn((0..pieces).map(|n| n * 1024..n * 1024 + 512).collect());
        assert_eq!(fate_text(&torn(2)), "torn, leaving 0..512, 1024..1536");
        assert_eq!(fate_text(&torn(100)), "torn, leaving 51200 of its bytes in 100 pieces");
    }
}
