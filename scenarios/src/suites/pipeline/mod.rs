//! The `pipeline` scenario: everything real, from a client's write to the consumer's table. Up to
//! three data nodes feed up to five captures, which write redo logs and sinks to one object store.

mod host;
pub(super) mod plan;

use crashlab_core::capture;
use crashlab_core::pipeline::{self, FeedSpec};
use crashlab_sim::disk::Survival;
use futures_util::future::{try_join, try_join_all};

use super::await_within;
use super::faulty_files::FAULTY_FILES;
use crate::checkers::*;
use crate::excuses::{LEASE_LOST, REFUSED_DESTINATION, STAGED_COPY};
use crate::fixtures::cluster::plan::FEEDS;
use crate::fixtures::cluster::{Cluster, FORMER_WRITER, NODES, feed_name, node_name};
use crate::fixtures::replication::Replication;
use crate::fixtures::source::{self, RealSource};
use crate::fixtures::{
    STANDSTILL, WORKLOAD_TIME_MAX, check_at_rest, log_faults, meta_faults, millis, store_faults,
};
use crate::monitors::{
    ADVANCED_AFTER_FAULT, ADVANCED_UNDER_FAULTS, PipelineMonitor, watch_meta, watch_objects,
};
use crate::prelude::*;
use plan::{Op, Settings};

/// Longer than any put can be late.
const SETTLE: Duration = Duration::from_secs(25);

/// A capture without changefeeds has its main task, its session and the tidying of its staging folder.
const IDLE_TASKS: usize = 3;
const IDLE_CALLS: u32 = 10;
const IDLE_MEMORY: u64 = 200_000;
/// A table at rest still follows the timestamps that the data nodes take, and so does an owner.
const CALLS_PER_TABLE: u32 = 100;

#[derive(Clone)]
struct Run {
    settings: Arc<Settings>,
    store: SimStore,
    feeds: Replication,
    cluster: Cluster,
}

pub struct Pipeline;

fn faults_of_store() -> Vec<FaultKind> {
    [store_faults(), vec![FaultKind::StoreRefusal]].concat()
}

impl Scenario for Pipeline {
    from_plan!();

    fn decode(name: &str, data: &[u8]) -> Option<String> {
        crate::models::describe(name, data, crate::models::clock)
    }

    fn about() -> About {
        let summary =
            "Everything real, from a client's write to the consumer's table, on a cluster";
        let invariants = [
            CHECKPOINT_COVERED,
            REDO_COVERS_WATERMARK,
            SINGLE_WRITER,
            TABLE_ORDER,
            FILES_IMMUTABLE,
            WATERMARK_ORDER,
            DAMAGE_NOTICED,
        ];
        source::declare(About::new("pipeline", summary).invariants(&invariants))
            .faults(&[FaultKind::DiskLoss])
            .faults(&[faults_of_store(), meta_faults(), log_faults()].concat())
            .excuses(&[LEASE_LOST, STAGED_COPY, REFUSED_DESTINATION])
            .probes(capture::PROBES)
            .probes(pipeline::PROBES)
            .probes(&[FORMER_WRITER])
            .report_hit_rate(
                ADVANCED_UNDER_FAULTS,
                "the checkpoint passed a row during the fault phase",
            )
            .report_hit_rate(ADVANCED_AFTER_FAULT, "it did so after a fault had struck")
            .bug(capture::SINK_AHEAD_OF_META, REDO_COVERS_WATERMARK)
            .other_bugs(FAULTY_FILES.iter().map(|(bug, _)| *bug))
            .tick(Duration::from_millis(100))
            .timeout(Duration::from_secs(2))
            .long_outages(300)
            .time_limits(WORKLOAD_TIME_MAX, STANDSTILL)
            .test_seeds(100)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        let faults = [source::node_faults(), vec![FaultKind::DiskLoss]].concat();
        let captures = (1..=settings.captures).map(|node| {
            Target::new(node_name(node), &faults).aim(capture::PROBES).aim(pipeline::PROBES)
        });
        let store = Target::new("store", &faults_of_store());
        source::targets(settings.topology()).chain(captures).chain([store]).collect()
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        let meta = SimMeta::new(&world, "meta").with_txn_ops_max(settings.txn_ops_max.into());
        let store = SimStore::new(&world, "store").with_latency(millis(settings.store_latency_ms));
        let (sink, topology, settings) = (settings.sink(), settings.topology(), Arc::new(settings));
        let (lag_max, deadline) = (settings.lag_max(), sink.retry_policy.deadline);
        let monitor = Arc::new(Mutex::new(PipelineMonitor::new(move |_| sink.clone())));
        let (source, data_nodes) = RealSource::start(&world, &meta, topology, {
            let monitor = monitor.clone();
            move |model| monitor.lock().covered(model)
        });
        let feeds = Replication {
            world: world.clone(),
            source,
            monitor,
            store: Some(store.clone()),
            lag_max,
            deadline,
        };
        watch_stores(&feeds, &meta, &store);
        let (cluster, captures) =
            Cluster::start(&world, &meta, (settings.captures, settings.capture()), {
                let (run, meta, store, settings) =
                    (feeds.clone(), meta.clone(), store.clone(), settings.clone());
                move |env, _, _| {
                    let (source, settings) =
                        (run.source.client_on(&meta, env), Arc::new(settings.on(env)));
                    let (options, store) = (settings.pipeline(), store.client(env));
                    let host = host::CaptureHost {
                        run: run.clone(),
                        meta: meta.clone(),
                        env: env.clone(),
                        store,
                        settings,
                    };
                    Arc::new(pipeline::Pipeline::new(source, Arc::new(host), options))
                }
            });
        feeds.bound_lag(&cluster.operator);
        world.bound_retries(settings.first_wait_max());
        let run = Run { settings, store, feeds, cluster };

        let driver = async {
            if !run.set_up().await? {
                return Ok(());
            }
            workload.drive(&world.env(), |op| run.clone().perform(op)).await;
            if !run.settings.disaster {
                run.feeds.converge(|goal| run.cluster.unsettled(goal)).await?;
                run.feeds
                    .check_blocked_at_rest(run.settings.retry_max(), run.settings.backoff_max())
                    .await?;
                return run.check_at_rest().await;
            }
            world.note("disaster: the source and every capture are gone");
            run.feeds.source.model.lock().nodes.values_mut().for_each(|node| node.damaged = true);
            let data = (1..=topology.data_nodes).map(|number| topology.node_name(number));
            for node in data.chain((1..=NODES).map(node_name)) {
                world.node(&node).power_loss(&Survival::Nothing);
            }
            data_nodes.into_iter().for_each(Host::stop);
            drop(captures);
            world.heal().await;
            run.recover()?;
            world.sleep(SETTLE).await;
            Ok(())
        };
        run.feeds.source.unless_tail_lost(driver, || run.recover()).await
    }
}

