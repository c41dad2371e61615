//! Without the command line, progress is not shown.

use std::fmt::Display;

#[derive(Debug)]
pub(crate) struct Progress;

impl Progress {
    pub(crate) fn hidden() -> Self {
        Self
    }

    pub(crate) fn new(_title: impl Display, _length: Option<u64>) -> Self {
        Self
    }

    pub(crate) fn advance(&self, _by: u64) {}

    pub(crate) fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    pub(crate) fn describe(&self, _message: impl Display) {}
}

/// Callers end a bar by dropping it.
impl Drop for Progress {
    fn drop(&mut self) {}
}
