//! The real source: up to three data nodes, their clients, and a model of what they hold. The
//! `binlog` and `pipeline` scenarios read from it.

mod client;
mod model;
mod node;
mod plan;
mod watcher;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::binlog::{self, ReaderOptions, Source, SourceOptions};
use crashlab_core::change::TableName;
use crashlab_core::{NodeId, Ts, region};
use crashlab_env::{Probe, Task};
use crashlab_sim::{About, FaultKind, SimEnv, SimMeta, Target, Violation, World};

pub(crate) use client::setback;
pub(crate) use model::{Change, Model, key_and_text};
pub(crate) use plan::{DATA_NODES_MAX, Shape, SourceOp};

use crate::board::Board;
use crate::invariants::{ACKED_DURABLE, NO_PHANTOM, RECOVERABLE, SLOT_SAFE, WATERMARK_MONOTONIC};
use crate::storage::{self, Storage};

/// Of every call to the source.
pub(crate) const DEADLINE: Duration = Duration::from_secs(1);
const AFTERMATH: Duration = Duration::from_secs(3);
const CRASH_DURING_RECOVERY: Probe = Probe::new("crash-during-recovery");

#[derive(Clone)]
pub(crate) struct Shards {
    world: World,
    meta: SimMeta,
    shape: Shape,
    storage: Arc<[Storage]>,
    pub(crate) model: Board<Model>,
    /// Outside every node.
    pub(crate) client: Source<SimEnv>,
    harm: Board<Option<Harm>>,
}

/// What damage to a data node has done.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    /// It refuses to read a file, so the run cannot converge.
    Refusal,
    /// It has cut commits from its log, so the model no longer holds.
    TailLost,
}

pub(crate) fn data_node(number: u8) -> String {
    format!("data-{number}")
}

/// They are neither consecutive nor in order.
fn node_id(number: u8) -> NodeId {
    NodeId(u64::from(number) * 17 % 40)
}

fn table_name(table: u8) -> TableName {
    TableName::new("shop", format!("t{table}"))
}

/// Every fault of a node that has a disk and a network.
pub(crate) fn node_faults() -> Vec<FaultKind> {
    [FaultKind::NODE_AND_DISK, FaultKind::NETWORK, FaultKind::TIME].concat()
}

/// Adds what the source checks, survives and reaches.
pub(crate) fn declare(about: About) -> About {
    about
        .invariants(&[SLOT_SAFE, ACKED_DURABLE, NO_PHANTOM, WATERMARK_MONOTONIC, RECOVERABLE])
        .faults(&node_faults())
        .probes(binlog::PROBES)
        .probes(&[CRASH_DURING_RECOVERY])
}

pub(crate) fn targets(Shape { data_nodes, provider, .. }: Shape) -> impl Iterator<Item = Target> {
    let probes = [binlog::PROBES, provider.probes(), region::PROBES].concat();
    let nodes =
        (1..=data_nodes).map(move |node| Target::new(data_node(node), &node_faults()).aim(&probes));
    let services =
        (1..=data_nodes).flat_map(move |node| storage::targets(provider, &format!("topic-{node}")));
    [Target::new("meta", FaultKind::META_STORE)].into_iter().chain(nodes).chain(services)
}

/// A reader's settings, quick enough for a short run.
pub(crate) fn reader_options(batch_records: u16) -> ReaderOptions {
    let mut options = ReaderOptions::default();
    (options.idle_sleep, options.retry_delay) =
        (Duration::from_millis(20), Duration::from_millis(20));
    options.batch_records = batch_records.into();
    options
}

fn source(meta: &SimMeta, env: &SimEnv) -> Source<SimEnv> {
    let mut options = SourceOptions::default();
    options.deadline = DEADLINE;
    Source::new(env.clone(), meta.client(env), &options)
}

