//! The `binlog` scenario: clients write to real data nodes, and two consumers follow their tables
//! through slots. Only what the consumers store is a model.

mod consumer;
mod copies;
pub(super) mod plan;

use crashlab_core::binlog;
use futures_util::future::try_join;

use crate::checkers::{CHECKPOINT_COVERED, SLOT_SAFE, TABLE_ORDER, acked_durable};
use crate::fixtures::source::{self, RealSource};
use crate::fixtures::{STANDSTILL, check_at_rest, meta_faults};
use crate::models::{Delivered, SourceModel};
use crate::monitors::observe_slots;
use crate::prelude::*;
use consumer::ConsumerProcess;
use plan::{CONSUMERS, Op, Settings};

/// At rest a consumer has its main task, and at most one of its reader for each data node.
const TASKS_AT_REST: usize = 4;
/// It still follows the timestamps that the data nodes take.
const CALLS_AT_REST: u32 = 300;

/// What a consumer should be doing.
#[derive(Clone, PartialEq)]
struct Subscription {
    slot: String,
    table: TableId,
    from_floor: bool,
    suspended: bool,
}

#[derive(Default)]
struct State {
    subscriptions: BTreeMap<u8, Subscription>,
    slots_named: u64,
    suspensions: u64,
    /// Readers follow every data node, and not only those of their table.
    reads_every_node: bool,
    /// By slot.
    downstreams: BTreeMap<String, Delivered>,
    /// Each consumer's latest error.
    errors: BTreeMap<u8, String>,
}

impl State {
    fn subscribe(&mut self, consumer: u8, table: TableId, from_floor: bool) {
        self.slots_named += 1;
        let slot = format!("{}-{}", consumer_name(consumer), self.slots_named);
        self.subscriptions
            .insert(consumer, Subscription { slot, table, from_floor, suspended: false });
    }

    /// Replaces a subscription whose slot has expired, or could not start where it wanted.
    fn renew(&mut self, consumer: u8, wanted: &Subscription) {
        if self.subscriptions.get(&consumer) == Some(wanted) {
            self.subscribe(consumer, wanted.table, false);
        }
    }

