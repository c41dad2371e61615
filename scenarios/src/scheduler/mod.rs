//! The `scheduler` scenario: up to five real captures share two changefeeds through the meta store.
//! The tables' pipelines, the source and the downstream are light models.

mod check;
mod model;
mod plan;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::capture::{
    self, Admin, Capture, CaptureError, CaptureOptions, FeedName, Request,
};
use crashlab_core::scheduler::{self, FeedInfo};
use crashlab_core::{CaptureId, TableId, Ts};
use crashlab_env::meta_store::MetaError;
use crashlab_sim::{
    About, FaultKind, Invariant, Reply, Scenario, SimEnv, SimMeta, Target, Violation, Workload,
    World,
};
use parking_lot::Mutex;
use proptest::strategy::Strategy;

use crate::board::Board;
use crate::invariants::{
    CHECKPOINT_COVERED, RECOVERABLE, SINGLE_WRITER, WATERMARK_MONOTONIC, WATERMARK_ORDER,
};
use model::{Model, START};
use plan::{NODES, Op, Settings};
use tables::Light;

const NODE_FAULTS: &[FaultKind] =
    &[FaultKind::Kill, FaultKind::Pause, FaultKind::Partition, FaultKind::ClockJump];
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Who should be running, and the requests that wait for each node's capture.
#[derive(Default)]
struct Roster {
    members: BTreeSet<u8>,
    requests: BTreeMap<String, Vec<Request>>,
}

#[derive(Clone)]
struct Cluster {
    world: World,
    settings: Settings,
    meta: SimMeta,
    model: Arc<Mutex<Model>>,
    roster: Board<Roster>,
}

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
            .probes(&[tables::FORMER_WRITER])
            .bug(scheduler::UNKNOWN_MOVE_BLOCKS_QUEUE, Invariant::CONVERGES)
            .bug(scheduler::CLEANUP_OF_VANISHED_CAPTURE, Invariant::NO_PANIC)
            .bug(scheduler::WATERMARK_IGNORES_UNPLACED_TABLE, CHECKPOINT_COVERED)
            .bug(capture::REMOVAL_CONFIRMED_BEFORE_DRAIN, SINGLE_WRITER)
            .bug(capture::ZOMBIE_OWNER, SINGLE_WRITER)
            // The longest outages then outlast a lease of 2 s.
            .tick(Duration::from_millis(200))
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
                (world.clone(), model.clone(), Mutex::new(check::Watcher::default()));
            move |meta, author, changes| {
                let verdict =
                    watcher.lock().observe(&world, &model.lock(), (meta, author, changes));
                verdict.unwrap_or_else(|violation| world.fail(violation));
            }
        });
        let roster =
            Board::new(Roster { members: (1..=settings.captures).collect(), ..Roster::default() });
        let cluster = Cluster { world: world.clone(), settings, meta, model, roster };
        let _nodes: Vec<_> =
            (1..=NODES).map(|node| world.spawn(cluster.clone().supervise(node))).collect();
        while cluster.admin().create(&feed_name(1)?, FeedInfo::new(START, None)).await.is_err() {
            world.sleep(LOOK_EVERY).await;
        }

        workload.drive(&world.env(), |op| cluster.clone().perform(op)).await;
        world.heal().await;
        cluster.model.lock().commit(TableId(1));
        for balanced in [false, true] {
            loop {
                let nodes = cluster.roster.lock().members.len();
                let Some(what) = cluster
                    .meta
                    .inspect(|meta| check::unsettled(&cluster.model.lock(), meta, nodes, balanced))
                else {
                    break;
                };
                world.waiting_for(what);
                for feed in [1, 2].into_iter().filter(|_| balanced) {
                    cluster.ask_owner(Request::Rebalance(feed_name(feed)?));
                }
                world.sleep(LOOK_EVERY).await;
            }
        }
        Ok(())
    }
}

fn node_name(node: u8) -> String {
    format!("node-{node}")
}

fn unexplained(error: CaptureError) -> Violation {
    RECOVERABLE.broken(format!("no fault explains this error: {error}"))
}

fn feed_name(feed: u8) -> Result<FeedName, Violation> {
    FeedName::new(&format!("feed-{feed}")).map_err(unexplained)
}