impl Shards {
    /// Runs the data nodes for as long as the tasks are kept. `slot_changed` checks what a slot has
    /// passed.
    pub(crate) fn start(
        world: &World,
        meta: &SimMeta,
        shape: Shape,
        slot_changed: impl Fn(&Model) -> Result<(), Violation> + Send + Sync + 'static,
    ) -> (Self, Vec<Task<()>>) {
        let (model, harm) = (Board::new(Model::default()), Board::new(None));
        let storage = (1..=shape.data_nodes)
            .map(|node| Storage::new(world, &format!("topic-{node}")))
            .collect();
        let client = source(meta, &world.env());
        let shards =
            Self { world: world.clone(), meta: meta.clone(), shape, model, client, harm, storage };
        meta.observe({
            let (world, model, slot_ttl) = (world.clone(), shards.model.clone(), shards.slot_ttl());
            move |_, author, changes| {
                let mut model = model.lock();
                let verdict = match model.observe((world.now(), slot_ttl), author, changes) {
                    Ok(true) => slot_changed(&model),
                    other => other.map(drop),
                };
                verdict.unwrap_or_else(|violation| world.fail(violation));
            }
        });
        let nodes = (1..=shape.data_nodes).map(|node| world.spawn(shards.clone().supervise(node)));
        let tasks = nodes.collect();
        (shards, tasks)
    }

    /// The source as the process of `env` reaches it.
    pub(crate) fn source(&self, env: &SimEnv) -> Source<SimEnv> {
        source(&self.meta, env)
    }

    fn slot_ttl(&self) -> Duration {
        Duration::from_secs(self.shape.slot_ttl_s.into())
    }

    /// Waits a little before the next look or try.
    pub(crate) async fn pause(&self) {
        self.world.sleep(Duration::from_millis(100)).await;
    }

    fn excuse(&self, harm: Harm, why: impl Display) {
        if self.harm.lock().is_none_or(|known| known < harm) {
            self.harm.update(|known| *known = Some(harm));
            self.world.excuse(why);
        }
    }

    /// Runs `story`, and then `last_check`. After a refusal the story gets a while longer, with
    /// every checker on, but need not end.
    pub(crate) async fn unless_damaged(
        &self,
        story: impl Future<Output = Result<(), Violation>>,
        last_check: impl FnOnce() -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        let aftermath = async {
            self.harm.until(|harm| *harm).await;
            self.world.sleep(AFTERMATH).await;
        };
        tokio::select! {
            biased;
            () = self.harm.until(|harm| (*harm == Some(Harm::TailLost)).then_some(())) => Ok(()),
            () = aftermath => last_check(),
            verdict = story => verdict.and_then(|()| last_check()),
        }
    }

    /// What the data nodes have yet to let go of, once nothing after `last` is being written.
    pub(crate) fn uncollected(&self, last: Ts) -> Option<String> {
        let model = self.model.lock();
        let passed = model.slowest_slot().map_or(last, |(passed, _)| passed.min(last));
        if model.floor < passed {
            return Some(format!("the floor to rise to {}", model.at(passed)));
        }
        (1..=self.shape.data_nodes).map(data_node).zip(&*self.storage).find_map(
            |(node, storage)| {
                let on_disk =
                    self.world.node(&node).disk().files().into_iter().map(|(path, _)| path);
                let files: Vec<String> = on_disk.chain(storage.data_files()).collect();
                let mut dropped =
                    model.tables.iter().filter(|(_, t)| t.dropped.is_some_and(|ts| ts <= passed));
                let remains =
                    |id| files.iter().any(|path| path.starts_with(&format!("regions/{id}/")));
                let segments = files.iter().filter(|path| path.ends_with(".log")).count();
                match dropped.find(|(id, _)| remains(*id)) {
                    Some((id, _)) => Some(format!("{node} to drop the region of table {id}")),
                    None => (self.shape.tiny_log && passed == last && segments > 1)
                        .then(|| format!("{node} to trim its log of {segments} segments")),
                }
            },
        )
    }
}
