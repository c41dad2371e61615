//! Decides which of the topic's records count. It is a pure function of the records in their order,
//! so every node comes to the same ledger, whenever it reads them.

use std::collections::{BTreeMap, VecDeque};

use bytes::{BufMut, Bytes};

use super::format::{Part, Record};
use crate::codec::{Envelope, Malformed};
use crate::{EntryId, RegionId, StoreId};

const SNAPSHOT: Envelope = Envelope { magic: *b"CLBS", version: 1 };

/// A part that counts, unless the run that it belongs to is cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) offset: u64,
    pub(super) first: bool,
    pub(super) last: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Stream {
    pub(super) epoch: u64,
    /// The epoch's newest entry to have begun, and how many of its parts have come if it is unfinished.
    pub(super) sequence: u64,
    pub(super) run: u32,
    /// It needs no entry up to here.
    pub(super) mark: EntryId,
    pub(super) places: VecDeque<Place>,
}

impl Stream {
    pub(super) fn last(&self) -> EntryId {
        self.last_before(u64::MAX).unwrap_or(self.mark)
    }

    pub(super) fn last_before(&self, offset: u64) -> Option<EntryId> {
        let finished = self.places.iter().rev().find(|place| place.last && place.offset < offset);
        finished.map(|place| EntryId(place.offset))
    }

    fn cut_run(&mut self) {
        self.places
            .truncate(self.places.len().saturating_sub(std::mem::take(&mut self.run) as usize));
    }

    /// Whether the part counts.
    fn take(
        &mut self,
        offset: u64,
        Part { epoch, sequence, index, last, .. }: &Part,
    ) -> Result<bool, Malformed> {
        if *epoch != self.epoch {
            return Ok(false);
        } else if *index == 0 && *sequence > self.sequence {
            self.cut_run();
            self.sequence = *sequence;
        } else if *sequence != self.sequence || self.run == 0 || *index < self.run {
            return Ok(false);
        } else if *index > self.run {
            return Err(Malformed::Damaged("a part of an entry comes before its turn"));
        }
        self.run = if *last { 0 } else { index + 1 };
        self.places.push_back(Place { offset, first: *index == 0, last: *last });
        Ok(true)
    }

