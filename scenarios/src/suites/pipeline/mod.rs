//! The `pipeline` scenario: everything real, from a client's write to the consumer's table. Up to
//! three data nodes feed up to five captures, which write redo logs and sinks to one object store.

mod host;
mod plan;

use crashlab_core::capture;
use crashlab_core::pipeline::{self, FeedSpec, create_feed};
use crashlab_sim::disk::Survival;

use super::await_within;
use crate::checkers::converges::SteadyState;
use crate::checkers::*;
use crate::excuses::source_reply;
use crate::fixtures::cluster::{Cluster, FORMER_WRITER, LEASE, NODES, feed_name, node_name};
use crate::fixtures::source::{self, RealSource, data_node};
use crate::models::feeds;
use crate::monitors::{
    ADVANCED_AFTER_FAULT, ADVANCED_UNDER_FAULTS, PipelineMonitor, watch_meta, watch_objects,
};
use crate::prelude::*;
use plan::{Op, Settings};

/// How long an `Await` waits.
const AWAIT_LIMIT: Duration = Duration::from_secs(8);
/// Longer than any put can be late.
const SETTLE: Duration = Duration::from_secs(25);

#[derive(Clone)]
struct Run {
    world: World,
    settings: Arc<Settings>,
    meta: SimMeta,
    store: SimStore,
    source: RealSource,
    monitor: Arc<Mutex<PipelineMonitor>>,
}

pub struct Pipeline;

impl Scenario for Pipeline {
    from_plan!();

    fn decode(name: &str, data: &[u8]) -> Option<String> {
        crate::models::describe(name, data, |ts| ts)
    }

    fn about() -> About {
        let summary =
            "Everything real, from a client's write to the consumer's table, under every fault";
        let invariants = [
            CHECKPOINT_COVERED,
            REDO_COVERS_WATERMARK,
            SINGLE_WRITER,
            TABLE_ORDER,
            FILES_IMMUTABLE,
            WATERMARK_ORDER,
        ];
        source::declare(About::new("pipeline", summary).invariants(&invariants))
            .faults(&[FaultKind::DiskLoss])
            .faults(FaultKind::OBJECT_STORE)
            .faults(FaultKind::META_STORE)
            .faults(FaultKind::SHARED_LOG)
            .probes(capture::PROBES)
            .probes(pipeline::PROBES)
            .probes(&[FORMER_WRITER])
            .share(ADVANCED_UNDER_FAULTS, "the checkpoint passed a row during the fault phase")
            .share(ADVANCED_AFTER_FAULT, "it did so after a fault had struck")
            .bug(capture::SINK_AHEAD_OF_META, REDO_COVERS_WATERMARK)
            .tick(Duration::from_millis(100))
            .timeout(LEASE)
            .test_seeds(100)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        let faults = [source::node_faults(), vec![FaultKind::DiskLoss]].concat();
        let captures = (1..=settings.captures).map(|node| {
            Target::new(node_name(node), &faults).aim(capture::PROBES).aim(pipeline::PROBES)
        });
        let store = Target::new("store", FaultKind::OBJECT_STORE);
        source::targets(settings.topology()).chain(captures).chain([store]).collect()
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        let (meta, store) = (SimMeta::new(&world, "meta"), SimStore::new(&world, "store"));
        let monitor = Arc::<Mutex<PipelineMonitor>>::default();
        let (source, data_nodes) = RealSource::start(&world, &meta, settings.topology(), {
            let monitor = monitor.clone();
            move |model| monitor.lock().covered(model)
        });
        let run =
            Run { world: world.clone(), settings: settings.into(), meta, store, source, monitor };
        run.watch_stores();
        let (cluster, captures) = Cluster::start(&world, &run.meta, run.settings.captures, {
            let run = run.clone();
            move |env, node| {
                let host = Arc::new(host::CaptureHost { run: run.clone(), env: env.clone(), node });
                let source = run.source.client_on(env);
                Arc::new(pipeline::Pipeline::new(source, host, run.settings.pipeline()))
            }
        });

        let driver = async {
            run.source.create_tables().await?;
            while run.meta.inspect(feeds).is_empty() {
                run.create(&cluster, 1, 0).await?;
                run.source.pause().await;
            }
            workload.drive(&world.env(), |op| run.clone().perform(cluster.clone(), op)).await;
            if run.settings.disaster {
                world.note("disaster: the source and every capture are gone");
                let data = (1..=run.settings.topology().data_nodes).map(data_node);
                for node in data.chain((1..=NODES).map(node_name)) {
                    world.node(&node).power_loss(&Survival::Nothing);
                }
                data_nodes.into_iter().for_each(Host::stop);
                drop(captures);
                world.heal().await;
                run.recover()?;
                world.sleep(SETTLE).await;
            } else {
                world.heal().await;
                run.converge(&cluster).await?;
            }
            Ok(())
        };
        run.source.unless_damaged(driver, || run.recover()).await
    }
}

