//! Bad usage and bad input. A broken invariant is not an error but a result.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("unknown {what} {name:?}{}", nearest.as_ref().map_or(String::new(), |n| format!("; the nearest is `{n}`")))]
    Unknown { what: &'static str, name: String, nearest: Option<String> },
    #[error("{text:?} is not a seed ID: {reason}. An ID is SCENARIO:NUMBER or SCENARIO:NUMBER+BUG")]
    Id { text: String, reason: String },
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    #[error("the plan is not valid: {0}")]
    Plan(String),
    #[error("{0}")]
    Usage(String),
    /// A recorded program does something that would make a pass mean nothing.
    #[error("{0}")]
    CannotTell(String),
    #[error("it was interrupted")]
    Interrupted,
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Plan(error.to_string())
    }
}

impl Error {
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        let path = path.to_owned();
        move |source| Self::Io { action, path, source }
    }
}
