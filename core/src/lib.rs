//! A change-data-capture core. It reaches the outside only through one [`crashlab_env::DynEnv`] and is
//! compiled once, so the machine code that is simulated is the machine code that ships.
//!
//! The crate is public so that the scenarios and the program can use it. Its API is not stable.

pub mod binlog;
pub mod capture;
pub mod change;
mod codec;
mod files;
mod ids;
pub mod meta;
mod meters;
pub mod pipeline;
pub mod redo;
pub mod region;
mod rpc;
pub mod scheduler;
pub mod server;
pub mod sink;
pub mod store;
mod task;
pub mod wal;

// Every public `async fn` is `#[boxed]`. rustc compiles a plain one, with all that it awaits, in each crate
// that calls it, and a boxed one only here.
use async_recursion::async_recursion as boxed;
pub use files::FileError;
pub use ids::{CaptureId, EntryId, NodeId, RegionId, StoreId, TableId, Ts};

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
