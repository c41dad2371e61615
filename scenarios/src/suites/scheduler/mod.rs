//! The `scheduler` scenario: up to five real captures share two changefeeds through the meta store.
//! The tables' pipelines, the source and the downstream are mocks.

mod plan;
mod tables;

use crashlab_core::capture::{self, Request};
use crashlab_core::scheduler::{self, FeedInfo};

use crate::checkers::converges::SteadyState;
use crate::checkers::*;
use crate::excuses::admin_reply;
use crate::fixtures::cluster::{Cluster, FORMER_WRITER, feed_name, node_name};
use crate::models::{FIRST_TS, SchedulerModel};
use crate::monitors::{ScheduleMonitor, watch_meta};
use crate::prelude::*;
use plan::{Op, Settings};
use tables::MockDriver;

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

pub struct Scheduler;

impl Scenario for Scheduler {
    from_plan!();

    fn about() -> About {
        let summary = "Captures sharing changefeeds: elections, moves, rebalances, DDL barriers and watermarks";
        About::new("scheduler", summary)
            .invariants(&[
                SINGLE_WRITER,
                CHECKPOINT_COVERED,
                WATERMARK_ORDER,
                WATERMARK_MONOTONIC,
                RECOVERABLE,
            ])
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

    fn targets(settings: &Settings) -> Vec<Target> {
        let nodes = (1..=settings.captures).map(|node| Target::new(node_name(node), NODE_FAULTS));
        [Target::new("meta", FaultKind::META_STORE)].into_iter().chain(nodes).collect()
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        let (meta, model) = (
            SimMeta::new(&world, "meta"),
            Arc::new(Mutex::new(SchedulerModel::new(settings.tables))),
        );
        let (observed, monitor) = (model.clone(), Mutex::new(ScheduleMonitor::default()));
        watch_meta(&meta, move |change| {
            let (model, subject) = (observed.lock(), |table| format!("table {table}"));
            let Some(new) = monitor.lock().observe(change, model.now, subject)? else {
                return Ok(());
            };
            change.world.publish(format_args!("{} checkpoint", new.feed), new.job.checkpoint.0);
            change.world.publish(format_args!("{} resolved", new.feed), new.job.resolved.0);
            checkpoint_covered::check_publication(&model, &new).map_err(about(&new.feed))
        });
        let (cluster, _nodes) = Cluster::start(&world, &meta, settings.captures, {
            let (meta, model, write_ms) = (meta.clone(), model.clone(), settings.write_ms);
            move |env, node| {
                let (env, meta, model) = (env.clone(), meta.clone(), model.clone());
                Arc::new(MockDriver { env, node, write_ms, meta, model })
            }
        });
        while cluster.admin().create(&feed_name(1)?, FeedInfo::new(FIRST_TS, None)).await.is_err() {
            world.sleep(LOOK_EVERY).await;
        }

        workload.drive(&world.env(), |op| perform(cluster.clone(), model.clone(), op)).await;
        world.heal().await;
        model.lock().commit(TableId(1));
        let last = model.lock().now;
        let tables = model.lock().catalog(last).tables;
        let feeds = [feed_name(1)?, feed_name(2)?];
        for balanced in [false, true] {
            let look = || {
                let goal = SteadyState {
                    last,
                    tables: tables.clone(),
                    balanced,
                    at: &|ts| ts.to_string(),
                };
                let Some(awaited) = cluster.unsettled(&goal) else { return Ok(()) };
                for feed in feeds.iter().filter(|_| balanced) {
                    cluster.ask_owner(Request::Rebalance(feed.clone()));
                }
                Err(awaited)
            };
            world.wait_until(LOOK_EVERY, look).await;
        }
        Ok(())
    }
}

async fn perform(cluster: Cluster, model: Arc<Mutex<SchedulerModel>>, op: Op) -> Verdict<Reply> {
    let (table_id, admin) = (|table: u8| TableId(table.into()), cluster.admin());
    match op {
        Op::Commit { table, rows } => (0..rows).for_each(|_| model.lock().commit(table_id(table))),
        Op::Ddl { table } => model.lock().create_or_drop(table_id(table)),
        Op::Fail { node } => _ = model.lock().failing.insert(node),
        Op::Operator(op) => return cluster.perform(op, table_id).await,
        Op::Create { feed, target } => {
            let now = model.lock().now;
            let info = FeedInfo::new(now, (target > 0).then_some(Ts(now.0 + u64::from(target))));
            return admin_reply(admin.create(&feed_name(feed)?, info).await);
        }
    }
    Ok(Reply::Acknowledged(format!("at {}", model.lock().now)))
}
