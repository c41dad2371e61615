//! Without the command line, progress is not shown.

use std::fmt::Display;

#[derive(Debug)]
pub struct Progress;

impl Progress {
    pub fn hidden() -> Self {
        Self
    }

    pub fn new(_title: impl Display, _length: Option<u64>) -> Self {
        Self
    }

    pub(crate) fn restart(&self, _length: u64) {}

    pub fn advance(&self, _by: u64) {}

    pub fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    pub fn describe(&self, _message: impl Display) {}
}

/// Callers end a bar by dropping it.
impl Drop for Progress {
    fn drop(&mut self) {}
}
