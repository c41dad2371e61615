//! The `pipeline` scenario: everything real, from a client's write to the consumer's table. Up to
//! three data nodes feed up to five captures, which write redo logs and sinks to one object store.

mod host;
mod output;
mod plan;
mod recovery;
mod state;

use std::sync::Arc;
use std::time::Duration;

use crashlab_core::pipeline::{self, FeedSpec, create_feed};
use crashlab_core::{TableId, Ts, capture};
use crashlab_env::Env;
use crashlab_sim::disk::Survival;
use crashlab_sim::{
    About, FaultKind, Reply, Scenario, SimMeta, SimStore, Target, Violation, Workload, World,
};
use parking_lot::Mutex;
use proptest::strategy::Strategy;

use crate::cluster::{
    Cluster, FORMER_WRITER, LEASE, NODES, Rest, feed_name, meta, node_name, reply,
};
use crate::invariants::{
    CHECKPOINT_COVERED, FILES_IMMUTABLE, REDO_COVERS_WATERMARK, SINGLE_WRITER, TABLE_ORDER,
    WATERMARK_ORDER,
};
use crate::shards::{self, Shards, data_node, setback};
use plan::{Op, Settings};
use state::{ADVANCED_AFTER_FAULT, ADVANCED_UNDER_FIRE, State};

/// How long an `Await` waits. Whether the checkpoint ever gets there is judged after the faults.
const AWAIT_LIMIT: Duration = Duration::from_secs(8);
/// Longer than any put can be late.
const SETTLE: Duration = Duration::from_secs(25);

#[derive(Clone)]
struct Run {
    world: World,
    settings: Arc<Settings>,
    meta: SimMeta,
    store: SimStore,
    shards: Shards,
    state: Arc<Mutex<State>>,
}

pub(crate) struct Pipeline;

impl Scenario for Pipeline {
    type Settings = Settings;
    type Op = Op;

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
        shards::declare(About::new("pipeline", summary).invariants(&invariants))
            .faults(&[FaultKind::DiskLoss])
            .faults(FaultKind::OBJECT_STORE)
            .faults(FaultKind::META_STORE)
            .faults(FaultKind::SHARED_LOG)
            .probes(capture::PROBES)
            .probes(pipeline::PROBES)
            .probes(&[FORMER_WRITER])
            .share(ADVANCED_UNDER_FIRE, "the checkpoint passed a row during the fault phase")
            .share(ADVANCED_AFTER_FAULT, "it did so after a fault had struck")
            .bug(capture::SINK_AHEAD_OF_META, REDO_COVERS_WATERMARK)
            .tick(Duration::from_millis(100))
            .timeout(LEASE)
            .test_seeds(100)
    }

    fn settings() -> impl Strategy<Value = Settings> {
        plan::settings()
    }

    fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> {
        plan::operations(settings)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        let faults = [shards::node_faults(), vec![FaultKind::DiskLoss]].concat();
        let captures = (1..=settings.captures).map(|node| {
            Target::new(node_name(node), &faults).aim(capture::PROBES).aim(pipeline::PROBES)
        });
        let store = Target::new("store", FaultKind::OBJECT_STORE);
        shards::targets(settings.shape()).chain(captures).chain([store]).collect()
    }

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        plan::validate(settings, operations)
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<Op>,
    ) -> Result<(), Violation> {
        let (meta, store) = (SimMeta::new(&world, "meta"), SimStore::new(&world, "store"));
        let state = Arc::<Mutex<State>>::default();
        let (shards, data_nodes) = Shards::start(&world, &meta, settings.shape(), {
            let state = state.clone();
            move |model| state.lock().covered(model)
        });
        let run =
            Run { world: world.clone(), settings: settings.into(), meta, store, shards, state };
        run.watch_stores();
        let (cluster, captures) = Cluster::start(&world, &run.meta, run.settings.captures, {
            let run = run.clone();
            move |env, node| {
                let host = Arc::new(host::Process { run: run.clone(), env: env.clone(), node });
                Arc::new(pipeline::Pipeline::new(
                    run.shards.source(env),
                    host,
                    run.settings.pipeline(),
                ))
            }
        });

        let story = async {
            run.shards.create_tables().await?;
            while run.meta.inspect(meta::feeds).is_empty() {
                run.create(&cluster, 1, 0).await?;
                run.shards.pause().await;
            }
            workload.drive(&world.env(), |op| run.clone().perform(cluster.clone(), op)).await;
            if run.settings.disaster {
                world.note("disaster: the source and every capture are gone");
                let data = (1..=run.settings.shape().data_nodes).map(data_node);
                for node in data.chain((1..=NODES).map(node_name)) {
                    world.node(&node).power_loss(&Survival::Nothing);
                }
                drop((data_nodes, captures));
                world.heal().await;
                run.recover()?;
                world.sleep(SETTLE).await;
            } else {
                world.heal().await;
                run.converge(&cluster).await?;
            }
            Ok(())
        };
        run.shards.unless_damaged(story, || run.recover()).await
    }
}

