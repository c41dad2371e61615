//! The scenarios that crash-test the change-data-capture core: workloads, checkers and the list of
//! planted bugs. They use only the public API of `crashlab-sim`.

mod binlog;
mod board;
mod cluster;
mod damage;
mod invariants;
mod pipeline;
mod redo;
mod scheduler;
mod shards;
mod sink;
mod source;
mod storage;
mod swarm;
mod tail_rot;
mod wal;

use crashlab_sim::Suite;

/// Every scenario.
pub fn suite() -> Suite {
    Suite::new("crashlab", env!("CRASHLAB_BUILD"))
        .with::<wal::Wal>()
        .with::<wal::WalShared>()
        .with::<redo::Redo>()
        .with::<sink::Sink>()
        .with::<scheduler::Scheduler>()
        .with::<binlog::Binlog>()
        .with::<pipeline::Pipeline>()
}
