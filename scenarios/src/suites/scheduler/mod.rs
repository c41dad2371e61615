//! The `scheduler` scenario: up to five real captures share two changefeeds through the meta store.
//! The tables' pipelines, the source and the downstream are mocks.

mod placement;
pub(super) mod plan;
mod tables;

use std::sync::atomic::{AtomicU8, Ordering};

use crashlab_core::capture::{self, Request};
use crashlab_core::scheduler::{self, FeedInfo};

use crate::checkers::converges::SteadyState;
use crate::checkers::*;
use crate::excuses::{ASKED_FOR, LEASE_LOST, SERVICE_FAULT};
use crate::fixtures::cluster::{Cluster, FORMER_WRITER, failover_max, feed_name, node_name};
use crate::fixtures::{FAILED_CALLS_MAX, STANDSTILL, check_at_rest, meta_faults};
use crate::models::{FIRST_TS, SchedulerModel, captures, feeds, json_at, tables_in, ts_field};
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
/// A table that has been moved must be found in its place this many more times.
const LOOKS_IN_PLACE: u8 = 3;
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// At rest a capture has its main task and its session, which only renews its lease and its watch.
const TASKS_AT_REST: usize = 2;
const CALLS_AT_REST: u32 = 10;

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
                ACKED_DURABLE,
                NO_PHANTOM,
                Invariant::BOUNDED,
            ])
            .faults(NODE_FAULTS)
            .faults(&meta_faults())
            .excuses(&[SERVICE_FAULT, ASKED_FOR, LEASE_LOST])
            .long_outages(100)
            .failed_calls_max(FAILED_CALLS_MAX)
            .probes(capture::PROBES)
            .probes(&[FORMER_WRITER])
            .bug(scheduler::UNKNOWN_MOVE_BLOCKS_QUEUE, Invariant::CONVERGES)
            .bug(scheduler::CLEANUP_OF_VANISHED_CAPTURE, Invariant::NO_PANIC)
            .bug(scheduler::WATERMARK_IGNORES_UNPLACED_TABLE, CHECKPOINT_COVERED)
            .bug(capture::REMOVAL_CONFIRMED_BEFORE_DRAIN, SINGLE_WRITER)
            .bug(capture::ZOMBIE_OWNER, SINGLE_WRITER)
            .tick(Duration::from_millis(200))
            .timeout(Duration::from_secs(2))
            .test_seeds(300)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        let nodes = (1..=settings.captures).map(|node| Target::new(node_name(node), NODE_FAULTS));
        [Target::new("meta", &meta_faults())].into_iter().chain(nodes).collect()
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        let (meta, model) = (
            SimMeta::new(&world, "meta").with_txn_ops_max(settings.txn_ops_max.into()),
            Arc::new(Mutex::new(SchedulerModel::new(settings.tables, settings.uneven))),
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
        let (cluster, _nodes) =
            Cluster::start(&world, &meta, (settings.captures, settings.options()), {
                let (meta, model, write_ms) = (meta.clone(), model.clone(), settings.write_ms);
                move |env, node, departures| {
                    let (env, meta, model, departures) =
                        (env.clone(), meta.clone(), model.clone(), departures.clone());
                    Arc::new(MockDriver { env, node, write_ms, meta, model, departures })
                }
            });
        watch_progress(&world, &settings, &meta, &model);
        while meta.inspect(feeds).is_empty() {
            cluster.operator.create(&feed_name(1)?, FeedInfo::new(FIRST_TS, None)).await?;
            world.sleep(LOOK_EVERY).await;
        }

        workload.drive(&world.env(), |op| perform(cluster.clone(), model.clone(), op)).await;
        world.heal().await;
        model.lock().commit(TableId(1));
        let last = model.lock().now;
        let tables = model.lock().catalog(last).tables;
        let names = [feed_name(1)?, feed_name(2)?];
        for balanced in [false, true] {
            let look = || {
                let goal = SteadyState {
                    last,
                    tables: tables.clone(),
                    balanced,
                    blocked: BTreeSet::new(),
                    at: &|ts| ts.to_string(),
                };
                let Some(awaited) = cluster.unsettled(&goal) else { return Ok(()) };
                for feed in names.iter().filter(|_| balanced) {
                    cluster.ask_owner(Request::Rebalance(feed.clone()));
                }
                Err(awaited)
            };
            world.wait_until(LOOK_EVERY, look).await;
        }
        move_a_table(&world, &cluster, &meta, tables.first().copied()).await?;
        placement::add_a_table(&world, &meta, &model).await?;
        // A capture can still lose its lease to a call that has hung.
        let before = meta.inspect(MetaState::revision);
        let status = cluster.operator.admin.status().await.map_err(unexplained)?;
        meta.inspect(|meta| {
            if meta.revision() == before { no_phantom::check_status(meta, &status) } else { Ok(()) }
        })?;
        let limits = RestLimits::default().tasks(TASKS_AT_REST).calls_per_second(CALLS_AT_REST);
        check_at_rest(world.node(&node_name(1)), limits, &world).await
    }
}

