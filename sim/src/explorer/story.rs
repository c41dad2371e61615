//! One way for things to go wrong, as data: which operations, which failed call, which crashes.

use std::fmt::Debug;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Explorer;
use super::life::Life;
use crate::disk::{CallKind, ChangeId, CrashReport, Disk, Survival};
use crate::world::{EventKind, Incident, IncidentKind, Lane, Outcome};

const PROCESS: Lane = Lane(0);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Story {
    /// Places in the explorer's list.
    pub(super) operations: Vec<usize>,
    pub(super) bad_call: Option<BadCall>,
    /// Of the workload, and then of each recovery.
    pub(super) crashes: Vec<Crash>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BadCall {
    pub(super) call: u32,
    /// Picks among the ways in which such a call fails.
    pub(super) variant: u8,
}

impl BadCall {
    pub(super) fn variants(kind: CallKind) -> u8 {
        match kind {
            CallKind::Sync => 4,
            CallKind::Write => 2,
            _ => 1,
        }
    }

    pub(super) fn is_short(self) -> bool {
        self.variant == 1
    }

    pub(super) fn how(self, kind: CallKind) -> &'static str {
        if kind == CallKind::Write && self.is_short() { "takes only a prefix" } else { "fails" }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Crash {
    /// It comes just before this call of its life, counting from 1.
    pub(super) call: u32,
    /// What a power loss keeps. With none the process is killed, and the cache stays.
    pub(super) survival: Option<Survival>,
}

impl Crash {
    /// What it leaves of `disk`.
    pub(super) fn strike(&self, disk: &Disk) -> (Disk, Option<CrashReport>) {
        let after = disk.fork();
        let report = self.survival.as_ref().map(|survival| after.power_loss(survival));
        if report.is_none() {
            after.kill_process();
        }
        after.heal();
        (after, report)
    }
}

impl Story {
    pub(super) fn steps(&self) -> usize {
        self.operations.len() + usize::from(self.bad_call.is_some()) + self.crashes.len()
    }
}

/// A run of a story.
pub(super) struct Telling {
    pub(super) outcome: Outcome,
    /// Each step in words, and whether it is a fault.
    pub(super) steps: Vec<(String, bool)>,
    /// The calls of earlier lives.
    elapsed: u32,
}

impl Telling {
    fn at(&self, call: u32) -> Duration {
        Duration::from_micros(u64::from(self.elapsed) + u64::from(call))
    }

    fn event(&mut self, call: u32, kind: EventKind, text: &str) {
        let stamp = (self.at(call), PROCESS, kind);
        self.outcome.record.record(stamp, 0, None, || text.to_owned());
    }

    fn incident(&mut self, call: u32, kind: IncidentKind, report: CrashReport) {
        let incident = Incident { at: self.at(call), lane: PROCESS, kind, report };
        self.outcome.record.incidents.push(incident);
    }

    /// Adds what happened in a life before its call `end`, and gives that call in words.
    fn follow(&mut self, life: &Life, end: u32, mut started: usize) -> Option<String> {
        for note in &life.notes {
            let is_start = note.kind == EventKind::Op && self.outcome.operations.is_multiple_of(2);
            if note.call > end || (note.call == end && note.kind != EventKind::Op) {
                return Some(note.text.clone());
            } else if is_start && started == 0 {
                continue;
            }
            let stamp = (self.at(note.call), PROCESS, note.kind);
            self.outcome.record.record(stamp, 0, note.site, || note.text.clone());
            self.outcome.operations += u64::from(note.kind == EventKind::Op);
            if is_start {
                started -= 1;
                self.steps.push((note.text.clone(), false));
            } else if note.kind == EventKind::Fault {
                self.steps.push((format!("call {}: {}", note.call, note.text), true));
                if !life.dropped.is_empty() {
                    let report = CrashReport { changes: life.dropped.clone(), files: Vec::new() };
                    self.incident(note.call, IncidentKind::FailedSync(note.site), report);
                }
            }
        }
        None
    }
}

impl<Op: Clone + Debug> Explorer<'_, Op> {
    pub(super) fn ops_of(&self, story: &Story) -> Vec<Op> {
        story.operations.iter().filter_map(|index| self.operations.get(*index)).cloned().collect()
    }

    /// Runs the crashes of `story` on a life of its workload, with some changes made to survive.
    pub(super) fn tell(&self, story: &Story, workload: &Life, spared: &[ChangeId]) -> Telling {
        let lanes = vec!["the machine".to_owned()];
        let mut outcome = Outcome { lanes, counts_calls: true, ..Outcome::default() };
        outcome.record.recording = true;
        let mut telling = Telling { outcome, steps: Vec::new(), elapsed: 0 };
        let (ops, mut recovery) = (self.ops_of(story), None);
        let last = story.crashes.first().and_then(|crash| workload.moment(crash.call));
        let standing = last.map(|moment| &moment.standing);
        let started = standing.map_or(ops.len(), |standing| standing.started);
        for crash in &story.crashes {
            let life = recovery.as_ref().unwrap_or(workload);
            let (Some(moment), Some(standing)) = (life.moment(crash.call), standing) else { break };
            let next = telling.follow(life, crash.call, started);
            let call = telling.at(crash.call).as_micros();
            let place = match (next, recovery.is_some()) {
                (Some(next), false) => format!("before call {call} ({next})"),
                (Some(next), true) => format!("in recovery, before call {call} ({next})"),
                (None, false) => "after the last call".to_owned(),
                (None, true) => "after recovery".to_owned(),
            };
            let text = match &crash.survival {
                Some(survival) => format!("power loss {place}, {survival}"),
                None => format!("kill {place}"),
            };
            telling.event(crash.call, EventKind::Fault, &text);
            telling.steps.push((text, true));

            let disk = moment.disk.fork();
            disk.spare(spared.iter().copied());
            let (image, report) = crash.strike(&disk);
            if let Some(report) = report {
                telling.incident(crash.call, IncidentKind::PowerLoss, report);
            }
            telling.elapsed = telling.elapsed.saturating_add(crash.call);
            telling.event(0, EventKind::Node, "the check starts");
            recovery = Some(self.recover(image, standing, &ops));
        }
        let life = recovery.as_ref().unwrap_or(workload);
        telling.follow(life, u32::MAX, started);
        if let Some(violation) = &life.violation {
            telling.event(
                life.calls.len() as u32 + 1,
                EventKind::Violation,
                &violation.to_string(),
            );
        }
        telling.outcome.violation.clone_from(&life.violation);
        telling
    }
}
