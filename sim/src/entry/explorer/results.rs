//! What an exploration gives its caller.

use std::fmt::{self, Debug, Display};
use std::path::PathBuf;

use crate::report::Failure;
use crate::search::Coverage;
use crate::{Error, Invariant, Violation};

pub(in crate::entry) fn conclude(
    result: Result<(Explored, Vec<Failure>), Error>,
) -> Result<Explored, ExploreError> {
    let (explored, failures) = result.map_err(|error| match error {
        Error::CannotTell(reason) => ExploreError::CannotTell(reason),
        error => ExploreError::Usage(error.to_string()),
    })?;
    let mut findings = failures.into_iter().map(Finding::new);
    findings.next().map_or(Ok(explored), |first| {
        Err(ExploreError::Failed(Box::new(Finding { others: findings.collect(), ..first })))
    })
}

/// How much an exploration covered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explored {
    /// The disk calls of the workload.
    pub calls: u64,
    /// The states between those calls at which it was crashed. Reads add none.
    pub crash_points: u64,
    /// The crash points that have too many images to try them all.
    pub sampled_points: u64,
    /// The distinct images that were checked, in all.
    pub images: u64,
    /// The points inside recovery at which a second crash struck.
    pub recovery_points: u64,
    /// The runs in which a call failed.
    pub failed_calls: u64,
    /// How many of the known findings that it was told to accept came up.
    pub accepted: u64,
}

impl Explored {
    pub(in crate::entry) fn of_sweep(coverage: &Coverage) -> Self {
        let Coverage {
            crash_points,
            sampled_points,
            recovery_points,
            failed_calls,
            checks: images,
            ..
        } = *coverage;
        Self {
            crash_points,
            sampled_points,
            images,
            recovery_points,
            failed_calls,
            ..Self::default()
        }
    }

    pub(in crate::entry) fn of_campaign(coverage: &Coverage) -> Self {
        Self {
            sampled_points: coverage.crash_points.saturating_sub(coverage.exhausted_points),
            ..Self::of_sweep(coverage)
        }
    }
}

/// Why an exploration did not pass. `Debug` prints it for people, so `unwrap` reads well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ExploreError {
    /// An invariant was broken.
    #[error("{0}")]
    Failed(Box<Finding>),
    /// The workload cannot be explored, or `CRASHLAB_CASE` is no case of it.
    #[error("{0}")]
    Usage(String),
    /// A recorded workload or its check does something that would make a pass mean nothing.
    #[error("cannot tell: {0}")]
    CannotTell(String),
}

impl Debug for ExploreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}\n")
    }
}

/// A broken invariant, shrunk and explained.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was broken.
    pub violation: Violation,
    /// The operations and faults that it takes, in words.
    pub steps: Vec<String>,
    /// The lost changes that it needs, each with its source line.
    pub cause: String,
    /// The saved case, unless it could not be written.
    pub case: Option<PathBuf>,
    /// The report, unless it could not be written.
    pub report: Option<PathBuf>,
    /// The findings with other causes, if the search went on.
    pub others: Vec<Finding>,
    text: String,
}

impl Finding {
    fn new(failure: Failure) -> Self {
        let text = failure.text(false).to_string();
        let Failure { violation, message, shrunk_steps, cause, case, report, .. } = failure;
        let violation = violation.unwrap_or_else(|| Invariant::SIMULATED.broken(message));
        let (steps, cause) = (shrunk_steps.unwrap_or_default(), cause.unwrap_or_default());
        Self { violation, steps, cause, case, report, others: Vec::new(), text }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        self.others.iter().try_for_each(|other| write!(f, "\n\n{other}"))
    }
}
