//! The `local` scenario: the process of `crashlab-cdc local`, with the settings that it ships. Its
//! meta store, its sinks and its redo logs are on its own disk, and clients use its control port.

mod ageing;
mod copies;
mod limits;
mod mishap;
mod plan;
pub(super) mod running;
mod upgrade;

use crashlab_core::capture::{CaptureOptions, FeedName, Request};
use crashlab_core::pipeline::FeedSpec;
use crashlab_core::server::{LOCAL_REDO, LOCAL_SINK, Remote, redo_options};
use crashlab_core::{binlog, capture, pipeline};

use super::await_within;
use crate::checkers::damage_noticed::Rows;
use crate::checkers::*;
use crate::excuses::*;
use crate::fixtures::cluster::{Operator, failover_max};
use crate::fixtures::local::{ADDRESS, LocalProcess, NODE};
use crate::fixtures::replication::Replication;
use crate::fixtures::source::RealSource;
use crate::fixtures::stored_state::{Part, StoredState};
use crate::fixtures::{
    FAILED_CALLS_MAX, check_at_rest, file_paths, longest_backoff, millis, settings_limits,
};
use crate::models::{FeedOutput, captures};
use crate::monitors::{ADVANCED_AFTER_FAULT, ADVANCED_UNDER_FAULTS, PipelineMonitor, place_of};
use crate::prelude::*;
use plan::{Op, PARAMETERS, Settings};

/// Rot and bad blocks are left to the scenarios that can tell which record they have touched.
const FAULTS: &[FaultKind] = &[
    FaultKind::Kill,
    FaultKind::PowerLoss,
    FaultKind::SyncError,
    FaultKind::WriteError,
    FaultKind::ShortWrite,
    FaultKind::ReadError,
    FaultKind::DiskFull,
    FaultKind::SlowDisk,
    FaultKind::Pause,
    FaultKind::Stall,
    FaultKind::ClockJump,
    FaultKind::ConnectionReset,
    FaultKind::CallError,
    FaultKind::DiskOutage,
    FaultKind::SocketError,
];

/// Without changefeeds the process has eight tasks, and one for each connection that is still open.
const IDLE_TASKS: usize = 8 + 40;
/// The data node takes a timestamp and raises the floor now and then, and the meta store logs that.
const IDLE_CALLS: u32 = 30;
/// Each of its two logs holds a megabyte of zeros.
const IDLE_MEMORY: u64 = 3 << 20;

#[derive(Clone)]
struct Run {
    process: LocalProcess,
    remote: Arc<Remote>,
    backup: Arc<Mutex<StoredState>>,
}

pub struct Local;

impl Scenario for Local {
    from_plan!();

    fn decode(name: &str, data: &[u8]) -> Option<String> {
        crate::models::describe(name, data, crate::models::clock)
    }

    fn about() -> About {
        About::new("local", "The process of `crashlab-cdc local`, with the settings that it ships")
            .invariants(&[
                ACKED_DURABLE,
                CHECKPOINT_COVERED,
                REDO_COVERS_WATERMARK,
                TABLE_ORDER,
                FILES_IMMUTABLE,
                NO_PHANTOM,
                SLOT_SAFE,
                WATERMARK_ORDER,
                WATERMARK_MONOTONIC,
                RECOVERABLE,
                DAMAGE_NOTICED,
                Invariant::BOUNDED,
            ])
            .faults(FAULTS)
            .excuses(&[
                DISK_FAULT,
                HELD_UP,
                SLOW_DEVICE,
                PEER_DOWN,
                IN_DOUBT,
                ASKED_FOR,
                LEASE_LOST,
                SLOT_PASSED,
                HARMED_STATE,
                NETWORK_FAULT,
            ])
            .probes(&[mishap::NOTICED, mishap::ACCEPTED, mishap::HARMLESS])
            .probes(&[copies::RESTORE_NOTICED, copies::TWIN_REPLACED])
            .report_hit_rate(
                ADVANCED_UNDER_FAULTS,
                "the checkpoint passed a row during the fault phase",
            )
            .report_hit_rate(ADVANCED_AFTER_FAULT, "it did so after a fault had struck")
            .tick(Duration::from_millis(50))
            .long_outages(300)
            .failed_calls_max(FAILED_CALLS_MAX)
            .test_seeds(60)
    }

    fn targets(_: &Settings) -> Vec<Target> {
        vec![
            Target::new(NODE, FAULTS)
                .aim(binlog::PROBES)
                .aim(capture::PROBES)
                .aim(pipeline::PROBES),
        ]
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        if settings.released {
            return upgrade::run(&world, workload).await;
        }
        let run = Run::start(&world, &settings);
        let LocalProcess { feeds, operator, meta, .. } = &run.process;
        let host = run.process.host();
        feeds.bound_lag(operator);
        feeds.source.create_tables().await?;
        run.back_up()?;
        workload.drive(&world.env(), |op| run.clone().perform(op)).await;
        let unsettled = |goal: &converges::SteadyState<'_>| goal.unsettled(&meta.lock(), 1);
        feeds.converge(unsettled).await?;
        run.recover()?;
        if !settings.teardown {
            if settings.harmed == Part::Nothing && settings.copy.is_none() {
                return Ok(());
            }
            let before = run.before_mishap().await?;
            host.stop();
            return match settings.copy.filter(|_| settings.harmed == Part::Nothing) {
                Some(_) if before.in_sink.is_none() => Ok(()),
                Some(usage) => {
                    copies::run(&world, usage, before.files.clone(), before.key_numbers()).await
                }
                None => mishap::run(&world, &settings, before).await,
            };
        }
        feeds.remove_all(operator).await?;
        feeds.source.abandon_slot().await?;
        let node = world.node(NODE);
        let staged =
            || file_paths(&node.disk()).into_iter().find(|path| path.starts_with("staging/"));
        world
            .wait_until(millis(200_u8), || {
                staged().map_or(Ok(()), |path| Err(format!("{path} to go")))
            })
            .await;
        let limits = RestLimits::default().tasks(IDLE_TASKS).calls_per_second(IDLE_CALLS);
        check_at_rest(node.clone(), limits, &world).await?;
        node.check_at_rest(millis(4_u8), RestLimits::default().memory(IDLE_MEMORY)).await
    }
}

