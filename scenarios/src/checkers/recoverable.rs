//! Checks that recovery succeeds, and reports the errors that `excuses` finds no reason for. It
//! does not check what recovery gives.

use futures_util::FutureExt;

use super::RECOVERABLE;
use crate::prelude::*;

/// An error that neither a fault nor the workload accounts for.
pub fn unexplained(error: impl Display) -> Violation {
    RECOVERABLE.broken(format!("unexpected error: {error}"))
}

pub fn failed(error: impl Display) -> Violation {
    RECOVERABLE.broken(format!("recovery fails: {error}"))
}

/// Clients ask an error whether the outcome of their call is unknown, and its answer must be right.
pub fn check_outage(error: &SourceError, is_outage: bool) -> Verdict {
    let message = format_args!("an error is wrong about whether it is an outage; it is: {error}");
    super::require(error.is_outage() == is_outage, RECOVERABLE, message)
}

/// A process learns that it must open its log again by asking why the log has stopped.
pub fn check_stopped(reason: Option<WalError>) -> Verdict {
    let message = format_args!("a log that has been closed does not say that it has stopped");
    super::require(reason.is_some(), RECOVERABLE, message)
}

/// Runs the core's recovery on a snapshot of a store, which gives it no reason to wait.
pub fn at_once<T>(recovery: impl Future<Output = T>) -> Verdict<T> {
    recovery.now_or_never().ok_or_else(|| failed("it waits, though the store has answered"))
}
