//! Where each live entry lies. Recovery and the writer build it from the same records.

use std::collections::{BTreeMap, VecDeque};

use super::format::{Record, RegionState, SegmentId};
use crate::wal::WalError;
use crate::{EntryId, RegionId};

/// A frame's place in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) segment: SegmentId,
    pub(super) offset: u64,
    pub(super) len: u64,
}

impl Position {
    pub(super) fn end(self) -> u64 {
        self.offset + self.len
    }
}

/// One region's entries.
#[derive(Debug, Default)]
pub(super) struct Stream {
    pub(super) last: EntryId,
    /// The positions of the newest entries, without a gap, ending with `last`.
    positions: VecDeque<Position>,
    registered: bool,
}

impl Stream {
    /// The id before the oldest entry that is still held.
    pub(super) fn floor(&self) -> EntryId {
        EntryId(self.last.0 - self.positions.len() as u64)
    }

    /// The positions of `id` and the entries after it; `None` if it has been trimmed.
    pub(super) fn from(&self, id: EntryId) -> Option<impl Iterator<Item = Position>> {
        let skip = id.0.checked_sub(self.floor().next().0)?.min(self.positions.len() as u64);
        Some(self.positions.range(skip as usize..).copied())
    }

    /// Lets go of ids up to `id`, and keeps future ones above it.
    pub(super) fn trim(&mut self, id: EntryId) {
        let count = id.0.saturating_sub(self.floor().0).min(self.positions.len() as u64);
        self.positions.drain(..count as usize);
        self.last = self.last.max(id);
    }
}

#[derive(Debug, Default)]
pub(super) struct Index {
    pub(super) streams: BTreeMap<RegionId, Stream>,
    /// The number and length of each segment before the active one, oldest first.
    pub(super) sealed: VecDeque<(u64, u64)>,
    /// The active segment's number, and how much of it is synced and written.
    pub(super) active: u64,
    pub(super) synced: u64,
    pub(super) written: u64,
    /// Why the log takes nothing more.
    pub(super) stopped: Option<WalError>,
}

impl Index {
    pub(super) fn last(&self, region: RegionId) -> EntryId {
        self.streams.get(&region).map_or(EntryId(0), |stream| stream.last)
    }

    /// Adds a record that lies at `position`. Ids may jump ahead, past a trim that was never
    /// logged, but not back: that gives false.
    pub(super) fn apply(&mut self, record: &Record, position: Position) -> bool {
        match record {
            Record::Entry(entry) => {
                let stream = self.streams.entry(entry.region).or_default();
                if entry.id <= stream.last {
                    return false;
                } else if entry.id != stream.last.next() {
                    stream.positions.clear();
                }
                stream.positions.push_back(position);
                (stream.last, stream.registered) = (entry.id, true);
            }
            Record::Register(region, floor) => {
                let stream = self.streams.entry(*region).or_default();
                stream.trim(*floor);
                stream.registered = true;
            }
            Record::Unregister(region) => {
                self.streams.entry(*region).and_modify(|stream| stream.registered = false);
            }
            Record::Forget(region) => drop(self.streams.remove(region)),
        }
        true
    }

    pub(super) fn region_states(&self) -> Vec<RegionState> {
        let state = |(region, stream): (&RegionId, &Stream)| RegionState {
            region: *region,
            obsolete: stream.floor(),
            last: stream.last,
            registered: stream.registered,
        };
        self.streams.iter().map(state).collect()
    }

    /// Takes in what a segment's header says of the log before it.
    pub(super) fn restore(&mut self, region_states: &[RegionState]) {
        for state in region_states {
            let stream = self.streams.entry(state.region).or_default();
            // Entries that the header counts and the index lacks were in purged segments.
            stream.trim(if stream.last < state.last { state.last } else { state.obsolete });
            stream.registered = state.registered;
        }
    }

    pub(super) fn namespaces(&self) -> Vec<RegionId> {
        self.streams
            .iter()
            .filter(|(_, stream)| stream.registered)
            .map(|(region, _)| *region)
            .collect()
    }

    /// The regions that still need the oldest sealed segment.
    pub(super) fn pinning_oldest(&self) -> impl Iterator<Item = RegionId> {
        let oldest = self.sealed.front().map(|(number, _)| *number);
        let pins = move |stream: &Stream| {
            stream.positions.front().is_some_and(|first| Some(first.segment.number) == oldest)
        };
        self.streams.iter().filter(move |(_, stream)| pins(stream)).map(|(region, _)| *region)
    }

    pub(super) fn holds_entries(&self) -> bool {
        self.streams.values().any(|stream| !stream.positions.is_empty())
    }

    pub(super) fn size(&self) -> u64 {
        self.sealed.iter().map(|(_, len)| len).sum::<u64>() + self.written
    }

    /// Whether `id` is known to have been appended and synced.
    pub(super) fn is_durable(&self, region: RegionId, id: EntryId) -> bool {
        let Some(stream) = self.streams.get(&region).filter(|stream| id <= stream.last) else {
            return false;
        };
        match stream.from(id).and_then(|mut positions| positions.next()) {
            Some(position) => {
                position.segment.number < self.active || position.end() <= self.synced
            }
            None => self.synced == self.written,
        }
    }
}
