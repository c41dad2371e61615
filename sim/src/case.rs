//! A case: a saved plan, which outlives changes to the strategies that drew it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::id::SeedId;
use crate::plan::{Narrowing, Plan};
use crate::suite::{Build, Subject, Suite};
use crate::world::Outcome;
use crate::{Error, stored};

const FORMAT: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Case {
    format: u64,
    /// Gives the scenario and the bug. The number says only where the plan came from.
    pub(crate) id: SeedId,
    #[serde(default, rename = "options", skip_serializing_if = "Narrowing::is_empty")]
    pub(crate) narrowing: Narrowing,
    pub(crate) build: Build,
    /// What it broke when it was saved.
    pub(crate) invariant: Option<String>,
    pub(crate) message: Option<String>,
    pub(crate) digest: String,
    pub(crate) plan: Plan,
}

pub(crate) fn digest_text(digest: u64) -> String {
    format!("{digest:016x}")
}

impl Case {
    pub(crate) fn new(
        suite: &Suite,
        subject: &Subject,
        narrowing: &Narrowing,
        plan: Plan,
        outcome: &Outcome,
    ) -> Self {
        Self {
            format: FORMAT,
            id: subject.id(),
            narrowing: narrowing.clone(),
            build: suite.build.clone(),
            invariant: outcome.invariant().map(str::to_owned),
            message: outcome.violation.as_ref().map(|violation| violation.message.clone()),
            digest: digest_text(outcome.record.digest),
            plan,
        }
    }

    /// Reads a case, and checks that `suite` can run it.
    pub(crate) fn load(suite: &Suite, path: &Path) -> Result<(Self, Subject), Error> {
        let case: Self = stored::load(path, "case", FORMAT)?;
        let subject = suite.subject(&case.id).and_then(|subject| {
            subject.scenario.describe(&case.plan)?;
            Ok(subject)
        });
        let bad = |error: Error| Error::File { path: path.to_owned(), reason: error.to_string() };
        Ok((case, subject.map_err(bad)?))
    }

    pub(crate) fn save(&self, path: &Path) -> Result<(), Error> {
        stored::save(path, self)
    }
}
