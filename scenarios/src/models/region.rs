//! What each region must hold, built from the history of calls and replies alone.

use crashlab_core::region::Mutation;

use crate::prelude::*;

pub type Rows = BTreeMap<Bytes, Bytes>;
pub type Write = Arc<[Mutation]>;

/// Numbers the writes of a run, and makes their values differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteId(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Existence {
    #[default]
    Absent,
    /// A create or a drop has an unknown outcome.
    Either,
    Present,
}

#[derive(Clone, Debug, Default)]
pub struct RegionModel {
    pub existence: Existence,
    /// The provider that it was created with.
    pub provider: Option<Provider>,
    /// The writes that were acknowledged or seen, by entry id.
    pub entries: BTreeMap<EntryId, Write>,
    /// The writes that have had no answer, or an unknown one, since the last open.
    pub unknown: BTreeMap<WriteId, Write>,
    /// Entries up to here were promised to be durable.
    pub promised: EntryId,
    /// The highest watermark that was acknowledged or seen.
    pub watermark: EntryId,
    /// The log store has been wiped since it may have been created.
    pub wiped: bool,
    /// Rot in the log's tail excuses the loss of entries from here on.
    pub rotten_from: Option<EntryId>,
}

#[derive(Clone, Debug, Default)]
pub struct WalModel {
    pub regions: BTreeMap<RegionId, RegionModel>,
    pub last_write: WriteId,
    /// Each region's epoch, which rises whenever an open or a drop settles what it holds.
    pub epochs: BTreeMap<RegionId, u64>,
    /// When the workload last began to close each region, and the log.
    pub closed_at: BTreeMap<RegionId, Duration>,
    pub log_closed_at: Option<Duration>,
    /// When the workload last wiped the log.
    pub wiped_at: Option<Duration>,
    /// How many writes and flushes on each region's handle have begun, and have neither succeeded
    /// nor been refused.
    pub unsettled_calls: BTreeMap<RegionId, u32>,
}

impl WalModel {
    pub fn region(&mut self, id: RegionId) -> &mut RegionModel {
        self.regions.entry(id).or_default()
    }

    /// Whether a call other than the one that asks has had no definite answer.
    pub fn may_be_in_doubt(&self, id: RegionId) -> bool {
        self.unsettled_calls.get(&id).is_some_and(|calls| *calls > 1)
    }

    /// Notes the entries that rot in the log's tail may take.
    pub fn note_rot(&mut self, entries: Vec<(RegionId, EntryId)>) {
        for (region, id) in entries {
            let from = &mut self.region(region).rotten_from;
            *from = Some(from.map_or(id, |earlier| earlier.min(id)));
        }
    }
}

pub fn apply_write(rows: &mut Rows, write: &[Mutation]) {
    for Mutation { key, value } in write {
        match value {
            Some(value) => rows.insert(key.clone(), value.clone()),
            None => rows.remove(key),
        };
    }
}

impl RegionModel {
    pub fn last(&self) -> EntryId {
        self.entries.keys().next_back().copied().unwrap_or_default()
    }

    pub fn rows_at(&self, entry: EntryId) -> Rows {
        let mut rows = Rows::new();
        self.entries.range(..=entry).for_each(|(_, write)| apply_write(&mut rows, write));
        rows
    }

    pub fn promise(&mut self, entry: EntryId) {
        self.promised = self.promised.max(entry);
    }

    pub fn flushed(&mut self, watermark: EntryId) {
        self.watermark = self.watermark.max(watermark);
        self.promise(watermark);
    }
}
