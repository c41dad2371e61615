//! The `sink` scenario: two captures write four tables to one object store, while the tables move
//! between them and a consumer reads. The source and the scheduler are models.

mod capture;
mod plan;
pub(crate) mod records;
mod stored;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::sink::{self, Consumer, SinkError};
use crashlab_core::store::{self, Patient};
use crashlab_core::{TableId, Ts};
use crashlab_env::StoreError;
use crashlab_sim::{
    About, FaultKind, Invariant, Reply, Scenario, SimEnv, SimStore, Target, Violation, Workload,
    World,
};
use proptest::strategy::Strategy;
use tokio::sync::Mutex as Turn;

use crate::board::Board;
use crate::invariants::{
    CHECKPOINT_COVERED, FILES_IMMUTABLE, NO_PHANTOM, RECOVERABLE, TABLE_ORDER, WATERMARK_MONOTONIC,
    WATERMARK_ORDER, unexplained,
};
use crate::source::{START, Source, at, tables};
use capture::Capture;
use plan::{Op, Settings};
use stored::Stored;

const NODES: u8 = 2;

#[derive(Clone, Copy, Debug)]
struct Placement {
    node: u8,
    /// Raised each time the table is started anew.
    epoch: u64,
    checkpoint: Ts,
    /// Where it goes once it has stopped.
    leaving_for: Option<u8>,
}

/// Everything outside the captures.
struct State {
    source: Source,
    stored: Stored,
    placements: BTreeMap<TableId, Placement>,
    /// The lowest of the tables' checkpoints.
    checkpoint: Ts,
    /// How many of the source's DDLs have their schema file.
    ddls_done: usize,
    /// Raised to make a node start again.
    restarts: BTreeMap<u8, u64>,
}

impl State {
    /// Tables may write up to the next DDL that has not run.
    fn barrier(&self) -> Ts {
        self.source.ddls.get(self.ddls_done).map_or(self.source.now, |ddl| ddl.commit_ts())
    }

    fn place(&mut self, table: TableId, node: u8, checkpoint: Ts) {
        let epoch = self.placements.get(&table).map_or(0, |old| old.epoch + 1);
        self.placements.insert(table, Placement { node, epoch, checkpoint, leaving_for: None });
    }

    /// What keeps the system from being at rest.
    fn unsettled(&self) -> Option<String> {
        let stuck = self
            .placements
            .iter()
            .find(|(_, p)| p.checkpoint < self.barrier() || p.leaving_for.is_some());
        match stuck {
            Some((table, Placement { node, checkpoint, leaving_for, .. })) => Some(format!(
                "table {table} on node-{node} to {} (it is at {})",
                if leaving_for.is_some() {
                    "stop".to_owned()
                } else {
                    format!("reach {}", at(self.barrier()))
                },
                at(*checkpoint)
            )),
            None if self.ddls_done < self.source.ddls.len() => Some("a schema file".to_owned()),
            None => (self.stored.checkpoint < Some(self.source.now))
                .then(|| "the stored checkpoint".to_owned()),
        }
    }
}

pub(crate) struct Sink;

impl Scenario for Sink {
    type Settings = Settings;
    type Op = Op;

    fn about() -> About {
        About::new(
            "sink",
            "The storage sink on an object store: ordering, moves, former writers and a consumer",
        )
        .invariants(&[
            CHECKPOINT_COVERED,
            TABLE_ORDER,
            FILES_IMMUTABLE,
            NO_PHANTOM,
            WATERMARK_ORDER,
            WATERMARK_MONOTONIC,
            RECOVERABLE,
        ])
        .faults(&[FaultKind::Kill, FaultKind::Pause, FaultKind::Stall])
        .faults(FaultKind::OBJECT_STORE)
        .probes(sink::PROBES)
        .probes(store::PROBES)
        .bug(sink::DEFRAGMENTER_BYPASSED, TABLE_ORDER)
        .bug(sink::UPLOAD_HAS_NO_DEADLINE, Invariant::CONVERGES)
        .bug(sink::OVERWRITES_DATA_FILE, FILES_IMMUTABLE)
        .bug(sink::DROPPED_ROWS_ADVANCE_CHECKPOINT, CHECKPOINT_COVERED)
        .bug(sink::CLOSE_WAITS_ON_DEAD_BACKEND, Invariant::CONVERGES)
        .tick(Duration::from_millis(3))
    }

    fn settings() -> impl Strategy<Value = Settings> {
        plan::settings()
    }

    fn operations(_: &Settings) -> impl Strategy<Value = Vec<Op>> {
        plan::operations()
    }

