//! What the log knows: each region's entries, and the batches that are not yet durable.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use crashlab_env::Instant;

use super::format::{Header, Link, entry_id, sequence_of};
use crate::wal::{Entry, WalError};
use crate::{EntryId, RegionId, StoreId};

/// What an entry takes beside its payload.
const ENTRY_OVERHEAD: usize = 12;

#[derive(Debug, Default)]
pub(super) struct Stream {
    /// It needs no entry up to here.
    pub(super) mark: EntryId,
    /// The last id that it has in each object above the mark.
    pub(super) objects: VecDeque<EntryId>,
}

impl Stream {
    pub(super) fn last(&self) -> EntryId {
        self.objects.back().copied().unwrap_or(self.mark)
    }

    pub(super) fn push(&mut self, id: EntryId) {
        assert!(id > self.last(), "entry {id} follows entry {}", self.last());
        self.objects.pop_back_if(|last| sequence_of(*last) == sequence_of(id));
        self.objects.push_back(id);
    }

    pub(super) fn raise_mark(&mut self, id: EntryId) {
        self.mark = self.mark.max(id.min(self.last()));
        while self.objects.pop_front_if(|last| *last <= self.mark).is_some() {}
    }
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) store: StoreId,
    pub(super) streams: BTreeMap<RegionId, Stream>,
    /// The object sealed last, and that which takes appends now.
    pub(super) sealed: Link,
    pub(super) open: Link,
    pub(super) open_size: usize,
    /// When the open object must be sealed, if it has anything to record.
    pub(super) due: Option<Instant>,
    /// The entries of the objects above `durable`, the open one included.
    pub(super) pending: BTreeMap<u64, Vec<Entry>>,
    /// Every object of the chain up to this sequence is stored and confirmed.
    pub(super) durable: u64,
    /// The boundary in that object's header.
    pub(super) boundary: u64,
    /// The sequences that may be in the store, on the chain or not.
    pub(super) stored: BTreeSet<u64>,
    /// Since when an upload has been awaited with none confirmed.
    pub(super) waiting_since: Option<Instant>,
    /// It admits nothing more.
    pub(super) closing: bool,
    pub(super) stopped: Option<WalError>,
}

impl State {
    /// No id that is yet to be issued is as low as this.
    pub(super) fn issued(&self) -> EntryId {
        entry_id(self.open.sequence, self.pending.get(&self.open.sequence).map_or(0, Vec::len))
    }

    pub(super) fn has_room(&self, entries: usize, batch_size: usize, entries_max: usize) -> bool {
        let held = self.pending.get(&self.open.sequence).map_or(0, Vec::len);
        held == 0 || (self.open_size < batch_size && held + entries <= entries_max)
    }

    pub(super) fn seal_by(&mut self, deadline: Instant) {
        self.due = Some(self.due.map_or(deadline, |due| due.min(deadline)));
    }

    pub(super) fn admit(&mut self, entries: Vec<Entry>) -> BTreeMap<RegionId, EntryId> {
        let mut ids = BTreeMap::new();
        for mut entry in entries {
            let mark = self.issued();
            entry.id = mark.next();
            self.streams
                .entry(entry.region)
                .or_insert(Stream { mark, ..Stream::default() })
                .push(entry.id);
            self.open_size += ENTRY_OVERHEAD + entry.payload.len();
            ids.insert(entry.region, entry.id);
            self.pending.entry(self.open.sequence).or_default().push(entry);
        }
        ids
    }

    /// The oldest object that a region still needs.
    pub(super) fn oldest_needed(&self) -> Option<u64> {
        self.streams
            .values()
            .filter_map(|stream| stream.objects.front())
            .min()
            .map(|id| sequence_of(*id))
    }

    pub(super) fn seal(&mut self) -> (Header, Bytes) {
        let header = Header {
            store: self.store,
            link: self.open,
            previous: self.sealed,
            boundary: self.oldest_needed().unwrap_or(self.open.sequence),
            durable: self.durable,
            marks: self.streams.iter().map(|(region, stream)| (*region, stream.mark)).collect(),
        };
        let object = header.encode(self.pending.entry(self.open.sequence).or_default());
        self.stored.insert(self.open.sequence);
        (self.sealed, self.open_size, self.due) = (self.open, 0, None);
        self.open.sequence += 1;
        (header, object)
    }
}
