//! Shows how far a long piece of work has come.

use std::fmt::Display;

use indicatif::{ProgressBar, ProgressStyle};

/// A bar on stderr, or a spinner where the length is unknown. Hidden unless that is a terminal.
#[derive(Debug)]
pub struct Progress(ProgressBar);

impl Progress {
    pub fn hidden() -> Self {
        Self(ProgressBar::hidden())
    }

    pub fn new(title: impl Display, length: Option<u64>) -> Self {
        let (bar, template) = match length {
            Some(length) => {
                (ProgressBar::new(length), "{prefix} {wide_bar} {pos}/{len}, {eta} left {msg}")
            }
            None => (ProgressBar::new_spinner(), "{prefix} {spinner} {pos} {msg}"),
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        Self(bar.with_style(style).with_prefix(title.to_string()))
    }

    /// Begins again, as a bar of this length.
    pub(crate) fn restart(&self, length: u64) {
        self.0.set_length(length);
        self.0.reset();
    }

    pub fn advance(&self, by: u64) {
        self.0.inc(by);
    }

    /// Gives the terminal to `work` for a while.
    pub fn suspend<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.suspend(work)
    }

    pub fn describe(&self, message: impl Display) {
        self.0.set_message(message.to_string());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
