//! A segment's bytes: a header, then frames. `docs/formats.md` has the layout.

use bytes::{BufMut, Bytes};
use crashlab_env::Bug;

use crate::codec::{Envelope, Malformed, Reader, put_sized};
use crate::wal::Entry;
use crate::{EntryId, RegionId, StoreId};

/// Planted in the frame decoder.
pub const NO_CHECKSUM: Bug =
    Bug::new("wal-no-checksum", "Recovery and reads accept a record without checking it");

const HEADER: Envelope = Envelope { magic: *b"CLWL", version: 1 };
pub(super) const FRAME_HEAD: usize = 24;

/// Identifies one use of a file. A recycled file's leftovers have another, so they never validate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SegmentId {
    pub(super) number: u64,
    /// Random, so that no payload can imitate a frame. It also starts each frame, which makes the
    /// search for frames behind damage cheap.
    pub(super) salt: u32,
}

/// A region's state when a segment began, so that older segments can be deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RegionState {
    pub(super) region: RegionId,
    pub(super) obsolete: EntryId,
    pub(super) last: EntryId,
    pub(super) registered: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) store: StoreId,
    pub(super) segment: SegmentId,
    /// The final length of the segment before, which shows if that one is ever cut.
    pub(super) previous_len: u64,
    pub(super) regions: Vec<RegionState>,
}

impl Header {
    pub(super) fn encode(&self) -> Bytes {
        HEADER.seal(|out| {
            out.put_u64_le(self.store.0);
            out.put_u64_le(self.segment.number);
            out.put_u32_le(self.segment.salt);
            out.put_u64_le(self.previous_len);
            for state in &self.regions {
                out.put_u64_le(state.region.0);
                out.put_u64_le(state.obsolete.0);
                out.put_u64_le(state.last.0);
                out.put_u8(state.registered.into());
            }
        })
    }

    /// The header and its length.
    pub(super) fn decode(file: &Bytes) -> Result<(Self, u64), Malformed> {
        let (mut body, len) = HEADER.open(file)?;
        let store = StoreId(body.u64()?);
        let segment = SegmentId { number: body.u64()?, salt: body.u32()? };
        let previous_len = body.u64()?;
        let regions = body.rest(|body| {
            let (region, obsolete, last) =
                (RegionId(body.u64()?), EntryId(body.u64()?), EntryId(body.u64()?));
            Ok(RegionState { region, obsolete, last, registered: body.u8()? != 0 })
        })?;
        Ok((Self { store, segment, previous_len, regions }, len as u64))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Record {
    Entry(Entry),
    /// The region begins here, after this id.
    Register(RegionId, EntryId),
    Unregister(RegionId),
    Forget(RegionId),
}

impl Record {
    fn encode(&self, out: &mut Vec<u8>) {
        let (tag, region) = match self {
            Self::Entry(entry) => (1, entry.region),
            Self::Register(region, _) => (2, *region),
            Self::Unregister(region) => (3, *region),
            Self::Forget(region) => (4, *region),
        };
        out.put_u8(tag);
        out.put_u64_le(region.0);
        match self {
            Self::Entry(entry) => {
                out.put_u64_le(entry.id.0);
                put_sized(out, &entry.payload);
            }
            Self::Register(_, floor) => out.put_u64_le(floor.0),
            Self::Unregister(_) | Self::Forget(_) => {}
        }
    }

    fn decode(body: &mut Reader) -> Result<Self, Malformed> {
        let (tag, region) = (body.u8()?, RegionId(body.u64()?));
        Ok(match tag {
            1 => Self::Entry(Entry { region, id: EntryId(body.u64()?), payload: body.sized()? }),
            2 => Self::Register(region, EntryId(body.u64()?)),
            3 => Self::Unregister(region),
            4 => Self::Forget(region),
            _ => return Err(Malformed::Damaged("a record is of no known kind")),
        })
    }

    /// An upper bound of the encoded size.
    pub(super) fn size(&self) -> usize {
        21 + if let Self::Entry(entry) = self { entry.payload.len() } else { 0 }
    }
}

/// Records that are durable together or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Frame {
    /// How much of the segment was known to be synced when this frame was written.
    pub(super) synced: u64,
    pub(super) len: u64,
    body: Bytes,
}

impl SegmentId {
    /// Covers the frame's place too, so that a misplaced block does not validate.
    fn head_checksum(self, offset: u64, head: &[u8]) -> u32 {
        let mut covered = [0; 16 + FRAME_HEAD - 4];
        covered[..8].copy_from_slice(&self.number.to_le_bytes());
        covered[8..16].copy_from_slice(&offset.to_le_bytes());
        covered[16..].copy_from_slice(&head[..FRAME_HEAD - 4]);
        crc32fast::hash(&covered)
    }

