//! Slots, and the floor below which records may be deleted.
//!
//! Raising the floor and registering a slot both swap the floor's key, so neither can overlook the
//! other.

use std::collections::BTreeMap;
use std::fmt;

use crashlab_env::meta_store::{Compare, Revision, Txn, Write};
use serde::{Deserialize, Serialize};

use super::oracle::Stamp;
use super::{Catalog, Cursor, Source, SourceError};
use crate::boxed;
use crate::{NodeId, TableId, Ts};

const FLOOR: &str = "floor";
const SLOTS: &str = "slot/";
const ANNOUNCED: &str = "announced/";

/// A slot's name: 1 to 64 ASCII letters, digits, hyphens and underscores.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlotName(pub(crate) String);

impl SlotName {
    /// Checks a name.
    pub fn new(name: &str) -> Result<Self, SourceError> {
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if (1..=64).contains(&name.len()) && name.chars().all(plain) {
            return Ok(Self(name.to_owned()));
        }
        let shown: String = name.chars().take(100).collect();
        Err(SourceError::Refused(format!(
            "a slot's name is 1 to 64 letters, digits, hyphens and underscores, not {shown:?}"
        )))
    }

    fn key(&self) -> String {
        [SLOTS, &self.0].concat()
    }

    /// It is a key of its own, because a slot that changes does not expire.
    fn announcement_key(&self) -> String {
        [ANNOUNCED, &self.0].concat()
    }
}

impl fmt::Display for SlotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A consumer's progress on one data node. Neither position ever falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Position {
    /// Records up to here have been queued, and may have died there.
    pub read: Ts,
    /// Records up to here are durable downstream.
    pub checkpoint: Ts,
}

/// One consumer's progress. The source retains every record above it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Slot {
    /// The table that it follows, or `None` for all.
    pub table: Option<TableId>,
    /// Its checkpoint on every node, unless `nodes` has a higher one.
    pub checkpoint: Ts,
    /// Its positions on single nodes.
    pub nodes: BTreeMap<NodeId, Position>,
    /// How far the snapshot of each large table is downstream, until the checkpoint has passed it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) copied: BTreeMap<TableId, Cursor>,
    /// The number and the token of each claim that a changefeed's owners may last have laid to its sink.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) claims: Vec<(u64, u64)>,
}

impl Slot {
    /// Where a reader resumes on a node.
    pub fn checkpoint_on(&self, node: NodeId) -> Ts {
        self.nodes.get(&node).map_or(self.checkpoint, |at| at.checkpoint.max(self.checkpoint))
    }

    /// It needs no record up to here.
    fn passed(&self, catalog: &Catalog) -> Ts {
        let table = self.table.and_then(|table| catalog.table(table, Ts::MAX));
        let nodes = table.into_iter().flat_map(|table| &table.nodes);
        let passed = nodes.map(|(node, joined)| self.checkpoint_on(*node).max(*joined));
        passed.min().unwrap_or(self.checkpoint)
    }
}

/// Where a new slot starts.
#[derive(Clone, Copy)]
pub(crate) enum SlotStart {
    Now,
    After(Ts),
    /// Just before a new timestamp, which no commit has. A snapshot is taken at that one.
    BeforeNow,
}

impl Source {
    /// Registers a slot for what commits after `start`, or after now. Gives where it starts.
    #[boxed]
    pub async fn register_slot(
        &self,
        name: &SlotName,
        table: Option<TableId>,
        start: Option<Ts>,
    ) -> Result<Ts, SourceError> {
        let start = start.map_or(SlotStart::Now, SlotStart::After);
        self.register_slot_with(name, table, start, |_| async { Ok(Txn::default()) }).await
    }

    /// The same, in one transaction with the one that `more` gives for the slot's start.
    pub(crate) async fn register_slot_with<F>(
        &self,
        name: &SlotName,
        table: Option<TableId>,
        start: SlotStart,
        more: impl Fn(Ts) -> F + Send + Sync,
    ) -> Result<Ts, SourceError>
    where
        F: Future<Output = Result<Txn, SourceError>> + Send,
    {
        let keys = &self.0.keys;
        keys.in_time(async {
            loop {
                if keys.get::<Slot>(&name.key()).await?.0.is_some() {
                    return Err(SourceError::Refused(format!("slot {name} exists")));
                }
                let (floor, seen) = self.floor().await?;
                let Stamp { ts: now, catalog, .. } = self.take_stamp().await?;
                let wanted = match start {
                    SlotStart::Now => now,
                    SlotStart::After(ts) => ts,
                    // A rebuilt sink's former tables are dropped at that ts, so no DDL may have it.
                    SlotStart::BeforeNow if catalog == now.previous() => continue,
                    SlotStart::BeforeNow => now.previous(),
                };
                let checkpoint = match wanted {
                    after if after < floor => {
                        return Err(SourceError::NotRetained { after, floor });
                    }
                    start if start > now => {
                        return Err(SourceError::Refused(format!("ts {start} is in the future")));
                    }
                    start => start,
                };
                let mut txn = more(checkpoint).await?;
                keys.swap(&mut txn, FLOOR, seen, &floor);
                let slot = Slot { table, checkpoint, ..Slot::default() };
                keys.swap(&mut txn, &name.key(), Revision(0), &slot);
                if keys.commit(txn).await?.is_some() {
                    return Ok(checkpoint);
                }
            }
        })
        .await
    }

