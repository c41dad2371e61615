//! The `wal` scenario: regions over the local log on one node, with concurrent writers, flushes,
//! drops and reopens.

mod checks;
mod model;
mod plan;
mod server;
mod trouble;

use std::time::Duration;

use crashlab_core::region;
use crashlab_core::wal::local;
use crashlab_sim::{About, FaultKind, Scenario, Violation, Workload, World};
use proptest::strategy::Strategy;

use crate::invariants::{
    ACKED_DURABLE, DURABILITY_BARRIER, IDS_INCREASE, NO_PHANTOM, RECOVERABLE, WATERMARK_MONOTONIC,
};
use plan::{Op, Settings};
use server::{Exit, Judge};

pub(crate) struct Wal;

impl Scenario for Wal {
    type Settings = Settings;
    type Op = Op;

    fn about() -> About {
        About::new(
            "wal",
            "Regions over the local log: concurrent writes, flushes, drops and reopens",
        )
        .invariants(&[
            ACKED_DURABLE,
            NO_PHANTOM,
            RECOVERABLE,
            DURABILITY_BARRIER,
            IDS_INCREASE,
            WATERMARK_MONOTONIC,
        ])
        .faults(FaultKind::NODE_AND_DISK)
        .probes(local::PROBES)
        .probes(region::PROBES)
        .bug(local::ACK_BEFORE_SYNC, ACKED_DURABLE)
        .bug(local::DIR_SYNC_MISSING, ACKED_DURABLE)
        .bug(local::NO_CHECKSUM, NO_PHANTOM)
        .bug(local::APPEND_AFTER_TORN_TAIL, RECOVERABLE)
        .bug(local::RETRY_AFTER_FAILED_SYNC, RECOVERABLE)
        .bug(region::BARRIER_SKIPPED, DURABILITY_BARRIER)
        .bug(region::MANIFEST_RENAMED_UNSYNCED, RECOVERABLE)
        .bug(region::MARK_COVERS_UNAPPLIED_WRITE, ACKED_DURABLE)
        .test_seeds(2_000)
    }

    fn settings() -> impl Strategy<Value = Settings> {
        plan::settings()
    }

    fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> {
        plan::operations(settings)
    }

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        plan::validate(settings, operations)
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<Op>,
    ) -> Result<(), Violation> {
        let node = world.node("node-1");
        let judge = Judge::new(node.clone(), settings);
        loop {
            match node.run(|env| judge.clone().serve(env, workload.clone())).await {
                Ok(Ok(Exit::Finished | Exit::Damaged)) => return Ok(()),
                Ok(Ok(Exit::Restart)) | Err(_) => world.sleep(Duration::from_millis(1)).await,
                Ok(Err(violation)) => return Err(violation),
            }
        }
    }
}
