//! The `binlog` scenario: clients write to real data nodes, and two consumers follow their tables
//! through slots. Only what the consumers store is a model.

mod check;
mod consumer;
mod plan;

use std::collections::BTreeMap;
use std::time::Duration;

use crashlab_core::{TableId, Ts, binlog};
use crashlab_sim::{
    About, FaultKind, Reply, Scenario, SimMeta, Target, Violation, Workload, World,
};
use proptest::strategy::Strategy;

use crate::board::Board;
use crate::invariants::{CHECKPOINT_COVERED, SLOT_SAFE, TABLE_ORDER};
use crate::shards::{self, Model, Shards};
use check::Downstream;
use consumer::Consumer;
use plan::{CONSUMERS, Op, Settings};

/// What a consumer should be doing.
#[derive(Clone, PartialEq)]
struct Wish {
    slot: String,
    table: TableId,
    from_floor: bool,
    suspended: bool,
}

#[derive(Default)]
struct State {
    wishes: BTreeMap<u8, Wish>,
    slots_named: u64,
    /// By slot.
    downstreams: BTreeMap<String, Downstream>,
    /// Each consumer's latest.
    errors: BTreeMap<u8, String>,
}

impl State {
    fn subscribe(&mut self, consumer: u8, table: TableId, from_floor: bool) {
        self.slots_named += 1;
        let slot = format!("{}-{}", consumer_name(consumer), self.slots_named);
        self.wishes.insert(consumer, Wish { slot, table, from_floor, suspended: false });
    }

    /// Replaces a wish whose slot has expired, or could not start where it wanted.
    fn renew(&mut self, consumer: u8, wish: &Wish) {
        if self.wishes.get(&consumer) == Some(wish) {
            self.subscribe(consumer, wish.table, false);
        }
    }

    fn unsettled(&self, model: &Model, last: Ts) -> Option<String> {
        self.wishes.iter().find_map(|(consumer, Wish { slot, .. })| {
            let complete = self.downstreams.get(slot).map(|d| d.complete).unwrap_or_default();
            let error = self.errors.get(consumer).map_or("none", String::as_str);
            (complete < last).then(|| {
                let (name, from, to) =
                    (consumer_name(*consumer), model.at(complete), model.at(last));
                format!("{name} to go from {from} to {to} (its latest error: {error})")
            })
        })
    }
}

fn consumer_name(consumer: u8) -> String {
    format!("consumer-{consumer}")
}

pub(crate) struct Binlog;

impl Scenario for Binlog {
    type Settings = Settings;
    type Op = Op;

    fn about() -> About {
        let summary = "Data nodes and their readers: slots, retention, both modes and added nodes";
        // Nothing here watches the meta store.
        let mut meta_faults = FaultKind::META_STORE.to_vec();
        meta_faults.retain(|kind| ![FaultKind::WatchLag, FaultKind::MetaCompaction].contains(kind));
        shards::declare(
            About::new("binlog", summary).invariants(&[CHECKPOINT_COVERED, TABLE_ORDER]),
        )
        .faults(&meta_faults)
        .probes(binlog::READER_PROBES)
        .bug(binlog::NODES_WITHOUT_TASK, CHECKPOINT_COVERED)
        .bug(binlog::NODE_LIST_CACHED, CHECKPOINT_COVERED)
        .bug(binlog::CONFIRMS_BEFORE_DURABLE, SLOT_SAFE)
        .tick(Duration::from_millis(50))
        .timeout(shards::DEADLINE)
        .test_seeds(300)
    }

    fn settings() -> impl Strategy<Value = Settings> {
        plan::settings()
    }

    fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> {
        plan::operations(settings)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        // A consumer keeps nothing on a disk.
        let faults =
            [&[FaultKind::Kill, FaultKind::PowerLoss], FaultKind::NETWORK, FaultKind::TIME]
                .concat();
        let consumers =
            (1..=CONSUMERS).map(|consumer| Target::new(consumer_name(consumer), &faults));
        shards::targets(settings.shape()).chain(consumers).collect()
    }

    fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
        plan::validate(settings, operations)
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<Op>,
    ) -> Result<(), Violation> {
        let (meta, board) = (SimMeta::new(&world, "meta"), Board::new(State::default()));
        let (shards, _nodes) = Shards::start(&world, &meta, settings.shape(), {
            let board = board.clone();
            move |model| check::covered(model, &board.lock().downstreams)
        });
        let consumer = |number| Consumer {
            number,
            settings: settings.clone(),
            shards: shards.clone(),
            board: board.clone(),
        };
        let _consumers: Vec<_> =
            (1..=CONSUMERS).map(|n| world.spawn(consumer(n).supervise(world.clone()))).collect();

        let story = async {
            shards.create_tables().await?;
            let first = Op::Subscribe { consumer: 1, table: 1, from_floor: false };
            perform(shards.clone(), board.clone(), first).await?;
            while board.lock().downstreams.is_empty() {
                shards.pause().await;
            }
            workload.drive(&world.env(), |op| perform(shards.clone(), board.clone(), op)).await;
            world.heal().await;
            board.update(|state| state.wishes.values_mut().for_each(|wish| wish.suspended = false));
            let (reads, last) = shards.read_all().await?;
            let unsettled = || {
                let behind = board.lock().unsettled(&shards.model.lock(), last);
                behind.or_else(|| shards.uncollected(last))
            };
            while let Some(what) = unsettled() {
                world.waiting_for(what);
                shards.pause().await;
            }
            let (model, state) = (shards.model.lock(), board.lock());
            reads.iter().try_for_each(|(change, found)| {
                let following = state.wishes.values().filter(|wish| wish.table == change.1);
                let since =
                    following.filter_map(|wish| Some(model.slots.get(&wish.slot)?.start)).min();
                model.check_read(*change, last, found.as_deref(), since.unwrap_or(Ts::MAX))
            })
        };
        shards.unless_damaged(story, || Ok(())).await
    }
}

async fn perform(shards: Shards, board: Board<State>, op: Op) -> Result<Reply, Violation> {
    match op {
        Op::Source(op) => {
            let reply = shards.perform(op).await?;
            return check::covered(&shards.model.lock(), &board.lock().downstreams).map(|()| reply);
        }
        Op::Subscribe { consumer, table, from_floor } => match shards.table(table) {
            Some(table) => board.update(|state| state.subscribe(consumer, table, from_floor)),
            None => return Ok(Reply::Failed("there is no such table".to_owned())),
        },
        Op::SuspendOrResume { consumer } => board.update(|state| {
            state.wishes.entry(consumer).and_modify(|wish| wish.suspended ^= true);
        }),
    }
    Ok(Reply::Acknowledged(String::new()))
}
