//! Lets the explorer see each call of a process before it takes effect.

use std::{fmt, io};

use parking_lot::MutexGuard;

use super::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallKind {
    Read,
    Write,
    Sync,
    /// Changes a name or a length.
    Change,
    /// Looks at a name or a length.
    Look,
}

/// Held until a call has had its effect, so that the calls of threads do not overlap.
pub(crate) type Turn<'a> = MutexGuard<'a, ()>;

pub(crate) trait Tap: Send + Sync {
    /// An error fails the call, with no effect.
    fn before(&self, kind: CallKind, site: Site, text: fmt::Arguments<'_>) -> io::Result<Turn<'_>>;
}
