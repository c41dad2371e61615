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

/// Runs the core's recovery on a snapshot of a store, which gives it no reason to wait.
pub fn at_once<T>(recovery: impl Future<Output = T>) -> Verdict<T> {
    recovery.now_or_never().ok_or_else(|| failed("it waits, though the store has answered"))
}
