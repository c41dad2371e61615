//! The scenarios that crash-test the change-data-capture core: workloads, checkers and the list of
//! planted bugs. They use only the public API of `crashlab-sim`.
//!
//! Each module imports only those before it: `models`, `checkers`, `excuses`, `monitors`,
//! `fixtures`, `suites`.
#![cfg(feature = "scenarios")]

mod checkers;
mod excuses;
mod fixtures;
mod models;
mod monitors;
mod prelude;
mod suites;

use crashlab_sim::Suite;

/// Every scenario.
pub fn suite() -> Suite {
    Suite::new("crashlab", env!("CRASHLAB_BUILD"))
        .with::<suites::wal::Wal>()
        .with::<suites::wal::WalShared>()
        .with::<suites::redo::Redo>()
        .with::<suites::sink::Sink>()
        .with::<suites::scheduler::Scheduler>()
        .with::<suites::binlog::Binlog>()
        .with::<suites::pipeline::Pipeline>()
        .with::<suites::local::Local>()
        .faulty_files(suites::faulty_files::FAULTY_FILES)
}
