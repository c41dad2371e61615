//! The `redo` scenario: one capture logs four tables and their DDLs, publishes metas and collects
//! old logs, in local or external mode. The source and the downstream are models.

mod capture;
mod plan;

use crashlab_core::{redo, store};

use crate::checkers::*;
use crate::models::{MockOp, RedoModel, START, at};
use crate::monitors::{Recovery, observe_redo_store, watch_objects};
use crate::prelude::*;
use capture::RedoProcess;
use plan::{Op, Settings};

/// Longer than any put can be late.
const SETTLE: Duration = Duration::from_secs(1);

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
        ])
        .faults(FaultKind::NODE_AND_DISK)
        .faults(&[FaultKind::DiskLoss, FaultKind::Stall])
        .faults(FaultKind::OBJECT_STORE)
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
        let store = settings.external.then(|| SimStore::new(&world, "store"));
        if let Some(store) = &store {
            let shared = shared.clone();
            watch_objects(store, move |change| observe_redo_store(&mut shared.lock(), change));
        }
        let capture =
            RedoProcess { node: world.node("node-1"), store, settings, shared: shared.clone() };
        capture.host(&world);

        workload.drive(&world.env(), |op| perform(shared.clone(), op)).await;
        world.heal().await;
        for round in 0..2 {
            world.waiting_for("the meta to reach the last commit, and older logs to be collected");
            let last = shared.update(|state| {
                state.source.perform(&MockOp::Idle { next_day: false });
                state.source.now
            });
            published(&shared, last).await;
            if round == 0 {
                capture.recover_now(&world, Recovery { claimed: None, frugal: true });
                world.sleep(SETTLE).await;
            } else {
                shared.update(|state| {
                    state.checkpoint = state.published.resolved.max(state.checkpoint)
                });
                shared
                    .until(|state| (state.collected >= last || state.given_up).then_some(()))
                    .await;
            }
        }
        let given_up = shared.lock().given_up;
        if given_up { Ok(()) } else { converges::check_collected(&capture.file_names(), ".log", 0) }
    }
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
        Op::Await => {
            let now = shared.lock().source.now;
            published(&shared, now).await;
        }
    }
    Ok(Reply::Acknowledged(detail))
}

async fn published(shared: &SharedState<RedoModel>, ts: Ts) {
    shared.until(|state| (state.published.resolved >= ts || state.given_up).then_some(())).await
}
