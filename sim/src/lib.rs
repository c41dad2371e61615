//! Deterministic simulation testing for storage code.
//!
//! Code written against [`crashlab_env::Env`] runs here on simulated nodes, with a [`disk`] that
//! loses and tears what was not synced. A [`Scenario`] supplies operations and checkers; the
//! harness adds faults, searches seeds, and shrinks and explains what fails. A [`Suite`] of
//! scenarios gets the whole command line and its `cargo test` entries. A [`Script`] runs one
//! story by hand.
//!
//! Blocking code needs none of that: the [`explorer`] crashes it at every disk call.
//!
//! Running a simulation needs `--cfg madsim --cfg tokio_unstable`. Without them this crate still
//! builds, [`disk`] and [`explorer`] work, and a simulation fails at once with the line to set.

mod campaign;
mod case;
mod cli;
mod console;
mod corpus;
mod dice;
pub mod disk;
mod engine;
mod error;
mod explain;
pub mod explorer;
mod failure;
mod id;
mod invocation;
mod plan;
mod report;
mod run;
mod scenario;
mod score;
mod script;
mod search;
mod shrink;
mod specimen;
mod stored;
mod suite;
mod sweep;
mod testing;
mod trace;
mod verdict;
mod words;
mod world;

use error::Error;
pub use plan::FaultKind;
pub use scenario::{About, Scenario, Target};
pub use script::Script;
pub use suite::Suite;
pub use verdict::{Invariant, Violation};
pub use world::{
    Crashed, Host, MetaChange, Node, ObjectChange, Objects, Reply, SharedState, SimConnection,
    SimEnv, SimFile, SimFs, SimListener, SimLog, SimMeta, SimNet, SimStore, Workload, World,
};

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
