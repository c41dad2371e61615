//! A redo file is a bare run of frames: a length word, a payload, and zeros up to a multiple of 8.

use std::path::Path;

use bytes::{BufMut, Bytes};

use super::event::RecentSchemas;
use super::{Event, FileName};
use crate::FileError;
use crate::codec::{Malformed, Reader};

const VERSION: u8 = 1;
/// A payload starts with its checksum and its version.
const PAYLOAD_HEAD: usize = 5;

fn padding(len: usize) -> usize {
    len.next_multiple_of(8) - len
}

/// The low 56 bits hold the length. The top byte is 0, or 0x80 plus the padding.
fn length_word(len: usize) -> u64 {
    match padding(len) as u64 {
        0 => len as u64,
        padding => len as u64 | (0x80 | padding) << 56,
    }
}

/// It covers the length word, and the file's uuid, so that no other file's frame validates.
fn checksum(uuid: &str, word: u64, rest: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    [uuid.as_bytes(), &word.to_le_bytes(), rest].into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}

/// A frame that still lacks its checksum, since its size decides which file it goes to.
pub(super) struct Unsalted(Vec<u8>);

impl Unsalted {
    pub(super) fn new(event: &Event) -> Self {
        let mut frame = vec![0; 8 + PAYLOAD_HEAD];
        frame[12] = VERSION;
        event.put(&mut frame);
        let len = frame.len() - 8;
        frame[..8].copy_from_slice(&length_word(len).to_le_bytes());
        frame.put_bytes(0, padding(len));
        Self(frame)
    }

    pub(super) fn size(&self) -> u64 {
        self.0.len() as u64
    }

    pub(super) fn salt(self, uuid: &str) -> Vec<u8> {
        let mut frame = self.0;
        let word = frame.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        let checksum = checksum(uuid, word, &frame[12..8 + (word << 8 >> 8) as usize]);
        frame[8..12].copy_from_slice(&checksum.to_le_bytes());
        frame
    }
}

/// The intact frames of a file, each as its version and body.
pub(super) struct Frames<'a> {
    rest: Reader,
    uuid: &'a str,
    /// The end of the last one given.
    pub(super) offset: u64,
}

impl<'a> Frames<'a> {
    pub(super) fn new(file: &Bytes, uuid: &'a str) -> Self {
        Self { rest: Reader(file.clone()), uuid, offset: 0 }
    }

    /// Fails if frames stopped before the file did.
    pub(super) fn check_whole(&self, path: &Path) -> Result<(), FileError> {
        match self.rest.is_empty() {
            true => Ok(()),
            false => Err(Malformed::Damaged("a frame is incomplete or fails its checksum")
                .at(path, self.offset)),
        }
    }
}

impl Iterator for Frames<'_> {
    type Item = Reader;

    fn next(&mut self) -> Option<Reader> {
        let mut rest = Reader(self.rest.0.clone());
        let word = rest.u64().ok()?;
        let (len, padding) = (word << 8 >> 8, if word >> 63 == 1 { word >> 56 & 7 } else { 0 });
        let mut payload = Reader(rest.take(len).ok()?);
        rest.take(padding).ok()?;
        if payload.u32().ok()? != checksum(self.uuid, word, &payload.0) {
            return None;
        }
        (self.rest, self.offset) = (rest, self.offset + 8 + len + padding);
        Some(payload)
    }
}

/// Calls `each` with every event of a file and its encoded size.
pub(super) fn for_each_event(
    name: &FileName,
    file: &Bytes,
    mut each: impl FnMut(Event, usize),
) -> Result<(), FileError> {
    let path = || name.to_string();
    let (mut frames, mut schemas) = (Frames::new(file, &name.uuid), RecentSchemas::default());
    loop {
        let offset = frames.offset;
        let Some(mut payload) = frames.next() else { break };
        let size = payload.0.len();
        let event = payload.u8().and_then(|version| match version {
            VERSION => Event::take(&mut payload, &mut schemas),
            other => Err(Malformed::Version(other.into())),
        });
        each(event.map_err(|bad| bad.at(path().as_ref(), offset))?, size);
    }
    if name.sealed { frames.check_whole(path().as_ref()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::change::{Column, ColumnType, RowChange, TableName, TableSchema, Value};
    use crate::redo::RedoRow;
    use crate::{TableId, Ts};

    fn name(sealed: bool) -> FileName {
        FileName { sealed, ..FileName::parse("c_f_row_1_u.log").unwrap().unwrap() }
    }

    fn event(value: Option<Vec<u8>>) -> Event {
        let columns = vec![Column::new("b", ColumnType::Varbinary(9))];
        let schema = TableSchema::new(TableName::new("d", "t"), Ts(1), columns).into();
        let change =
            RowChange::Insert(vec![value.map_or(Value::Null, |bytes| Value::Binary(bytes.into()))]);
        Event::Row(RedoRow {
            start_ts: Ts(2),
            commit_ts: Ts(3),
            order: 4,
            table: TableId(5),
            schema,
            change,
        })
    }

    #[test]
    fn length_words() {
        for (len, word, size) in [
            (3, [0x03, 0, 0, 0, 0, 0, 0, 0x85], 16),
            (16, [0x10, 0, 0, 0, 0, 0, 0, 0], 24),
            (21, [0x15, 0, 0, 0, 0, 0, 0, 0x83], 32),
            (1004, [0xec, 0x03, 0, 0, 0, 0, 0, 0x84], 1016),
        ] {
            assert_eq!((length_word(len).to_le_bytes(), 8 + len + padding(len)), (word, size));
        }
    }

    fn decode_file(name: &FileName, file: &Bytes) -> Result<Vec<Event>, FileError> {
        let mut events = Vec::new();
        for_each_event(name, file, |event, _| events.push(event)).map(|()| events)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_cut_file_gives_a_prefix_if_open_and_an_error_if_sealed(
            values in prop::collection::vec(any::<Option<Vec<u8>>>(), 1..4), cut: prop::sample::Index,
        ) {
            let events: Vec<Event> = values.into_iter().map(event).collect();
            let frames: Vec<Vec<u8>> = events.iter().map(|event| Unsalted::new(event).salt("u")).collect();
            let file = Bytes::from(frames.concat());
            prop_assert_eq!(&decode_file(&name(true), &file).unwrap(), &events);
            prop_assert_eq!(Frames::new(&file, "other").count(), 0);

            let cut = cut.index(file.len());
            let whole = (0..events.len()).rfind(|n| frames[..*n].concat().len() <= cut).unwrap();
            prop_assert_eq!(&decode_file(&name(false), &file.slice(..cut)).unwrap(), &events[..whole]);
            let at_boundary = frames[..whole].concat().len() == cut;
            prop_assert_eq!(decode_file(&name(true), &file.slice(..cut)).is_ok(), at_boundary);
        }

        /// A claimed length of petabytes would abort the test if it were allocated.
        #[test]
        fn no_length_is_trusted(word: u64, junk: Vec<u8>, at: prop::sample::Index) {
            let file = [&word.to_le_bytes()[..], &junk].concat().into();
            prop_assert_eq!(decode_file(&name(false), &file).unwrap(), []);

            // Under a valid checksum, so that the event's own decoder meets it.
            let mut frame = Unsalted::new(&event(Some(junk)));
            let at = 13 + at.index(frame.0.len() - 17);
            frame.0[at..at + 4].fill(0xff);
            let decoded = decode_file(&name(true), &frame.salt("u").into());
            let sound = matches!(decoded.as_deref(), Ok([_]) | Err(FileError::Damaged { offset: 0, .. }));
            prop_assert!(sound);
        }
    }
}