impl Run {
    fn watch_stores(&self) {
        let checker = || (self.world.clone(), self.shards.model.clone(), self.state.clone());
        let (world, model, state) = checker();
        self.meta.observe(move |meta, author, changes| {
            let verdict = state.lock().observe_meta(&world, &model.lock(), (meta, author, changes));
            verdict.unwrap_or_else(|violation| world.fail(violation));
        });
        let ((world, model, state), options) = (checker(), self.settings.sink());
        self.store.observe(move |objects, key, before| {
            let context = (&world, &mut *model.lock(), &options);
            let verdict = state.lock().observe_object(context, key, (before, objects.0.get(key)));
            verdict.unwrap_or_else(|violation| world.fail(violation));
        });
    }

    fn recover(&self) -> Result<(), Violation> {
        let (model, state, objects) =
            (self.shards.model.lock(), self.state.lock(), self.store.objects());
        let options = self.settings.sink();
        state.outputs.iter().try_for_each(|(uri, output)| {
            recovery::check((&model, &options), &objects, uri, output)
        })
    }

    async fn create(&self, cluster: &Cluster, feed: u8, target: u8) -> Result<Reply, Violation> {
        let mut spec = FeedSpec::new(format!("out-{:08x}", self.world.env().random() as u32));
        spec.redo = self.settings.redo.then(|| spec.sink.clone());
        let now = self.shards.model.lock().now().millis();
        spec.target_ts = (target > 0).then(|| Ts::from_millis(now + 100 * u64::from(target)));
        match create_feed(&self.shards.client, &cluster.admin(), &feed_name(feed)?, &spec).await {
            Ok(info) => Ok(Reply::Acknowledged(format!(
                "from {}",
                self.shards.model.lock().at(info.start_ts)
            ))),
            Err(error) => setback(error),
        }
    }

    async fn perform(self, cluster: Cluster, op: Op) -> Result<Reply, Violation> {
        let admin = cluster.admin();
        match op {
            Op::Source(op) => {
                let reply = self.shards.perform(op).await?;
                self.state.lock().covered(&self.shards.model.lock()).map(|()| reply)
            }
            Op::Await => Ok(self.await_checkpoint().await),
            Op::Consume => self.recover().map(|()| Reply::Acknowledged(String::new())),
            Op::Move { feed, table, node } => {
                cluster.move_table(feed, self.shards.table(table).unwrap_or(TableId(0)), node)
            }
            Op::Rebalance { feed } => cluster.rebalance(feed),
            Op::LeaveOrJoin { node } => Ok(cluster.leave_or_join(node)),
            Op::Create { feed, target } => self.create(&cluster, feed, target).await,
            Op::Pause { feed } => reply(admin.pause(&feed_name(feed)?).await),
            Op::Resume { feed } => reply(admin.resume(&feed_name(feed)?).await),
            Op::Remove { feed } => reply(admin.remove(&feed_name(feed)?).await),
        }
    }

    async fn await_checkpoint(&self) -> Reply {
        let last =
            self.shards.model.lock().facts(Ts(0), Ts::MAX).next_back().map(|(change, _)| change.0);
        let is_behind = || {
            let state = self.state.lock();
            let running = self.meta.inspect(|meta| state.in_phase(meta, "running"));
            running.iter().any(|(output, _)| Some(output.published) < last)
        };
        let reached = async {
            while is_behind() {
                self.world.sleep(Duration::from_millis(30)).await;
            }
        };
        match self.world.env().timeout(AWAIT_LIMIT, reached).await {
            Ok(()) => Reply::Acknowledged(String::new()),
            Err(timeout) => Reply::Failed(timeout.to_string()),
        }
    }

    async fn converge(&self, cluster: &Cluster) -> Result<(), Violation> {
        let (reads, last) = self.shards.read_all().await?;
        let unsettled = || {
            let (model, state) = (self.shards.model.lock(), self.state.lock());
            let tables = model.tables_at(Ts::MAX).map(|(id, _)| id).collect();
            let what =
                cluster.unsettled(&Rest { last, tables, balanced: false, at: &|ts| model.at(ts) });
            let what =
                what.or_else(|| self.meta.inspect(|meta| state.unsettled(meta, &model, last)));
            let error = state.latest_error.as_deref().unwrap_or("none");
            what.map(|what| format!("{what} (the latest error: {error})"))
        };
        while let Some(what) = unsettled().or_else(|| self.shards.uncollected(last)) {
            self.world.waiting_for(what);
            self.shards.pause().await;
        }
        let (model, state) = (self.shards.model.lock(), self.state.lock());
        let running = self.meta.inspect(|meta| state.in_phase(meta, "running"));
        let since = running.iter().map(|(output, _)| output.start).min().unwrap_or(Ts::MAX);
        reads.iter().try_for_each(|(change, found)| {
            model.check_read(*change, last, found.as_deref(), since)
        })
    }
}
