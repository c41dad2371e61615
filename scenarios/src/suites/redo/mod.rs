//! The `redo` scenario: one capture logs four tables and their DDLs, publishes metas and collects
//! old logs, in local or external mode. The source and the downstream are models.

mod capture;
pub(super) mod plan;

use crashlab_core::{redo, store};

use crate::checkers::*;
use crate::excuses::*;
use crate::fixtures::RETRY_SLACK;
use crate::fixtures::{
    FAILED_CALLS_MAX, RESTART_DELAY_MAX, STANDSTILL, WORKLOAD_TIME_MAX, longest_backoff, millis,
};
use crate::models::{MockOp, RedoModel, START, at};
use crate::monitors::{Recovery, observe_redo_store, watch_objects};
use crate::prelude::*;
use capture::RedoProcess;
use plan::{Op, Settings};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// At rest each of the two logs has one task, and in external mode a lock and a spare file.
const TASKS_AT_REST: usize = 3;
const STAGED_FILES_AT_REST: usize = 4;
/// Only the collection, now and then, makes calls at rest.
const CALLS_AT_REST: u32 = 10;

pub struct Redo;

impl Scenario for Redo {
    from_plan!();

    fn decode(name: &str, data: &[u8]) -> Option<String> {
        crate::models::describe(name, data, crate::models::at)
    }

    fn about() -> About {
        About::new(
            "redo",
            "The redo log on a disk and an object store: flushes, metas, collection and apply",
        )
        .invariants(&[
            REDO_COVERS_WATERMARK,
            WATERMARK_ORDER,
            WATERMARK_MONOTONIC,
            NO_PHANTOM,
            RECOVERABLE,
            DAMAGE_NOTICED,
            Invariant::BOUNDED,
        ])
        .faults(FaultKind::NODE_AND_DISK)
        .faults(&[FaultKind::DiskLoss, FaultKind::Stall])
        .faults(FaultKind::OBJECT_STORE)
        .excuses(OF_CALLS)
        .excuses(OF_FILES)
        .excuses(&[STAGED_COPY])
        .long_outages(100)
        .time_limits(WORKLOAD_TIME_MAX, STANDSTILL)
        .failed_calls_max(FAILED_CALLS_MAX)
        .probes(redo::PROBES)
        .probes(store::PROBES)
        .bug(redo::ROTATE_ERROR_SWALLOWED, REDO_COVERS_WATERMARK)
        .bug(redo::DIR_SYNC_MISSING, REDO_COVERS_WATERMARK)
        .bug(redo::FLUSH_OVERTAKES_ROWS, REDO_COVERS_WATERMARK)
        .bug(redo::SEALED_NAME_TOO_LOW, REDO_COVERS_WATERMARK)
        .bug(redo::CANCELLED_FLUSH_SUCCEEDS, REDO_COVERS_WATERMARK)
        .tick(Duration::from_millis(3))
        .test_seeds(400)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        let local = [FaultKind::NODE_AND_DISK, &[FaultKind::Stall]].concat();
        // A lost disk takes a local log with it, and nothing promises otherwise.
        match settings.external {
            false => vec![Target::new("node-1", &local)],
            true => vec![
                Target::new("node-1", &[&local[..], &[FaultKind::DiskLoss]].concat()),
                Target::new("store", FaultKind::OBJECT_STORE),
            ],
        }
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        let shared = SharedState::new(RedoModel { checkpoint: START, ..RedoModel::default() });
        let store = settings.external.then(|| {
            SimStore::new(&world, "store").with_latency(millis(settings.store_latency_ms))
        });
        if let Some(store) = &store {
            let shared = shared.clone();
            watch_objects(store, move |change| observe_redo_store(&mut shared.lock(), change));
        }
        let capture =
            RedoProcess { node: world.node("node-1"), store, settings, shared: shared.clone() };
        capture.host(&world);
        watch_progress(&world, &capture);

        workload.drive(&world.env(), |op| perform(shared.clone(), op)).await;
        world.heal().await;
        world.waiting_for("the meta to reach the last commit");
        let idle =
            || shared.update(|state| state.source.perform(&MockOp::Idle { next_day: false }));
        idle();
        published(&shared).await;
        capture.recover_now(&world, Recovery { claimed: None, frugal: true });

        idle();
        published(&shared).await;
        shared.update(|state| state.checkpoint = state.published.resolved.max(state.checkpoint));
        let look = || match capture.file_names().iter().find(|name| is_collectable(name)) {
            _ if shared.lock().given_up => Ok(()),
            Some(log) => Err(format!("{log} to be collected")),
            None if !shared.lock().is_owner_idle => Err("the owner to finish its work".to_owned()),
            None => Ok(()),
        };
        world.wait_until(LOOK_EVERY, look).await;
        if shared.lock().given_up {
            return Ok(());
        }
        let limits = RestLimits::default().tasks(TASKS_AT_REST).calls_per_second(CALLS_AT_REST);
        let limits =
            if capture.store.is_some() { limits.files(STAGED_FILES_AT_REST) } else { limits };
        capture.node.check_at_rest(8 * LOOK_EVERY, limits).await
    }
}

