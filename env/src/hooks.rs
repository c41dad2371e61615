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