impl Run {
    fn watch_stores(&self) {
        let (model, monitor) = (self.source.model.clone(), self.monitor.clone());
        watch_meta(&self.meta, move |change| monitor.lock().observe_meta(&model.lock(), change));
        let (model, monitor, options) =
            (self.source.model.clone(), self.monitor.clone(), self.settings.sink());
        watch_objects(&self.store, move |change| {
            monitor.lock().observe_object(&mut model.lock(), &options, change)
        });
    }

    fn recover(&self) -> Verdict {
        let model = self.source.model.lock();
        self.monitor.lock().recover(&model, &self.settings.sink(), &self.store.objects())
    }

    async fn create(&self, cluster: &Cluster, feed: u8, target: u8) -> Verdict<Reply> {
        let mut spec = FeedSpec::new(format!("out-{:08x}", self.world.env().random() as u32));
        spec.redo = self.settings.redo.then(|| spec.sink.clone());
        let now = self.source.model.lock().now().millis();
        spec.target_ts = (target > 0).then(|| Ts::from_millis(now + 100 * u64::from(target)));
        let (admin, name) = (cluster.admin(), feed_name(feed)?);
        let created = create_feed(&self.source.client, &admin, &name, &spec).await;
        created.map_or_else(source_reply, |info| {
            Ok(Reply::Acknowledged(format!("from {}", self.source.model.lock().at(info.start_ts))))
        })
    }

    async fn perform(self, cluster: Cluster, op: Op) -> Verdict<Reply> {
        match op {
            Op::Source(op) => {
                let reply = self.source.perform(op).await?;
                self.monitor.lock().covered(&self.source.model.lock()).map(|()| reply)
            }
            Op::Await => Ok(self.await_checkpoint().await),
            Op::Consume => self.recover().map(|()| Reply::Acknowledged(String::new())),
            Op::Operator(op) => {
                cluster.perform(op, |table| self.source.table(table).unwrap_or(TableId(0))).await
            }
            Op::Create { feed, target } => self.create(&cluster, feed, target).await,
        }
    }

    async fn await_checkpoint(&self) -> Reply {
        let last =
            self.source.model.lock().facts(Ts(0), Ts::MAX).next_back().map(|(change, _)| change.ts);
        let is_behind = || {
            let monitor = self.monitor.lock();
            let running = self.meta.inspect(|meta| monitor.in_phase(meta, "running"));
            running.iter().any(|(output, _)| Some(output.published) < last)
        };
        let reached = async {
            while is_behind() {
                self.world.sleep(Duration::from_millis(30)).await;
            }
        };
        await_within(&self.world, AWAIT_LIMIT, reached).await
    }

    async fn converge(&self, cluster: &Cluster) -> Verdict {
        let (reads, last) = self.source.read_all().await?;
        let unsettled = || {
            let (model, monitor) = (self.source.model.lock(), self.monitor.lock());
            let tables = model.tables_at(Ts::MAX).map(|(id, _)| id).collect();
            let at = &|ts| model.at(ts).to_string();
            let what = cluster.unsettled(&SteadyState { last, tables, balanced: false, at });
            let what =
                what.or_else(|| self.meta.inspect(|meta| monitor.unsettled(meta, &model, last)));
            let error = monitor.latest_error.as_deref().unwrap_or("none");
            what.map(|what| format!("{what} (the latest error: {error})"))
        };
        self.source.settle(last, unsettled).await;
        let (model, monitor) = (self.source.model.lock(), self.monitor.lock());
        let running = self.meta.inspect(|meta| monitor.in_phase(meta, "running"));
        let since = running.iter().map(|(output, _)| output.start).min().unwrap_or(Ts::MAX);
        reads.iter().try_for_each(|(change, found)| {
            acked_durable::check_read(&model, *change, last, found.as_deref(), since)
        })
    }
}