fn is_collectable(name: &str) -> bool {
    name.ends_with(".log") || crate::models::is_redo_record(name)
}

/// Counts the logs that have gone. Only so many can go while the meta stands still.
#[derive(Default)]
struct Collection {
    files: BTreeSet<String>,
    gone: usize,
}

impl Collection {
    fn count(&mut self, names: Vec<String>) -> usize {
        let files = BTreeSet::from_iter(names.into_iter().filter(|name| is_collectable(name)));
        self.gone += self.files.difference(&files).count();
        self.files = files;
        self.gone
    }
}

/// Bounds how long the meta may stand still behind the source, during the run and after it.
fn watch_progress(world: &World, capture: &RedoProcess) {
    let (options, shared) = (capture.settings.options(), capture.shared.clone());
    let retry = options.flush_interval + longest_backoff(options.retry_policy) + RESTART_DELAY_MAX;
    world.bound_retries(options.retry_policy.backoff + options.flush_interval + RETRY_SLACK);
    let watched = world.clone();
    let collection = Mutex::new(Collection::default());
    let watched_process = capture.clone();
    world.bound_lag(2 * retry + Duration::from_secs(2), move || {
        // The capture tries a read again for a while, before it reports the damage and gives up.
        let since = watched.now().saturating_sub(retry);
        if watched.find_fault(since, |fault| fault.kind == FaultKind::BadBlock).is_some() {
            return Vec::new();
        }
        let collected = collection.lock().count(watched_process.file_names());
        let RedoModel { published, source, given_up, rewinds, restarts, backlog_taken, .. } = &*shared.lock();
        // A rewind or a restart puts the work off, and the meta must wait for a backlog and for a collection.
        let tries = rewinds.values().sum::<u64>() + restarts;
        let (behind, meta) = (published.resolved < source.now && !given_up, at(published.resolved));
        Vec::from_iter(
            behind
                .then(|| format!("the meta at {meta}, after {tries} rewinds, {backlog_taken} transactions of backlog and {collected} collected logs,")),
        )
    });
    let process = capture.clone();
    world.track_progress(STANDSTILL + options.retry_policy.deadline, move || {
        let Meta { checkpoint, resolved } = process.shared.lock().published;
        (
            checkpoint,
            resolved,
            process.file_names().iter().filter(|name| is_collectable(name)).count(),
        )
    });
}

async fn perform(shared: SharedState<RedoModel>, op: Op) -> Verdict<Reply> {
    let mut detail = String::new();
    match op {
        Op::Source(change) => detail = shared.update(|state| state.source.perform(&change)),
        Op::Checkpoint { behind } => shared.update(|state| {
            let reached =
                Ts::from_millis(state.published.resolved.millis().saturating_sub(behind.into()));
            state.checkpoint = state.checkpoint.max(reached);
            detail = format!("at {}", at(state.checkpoint));
        }),
        Op::Rewind { table } => {
            shared.update(|state| *state.rewinds.entry(TableId(table.into())).or_default() += 1)
        }
        Op::Restart => shared.update(|state| state.restarts += 1),
        Op::Await => published(&shared).await,
    }
    Ok(Reply::Acknowledged(detail))
}

/// Waits until everything committed so far has been published.
async fn published(shared: &SharedState<RedoModel>) {
    let ts = shared.lock().source.now;
    shared.until(|state| (state.published.resolved >= ts || state.given_up).then_some(())).await
}
