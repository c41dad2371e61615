//! Deterministic simulation testing for storage code.
//!
//! Code written against [`crashlab_env::Env`] runs here on simulated nodes, with a [`disk`] that
//! loses and tears what was not synced. A [`Scenario`] supplies operations and checkers; the
//! harness adds faults, searches seeds, and shrinks and explains what fails. A [`Suite`] of
//! scenarios gets the whole command line and its `cargo test` entries. A [`Script`] runs one
//! sequence of events that is written by hand.
//!
//! A service that is written for tokio needs no `Env`. It depends on crashlab-tokio, and its test is a
//! `Simulation`, which comes with the feature `tokio`. A [`history`] checks that its answers are linearizable.
//!
//! Blocking code needs none of that: the [`explorer`] crashes it at every disk call. Code that uses
//! `std::fs`, and that you would rather not change, is recorded by [`exec`].
//!
//! Running a simulation needs `--cfg madsim --cfg tokio_unstable`. Without them this crate still
//! builds, [`disk`], [`explorer`] and [`exec`] work, and a simulation fails at once with the line to set.
//!
//! The default features are `cli`, for [`Suite::main`], and `exec`. The explorer builds sooner without
//! them.
#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, unused_imports, reason = "only the command line uses some of this")
)]

// Each module imports only those that are listed before it.
mod error;

mod random;
mod terminal;
mod verdict;
mod words;

pub mod disk;

mod plan;

mod world;

mod trial;

mod search;

mod explain;

mod report;

mod entry;

#[cfg(feature = "exec")]
pub use entry::exec;
pub use entry::explorer;
pub use entry::script::Script;
#[cfg(feature = "tokio")]
pub use entry::simulation::{self, Simulation};
use error::Error;
pub use plan::{About, FaultKind, Target};
pub use trial::{Scenario, Suite};
pub use verdict::{Excuse, Invariant, Violation};
#[cfg(feature = "tokio")]
#[doc(hidden)]
pub use world::facade;
pub use world::history;
pub use world::{
    CountingAllocator, Crashed, Disruption, Host, MetaChange, Node, ObjectChange, Objects, Reply,
    RestLimits, SharedState, SimConnection, SimEnv, SimFile, SimFs, SimListener, SimLog, SimMeta,
    SimNet, SimStore, Workload, World,
};

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