    /// Adds to `out` a frame that will lie at `offset`.
    pub(super) fn put_frame(self, out: &mut Vec<u8>, offset: u64, synced: u64, records: &[Record]) {
        let start = out.len();
        out.resize(start + FRAME_HEAD, 0);
        records.iter().for_each(|record| record.encode(out));
        let (head, body) = out[start..].split_at_mut(FRAME_HEAD);
        let mut fields = &mut *head;
        fields.put_u32_le(self.salt);
        fields.put_u32_le(body.len() as u32);
        fields.put_u64_le(synced);
        fields.put_u32_le(crc32fast::hash(body));
        let checksum = self.head_checksum(offset, head);
        head[FRAME_HEAD - 4..].copy_from_slice(&checksum.to_le_bytes());
    }

    /// The frame at the start of `bytes`, which lie at `offset`, if there is an intact one.
    pub(super) fn frame(self, bytes: Bytes, offset: u64, trusting: bool) -> Option<Frame> {
        let mut reader = Reader(bytes.clone());
        let (salt, len) = (reader.u32().ok()?, reader.u32().ok()?);
        let (synced, body_checksum) = (reader.u64().ok()?, reader.u32().ok()?);
        if reader.u32().ok()? != self.head_checksum(offset, &bytes) || salt != self.salt {
            return None;
        }
        let body = reader.take(len.into()).ok()?;
        let len = (FRAME_HEAD + body.len()) as u64;
        (trusting || crc32fast::hash(&body) == body_checksum).then_some(Frame { synced, len, body })
    }

    /// Every intact frame that starts after `damage`, in the whole segment `file`.
    pub(super) fn frames_behind(self, file: &Bytes, damage: u64) -> impl Iterator<Item = Frame> {
        let (salt, from) = (self.salt.to_le_bytes(), file.len().min(damage as usize + 1));
        let starts = memchr::memchr_iter(salt[0], &file[from..]).map(move |at| from + at);
        let starts = starts.filter(move |at| file[*at..].starts_with(&salt));
        starts.filter_map(move |at| self.frame(file.slice(at..), at as u64, false))
    }
}

impl Frame {
    pub(super) fn records(&self) -> Result<Vec<Record>, Malformed> {
        Reader(self.body.clone()).rest(Record::decode)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SEGMENT: SegmentId = SegmentId { number: 7, salt: 0xfeed_beef };

    fn records() -> impl Strategy<Value = Vec<Record>> {
        let region = || any::<u64>().prop_map(RegionId);
        let entry = (region(), any::<u64>(), any::<Vec<u8>>()).prop_map(|(region, id, payload)| {
            Record::Entry(Entry { region, id: EntryId(id), payload: payload.into() })
        });
        let controls =
            [|region| Record::Register(region, EntryId(5)), Record::Unregister, Record::Forget];
        let control = (0..3_usize, region()).prop_map(move |(kind, region)| controls[kind](region));
        prop::collection::vec(prop_oneof![entry, control], 0..4)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_frame_is_valid_only_whole_and_in_its_place(
            records in records(), synced: u64, at: prop::sample::Index, bit in 0..8_u8,
        ) {
            let mut out = Vec::new();
            SEGMENT.put_frame(&mut out, 100, synced, &records);
            let bytes = Bytes::from(out.clone());
            let frame = SEGMENT.frame(bytes.clone(), 100, false).unwrap();
            prop_assert_eq!((frame.records(), frame.synced), (Ok(records), synced));
            prop_assert_eq!(frame.len, out.len() as u64);

            let at = at.index(out.len());
            out[at] ^= 1 << bit;
            prop_assert_eq!(SEGMENT.frame(out.into(), 100, false), None);
            prop_assert_eq!(SEGMENT.frame(bytes.slice(..at), 100, false), None);
            prop_assert_eq!(SEGMENT.frame(bytes.clone(), 612, false), None);
            prop_assert_eq!(SegmentId { number: 8, ..SEGMENT }.frame(bytes, 100, false), None);
        }

        #[test]
        fn frames_behind_junk_are_found(mut file: Vec<u8>, records in records()) {
            file.push(0);
            let offset = file.len() as u64;
            SEGMENT.put_frame(&mut file, offset, 9, &records);
            let found: Vec<u64> = SEGMENT.frames_behind(&file.into(), 0).map(|f| f.synced).collect();
            prop_assert_eq!(found, [9]);
        }
    }
}