fn options(address: String) -> CaptureOptions {
    let mut options = CaptureOptions::default();
    (options.lease_ttl, options.rejoin_interval) = (Duration::from_secs(2), Duration::from_secs(1));
    (options.address, options.tick_interval) = (address, Duration::from_millis(200));
    options
}

impl Cluster {
    fn admin(&self) -> Admin<SimEnv> {
        let env = self.world.env();
        Admin::new(env.clone(), self.meta.client(&env), &options(String::new()))
    }

    async fn supervise(self, node: u8) {
        loop {
            self.roster.until(|roster| roster.members.contains(&node).then_some(())).await;
            _ = self.world.node(&node_name(node)).run(|env| self.clone().live(env, node)).await;
        }
    }

    async fn live(self, env: SimEnv, node: u8) {
        let (name, write_ms) = (node_name(node), self.settings.write_ms);
        let driver = Light {
            env: env.clone(),
            node,
            write_ms,
            meta: self.meta.clone(),
            model: self.model.clone(),
        };
        let capture = Capture::start(
            env.clone(),
            self.meta.client(&env),
            Arc::new(driver),
            options(name.clone()),
        );
        let news = |roster: &Roster| {
            let member = roster.members.contains(&node);
            (!member || roster.requests.contains_key(&name)).then_some(member)
        };
        while self.roster.until(news).await {
            let requests = self.roster.lock().requests.remove(&name);
            requests.into_iter().flatten().for_each(|request| _ = capture.request(request));
        }
        capture.stop().await;
    }

    fn ask_owner(&self, request: Request) -> Reply {
        match self.meta.inspect(check::captures).into_iter().next() {
            Some((_, node)) => {
                self.roster.update(|roster| {
                    roster.requests.entry(node.clone()).or_default().push(request)
                });
                Reply::Unknown(format!("sent to {node}"))
            }
            None => Reply::Failed("there is no owner".to_owned()),
        }
    }

    async fn perform(self, op: Op) -> Result<Reply, Violation> {
        let table_id = |table: u8| TableId(table.into());
        let mut result = Ok(());
        match op {
            Op::Commit { table, rows } => {
                (0..rows).for_each(|_| self.model.lock().commit(table_id(table)))
            }
            Op::Ddl { table } => self.model.lock().create_or_drop(table_id(table)),
            Op::Move { feed, table, node } => {
                // To a capture that does not exist, if the node has none.
                let target = self
                    .meta
                    .inspect(check::captures)
                    .into_iter()
                    .find(|(_, name)| *name == node_name(node));
                let target = CaptureId(target.map_or(0, |(id, _)| id));
                return Ok(self.ask_owner(Request::Move(
                    feed_name(feed)?,
                    table_id(table),
                    target,
                )));
            }
            Op::Rebalance { feed } => {
                return Ok(self.ask_owner(Request::Rebalance(feed_name(feed)?)));
            }
            Op::LeaveOrJoin { node } => {
                _ = self
                    .roster
                    .update(|roster| roster.members.remove(&node) || roster.members.insert(node))
            }
            Op::Fail { node } => _ = self.model.lock().failing.insert(node),
            Op::Create { feed, target } => {
                let now = self.model.lock().now;
                let info =
                    FeedInfo::new(now, (target > 0).then_some(Ts(now.0 + u64::from(target))));
                result = self.admin().create(&feed_name(feed)?, info).await;
            }
            Op::Pause { feed } => result = self.admin().pause(&feed_name(feed)?).await,
            Op::Resume { feed } => result = self.admin().resume(&feed_name(feed)?).await,
            Op::Remove { feed } => result = self.admin().remove(&feed_name(feed)?).await,
        }
        match result {
            Ok(()) => Ok(Reply::Acknowledged(format!("at {}", self.model.lock().now))),
            Err(CaptureError::Refused(why)) => Ok(Reply::Failed(why)),
            Err(
                error @ (CaptureError::TimedOut | CaptureError::Meta(MetaError::Unavailable(_))),
            ) => Ok(Reply::Unknown(error.to_string())),
            Err(error) => Err(unexplained(error)),
        }
    }
}
