//! The names that production code gives to the simulator. Declare each as a constant beside the
//! code it belongs to.

/// A moment worth reaching, such as "written, not yet synced".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Probe(&'static str);

impl Probe {
    /// A probe with a kebab-case name that is unique in the program.
    pub const fn new(name: &'static str) -> Self {
        Self(name)
    }

    /// The name shown in output.
    pub const fn name(self) -> &'static str {
        self.0
    }
}

/// A mistake that the simulator can switch on, to prove that a checker fires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bug {
    name: &'static str,
    mistake: &'static str,
}

impl Bug {
    /// A bug with a kebab-case name and one line that says what it gets wrong.
    pub const fn new(name: &'static str, mistake: &'static str) -> Self {
        Self { name, mistake }
    }

    /// The name given to `--bug`.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// What the bug gets wrong.
    pub const fn mistake(self) -> &'static str {
        self.mistake
    }
}

/// A size or a count at which code changes course, such as the most bytes in one batch. The simulator
/// lowers it in some runs, so that small workloads reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    name: &'static str,
    usual: usize,
    least: usize,
}

impl Limit {
    /// A limit with a kebab-case name that is unique in the program, its real value, and the least
    /// value that the code works with.
    pub const fn new(name: &'static str, usual: usize, least: usize) -> Self {
        Self { name, usual, least }
    }

    /// Its name.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// Its value outside the simulator.
    pub const fn usual(self) -> usize {
        self.usual
    }

    /// The least value that the simulator may give it.
    pub const fn least(self) -> usize {
        self.least
    }
}
