//! `replay`, `shrink` and `sweep`: commands that work on one plan.

use std::path::PathBuf;

use serde_json::json;

use super::args::{FollowUp, ReplayArgs};
use super::{Session, Status};
use crate::Error;
use crate::case::digest_text;
use crate::console::{say, warn};
use crate::failure::Failure;
use crate::run::{divergence, has_hung};
use crate::specimen::{Origin, Specimen};
use crate::sweep::{IMAGES_SAMPLED, Sweep, Tally};
use crate::words::{count, time};
use crate::world::Watch;

impl Session<'_> {
    pub(super) fn replay(&self, args: &ReplayArgs) -> Result<Status, Error> {
        let specimen @ Specimen { subject, plan, .. } = &self.load(&args.one)?;
        let (id, until) = (subject.id(), args.until.map(u64::from));
        let record = args.trace.is_some() || args.check_determinism;
        let watch = Watch { record, until, ..Watch::default() };
        let mut outcome = subject.run(plan, watch.clone())?;
        if args.check_determinism && !has_hung() {
            outcome.violation =
                divergence(&outcome, &subject.run(plan, watch)?).or(outcome.violation);
        }
        let events = outcome.record.count;
        if let (Some(until), None, false) = (until, &outcome.snapshot, has_hung()) {
            return Err(Error::Usage(format!(
                "--until {until}: the run has only {}",
                count(events, "event")
            )));
        }
        if let (Origin::File(..), None, None) = (&specimen.origin, &outcome.violation, until) {
            let fired = |id| outcome.firings.iter().any(|firing| firing.fault == id);
            for fault in plan.faults.iter().filter(|fault| !fired(fault.id)) {
                warn(format_args!(
                    "note: the trigger of fault {} ({}) never came",
                    fault.id.0, fault.kind
                ));
            }
        }
        if args.trace.as_ref().is_some_and(|filter| filter.lines(&outcome).next().is_none()) {
            warn("note: no event matches the trace filter; try `--trace debug`");
        }
        for line in args.trace.iter().flat_map(|filter| filter.lines(&outcome)) {
            if self.json { warn(line) } else { say(line) }
        }

        let digest = digest_text(outcome.record.digest);
        let inquiry = self.inquiry(PathBuf::new(), false);
        let failures: Vec<Failure> =
            outcome.violation.iter().map(|v| inquiry.stated(specimen, v)).collect();
        if let Some(state) = &outcome.snapshot {
            self.tell(format_args!("{id} stopped at event #{events}, {state}"));
        } else if failures.is_empty() {
            let (operations, simulated) =
                (count(outcome.operations, "operation"), time(outcome.simulated));
            let faults = count(outcome.faults.values().sum::<u64>(), "fault");
            self.tell(format_args!(
                "PASSED {id}\n  {operations}, {faults}, {events} events, {simulated} simulated"
            ));
            self.tell(format_args!("  build   {}", self.suite.build.commit));
        }
        failures.iter().for_each(|failure| self.tell_failure(failure));
        self.tell(format_args!("  digest  {digest}"));
        self.emit(&json!({
            "id": id, "digest": digest, "build": self.suite.build.commit, "events": events,
            "excused": outcome.excused, "state": outcome.snapshot, "failures": failures,
        }));
        Ok(Status::of(&failures))
    }

    pub(super) fn shrink(&self, specimen: &Specimen, out: PathBuf) -> Result<Status, Error> {
        let id = specimen.subject.id();
        let failures = Vec::from_iter(self.inquiry(out, true).investigate(specimen)?);
        match failures.first() {
            Some(failure) => self.tell_failure(failure),
            None => self.tell(format_args!("PASSED {id}\n  there is nothing to shrink")),
        }
        self.emit(
            &json!({ "id": id, "steps_before": specimen.plan.steps(), "failures": failures }),
        );
        Ok(Status::of(&failures))
    }

    pub(super) fn sweep(&self, specimen: Specimen, follow_up: &FollowUp) -> Result<Status, Error> {
        let inquiry = self.inquiry(follow_up.out.dir()?, !follow_up.no_shrink);
        let id = specimen.subject.id();
        let (tally, failing) =
            Sweep::new(&specimen.subject, &specimen.plan).run(follow_up.jobs.get())?;
        if tally.crash_points == 0 && failing.is_none() {
            return Err(Error::Usage(format!(
                "{id} makes no disk call that a power loss could precede"
            )));
        }
        self.tell(format_args!("{id}, with its own faults left out: {}", describe(&tally)));
        let mut failures = Vec::new();
        if let Some(plan) = failing {
            let specimen = Specimen { plan, origin: Origin::Derived("sweep"), ..specimen };
            failures.push(inquiry.investigate_failing(&specimen)?);
        }
        match failures.first() {
            Some(failure) => self.tell_failure(failure),
            None => self.tell("every invariant held"),
        }
        self.emit(&json!({
            "id": id,
            "crash_points": tally.crash_points,
            "images": tally.images,
            "sampled_points": tally.sampled_points,
            "second_crashes": tally.second_crashes,
            "recovery_points": tally.recovery_points,
            "failures": failures,
        }));
        Ok(Status::of(&failures))
    }
}

fn describe(tally: &Tally) -> String {
    let Tally { crash_points, images, sampled_points, second_crashes, recovery_points } = tally;
    let coverage = match sampled_points {
        0 => "every image was tried at every point".to_owned(),
        _ => format!(
            "every image was tried at {} points; the other {sampled_points} have too many, \
             and got a sample of {}",
            crash_points - sampled_points,
            IMAGES_SAMPLED + 3
        ),
    };
    format!(
        "{}, {}\n  {coverage}\n  a second crash struck at {second_crashes} of {recovery_points} points inside recovery",
        count(*crash_points, "crash point"),
        count(*images, "image"),
    )
}
