//! Makes a failure small, and finds out by experiment what causes it.

mod cause;
mod shrink;

pub(crate) use cause::{Cause, explain, fingerprint};
pub(crate) use shrink::shrink;
