//! Unmodified programs as trials. A tracer records their system calls, which are played back onto the
//! simulated disk. It needs Linux on x86-64, and no compiler flag.
//!
//! Users reach this crate through `crashlab-sim`. All but [`Exec`] and [`Acks`] serves the command line, and
//! may change in any release.
#![allow(missing_docs, reason = "fields and helpers are public only for the command line")]

mod exec;
mod recorded;
mod search;

pub use exec::{Acks, Exec};
pub use recorded::{Ignored, Program, SavedCheck, Task};
pub use search::{ProgramCase, search};

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
