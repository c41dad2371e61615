//! What each region must hold, built from the history of calls and replies alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_core::region::Mutation;
use crashlab_core::{EntryId, RegionId};

pub(super) type Rows = BTreeMap<Bytes, Bytes>;
pub(super) type Write = Arc<[Mutation]>;

/// Numbers the writes of a run, and makes their values differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(pub(super) u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Existence {
    #[default]
    Absent,
    /// A create or a drop has an unknown outcome.
    Either,
    Present,
}

#[derive(Clone, Debug, Default)]
pub(super) struct RegionModel {
    pub(super) existence: Existence,
    /// The writes that were acknowledged or seen, by entry id.
    pub(super) entries: BTreeMap<EntryId, Write>,
    /// The writes that have had no answer, or an unknown one, since the last open.
    pub(super) unknown: BTreeMap<Ticket, Write>,
    /// Entries up to here were promised to be durable.
    pub(super) promised: EntryId,
    /// The highest watermark that was acknowledged or seen.
    pub(super) watermark: EntryId,
    /// The log store has been wiped since it may have been created.
    pub(super) wiped: bool,
    /// Rot in the log's tail excuses the loss of entries from here on.
    pub(super) rotten_from: Option<EntryId>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Model {
    pub(super) regions: BTreeMap<RegionId, RegionModel>,
    pub(super) last_ticket: Ticket,
    /// Counts the opens and drops that have settled what each region holds.
    pub(super) settlings: BTreeMap<RegionId, u64>,
}

impl Model {
    pub(super) fn region(&mut self, id: RegionId) -> &mut RegionModel {
        self.regions.entry(id).or_default()
    }

    /// Notes the entries that rot in the log's tail may take.
    pub(super) fn excuse(&mut self, entries: Vec<(RegionId, EntryId)>) {
        for (region, id) in entries {
            let from = &mut self.region(region).rotten_from;
            *from = Some(from.map_or(id, |earlier| earlier.min(id)));
        }
    }
}

pub(super) fn apply(rows: &mut Rows, write: &[Mutation]) {
    for Mutation { key, value } in write {
        match value {
            Some(value) => rows.insert(key.clone(), value.clone()),
            None => rows.remove(key),
        };
    }
}

impl RegionModel {
    pub(super) fn last(&self) -> EntryId {
        self.entries.keys().next_back().copied().unwrap_or_default()
    }

    pub(super) fn rows_at(&self, entry: EntryId) -> Rows {
        let mut rows = Rows::new();
        self.entries.range(..=entry).for_each(|(_, write)| apply(&mut rows, write));
        rows
    }

    pub(super) fn promise(&mut self, entry: EntryId) {
        self.promised = self.promised.max(entry);
    }

    pub(super) fn flushed(&mut self, watermark: EntryId) {
        self.watermark = self.watermark.max(watermark);
        self.promise(watermark);
    }
}