fn watch_stores(feeds: &Replication, meta: &SimMeta, store: &SimStore) {
    let (model, monitor) = (feeds.source.model.clone(), feeds.monitor.clone());
    watch_meta(meta, move |change| monitor.lock().observe_meta(&model.lock(), change));
    let (model, monitor) = (feeds.source.model.clone(), feeds.monitor.clone());
    watch_objects(store, move |change| {
        let (mut model, mut monitor) = (model.lock(), monitor.lock());
        monitor.observe_object(&mut model, change).and_then(|()| monitor.covered(&model))
    });
}

impl Run {
    /// Creates the tables and the changefeeds. False if damage has made that impossible.
    async fn set_up(&self) -> Verdict<bool> {
        if !self.feeds.source.create_tables().await? {
            return Ok(false);
        }
        for feed in 1..=self.settings.feeds {
            while self.cluster.operator.phases.lock().now(&format!("feed-{feed}")).is_none() {
                self.create(feed, 0, false).await?;
                self.feeds.source.pause().await;
            }
        }
        Ok(true)
    }

    fn recover(&self) -> Verdict {
        self.feeds.monitor.lock().recover(&self.feeds.source.model.lock(), &self.store.objects())
    }

    async fn create(&self, feed: u8, target: u8, snapshot: bool) -> Verdict<Reply> {
        let serial = self.feeds.world.env().random() as u32;
        let redo = if self.settings.shared_redo {
            "redo".to_owned()
        } else {
            format!("redo-{serial:08x}")
        };
        let mut spec = FeedSpec::new(format!("sink-{serial:08x}"));
        spec.snapshot = snapshot;
        spec.redo = self.settings.redo.then_some(redo);
        self.feeds.create(&self.cluster.operator, &feed_name(feed)?, spec, target).await
    }

    async fn perform(self, op: Op) -> Verdict<Reply> {
        let Replication { world, source, monitor, lag_max, .. } = &self.feeds;
        match op {
            Op::Source(op) => {
                let reply = source.perform(op).await?;
                monitor.lock().covered(&source.model.lock()).map(|()| reply)
            }
            Op::Await => {
                Ok(await_within(world, 2 * *lag_max, self.feeds.checkpoint_reached()).await)
            }
            Op::Consume => self.recover().map(|()| Reply::Acknowledged(String::new())),
            Op::Operator(op) => {
                self.cluster.perform(op, |table| source.table(table).unwrap_or(TableId(0))).await
            }
            Op::Create { feed, target, snapshot } => self.create(feed, target, snapshot).await,
        }
    }

    /// A capture uses what its tables need, and with no changefeed next to nothing.
    async fn check_at_rest(&self) -> Verdict {
        let (world, members) = (&self.feeds.world, self.cluster.members());
        let mut limits =
            RestLimits::default().tasks(IDLE_TASKS).calls_per_second(IDLE_CALLS).files(0);
        let mut readers = 0;
        if self.settings.teardown {
            self.feeds.remove_all(&self.cluster.operator).await?;
        } else {
            // A table has a task, and so has its reader. The owner, the idle tables, the sink and the
            // two logs have theirs.
            let sink = self.settings.sink();
            let tables = self.feeds.tables_in_use().len();
            let of_feed = 2 * tables + 2 + (sink.encoder_count + 2 * sink.worker_count + 2) + 2;
            let calls = CALLS_PER_TABLE * u32::from(FEEDS) * (tables as u32 + 2);
            limits = RestLimits::default()
                .tasks(IDLE_TASKS + usize::from(FEEDS) * of_feed)
                .calls_per_second(calls);
            readers = usize::from(FEEDS) * tables;
        }
        let of_captures = members.iter().map(|node| check_at_rest(node.clone(), limits, world));
        let damaged = {
            let tables = self.feeds.tables_in_use();
            let model = self.feeds.source.model.lock();
            tables.into_iter().filter(|table| model.is_damaged(*table)).count()
        };
        let blocked = readers.min(usize::from(FEEDS) * damaged);
        let of_source = self.feeds.source.check_at_rest(readers, blocked);
        try_join(try_join_all(of_captures), of_source).await?;
        if self.settings.teardown {
            let limits = RestLimits::default().memory(IDLE_MEMORY);
            try_join_all(members.iter().map(|node| node.check_at_rest(millis(4_u8), limits)))
                .await?;
        }
        Ok(())
    }
}
