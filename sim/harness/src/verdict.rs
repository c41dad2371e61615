//! Promises, and what it means to break one.

use std::fmt;

/// A named promise that a checker tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Invariant {
    name: &'static str,
    promise: &'static str,
}

impl Invariant {
    /// Checked in every run: no task panics, whether or not anyone joins it.
    pub const NO_PANIC: Self = Self::new("no-panic", "No task panics");
    /// Checked in every run: the workload ends within the scenario's time limit.
    pub const NO_DEADLOCK: Self = Self::new("no-deadlock", "The workload comes to an end");
    /// Checked in every run: tasks do not keep waking each other while no time passes.
    pub const NO_LIVELOCK: Self = Self::new("no-livelock", "No task spins without waiting");
    /// Checked in every run: the scenario finishes soon after `World::heal`.
    pub const CONVERGES: Self =
        Self::new("converges", "Once faults stop, the system catches up and cleans up in time");

    /// Checked where a scenario sets bounds: on lag (`World::bound_lag`), on
    /// [failed calls](crate::plan::About::failed_calls_max), or on a node at rest (`Node::check_at_rest`).
    pub const BOUNDED: Self = Self::new(
        "bounded",
        "Lag, retries, tasks, calls, memory and files stay within their bounds",
    );

    #[doc(hidden)]
    pub const BUILT_IN: [Self; 4] =
        [Self::CONVERGES, Self::NO_PANIC, Self::NO_DEADLOCK, Self::NO_LIVELOCK];

    pub(crate) const DETERMINISTIC: Self =
        Self::new("deterministic", "Two runs of one plan are the same");
    #[doc(hidden)]
    pub const SIMULATED: Self =
        Self::new("simulated", "The run stays inside the simulator, and yields to it");

    /// An invariant with a kebab-case name and its promise in one line.
    pub const fn new(name: &'static str, promise: &'static str) -> Self {
        Self { name, promise }
    }

    /// The name shown in output.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// What it promises.
    pub const fn promise(self) -> &'static str {
        self.promise
    }

    /// A violation of this invariant. Say what was expected and what was found.
    pub fn broken(self, message: impl Into<String>) -> Violation {
        Violation { invariant: self, message: message.into(), subject: None }
    }
}

/// Whether breaking the invariant of this name says that the run itself cannot be trusted.
#[doc(hidden)]
pub fn is_untrusted(invariant: &str) -> bool {
    [Invariant::DETERMINISTIC.name, Invariant::SIMULATED.name].contains(&invariant)
}

/// A reason to accept an error or a loss that would otherwise be a violation. A search counts how often
/// each is accepted (`World::accept`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Excuse {
    #[doc(hidden)]
    pub name: &'static str,
    #[doc(hidden)]
    pub evidence: &'static str,
    #[doc(hidden)]
    pub is_loss: bool,
}

impl Excuse {
    /// An excuse that accepts an error that passes. It has a kebab-case name, and says in one line what the
    /// record must show.
    pub const fn for_error(name: &'static str, evidence: &'static str) -> Self {
        Self { name, evidence, is_loss: false }
    }

    /// An excuse that gives up a promise, so a seed that uses it counts as excused.
    pub const fn for_loss(name: &'static str, evidence: &'static str) -> Self {
        Self { name, evidence, is_loss: true }
    }
}

/// A broken promise.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}: {message}", invariant.name)]
#[non_exhaustive]
pub struct Violation {
    /// The promise.
    pub invariant: Invariant,
    /// What was expected and what was found.
    pub message: String,
    /// What it is about, such as `region 2`.
    pub subject: Option<String>,
}

impl Violation {
    /// Names what this is about, such as `region 2`. The explanation follows the operations,
    /// notes, files and keys that have this name.
    #[must_use]
    pub fn about(self, subject: impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }
}

/// Prints the same text as `Display`, so that an `unwrap` in a test reads well.
impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
