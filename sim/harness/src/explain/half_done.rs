//! The step that a kill leaves half done.
//!
//! A kill loses nothing, so it fails only between two calls that should have been one. Moving the kill back
//! and forth finds both. Kills that follow the same kind of first call have one cause.

use crashlab_disk::Action;

use super::experiments::Lab;
use crate::plan::{Anchor, Plan, When};
use crate::record::{Event, Moment, Payload, Record};
use crate::run::{Outcome, RunOptions};

/// How many crash points the kill is moved in each direction.
const REACH: usize = 200;

pub(super) struct HalfDone {
    pub(super) sentence: String,
    /// The likeness of the event that begins it.
    pub(super) likeness: u64,
}

/// The last event before the last crash of blocking code or a recorded program that can have changed what a
/// check finds or expects.
pub(crate) fn step_before_the_crash(record: &Record) -> Option<&Event> {
    let restart =
        record.events.iter().rposition(|event| matches!(event.payload, Payload::ProcessStarted))?;
    record.events[..restart].iter().rfind(|event| match &event.payload {
        Payload::Disk(call, _) => {
            !call.action.only_reads() && !call.action.is_sync() && call.action != Action::Close
        }
        other => matches!(other, Payload::Replied(..)),
    })
}

/// `plan` fails, and its last fault is a kill.
pub(super) fn find(lab: &Lab<'_>, plan: &Plan) -> Option<HalfDone> {
    let mut earlier = plan.clone();
    let kill = earlier.faults.pop()?;
    let When::Call(own_call) = kill.when else { return None };
    let survey =
        lab.trial.run(&earlier, RunOptions { survey: true, ..RunOptions::default() }).ok()?;
    let failing = lab.trial.record(plan).ok()?.record;
    let restart =
        failing.events.iter().rfind(|event| matches!(event.payload, Payload::ProcessStarted))?;
    let Moment::Call(struck) = restart.at else { return None };
    // A kill inside recovery counts its calls from the crash before it.
    let elapsed = struck.checked_sub(own_call)?;
    let kill_at = |call: u32| {
        let mut plan = plan.clone();
        plan.faults.last_mut()?.when = When::Call(call.checked_sub(elapsed)?);
        lab.trial.record(&plan).ok()
    };
    let mut calls = Vec::from_iter(survey.crash_points.iter().map(|point| point.call));
    calls.dedup();
    let (before, after) = calls.split_at(calls.partition_point(|call| *call <= struck));
    let fails = |run: &Outcome| run.invariant() == lab.failure.invariant();
    let earlier_runs = before.iter().rev().take(REACH + 1).map_while(|call| kill_at(*call));
    let (steps_back, first) = earlier_runs.take_while(fails).enumerate().last()?;
    let mended = after.iter().take(REACH).map_while(|call| kill_at(*call)).find(|run| !fails(run));

    let beginning = step_before_the_crash(&first.record).filter(|_| steps_back < REACH);
    let from = match beginning {
        Some(event) => format!("from {}", describe(&first.record, event)),
        None if steps_back < REACH => "from the start".to_owned(),
        None => format!("from more than {REACH} crash points earlier"),
    };
    let until = mended.as_ref().and_then(|run| {
        Some(format!(" until {}", describe(&run.record, step_before_the_crash(&run.record)?)))
    });
    let place = if kill.after == Anchor::Start { "A step" } else { "A step of recovery" };
    Some(HalfDone {
        sentence: format!(
            "{place} is left half done: a kill breaks the check {from}{}.",
            until.unwrap_or_default()
        ),
        likeness: beginning.map_or(0, |event| event.payload.likeness()),
    })
}

fn describe(record: &Record, event: &Event) -> String {
    let what = match &event.payload {
        Payload::Disk(call, _) if call.action == Action::SetLen(0) => {
            format!("the truncation of {}", call.path)
        }
        Payload::Disk(call, _) => format!("`{call}`"),
        _ => format!("the acknowledgement ({})", record.text(event)),
    };
    match (&event.payload, event.origin.caller()) {
        (Payload::Disk(..), Some(caller)) => {
            format!("{what} by `{}` ({})", caller.process, event.at)
        }
        (Payload::Disk(..), None) => format!("{what} ({})", event.at),
        _ => what,
    }
}