impl Run {
    fn start(world: &World, settings: &Settings) -> Self {
        let (remote, options) = (
            Arc::new(Remote::new(world.env().into(), ADDRESS.to_owned())),
            CaptureOptions::default(),
        );
        let source = RealSource::new(world, remote.clone(), settings.topology());
        let mut operator = Operator::new(world.env(), remote.clone(), &options);
        operator.source = Some(source.model.clone());
        let (monitor, retry_policy) = (
            Arc::new(Mutex::new(PipelineMonitor::new(plan::format_of))),
            redo_options().retry_policy,
        );
        let lag_max = source.topology.source().deadline
            + failover_max(&options) / 4
            + 2 * longest_backoff(retry_policy);
        let feeds = Replication {
            world: world.clone(),
            source,
            monitor,
            store: None,
            lag_max,
            deadline: retry_policy.deadline,
        };
        let (departures, meta, objects) = Default::default();
        let process = LocalProcess {
            feeds,
            operator,
            departures,
            restarts: SharedState::new(0),
            meta,
            objects,
        };
        Self { process, remote, backup: Arc::default() }
    }

    fn files(&self) -> Verdict<StoredState> {
        StoredState::of(&self.process.feeds.world.node(NODE).disk()).map_err(recoverable::failed)
    }

    fn back_up(&self) -> Verdict {
        self.files().map(|files| *self.backup.lock() = files)
    }

    /// What the installation holds, once it has converged and its rows have been checked.
    async fn before_mishap(&self) -> Verdict<mishap::Before> {
        let Replication { source, monitor, .. } = &self.process.feeds;
        let (reads, _) = source.read_all().await?;
        // The slot follows the sink's checkpoint, and only then does it expose an older sink.
        self.process.feeds.world.sleep(Duration::from_secs(1)).await;
        let (model, monitor) = (source.model.lock(), monitor.lock());
        let name = |table: TableId| TableName::new("shop", &model.tables[&table].name);
        let reads = reads.into_iter().map(|(read, text)| ((name(read.table), read.key), text));
        let reads = BTreeMap::from_iter(reads);
        let keys = reads.keys().cloned().collect();
        let in_source: Rows =
            reads.into_iter().filter_map(|(row, text)| Some((row, text?))).collect();
        // The first changefeed is older than every table, so its sink has every row.
        let is_running = |output: &FeedOutput| output.phase == "running";
        let has_caught_up = monitor.outputs.get(place_of(LOCAL_SINK)).is_some_and(is_running);
        Ok(mishap::Before {
            files: self.files()?,
            backup: self.backup.lock().clone(),
            tables: model.tables_at(Ts::MAX).map(|(table, _)| name(table)).collect(),
            keys,
            in_sink: has_caught_up.then(|| in_source.clone()),
            in_source,
        })
    }

    fn recover(&self) -> Verdict {
        let LocalProcess { feeds, objects, .. } = &self.process;
        self.process.observe_objects()?;
        feeds.monitor.lock().recover(&feeds.source.model.lock(), &objects.lock())
    }

    async fn perform(self, op: Op) -> Verdict<Reply> {
        let LocalProcess { feeds, operator, restarts, .. } = &self.process;
        let name = |other| FeedName::new(plan::feed(other)).map_err(unexplained);
        match op {
            Op::Source(op) => return feeds.source.perform(op).await,
            Op::Await => {
                return Ok(await_within(
                    &feeds.world,
                    2 * feeds.lag_max,
                    feeds.checkpoint_reached(),
                )
                .await);
            }
            Op::Consume => self.recover()?,
            Op::TryLimits => settings_limits::try_all()?,
            Op::BackUp => self.back_up()?,
            Op::Restart => restarts.update(|restarts| *restarts += 1),
            Op::Create { parameters, redo, target, snapshot } => {
                let (serial, parameters) =
                    (feeds.world.env().random() as u32, PARAMETERS[usize::from(parameters)]);
                let mut spec = FeedSpec::new(format!("local://sink-{serial:08x}{parameters}"));
                spec.snapshot = snapshot;
                spec.redo = redo.then(|| LOCAL_REDO.to_owned());
                return feeds.create(operator, &name(true)?, spec, target).await;
            }
            Op::Pause { other } => return operator.pause(&name(other)?).await,
            Op::Resume { other } => return operator.resume(&name(other)?).await,
            Op::Remove { other } => return operator.remove(&name(other)?).await,
            Op::Request { table } => return self.request(name(false)?, table).await,
        }
        Ok(Reply::Acknowledged(String::new()))
    }

    async fn request(&self, feed: FeedName, table: u8) -> Verdict<Reply> {
        let LocalProcess { feeds: Replication { source, .. }, meta, .. } = &self.process;
        let owner = CaptureId(captures(&meta.lock()).first().map_or(0, |(id, _)| *id));
        let (call, table) = (source.begin_call(), source.table(table).unwrap_or(TableId(0)));
        for request in [Request::Rebalance(feed.clone()), Request::Move(feed, table, owner)] {
            if let Err(error) = self.remote.request(request).await {
                return source_reply(&call, &source.model.lock(), false, &error.into());
            }
        }
        Ok(Reply::Acknowledged(String::new()))
    }
}