    /// The subscriptions that must go on: they are not suspended, and read no damaged data node.
    fn sound<'a>(
        &'a self,
        model: &'a SourceModel,
    ) -> impl Iterator<Item = (&'a u8, &'a Subscription)> {
        let is_blocked = move |table| match self.reads_every_node {
            true => model.nodes.values().any(|node| node.damaged),
            false => model.is_damaged(table),
        };
        self.subscriptions
            .iter()
            .filter(move |(_, wanted)| !wanted.suspended && !is_blocked(wanted.table))
    }

    /// The oldest change that each consumer lacks.
    fn waiting(&self, model: &SourceModel) -> Vec<String> {
        let oldest = |(_, Subscription { slot, table, .. }): (_, &Subscription)| {
            let (start, delivered) = (model.slots.get(slot)?.start, self.downstreams.get(slot)?);
            let mut owed = model.facts(start, Ts::MAX).map(|(change, _)| change);
            let change =
                owed.find(|change| change.table == *table && !delivered.changes.contains(change))?;
            Some(format!(
                "{}, for {slot} after {} pauses",
                model.describe(*change),
                self.suspensions
            ))
        };
        self.sound(model).filter_map(oldest).collect()
    }

    fn unsettled(&self, model: &SourceModel, last: Ts) -> Option<String> {
        self.sound(model).find_map(|(consumer, Subscription { slot, .. })| {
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

fn task_name(task: u8) -> String {
    format!("{}-task-{task}", consumer_name(1))
}

pub struct Binlog;

impl Scenario for Binlog {
    from_plan!();

    fn decode(name: &str, data: &[u8]) -> Option<String> {
        crate::models::describe(name, data, crate::models::clock)
    }

    fn about() -> About {
        let summary = "Data nodes and their readers: slots, retention, both modes and added nodes";
        // Nothing here watches the meta store.
        let mut meta_faults = meta_faults();
        meta_faults.retain(|kind| ![FaultKind::WatchLag, FaultKind::MetaCompaction].contains(kind));
        source::declare(
            About::new("binlog", summary).invariants(&[CHECKPOINT_COVERED, TABLE_ORDER]),
        )
        .faults(&meta_faults)
        .probes(binlog::READER_PROBES)
        .probes(&[copies::TAKEN_OVER])
        .bug(binlog::NODES_WITHOUT_TASK, CHECKPOINT_COVERED)
        .bug(binlog::NODE_LIST_CACHED, CHECKPOINT_COVERED)
        .bug(binlog::CONFIRMS_BEFORE_DURABLE, SLOT_SAFE)
        .tick(Duration::from_millis(50))
        .timeout(Duration::from_secs(1))
        .long_outages(200)
        .test_seeds(300)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        if settings.copied {
            return copies::targets();
        }
        // A consumer keeps nothing on a disk.
        let faults =
            [&[FaultKind::Kill, FaultKind::PowerLoss], FaultKind::NETWORK, FaultKind::TIME]
                .concat();
        let names =
            (1..=CONSUMERS).map(consumer_name).chain((1..=settings.further_tasks()).map(task_name));
        let consumers = names.map(|name| Target::new(name, &faults));
        source::targets(settings.topology()).chain(consumers).collect()
    }

    async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
        if settings.copied {
            return copies::run(world, settings, workload).await;
        }
        let state =
            State { reads_every_node: !settings.reader().redistribution, ..State::default() };
        let (meta, shared) = (SimMeta::new(&world, "meta"), SharedState::new(state));
        let (source, _nodes) = RealSource::start(&world, &meta, settings.topology(), {
            let shared = shared.clone();
            move |model| observe_slots(model, &shared.lock().downstreams)
        });
        let host = |name: String, number, task| {
            let (settings, source, shared) = (settings.clone(), source.clone(), shared.clone());
            let process =
                ConsumerProcess { number, task, settings, meta: meta.clone(), source, shared };
            world.node(&name).host(move |env| process.clone().run_process(env));
        };
        for number in 1..=CONSUMERS {
            host(consumer_name(number), number, (settings.standalone && number == 1).then_some(0));
        }
        for task in 1..=settings.further_tasks() {
            host(task_name(task), 1, Some(task));
        }

        watch_progress(&world, &settings, &source, &shared);
        let driver = async {
            if !source.create_tables().await? {
                return Ok(());
            }
            let first = Op::Subscribe { consumer: 1, table: 1, from_floor: false };
            perform(source.clone(), shared.clone(), first).await?;
            while shared.lock().downstreams.is_empty() {
                source.pause().await;
            }
            workload.drive(&world.env(), |op| perform(source.clone(), shared.clone(), op)).await;
            world.heal().await;
            shared.update(|state| {
                state.subscriptions.values_mut().for_each(|wanted| wanted.suspended = false)
            });
            let (reads, last) = source.read_all().await?;
            source.settle(last, || shared.lock().unsettled(&source.model.lock(), last)).await;
            let limits = RestLimits::default().tasks(TASKS_AT_REST).calls_per_second(CALLS_AT_REST);
            let of_consumer = check_at_rest(world.node(&consumer_name(1)), limits, &world);
            let blocked = {
                let (model, state) = (source.model.lock(), shared.lock());
                state.subscriptions.len() - state.sound(&model).count()
            };
            try_join(of_consumer, source.check_at_rest(CONSUMERS.into(), blocked)).await?;
            reads.iter().try_for_each(|(change, found)| {
                let (model, state) = (source.model.lock(), shared.lock());
                let following = state
                    .sound(&model)
                    .map(|(_, wanted)| wanted)
                    .filter(|wanted| wanted.table == change.table);
                let since =
                    following.filter_map(|wanted| Some(model.slots.get(&wanted.slot)?.start)).min();
                acked_durable::check_read(
                    &model,
                    *change,
                    last,
                    found.as_deref(),
                    since.unwrap_or(Ts::MAX),
                )
            })?;
            if settings.abandons_slot { source.abandon_slot().await } else { Ok(()) }
        };
        source.unless_tail_lost(driver, || Ok(())).await
    }
}

/// Bounds how long a change may take to reach its consumers, during the run and after it.
fn watch_progress(
    world: &World,
    settings: &Settings,
    source: &RealSource,
    shared: &SharedState<State>,
) {
    // A consumer stores only several batches at a time, and an idle table gives few.
    let lag_max = settings.topology().lag_max() * settings.flush_batches.max(1).into();
    let (model, state) = (source.model.clone(), shared.clone());
    world.bound_lag(lag_max, move || {
        let model = model.lock();
        state.lock().waiting(&model)
    });
    let shared = shared.clone();
    world.track_progress(STANDSTILL + lag_max, move || {
        shared.lock().downstreams.values().map(|delivered| delivered.changes.len()).sum::<usize>()
    });
}

async fn perform(source: RealSource, shared: SharedState<State>, op: Op) -> Verdict<Reply> {
    match op {
        Op::Source(op) => {
            let reply = source.perform(op).await?;
            return observe_slots(&source.model.lock(), &shared.lock().downstreams).map(|()| reply);
        }
        Op::Subscribe { consumer, table, from_floor } => match source.table(table) {
            Some(table) => shared.update(|state| state.subscribe(consumer, table, from_floor)),
            None => return Ok(Reply::Failed("there is no such table".to_owned())),
        },
        Op::SuspendOrResume { consumer } => shared.update(|state| {
            state.suspensions += 1;
            state.subscriptions.entry(consumer).and_modify(|wanted| wanted.suspended ^= true);
        }),
    }
    Ok(Reply::Acknowledged(String::new()))
}