    fn targets(_: &Settings) -> Vec<Target> {
        // The sink keeps nothing on a disk.
        let nodes = (1..=NODES).map(|node| {
            Target::new(
                format!("node-{node}"),
                &[FaultKind::Kill, FaultKind::Pause, FaultKind::Stall],
            )
        });
        nodes.chain([Target::new("store", FaultKind::OBJECT_STORE)]).collect()
    }

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        plan::validate(settings, operations)
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<Op>,
    ) -> Result<(), Violation> {
        let options = settings.options();
        let (source, stored, placements, restarts) =
            (Source::default(), Stored::new(&options), BTreeMap::new(), BTreeMap::new());
        let mut state =
            State { source, stored, placements, checkpoint: START, ddls_done: 0, restarts };
        tables().for_each(|table| state.place(table, 1 + (table.0 as u8 + 1) % NODES, START));
        let (board, store) = (Board::new(state), SimStore::new(&world, "store"));
        store.observe({
            let (world, board) = (world.clone(), board.clone());
            move |objects, key, before| {
                let verdict = board.update(|State { stored, source, .. }| {
                    stored.observe(source, objects, key, before)
                });
                verdict.unwrap_or_else(|violation| world.fail(violation));
            }
        });
        let capture = |node| Capture {
            node,
            store: store.clone(),
            options: options.clone(),
            board: board.clone(),
        };
        let _captures: Vec<_> =
            (1..=NODES).map(|node| world.spawn(capture(node).supervise(world.clone()))).collect();

        let env = world.env();
        let new_reader = || {
            let consumer = Consumer::new(options.clone()).map_err(|error| unexplained(&error))?;
            let store = Patient::new(env.clone(), store.client(&env), options.patience);
            Ok(Arc::new(Reader { consumer: Turn::new(consumer), store, board: board.clone() }))
        };
        let reader = new_reader()?;
        workload.drive(&env, |op| perform(world.clone(), reader.clone(), op)).await;
        world.heal().await;
        board
            .until(|state| {
                state.unsettled().map(|what| world.waiting_for(what)).is_none().then_some(())
            })
            .await;
        // One that has followed all along, and one that starts now.
        for reader in [reader, new_reader()?] {
            if let Reply::Unknown(why) = reader.consume().await? {
                return Err(Invariant::CONVERGES
                    .broken(format!("the consumer fails after faults have stopped: {why}")));
            }
        }
        Ok(())
    }
}

/// Passes an error that a fault of the store explains.
fn judge(error: &SinkError) -> Result<(), Violation> {
    match error {
        SinkError::Object(cause)
            if matches!(cause.source, StoreError::Unavailable(_) | StoreError::TimedOut) =>
        {
            Ok(())
        }
        _ => Err(unexplained(error)),
    }
}

struct Reader {
    consumer: Turn<Consumer>,
    store: Patient<SimEnv>,
    board: Board<State>,
}

impl Reader {
    async fn consume(&self) -> Result<Reply, Violation> {
        let mut consumer = self.consumer.lock().await;
        let ddls_done = self.board.lock().ddls_done;
        let checkpoint = match consumer.catch_up(&self.store).await {
            Ok(Some(checkpoint)) => checkpoint,
            Ok(None) => return Ok(Reply::Failed("there is no checkpoint yet".to_owned())),
            Err(error) => return judge(&error).map(|()| Reply::Unknown(error.to_string())),
        };
        let source = &self.board.lock().source;
        // A DDL at the checkpoint itself may not have run when the consumer looked.
        let may_lack_it = source.ddls[ddls_done..].iter().any(|ddl| ddl.commit_ts() == checkpoint);
        match source.difference(checkpoint, consumer.replica()) {
            Some(_)
                if may_lack_it
                    && source.difference(checkpoint.previous(), consumer.replica()).is_none() => {}
            Some(difference) => {
                return Err(TABLE_ORDER
                    .broken(format!("the consumer is at {}, and {difference}", at(checkpoint))));
            }
            None => {}
        }
        Ok(Reply::Acknowledged(format!("at {}", at(checkpoint))))
    }
}

async fn perform(world: World, reader: Arc<Reader>, op: Op) -> Result<Reply, Violation> {
    let (board, mut detail) = (&reader.board, String::new());
    match op {
        Op::Source(change) => detail = board.update(|state| state.source.perform(&change)),
        Op::Move { table, node, abrupt: true } => {
            board.update(|state| state.place(TableId(table.into()), node, state.checkpoint))
        }
        Op::Move { table, node, abrupt: false } => board.update(|state| {
            state
                .placements
                .entry(TableId(table.into()))
                .and_modify(|placement| placement.leaving_for = Some(node));
        }),
        Op::Restart { node } => board.update(|state| *state.restarts.entry(node).or_default() += 1),
        Op::Consume => return reader.consume().await,
        Op::Await => {
            let now = board.lock().source.now;
            // Whether it ever gets there is judged once faults have stopped.
            let reached = board.until(|state| (state.checkpoint >= now).then_some(()));
            if let Err(timeout) =
                crashlab_env::Env::timeout(&world.env(), Duration::from_secs(5), reached).await
            {
                return Ok(Reply::Failed(timeout.to_string()));
            }
        }
    }
    Ok(Reply::Acknowledged(detail))
}
