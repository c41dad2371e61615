//! A change-data-capture core. It reaches the outside only through [`crashlab_env::Env`], so the
//! code that is simulated is the code that ships.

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

pub use files::FileError;
pub use ids::{CaptureId, EntryId, NodeId, RegionId, StoreId, TableId, Ts};

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
