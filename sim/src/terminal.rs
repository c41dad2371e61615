//! The terminal: output that tolerates a closed pipe, colour where it is wanted, and progress.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressStyle};

static RESULT_LOST: AtomicBool = AtomicBool::new(false);

/// Prints a line to stdout. A reader that has gone away is no error, and any other failure is
/// reported once.
pub(crate) fn say(text: impl Display) {
    static REPORTED: AtomicBool = AtomicBool::new(false);
    if let Err(error) = writeln!(io::stdout().lock(), "{text}")
        && error.kind() != io::ErrorKind::BrokenPipe
        && !REPORTED.swap(true, Ordering::Relaxed)
    {
        lose_result(format_args!("cannot write to stdout: {error}"));
    }
}

/// Reports that part of a result could not be written. The program then cannot exit with 0.
pub(crate) fn lose_result(error: impl Display) {
    RESULT_LOST.store(true, Ordering::Relaxed);
    warn(format_args!("error: {error}"));
}

pub(crate) fn result_was_lost() -> bool {
    RESULT_LOST.load(Ordering::Relaxed)
}

/// Prints a line to stderr, if anyone is there.
pub(crate) fn warn(text: impl Display) {
    _ = writeln!(io::stderr().lock(), "{text}");
}

/// Whether stdout wants colour.
pub(crate) fn colourful() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// A bar on stderr, or a spinner where the length is unknown. Hidden unless that is a terminal.
#[derive(Debug)]
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub(crate) fn hidden() -> Self {
        Self(ProgressBar::hidden())
    }

    pub(crate) fn new(title: impl Display, length: Option<u64>) -> Self {
        let (bar, template) = match length {
            Some(length) => (ProgressBar::new(length), "{prefix} {wide_bar} {pos}/{len} {msg}"),
            None => (ProgressBar::new_spinner(), "{prefix} {spinner} {pos} {msg}"),
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        Self(bar.with_style(style).with_prefix(title.to_string()))
    }

    pub(crate) fn advance(&self, by: u64) {
        self.0.inc(by);
    }

    /// Gives the terminal to `work` for a while.
    pub(crate) fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.suspend(work)
    }

    pub(crate) fn describe(&self, message: impl Display) {
        self.0.set_message(message.to_string());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
