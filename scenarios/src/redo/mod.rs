//! The `redo` scenario: one capture logs four tables and their DDLs, publishes metas and collects
//! old logs, in local or external mode. The source and the downstream are models.

mod capture;
mod check;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crashlab_core::redo::{self, Changefeed, Meta};
use crashlab_core::{TableId, Ts, store};
use crashlab_sim::{
    About, FaultKind, Invariant, Reply, Scenario, SimStore, Target, Violation, Workload, World,
};
use proptest::strategy::Strategy;

use crate::board::Board;
use crate::invariants::{
    NO_PHANTOM, RECOVERABLE, REDO_COVERS_WATERMARK, WATERMARK_MONOTONIC, WATERMARK_ORDER,
};
use crate::source::{Change, START, Source, at};
use capture::Capture;
use plan::{Op, Settings};

const DIR: &str = "redo";
/// Longer than any put can be late.
const SETTLE: Duration = Duration::from_secs(1);

/// Everything outside the capture.
struct State {
    source: Source,
    changefeed: Changefeed,
    /// The downstream has every row up to here.
    checkpoint: Ts,
    /// The newest meta that the capture has been told is stored, and the checkpoint up to which it
    /// has collected.
    published: Meta,
    collected: Ts,
    /// The meta that this life of the capture could publish, by the marks that it has been given.
    vouched: Option<Meta>,
    /// The newest meta that any check has seen in the store.
    seen: Meta,
    /// Raised to make a table, or the whole capture, start again.
    rewinds: BTreeMap<TableId, u64>,
    restarts: u64,
    /// The transactions and DDLs that rot has cut from open files.
    rotten: BTreeSet<Ts>,
    /// Damage keeps the capture from starting.
    given_up: bool,
}

pub(crate) struct Redo;

impl Scenario for Redo {
    type Settings = Settings;
    type Op = Op;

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

    fn settings() -> impl Strategy<Value = Settings> {
        plan::settings()
    }

    fn operations(_: &Settings) -> impl Strategy<Value = Vec<Op>> {
        plan::operations()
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

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        plan::validate(settings, operations)
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<Op>,
    ) -> Result<(), Violation> {
        let changefeed = Changefeed::new("default", "feed")
            .map_err(|error| RECOVERABLE.broken(error.to_string()))?;
        let (published, seen, rewinds, rotten) = Default::default();
        let board = Board::new(State {
            source: Source::default(),
            changefeed,
            checkpoint: START,
            published,
            collected: Ts(0),
            vouched: None,
            seen,
            rewinds,
            restarts: 0,
            rotten,
            given_up: false,
        });
        let store = settings.external.then(|| SimStore::new(&world, "store"));
        if let Some(store) = &store {
            let (world, board) = (world.clone(), board.clone());
            store.observe(move |objects, key, _| {
                check::after_change(&world, &mut board.lock(), objects, key)
            });
        }
        let capture = Capture { node: world.node("node-1"), store, settings, board: board.clone() };
        let _supervisor = world.spawn(capture.clone().supervise(world.clone()));

        workload.drive(&world.env(), |op| perform(board.clone(), op)).await;
        world.heal().await;
        for round in 0..2 {
            world.waiting_for(
                "the meta to reach the last commit, and the logs below it to be collected",
            );
            let last = board.update(|state| {
                state.source.perform(&Change::Idle { next_day: false });
                state.source.now
            });
            board
                .until(|state| (state.published.resolved >= last || state.given_up).then_some(()))
                .await;
            if round == 0 {
                capture.check_now(&world, true);
                world.sleep(SETTLE).await;
            } else {
                board.update(|state| {
                    state.checkpoint = state.published.resolved.max(state.checkpoint)
                });
                board
                    .until(|state| (state.collected >= last || state.given_up).then_some(()))
                    .await;
            }
        }
        match capture.file_names().into_iter().find(|name| name.ends_with(".log")) {
            Some(name) if !board.lock().given_up => {
                Err(Invariant::CONVERGES.broken(format!("{name} was never collected")))
            }
            _ => Ok(()),
        }
    }
}

async fn perform(board: Board<State>, op: Op) -> Result<Reply, Violation> {
    let mut detail = String::new();
    match op {
        Op::Source(change) => detail = board.update(|state| state.source.perform(&change)),
        Op::Checkpoint { behind } => board.update(|state| {
            let reached =
                Ts::from_millis(state.published.resolved.millis().saturating_sub(behind.into()));
            state.checkpoint = state.checkpoint.max(reached);
            detail = format!("at {}", at(state.checkpoint));
        }),
        Op::Rewind { table } => {
            board.update(|state| *state.rewinds.entry(TableId(table.into())).or_default() += 1)
        }
        Op::Restart => board.update(|state| state.restarts += 1),
        Op::Await => {
            let now = board.lock().source.now;
            board
                .until(|state| (state.published.resolved >= now || state.given_up).then_some(()))
                .await;
        }
    }
    Ok(Reply::Acknowledged(detail))
}
