//! The terminal: output that tolerates a closed pipe, colour where it is wanted, and progress.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

#[cfg_attr(not(feature = "progress"), path = "no_progress.rs")]
mod progress;

pub use progress::Progress;

static RESULT_LOST: AtomicBool = AtomicBool::new(false);

/// Prints a line to stdout. A reader that has gone away is no error, and any other failure is
/// reported once.
pub fn say(text: impl Display) {
    static REPORTED: AtomicBool = AtomicBool::new(false);
    if let Err(error) = writeln!(io::stdout().lock(), "{text}")
        && error.kind() != io::ErrorKind::BrokenPipe
        && !REPORTED.swap(true, Ordering::Relaxed)
    {
        lose_result(format_args!("cannot write to stdout: {error}"));
    }
}

/// Reports that part of a result could not be written. The program then cannot exit with 0.
pub fn lose_result(error: impl Display) {
    RESULT_LOST.store(true, Ordering::Relaxed);
    warn(format_args!("error: {error}"));
}

pub fn result_was_lost() -> bool {
    RESULT_LOST.load(Ordering::Relaxed)
}

/// Prints a line to stderr, if anyone is there.
pub fn warn(text: impl Display) {
    _ = writeln!(io::stderr().lock(), "{text}");
}

/// Whether stdout wants colour.
pub fn colourful() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
