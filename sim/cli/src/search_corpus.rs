//! `replay` of a search corpus: a stored list of plans for one scenario. No command writes one.

use std::path::{Path, PathBuf};

use crashlab_harness::Error;
use crashlab_harness::plan::Plan;
use crashlab_harness::report::stored::JsonFile;
use crashlab_harness::report::{Reference, Reproducer};
use crashlab_harness::run::{RunOptions, has_hung};
use crashlab_harness::terminal::{lose_result, warn};
use crashlab_harness::trial::{SeedId, Trial};
use crashlab_harness::words::count;
use serde::Deserialize;
use serde_json::json;

use super::args::ReplayArgs;
use super::{Session, Status};

const FORMAT: u64 = 1;

#[derive(Deserialize)]
struct SearchCorpus {
    scenario: String,
    plans: Vec<Plan>,
}

pub(super) fn is_search_corpus(path: &Path) -> bool {
    JsonFile::read(path, "search corpus").is_ok_and(|file| file.value.get("plans").is_some())
}

impl Session<'_> {
    /// Runs each plan if the file is a search corpus. Anything else is left to the caller.
    pub(super) fn replay_corpus(&self, args: &ReplayArgs) -> Result<Option<Status>, Error> {
        let path = Reference::existing(&args.one.reference, &[Path::new("")]);
        let Some(path) = path.filter(|path| is_search_corpus(path)) else { return Ok(None) };
        if args.observes_one_run() || args.one.draw.is_given() {
            return Err(Error::Usage("a search corpus takes no option but --bug".to_owned()));
        }
        let SearchCorpus { scenario, plans } =
            JsonFile::read(&path, "search corpus")?.parse(FORMAT)?;
        let trial = args
            .one
            .trial(self.suite, SeedId { scenario: scenario.clone(), seed: 0, bug: None })?;
        let reporter = self.reporter(PathBuf::from("reports"), false);
        let mut ran = 0;
        let mut operations = 0;
        let mut failures = Vec::new();
        for (number, plan) in (1..).zip(&plans).take_while(|_| !has_hung()) {
            if let Err(error) = trial.validate(plan) {
                warn(format_args!("note: plan {number} was not run, since {error}"));
                continue;
            }
            let checked = trial.run(plan, RunOptions::default()).and_then(|outcome| {
                ran += 1;
                operations += outcome.operations;
                let failing = Reproducer::derived(&trial, plan.clone(), "corpus");
                outcome.violation.map(|_| reporter.investigate_failing(&failing)).transpose()
            });
            match checked {
                Ok(failure) => failures.extend(failure),
                Err(error) => lose_result(format_args!("plan {number}: {error}")),
            }
        }
        if failures.is_empty() && (ran == 0 || ran < plans.len()) {
            let all = count(plans.len(), "plan");
            return Err(Error::CannotTell(format!("{ran} of {all} could be run, and none failed")));
        }
        failures.iter().for_each(|failure| self.tell_failure(failure));
        let all = count(plans.len(), "plan");
        self.tell(format_args!("{scenario}: {ran} of {all} ran, and {} failed", failures.len()));
        self.emit(&json!({
            "scenario": scenario, "plans": plans.len(), "ran": ran, "operations": operations, "failures": failures,
        }));
        Ok(Some(Status::of(&failures)))
    }
}
