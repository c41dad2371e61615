//! `bisect`: whether this commit has the bug of a case, for `git bisect run`.
//!
//! A schedule does not survive an edit, so a case that passes proves little. This also tries other
//! schedules and small changes of the plan, until the time is up.

use std::collections::BTreeMap;
use std::time::Instant;

use crashlab_harness::Violation;
use crashlab_harness::explain::perturbed;
use crashlab_harness::report::{Case, Reference, ScenarioRun};
use crashlab_harness::run::{RunOptions, has_hung};
use crashlab_harness::search::symptom;
use crashlab_harness::terminal::warn;
use crashlab_harness::trial::Trial;
use crashlab_harness::words::count;
use serde_json::json;

use super::args::BisectArgs;
use super::{Session, Status};

/// A variation is up to this many changes away from the case.
const CHANGES_MAX: u64 = 4;

impl Session<'_> {
    pub(super) fn bisect(&self, args: &BisectArgs) -> Status {
        let path = Reference::existing(&args.case, &["".as_ref()]).unwrap_or(args.case.clone());
        let wanted = match Case::load(&path) {
            Ok(case) => {
                case.invariant.map(|name| symptom(&name, &case.message.unwrap_or_default()))
            }
            Err(error) => {
                warn(format_args!("error: {error}"));
                return Status::Abort;
            }
        };
        let (status, runs, reason) = match ScenarioRun::of_file(self.suite, &path) {
            Ok(case) => search_round(&case, wanted.as_deref(), args),
            Err(error) => (Status::Skip, 0, error.to_string()),
        };
        let verdict = match status {
            Status::Held => "good",
            Status::Broken => "bad",
            _ => "skip",
        };
        self.tell(format_args!("{verdict}, after {}: {reason}", count(runs, "run")));
        self.emit(&json!({
            "verdict": verdict, "runs": runs, "reason": reason, "build": self.suite.build.commit,
        }));
        status
    }
}

/// Gives the verdict, the number of runs, and the reason. `wanted` is the case's symptom.
fn search_round(
    case: &ScenarioRun,
    wanted: Option<&str>,
    args: &BisectArgs,
) -> (Status, u64, String) {
    let started = Instant::now();
    let mut plan = case.plan.clone();
    let mut runs = 0;
    let mut passed = 0;
    let mut others = BTreeMap::new();
    while runs == 0 || started.elapsed() < args.time && !has_hung() {
        runs += 1;
        match case.trial.run(&plan, RunOptions::default()).map(|run| run.violation) {
            Ok(Some(found))
                if wanted
                    .is_none_or(|it| it == symptom(found.invariant.name(), &found.message)) =>
            {
                return (Status::Broken, runs, found.to_string());
            }
            Ok(Some(found)) => _ = others.insert(found.invariant.name(), found),
            Ok(None) => passed += 1,
            // A change that the scenario refuses says nothing.
            Err(_) => {}
        }
        plan = perturbed(if runs % CHANGES_MAX == 0 { &case.plan } else { &plan }, runs);
    }
    // Another failure that ends most runs could be hiding this one. One of the same invariant could
    // be this one, in other words.
    let is_in_doubt = |other: &Violation| {
        2 * passed < runs
            || has_hung()
            || wanted.is_some_and(|it| it.split(':').next() == Some(other.invariant.name()))
    };
    match others.into_values().find(is_in_doubt) {
        Some(other) => (Status::Skip, runs, format!("it fails in another way: {other}")),
        None if passed == 0 => (Status::Skip, runs, "no run could be made".to_owned()),
        None => (Status::Held, runs, "none failed as the case did".to_owned()),
    }
}
