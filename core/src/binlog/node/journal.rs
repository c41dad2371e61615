//! What makes a region's log a binlog. Each transaction begins with a put to the empty key, which no
//! row has. Its value holds the commit ts, and the row that each later mutation replaced.

use bytes::Bytes;

use crate::Ts;
use crate::binlog::placement::stored_key;
use crate::binlog::{Record, RecordKind};
use crate::change::{Row, Wire};
use crate::codec::{Malformed, Reader};
use crate::region::Mutation;

const VERSION: u8 = 1;

/// One key's row before and after. An empty row stands for none.
pub(super) struct Change {
    pub(super) key: Row,
    pub(super) old: Row,
    pub(super) new: Row,
}

fn encoded(value: &impl Wire, mut out: Vec<u8>) -> Vec<u8> {
    value.put(&mut out);
    out
}

pub(super) fn decode_row(value: Bytes) -> Result<Row, Malformed> {
    Row::take(&mut Reader(value))
}

pub(super) fn mutations(ts: Ts, changes: Vec<Change>) -> Vec<Mutation> {
    let (mut head, mut rows) = (encoded(&ts, vec![VERSION]), Vec::new());
    for Change { key, old, new } in changes {
        old.put(&mut head);
        let value = (!new.is_empty()).then(|| encoded(&new, Vec::new()).into());
        rows.push(Mutation { key: stored_key(&key).into(), value });
    }
    [Mutation::put("", head)].into_iter().chain(rows).collect()
}

/// The commit ts, and the replaced rows.
pub(super) fn head(mutations: &[Mutation]) -> Result<(Ts, Reader), Malformed> {
    let head = mutations.first().filter(|head| head.key.is_empty()).and_then(|m| m.value.clone());
    decode_head(head.ok_or(Malformed::Damaged("it has no commit ts"))?)
}

/// The same, from the value of the empty key.
pub(super) fn decode_head(value: Bytes) -> Result<(Ts, Reader), Malformed> {
    let mut reader = Reader(value);
    match reader.u8()? {
        VERSION => Ok((Ts::take(&mut reader)?, reader)),
        other => Err(Malformed::Version(other.into())),
    }
}

pub(super) fn records(mutations: Vec<Mutation>) -> Result<Vec<Record>, Malformed> {
    let ((csn, mut replaced), mut records) = (head(&mutations)?, Vec::new());
    for mutation in mutations.into_iter().skip(1) {
        let (old, new) = (Row::take(&mut replaced)?, mutation.value.map(decode_row).transpose()?);
        let images = match new {
            None => vec![(RecordKind::Delete, old)],
            Some(new) if old.is_empty() => vec![(RecordKind::Insert, new)],
            Some(new) => vec![(RecordKind::Before, old), (RecordKind::Update, new)],
        };
        for (kind, values) in images {
            records.push(Record { csn, order: records.len() as u32, kind, values });
        }
    }
    Ok(records)
}