    /// A slot as it is stored.
    #[boxed]
    pub async fn slot(&self, name: &SlotName) -> Result<Slot, SourceError> {
        self.0.keys.get(&name.key()).await?.0.ok_or_else(|| SourceError::NoSlot(name.clone()))
    }

    /// Removes a slot, if it exists.
    #[boxed]
    pub async fn drop_slot(&self, name: &SlotName) -> Result<(), SourceError> {
        self.0.keys.commit(Txn { compares: Vec::new(), writes: self.removal(name) }).await.map(drop)
    }

    fn removal(&self, name: &SlotName) -> Vec<Write> {
        [name.key(), name.announcement_key()].map(|key| Write::Delete(self.0.keys.key(&key))).into()
    }

    /// The newest ts up to which a slot's consumer may have written rows downstream.
    pub(crate) async fn announced(&self, name: &SlotName) -> Result<Ts, SourceError> {
        Ok(self.0.keys.get(&name.announcement_key()).await?.0.unwrap_or_default())
    }

    /// Raises that ts.
    pub(crate) async fn announce(&self, name: &SlotName, ts: Ts) -> Result<(), SourceError> {
        let (keys, key) = (&self.0.keys, name.announcement_key());
        keys.in_time(async {
            loop {
                let (announced, seen) = keys.get::<Ts>(&key).await?;
                let mut txn = Txn::default();
                txn.compares.push(Compare::Exists(keys.key(&name.key())));
                keys.swap(&mut txn, &key, seen, &ts);
                if announced >= Some(ts) || keys.commit(txn).await?.is_some() {
                    return Ok(());
                }
                self.slot(name).await?;
            }
        })
        .await
    }

    /// Raises a slot's checkpoint on every node: everything up to `ts` is durable downstream.
    pub(crate) async fn commit_slot(&self, name: &SlotName, ts: Ts) -> Result<(), SourceError> {
        let raise = |slot: &mut Slot| {
            if ts > slot.checkpoint {
                slot.checkpoint = ts;
                slot.copied.clear();
            }
        };
        self.edit_slot(name, raise).await
    }

    /// Raises a slot's read positions, and with `checkpoint` its checkpoints too.
    pub(super) async fn commit_positions(
        &self,
        name: &SlotName,
        positions: &BTreeMap<NodeId, Ts>,
        checkpoint: bool,
    ) -> Result<(), SourceError> {
        self.edit_slot(name, |slot| {
            for (node, ts) in positions {
                let position = slot.nodes.entry(*node).or_default();
                position.read = position.read.max(*ts);
                if checkpoint {
                    position.checkpoint = position.checkpoint.max(*ts);
                }
            }
        })
        .await
    }

    pub(crate) async fn edit_slot(
        &self,
        name: &SlotName,
        edit: impl Fn(&mut Slot) + Send + Sync,
    ) -> Result<(), SourceError> {
        let keys = &self.0.keys;
        keys.in_time(async {
            loop {
                let (old, seen) = keys.get::<Slot>(&name.key()).await?;
                let old = old.ok_or_else(|| SourceError::NoSlot(name.clone()))?;
                let (mut new, mut txn) = (old.clone(), Txn::default());
                edit(&mut new);
                keys.swap(&mut txn, &name.key(), seen, &new);
                if new == old || keys.commit(txn).await?.is_some() {
                    return Ok(());
                }
            }
        })
        .await
    }

    pub(super) async fn floor(&self) -> Result<(Ts, Revision), SourceError> {
        let (floor, seen) = self.0.keys.get(FLOOR).await?;
        Ok((floor.unwrap_or_default(), seen))
    }

    /// The tables that a slot of their own follows.
    pub(super) async fn followed_tables(&self) -> Result<Vec<TableId>, SourceError> {
        let slots = self.0.keys.list::<Slot>(SLOTS).await?;
        Ok(slots.into_iter().filter_map(|(_, slot, _)| slot.table).collect())
    }

    /// Raises the floor as far as the slots allow. Gives the floor, and when each slot last changed.
    pub(super) async fn raise_floor(
        &self,
        catalog: &Catalog,
    ) -> Result<(Ts, BTreeMap<SlotName, Revision>), SourceError> {
        let keys = &self.0.keys;
        let (mut floor, seen) = self.floor().await?;
        let slots = keys.list::<Slot>(SLOTS).await?;
        // A node that this catalog lacks was added after its resolved ts.
        let passed = slots.iter().map(|(_, slot, _)| slot.passed(catalog));
        let (allowed, mut txn) = (passed.fold(catalog.resolved(), Ts::min), Txn::default());
        keys.swap(&mut txn, FLOOR, seen, &allowed);
        if allowed > floor && keys.commit(txn).await?.is_some() {
            floor = allowed;
        }
        Ok((floor, slots.into_iter().map(|(name, _, seen)| (SlotName(name), seen)).collect()))
    }

    /// Removes a slot, unless it has changed since `seen`. Says whether it did.
    pub(super) async fn expire_slot(
        &self,
        name: &SlotName,
        seen: Revision,
    ) -> Result<bool, SourceError> {
        let compares = vec![Compare::Modified(self.0.keys.key(&name.key()), seen)];
        Ok(self.0.keys.commit(Txn { compares, writes: self.removal(name) }).await?.is_some())
    }
}