    fn raise_mark(&mut self, id: EntryId) {
        self.mark = self.mark.max(id);
        let below = self.places.iter().take_while(|place| place.offset <= id.0);
        let finished = below.zip(1..).filter(|(place, _)| place.last).last();
        self.places.drain(..finished.map_or(0, |(_, count)| count));
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Ledger {
    pub(super) store: StoreId,
    /// The offset of the first record that it has not seen.
    pub(super) next: u64,
    pub(super) streams: BTreeMap<RegionId, Stream>,
}

impl Ledger {
    /// Takes the next record. False for a part that is a repeat, or a fenced writer's.
    pub(super) fn absorb(&mut self, offset: u64, record: &Record) -> Result<bool, Malformed> {
        assert!(offset >= self.next, "the ledger takes each record once");
        let mut counts = true;
        match record {
            Record::Filler(_) => {}
            Record::Open(region) => {
                // A stream's history begins at its first open, so nothing earlier can be replayed.
                let new = Stream { mark: EntryId(offset), ..Stream::default() };
                let stream = self.streams.entry(*region).or_insert(new);
                stream.cut_run();
                (stream.epoch, stream.sequence) = (offset, 0);
            }
            Record::Part(region, part) => {
                counts = self
                    .streams
                    .get_mut(region)
                    .map_or(Ok(false), |stream| stream.take(offset, part))?;
            }
            Record::Mark(region, id) => {
                self.streams
                    .entry(*region)
                    .and_modify(|stream| stream.raise_mark(EntryId(offset).min(*id)));
            }
            Record::Forget(region, epoch) => {
                if self.streams.get(region).is_some_and(|stream| stream.epoch == *epoch) {
                    self.streams.remove(region);
                }
            }
        }
        self.next = offset + 1;
        Ok(counts)
    }

    /// The oldest record that is needed by whoever has this ledger.
    pub(super) fn oldest_needed(&self) -> u64 {
        let oldest = self.streams.values().filter_map(|stream| stream.places.front());
        oldest.map(|place| place.offset).min().unwrap_or(self.next)
    }

    pub(super) fn encode(&self) -> Bytes {
        SNAPSHOT.seal(|out| {
            out.put_u64_le(self.store.0);
            out.put_u64_le(self.next);
            for (region, Stream { epoch, sequence, run, mark, places }) in &self.streams {
                [region.0, *epoch, *sequence, mark.0]
                    .into_iter()
                    .for_each(|word| out.put_u64_le(word));
                out.put_u32_le(*run);
                out.put_u32_le(places.len() as u32);
                for Place { offset, first, last } in places {
                    out.put_u64_le(*offset);
                    out.put_u8(u8::from(*first) | u8::from(*last) << 1);
                }
            }
        })
    }

    pub(super) fn decode(object: &Bytes) -> Result<Self, Malformed> {
        let (mut body, _) = SNAPSHOT.open(object)?;
        let (store, next) = (StoreId(body.u64()?), body.u64()?);
        let streams = body.rest(|body| {
            let (region, epoch, sequence) = (RegionId(body.u64()?), body.u64()?, body.u64()?);
            let (mark, run) = (EntryId(body.u64()?), body.u32()?);
            let places = body.list(|body| {
                let (offset, flags) = (body.u64()?, body.u8()?);
                Ok(Place { offset, first: flags & 1 != 0, last: flags & 2 != 0 })
            })?;
            Ok((region, Stream { epoch, sequence, run, mark, places: places.into() }))
        })?;
        Ok(Self { store, next, streams: streams.into_iter().collect() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const REGION: RegionId = RegionId(1);

    fn part(sequence: u64, index: u32, last: bool) -> Record {
        Record::Part(REGION, Part { epoch: 1, sequence, index, last, payload: Bytes::new() })
    }

    fn opened() -> Ledger {
        let mut ledger = Ledger::default();
        ledger.absorb(1, &Record::Open(REGION)).unwrap();
        ledger
    }

    #[test]
    fn a_part_before_its_turn_is_an_error_and_a_lone_last_is_dropped() {
        let mut ledger = opened();
        assert_eq!(ledger.absorb(2, &part(1, 2, true)), Ok(false));
        assert_eq!(ledger.absorb(3, &part(2, 0, false)), Ok(true));
        assert!(ledger.absorb(4, &part(2, 2, false)).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        /// Each entry has some parts and may be cut short. After any record an earlier one may
        /// come again, and the ledger may be saved and loaded.
        #[test]
        fn exactly_the_whole_entries_count_once_each(
            entries in prop::collection::vec((1..4_u32, any::<bool>()), 0..8),
            repeats in prop::collection::vec(any::<Option<prop::sample::Index>>(), 24),
        ) {
            let (mut ledger, mut sent, mut expected) = (opened(), Vec::new(), Vec::new());
            for ((parts, whole), sequence) in entries.into_iter().zip(1..) {
                for index in 0..parts {
                    let record = part(sequence, index, whole && index + 1 == parts);
                    prop_assert_eq!(Record::decode(record.encode()), Ok(record.clone()));
                    expected.extend(whole.then_some(ledger.next));
                    prop_assert_eq!(ledger.absorb(ledger.next, &record), Ok(true));
                    sent.push(record);
                    if let Some(repeat) = repeats[sent.len() - 1] {
                        prop_assert_eq!(ledger.absorb(ledger.next, repeat.get(&sent)), Ok(false));
                        ledger = Ledger::decode(&ledger.encode()).unwrap();
                    }
                }
            }
            ledger.absorb(ledger.next, &Record::Open(REGION)).unwrap();
            prop_assert_eq!(ledger.absorb(ledger.next, &part(99, 0, true)), Ok(false));
            prop_assert_eq!(Vec::from_iter(ledger.streams[&REGION].places.iter().map(|p| p.offset)), expected);
        }
    }
}
