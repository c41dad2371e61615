//! What a search over crash points gives its caller.

use std::fmt::{self, Debug, Display};
use std::path::PathBuf;

use crate::report::Failure;
use crate::{Error, Invariant, Violation};

/// The whole result of a search. It is a pass if it has no failure and no doubt.
#[derive(Default)]
pub struct Searched {
    pub explored: Explored,
    /// One for each cause.
    pub failures: Vec<Failure>,
    pub cannot_tell: Option<String>,
}

impl Searched {
    /// The result of running one saved case.
    pub fn of_case(failure: Option<Failure>) -> Self {
        let explored = Explored { images: 1, ..Explored::default() };
        Self { explored, failures: Vec::from_iter(failure), cannot_tell: None }
    }
}

/// Turns a result into that of a test, and prints what a pass would otherwise hide.
pub fn conclude(result: Result<Searched, Error>) -> Result<Explored, ExploreError> {
    let Searched { explored, failures, cannot_tell } = result.map_err(|error| match error {
        Error::CannotTell(reason) => ExploreError::CannotTell(reason),
        error => ExploreError::Usage(error.to_string()),
    })?;
    explored.notes.iter().for_each(|note| eprintln!("note: {note}"));
    explored.not_tried.iter().for_each(|what| eprintln!("not tried: {what}"));
    let mut findings = failures.into_iter().map(Finding::new);
    match (findings.next(), cannot_tell) {
        (Some(first), _) => {
            Err(ExploreError::Failed(Box::new(Finding { others: findings.collect(), ..first })))
        }
        (None, Some(reason)) => Err(ExploreError::CannotTell(reason)),
        (None, None) => Ok(explored),
    }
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
    /// All the crash points of the workload, whether or not the search reached them.
    pub crash_points_total: u64,
    /// The power losses that were tried as the first crash.
    pub power_losses: u64,
    /// The crashes that struck inside recovery.
    pub second_crashes: u64,
    /// What the search left out, in words.
    pub not_tried: Vec<String>,
    /// What the user should know about how the search went.
    pub notes: Vec<String>,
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
    /// Nothing was found, and yet a pass would mean nothing. For example, the time ran out first.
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
        let steps = shrunk_steps.unwrap_or_default();
        let cause = cause.unwrap_or_default();
        Self { violation, steps, cause, case, report, others: Vec::new(), text }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)?;
        self.others.iter().try_for_each(|other| write!(f, "\n\n{other}"))
    }
}
