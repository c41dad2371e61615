//! The `wal` scenario: regions over the local log on one node, with concurrent writers, flushes,
//! drops and reopens. `wal-shared` runs the same on the object store and the broker, with two nodes
//! that hand the regions over, and a log that is wiped.

pub(super) mod plan;
mod server;
mod supervisor;

use crashlab_core::wal::{OLD_WRITER_NOT_FENCED, broker, local, object};
use crashlab_core::{region, store};

use crate::checkers::*;
use crate::excuses::*;
use crate::fixtures::{
    FAILED_CALLS_MAX, STANDSTILL, WORKLOAD_TIME_MAX, log_faults, storage, store_faults,
};
use crate::prelude::*;
use plan::{Op, Settings};

pub struct Wal;

const INVARIANTS: [Invariant; 7] = [
    Invariant::BOUNDED,
    ACKED_DURABLE,
    NO_PHANTOM,
    RECOVERABLE,
    DURABILITY_BARRIER,
    IDS_INCREASE,
    WATERMARK_MONOTONIC,
];

impl Scenario for Wal {
    type Settings = Settings;
    type Op = Op;

    fn about() -> About {
        About::new(
            "wal",
            "Regions over the local log: concurrent writes, flushes, drops and reopens",
        )
        .invariants(&INVARIANTS)
        .faults(FaultKind::NODE_AND_DISK)
        .faults(&[FaultKind::Stall])
        .excuses(OF_FILES)
        .excuses(&[ASKED_FOR, IN_DOUBT, TORN_TAIL])
        .long_outages(200)
        .failed_calls_max(FAILED_CALLS_MAX)
        .probes(local::PROBES)
        .probes(region::PROBES)
        .probes(region::DIRECTORY_PROBES)
        .probes(region::COMPACTION_PROBES)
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

    fn subjects(op: &Op) -> Vec<String> {
        op.regions().iter().map(|region| format!("region {region}")).collect()
    }

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        if settings.is_shared() {
            return Err("the shared providers belong to wal-shared".to_owned());
        }
        plan::validate(settings, operations)
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        supervisor::run(world, settings, workload).await
    }
}

/// Nothing of a shared provider is on a node's disk.
const SHARED_NODE_FAULTS: &[FaultKind] =
    &[FaultKind::Kill, FaultKind::Pause, FaultKind::Stall, FaultKind::Partition];

pub struct WalShared;

impl Scenario for WalShared {
    type Settings = Settings;
    type Op = Op;

    fn about() -> About {
        About::new(
            "wal-shared",
            "Regions over an object store or a broker: early acks, takeovers and a wiped log",
        )
        .invariants(&INVARIANTS)
        .invariants(&[HISTORY_INTACT])
        .faults(SHARED_NODE_FAULTS)
        .faults(&store_faults())
        .faults(&log_faults())
        .faults(&[FaultKind::LogRetention])
        .excuses(OF_CALLS)
        .excuses(&[NETWORK_FAULT, ASKED_FOR, IN_DOUBT, RIVAL, WIPED_LOG, RETENTION])
        .long_outages(40)
        .time_limits(WORKLOAD_TIME_MAX, STANDSTILL)
        .failed_calls_max(FAILED_CALLS_MAX)
        .timeout(Duration::from_secs(1))
        .probes(
            &[object::PROBES, broker::PROBES, region::PROBES, region::OBJECT_PROBES, store::PROBES]
                .concat(),
        )
        .probes(region::COMPACTION_PROBES)
        .bug(region::BARRIER_SKIPPED, DURABILITY_BARRIER)
        .bug(region::HISTORY_CHECK_SKIPPED, HISTORY_INTACT)
        .bug(broker::PRUNE_BY_UNSAVED_MARK, RECOVERABLE)
        .bug(OLD_WRITER_NOT_FENCED, ACKED_DURABLE)
        .tick(Duration::from_millis(3))
    }

    fn settings() -> impl Strategy<Value = Settings> {
        plan::shared_settings()
    }

    fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> {
        plan::shared_operations(settings)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        let probes = [settings.provider.probes(), region::PROBES].concat();
        let nodes = supervisor::NODES.map(|node| Target::new(node, SHARED_NODE_FAULTS));
        let targets = nodes.into_iter().chain(storage::targets(
            settings.provider,
            "topic",
            &[FaultKind::LogRetention],
        ));
        targets.map(|target| target.aim(&probes)).collect()
    }

    fn subjects(op: &Op) -> Vec<String> {
        op.regions().iter().map(|region| format!("region {region}")).collect()
    }

    fn decode(name: &str, data: &[u8]) -> Option<String> {
        crate::models::describe(name, data, |ts| ts)
    }

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        if !settings.is_shared() {
            return Err("provider must be object or broker".to_owned());
        }
        plan::validate(settings, operations)
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        supervisor::run(world, settings, workload).await
    }
}