/// Once the cluster is at rest, a table must go where it is asked to, and stay there. It is asked to go
/// to the capture that joined last.
async fn move_a_table(
    world: &World,
    cluster: &Cluster,
    meta: &SimMeta,
    table: Option<TableId>,
) -> Verdict {
    let (feed, Some(table)) = (feed_name(1)?, table) else { return Ok(()) };
    let looks_in_place = AtomicU8::new(0);
    let look = || {
        let (phase, last) = meta.inspect(|meta| {
            (json_at(meta, "changefeed/info/feed-1")["phase"].clone(), captures(meta).pop())
        });
        let Some((id, node)) = last.filter(|_| phase == "running") else { return Ok(()) };
        let status = meta.inspect(|meta| json_at(meta, &format!("task/status/{id}/feed-1")));
        if tables_in(&status, "tables").contains(&table) {
            let has_stayed = looks_in_place.fetch_add(1, Ordering::Relaxed) == LOOKS_IN_PLACE;
            return if has_stayed {
                Ok(())
            } else {
                Err(format!("table {table} to stay on {node}"))
            };
        }
        // A rebalance that was asked for earlier may still take it back once.
        looks_in_place.store(0, Ordering::Relaxed);
        cluster.ask_owner(Request::Move(feed.clone(), table, CaptureId(id)));
        Err(format!("table {table} to move to {node}"))
    };
    world.wait_until(LOOK_EVERY, look).await;
    Ok(())
}

/// Bounds how long a changefeed may stand still behind the source, during the run and after it.
fn watch_progress(
    world: &World,
    settings: &Settings,
    meta: &SimMeta,
    model: &Arc<Mutex<SchedulerModel>>,
) {
    let checkpoints = |meta: &MetaState| {
        let running = feeds(meta).into_iter().filter(|(_, info)| info["phase"] == "running");
        Vec::from_iter(running.map(|(feed, _)| {
            (ts_field(&json_at(meta, &format!("job/{feed}")), "checkpoint-ts"), feed)
        }))
    };
    let (of_lag, failover) = ((meta.clone(), model.clone()), failover_max(&settings.options()));
    world.bound_lag(failover + Duration::from_secs(5), move || {
        let (checkpoints, model) = (of_lag.0.inspect(checkpoints), of_lag.1.lock());
        // A table that moves writes its rows again, which takes as long as it takes.
        let (behind, writes) =
            (checkpoints.into_iter().filter(|(ts, _)| *ts < model.now), model.writes);
        behind.map(|(ts, feed)| format!("{feed} at {ts}, after {writes} writes")).collect()
    });
    let (meta, model) = (meta.clone(), model.clone());
    world.track_progress(STANDSTILL + failover, move || {
        (meta.inspect(checkpoints), model.lock().writes)
    });
}

async fn perform(cluster: Cluster, model: Arc<Mutex<SchedulerModel>>, op: Op) -> Verdict<Reply> {
    let table_id = |table: u8| TableId(table.into());
    match op {
        Op::Commit { table, rows } => (0..rows).for_each(|_| model.lock().commit(table_id(table))),
        Op::Ddl { table } => model.lock().create_or_drop(table_id(table)),
        Op::Fail { node } => _ = model.lock().failing.insert(node),
        Op::Operator(op) => return cluster.perform(op, table_id).await,
        Op::Create { feed, target } => {
            let now = model.lock().now;
            let info = FeedInfo::new(now, (target > 0).then_some(Ts(now.0 + u64::from(target))));
            return cluster.operator.create(&feed_name(feed)?, info).await;
        }
    }
    Ok(Reply::Acknowledged(format!("at {}", model.lock().now)))
}
