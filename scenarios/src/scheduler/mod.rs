//! The `scheduler` scenario: up to five real captures share two changefeeds through the meta store.
//! The tables' pipelines, the source and the downstream are light models.

mod check;
mod model;
mod plan;
mod tables;

use std::sync::Arc;
use std::time::Duration;

use crashlab_core::scheduler::{self, FeedInfo};
use crashlab_core::{TableId, Ts, capture};
use crashlab_sim::{
    About, FaultKind, Invariant, Reply, Scenario, SimMeta, Target, Violation, Workload, World,
};
use parking_lot::Mutex;
use proptest::strategy::Strategy;

use crate::cluster::{Cluster, FORMER_WRITER, Rest, Watcher, feed_name, node_name, reply};
use crate::invariants::{
    CHECKPOINT_COVERED, RECOVERABLE, SINGLE_WRITER, WATERMARK_MONOTONIC, WATERMARK_ORDER,
};
use model::{Model, START};
use plan::{Op, Settings};
use tables::Light;

const NODE_FAULTS: &[FaultKind] = &[
    FaultKind::Kill,
    FaultKind::Pause,
    FaultKind::Stall,
    FaultKind::Partition,
    FaultKind::Clog,
    FaultKind::ClockJump,
    FaultKind::ClockDrift,
];
const LOOK_EVERY: Duration = Duration::from_millis(250);

pub(crate) struct Scheduler;

impl Scenario for Scheduler {
    type Settings = Settings;
    type Op = Op;

    fn about() -> About {
        About::new("scheduler", "Captures sharing changefeeds: elections, moves, rebalances, DDL barriers and watermarks")
            .invariants(&[SINGLE_WRITER, CHECKPOINT_COVERED, WATERMARK_ORDER, WATERMARK_MONOTONIC, RECOVERABLE])
            .faults(NODE_FAULTS)
            .faults(FaultKind::META_STORE)
            .probes(capture::PROBES)
            .probes(&[FORMER_WRITER])
            .bug(scheduler::UNKNOWN_MOVE_BLOCKS_QUEUE, Invariant::CONVERGES)
            .bug(scheduler::CLEANUP_OF_VANISHED_CAPTURE, Invariant::NO_PANIC)
            .bug(scheduler::WATERMARK_IGNORES_UNPLACED_TABLE, CHECKPOINT_COVERED)
            .bug(capture::REMOVAL_CONFIRMED_BEFORE_DRAIN, SINGLE_WRITER)
            .bug(capture::ZOMBIE_OWNER, SINGLE_WRITER)
            .tick(Duration::from_millis(200))
            .timeout(Duration::from_secs(2))
            // A single table may have to write every row again, at up to 300 ms each.
            .time_limits(Duration::from_secs(3600), Duration::from_secs(300))
            .test_seeds(300)
    }

    fn settings() -> impl Strategy<Value = Settings> {
        plan::settings()
    }

    fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> {
        plan::operations(settings)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        let nodes = (1..=settings.captures).map(|node| Target::new(node_name(node), NODE_FAULTS));
        [Target::new("meta", FaultKind::META_STORE)].into_iter().chain(nodes).collect()
    }

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        plan::validate(settings, operations)
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<Op>,
    ) -> Result<(), Violation> {
        let (meta, model) =
            (SimMeta::new(&world, "meta"), Arc::new(Mutex::new(Model::new(settings.tables))));
        meta.observe({
            let (world, model, watcher) =
                (world.clone(), model.clone(), Mutex::new(Watcher::default()));
            move |meta, author, changes| {
                let model = model.lock();
                let verdict =
                    match watcher.lock().observe(&world, model.now, (meta, author, changes)) {
                        Ok(Some(published)) => check::covered(&world, &model, published),
                        other => other.map(drop),
                    };
                verdict.unwrap_or_else(|violation| world.fail(violation));
            }
        });
        let (cluster, _nodes) = Cluster::start(&world, &meta, settings.captures, {
            let (meta, model, write_ms) = (meta.clone(), model.clone(), settings.write_ms);
            move |env, node| {
                let (env, meta, model) = (env.clone(), meta.clone(), model.clone());
                Arc::new(Light { env, node, write_ms, meta, model })
            }
        });
        while cluster.admin().create(&feed_name(1)?, FeedInfo::new(START, None)).await.is_err() {
            world.sleep(LOOK_EVERY).await;
        }

        workload.drive(&world.env(), |op| perform(cluster.clone(), model.clone(), op)).await;
        world.heal().await;
        model.lock().commit(TableId(1));
        let last = model.lock().now;
        let tables = model.lock().catalog(last).tables;
        for balanced in [false, true] {
            let rest = || Rest { last, tables: tables.clone(), balanced, at: &|ts| ts.to_string() };
            while let Some(what) = { cluster.unsettled(&rest()) } {
                world.waiting_for(what);
                for feed in [1, 2].into_iter().filter(|_| balanced) {
                    cluster.rebalance(feed)?;
                }
                world.sleep(LOOK_EVERY).await;
            }
        }
        Ok(())
    }
}

async fn perform(cluster: Cluster, model: Arc<Mutex<Model>>, op: Op) -> Result<Reply, Violation> {
    let (table_id, admin) = (|table: u8| TableId(table.into()), cluster.admin());
    match op {
        Op::Commit { table, rows } => (0..rows).for_each(|_| model.lock().commit(table_id(table))),
        Op::Ddl { table } => model.lock().create_or_drop(table_id(table)),
        Op::Fail { node } => _ = model.lock().failing.insert(node),
        Op::Move { feed, table, node } => return cluster.move_table(feed, table_id(table), node),
        Op::Rebalance { feed } => return cluster.rebalance(feed),
        Op::LeaveOrJoin { node } => return Ok(cluster.leave_or_join(node)),
        Op::Create { feed, target } => {
            let now = model.lock().now;
            let info = FeedInfo::new(now, (target > 0).then_some(Ts(now.0 + u64::from(target))));
            return reply(admin.create(&feed_name(feed)?, info).await);
        }
        Op::Pause { feed } => return reply(admin.pause(&feed_name(feed)?).await),
        Op::Resume { feed } => return reply(admin.resume(&feed_name(feed)?).await),
        Op::Remove { feed } => return reply(admin.remove(&feed_name(feed)?).await),
    }
    Ok(Reply::Acknowledged(format!("at {}", model.lock().now)))
}
