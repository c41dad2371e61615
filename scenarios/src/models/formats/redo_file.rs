//! Reads redo logs, metas and their names, with a parser that shares no code with the core's.

use crashlab_core::change::{Double, Row, Value};

use super::number;
use crate::models::key_and_text;
use crate::prelude::*;

/// What the name of a redo log says.
pub struct LogName<'a> {
    pub holds_rows: bool,
    pub ts: Ts,
    uuid: &'a str,
    pub sealed: bool,
}

impl<'a> LogName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (stem, sealed) = name.strip_suffix(".tmp").map_or((name, true), |stem| (stem, false));
        let mut fields = stem.strip_suffix(".log")?.rsplit('_');
        let (uuid, ts) = (fields.next()?, Ts(fields.next()?.parse().ok()?));
        Some(Self { holds_rows: fields.next()? == "row", ts, uuid, sealed })
    }
}

pub fn is_redo_record(key: &str) -> bool {
    key.starts_with("record/v1/")
}

pub struct LoggedEvent {
    /// Where its frame ends.
    pub end: usize,
    pub commit_ts: Ts,
    /// `None` for a DDL, and for a row that does not begin with an integer and a text.
    pub row: Option<LoggedRow>,
}

pub struct LoggedRow {
    pub table: TableId,
    pub key: i64,
    /// `None` for a delete.
    pub text: Option<String>,
    /// The row that it replaces or deletes, and the row that it leaves.
    pub images: [Option<Row>; 2],
}

/// The events of a log's intact frames, and whether those reach its end.
pub fn logged_events(name: &LogName<'_>, file: &[u8]) -> (Vec<LoggedEvent>, bool) {
    let mut at = 0;
    let next = || {
        let len = number(file, at, 7)? as usize;
        let (payload, end) = (file.get(at + 8..at + 8 + len)?, at + 8 + len.next_multiple_of(8));
        let covered = [name.uuid.as_bytes(), &file[at..at + 8], payload.get(4..)?].concat();
        (number(payload, 0, 4)? == u64::from(crc32fast::hash(&covered)) && end <= file.len())
            .then_some(())?;
        let (commit_ts, row) = Fields(payload.get(5..)?).event()?;
        at = end;
        Some(LoggedEvent { end, commit_ts, row })
    };
    (std::iter::from_fn(next).collect(), at == file.len())
}

pub fn parse_meta(file: &[u8]) -> Option<Meta> {
    Some(Meta { checkpoint: Ts(number(file, 16, 8)?), resolved: Ts(number(file, 24, 8)?) })
}

/// The higher of each timestamp.
pub fn highest(one: Meta, other: Meta) -> Meta {
    Meta {
        checkpoint: one.checkpoint.max(other.checkpoint),
        resolved: one.resolved.max(other.resolved),
    }
}

/// What the metas among these objects say together.
pub fn stored_meta(objects: &Objects) -> Option<Meta> {
    let metas = objects.0.iter().filter(|(key, _)| key.as_str().ends_with(".meta"));
    metas.filter_map(|(_, file)| parse_meta(file)).reduce(highest)
}

/// The rest of an event.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, len: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(len).ok()?)
    }

    fn number(&mut self, width: usize) -> Option<u64> {
        number(self.bytes(width as u64)?, 0, width)
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let len = self.number(4)?;
        self.bytes(len)
    }

    fn value(&mut self) -> Option<Value> {
        Some(match self.number(1)? {
            0 => Value::Null,
            1 => Value::Int(self.number(8)?.cast_signed()),
            2 => Value::Unsigned(self.number(8)?),
            3 => Value::Double(Double(f64::from_bits(self.number(8)?))),
            4 => Value::Text(str::from_utf8(self.sized()?).ok()?.into()),
            5 => Value::Binary(Bytes::copy_from_slice(self.sized()?)),
            _ => return None,
        })
    }

    /// A row, if the event has one here.
    fn image(&mut self, is_there: bool) -> Option<Option<Row>> {
        if !is_there {
            return Some(None);
        }
        (0..self.number(4)?).map(|_| self.value()).collect::<Option<Row>>().map(Some)
    }

    /// Passes over a schema, and gives its version.
    fn schema(&mut self) -> Option<Ts> {
        let (_database, _table, version) = (self.sized()?, self.sized()?, self.number(8)?);
        let (_partitioned, columns) = (self.number(1)?, self.number(4)?);
        for _ in 0..columns {
            let (_name, _type, _dimensions_and_flags) =
                (self.sized()?, self.sized()?, self.bytes(6)?);
            self.value()?;
        }
        Some(Ts(version))
    }

    fn event(&mut self) -> Option<(Ts, Option<LoggedRow>)> {
        if self.number(1)? == 2 {
            let (_type_and_start, _query) = (self.bytes(9)?, self.sized()?);
            return Some((self.schema()?, None));
        }
        let (_start, commit_ts, table) = (self.number(8)?, self.number(8)?, self.number(8)?);
        let (_order, _version, images) = (self.number(4)?, self.schema()?, self.number(1)?);
        let images = [self.image(images & 1 != 0)?, self.image(images & 2 != 0)?];
        let row = key_and_text(images.iter().flatten().next_back()?).map(|(key, text)| LoggedRow {
            table: TableId(table),
            key,
            text: images[1].is_some().then(|| text.to_string()),
            images,
        });
        Some((Ts(commit_ts), row))
    }
}
