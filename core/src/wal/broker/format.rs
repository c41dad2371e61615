//! The topic's records. `docs/formats.md` has the layout.

use bytes::{BufMut, Bytes};

use crate::codec::{Malformed, Reader};
use crate::{EntryId, RegionId, StoreId};

const VERSION: u8 = 1;
/// More than a part takes beside its payload.
pub(super) const PART_OVERHEAD: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Record {
    /// The one at offset 0 names the store, and keeps ids above 0. Any other is a loser of that race.
    Filler(StoreId),
    /// Starts the region's next epoch, which is this record's offset.
    Open(RegionId),
    Part(RegionId, Part),
    /// The region needs no entry up to this id.
    Mark(RegionId, EntryId),
    /// The region of this epoch has been dropped.
    Forget(RegionId, u64),
}

/// A piece of an entry, or all of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) epoch: u64,
    /// Counts the epoch's entries, from 1.
    pub(super) sequence: u64,
    /// Counts the entry's parts, from 0.
    pub(super) index: u32,
    pub(super) last: bool,
    pub(super) payload: Bytes,
}

impl Record {
    pub(super) fn encode(&self) -> Bytes {
        let (kind, subject, word) = match self {
            Self::Filler(store) => (0, store.0, 0),
            Self::Open(region) => (1, region.0, 0),
            Self::Part(region, part) => (2, region.0, part.epoch),
            Self::Mark(region, id) => (3, region.0, id.0),
            Self::Forget(region, epoch) => (4, region.0, *epoch),
        };
        let mut out = vec![VERSION, kind];
        out.put_u64_le(subject);
        out.put_u64_le(word);
        if let Self::Part(_, Part { sequence, index, last, payload, .. }) = self {
            out.put_u64_le(*sequence);
            out.put_u32_le(*index);
            out.put_u8((*last).into());
            out.put_slice(payload);
        }
        out.put_u32_le(crc32fast::hash(&out));
        out.into()
    }

    pub(super) fn decode(mut record: Bytes) -> Result<Self, Malformed> {
        let checksum = Reader(record.split_off(record.len().saturating_sub(4))).u32()?;
        if checksum != crc32fast::hash(&record) {
            return Err(Malformed::Damaged("its checksum does not match"));
        }
        let mut reader = Reader(record);
        let (kind, subject, word) = match reader.u8()? {
            VERSION => (reader.u8()?, reader.u64()?, reader.u64()?),
            other => return Err(Malformed::Version(other.into())),
        };
        let region = RegionId(subject);
        Ok(match kind {
            0 => Self::Filler(StoreId(subject)),
            1 => Self::Open(region),
            2 => {
                let (sequence, index, last) = (reader.u64()?, reader.u32()?, reader.u8()? != 0);
                Self::Part(region, Part { epoch: word, sequence, index, last, payload: reader.0 })
            }
            3 => Self::Mark(region, EntryId(word)),
            4 => Self::Forget(region, word),
            _ => return Err(Malformed::Damaged("it is of no known kind")),
        })
    }
}
