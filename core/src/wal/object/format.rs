//! The log's objects. `docs/formats.md` has the layout.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};

use crate::codec::{Envelope, Malformed, put_sized};
use crate::wal::Entry;
use crate::{EntryId, RegionId, StoreId};

const BATCH: Envelope = Envelope { magic: *b"CLWO", version: 1 };
const OWNER: Envelope = Envelope { magic: *b"CLWW", version: 1 };

const POSITION_BITS: u32 = 20;
pub(super) const ENTRIES_MAX: usize = (1 << POSITION_BITS) - 1;
pub(super) const SEQUENCE_MAX: u64 = u64::MAX >> POSITION_BITS;

/// Positions count from 1.
pub(super) fn entry_id(sequence: u64, position: usize) -> EntryId {
    EntryId(sequence << POSITION_BITS | position as u64)
}

pub(super) fn sequence_of(id: EntryId) -> u64 {
    id.0 >> POSITION_BITS
}

/// Names an object, and the writer that made it. The later writer's is the greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Link {
    pub(super) epoch: u64,
    pub(super) sequence: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) store: StoreId,
    pub(super) link: Link,
    pub(super) previous: Link,
    /// No object below this sequence is needed any more.
    pub(super) boundary: u64,
    /// The newest sequence that was durable when this one was sealed.
    pub(super) durable: u64,
    /// Every region, with the id up to which it needs no entry.
    pub(super) marks: BTreeMap<RegionId, EntryId>,
}

impl Header {
    pub(super) fn encode(&self, entries: &[Entry]) -> Bytes {
        let Self { store, link, previous, boundary, durable, marks } = self;
        BATCH.seal(|out| {
            let links = [link.epoch, link.sequence, previous.epoch, previous.sequence];
            let words = [store.0].into_iter().chain(links).chain([*boundary, *durable]);
            words.for_each(|word| out.put_u64_le(word));
            out.put_u32_le(marks.len() as u32);
            marks
                .iter()
                .flat_map(|(region, mark)| [region.0, mark.0])
                .for_each(|word| out.put_u64_le(word));
            for Entry { region, payload, .. } in entries {
                out.put_u64_le(region.0);
                put_sized(out, payload);
            }
        })
    }

    pub(super) fn decode(object: &Bytes, sequence: u64) -> Result<(Self, Vec<Entry>), Malformed> {
        let (mut body, _) = BATCH.open(object)?;
        let header = Self {
            store: StoreId(body.u64()?),
            link: Link { epoch: body.u64()?, sequence: body.u64()? },
            previous: Link { epoch: body.u64()?, sequence: body.u64()? },
            boundary: body.u64()?,
            durable: body.u64()?,
            marks: body
                .list(|r| Ok((RegionId(r.u64()?), EntryId(r.u64()?))))?
                .into_iter()
                .collect(),
        };
        if header.link.sequence != sequence || header.previous.sequence >= sequence {
            return Err(Malformed::Damaged("it is another object of the log"));
        }
        let mut position = 0;
        let entries = body.rest(|body| {
            position += 1;
            let (region, id) = (RegionId(body.u64()?), entry_id(sequence, position));
            // Copied, or one small entry would keep its whole object in memory.
            Ok(Entry { region, id, payload: body.sized()?.to_vec().into() })
        })?;
        Ok((header, entries))
    }
}

/// Says who may write. The token makes each one's bytes its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Owner {
    pub(super) store: StoreId,
    pub(super) epoch: u64,
    pub(super) token: u64,
}

impl Owner {
    pub(super) fn encode(self) -> Bytes {
        OWNER.seal(|out| {
            [self.store.0, self.epoch, self.token].into_iter().for_each(|word| out.put_u64_le(word))
        })
    }

    pub(super) fn decode(object: &Bytes) -> Result<Self, Malformed> {
        let (mut body, _) = OWNER.open(object)?;
        Ok(Self { store: StoreId(body.u64()?), epoch: body.u64()?, token: body.u64()? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn an_object_round_trips_under_its_own_name(
            sequence in 1..SEQUENCE_MAX, marks: Vec<(u64, u64)>, payloads: Vec<(u64, Vec<u8>)>,
        ) {
            let marks = marks.into_iter().map(|(region, id)| (RegionId(region), EntryId(id))).collect();
            let header = Header { link: Link { epoch: 3, sequence }, marks, ..Header::default() };
            let entry = |((region, payload), at): ((u64, Vec<u8>), usize)| {
                Entry { region: RegionId(region), id: entry_id(sequence, at), payload: payload.into() }
            };
            let entries: Vec<Entry> = payloads.into_iter().zip(1..).map(entry).collect();
            let object = header.encode(&entries);
            prop_assert_eq!(Header::decode(&object, sequence), Ok((header, entries)));
            prop_assert!(Header::decode(&object, sequence + 1).is_err());
        }
    }
}
