//! What a redo frame holds.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::change::{Ddl, RowChange, TableSchema, Wire};
use crate::codec::{Malformed, Reader};
use crate::{TableId, Ts};

/// One row of a transaction. It describes itself, so it can be applied without the source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RedoRow {
    /// When its transaction began.
    pub start_ts: Ts,
    /// When it committed.
    pub commit_ts: Ts,
    /// Its place among the transaction's changes to this table.
    pub order: u32,
    /// The physical table.
    pub table: TableId,
    /// The table's name and columns.
    pub schema: Arc<TableSchema>,
    /// The change.
    pub change: RowChange,
}

/// One record of a redo log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// In a row log.
    Row(RedoRow),
    /// In a DDL log.
    Ddl(Ddl),
}

/// Orders events, and is equal for the duplicates that a restart or a move writes.
pub(super) type Identity = (Ts, TableId, u32);

impl Event {
    /// When it committed.
    pub fn commit_ts(&self) -> Ts {
        self.identity().0
    }

    pub(super) fn identity(&self) -> Identity {
        match self {
            Self::Row(row) => (row.commit_ts, row.table, row.order),
            Self::Ddl(ddl) => (ddl.commit_ts(), TableId(0), 0),
        }
    }
}

/// The schemas last decoded, with their bytes. Every row repeats its own, and most are the same.
#[derive(Default)]
pub(super) struct RecentSchemas(VecDeque<(Bytes, Arc<TableSchema>)>);

impl RecentSchemas {
    const KEPT: usize = 8;

    fn take(&mut self, reader: &mut Reader) -> Result<Arc<TableSchema>, Malformed> {
        if let Some((bytes, schema)) = self.0.iter().find(|(bytes, _)| reader.0.starts_with(bytes))
        {
            reader.0.advance(bytes.len());
            return Ok(schema.clone());
        }
        let before = reader.0.clone();
        let schema = Arc::new(TableSchema::take(reader)?);
        self.0.truncate(Self::KEPT - 1);
        self.0.push_front((before.slice(..before.len() - reader.0.len()), schema.clone()));
        Ok(schema)
    }
}

impl Event {
    pub(super) fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Row(row) => {
                out.put_u8(1);
                [row.start_ts.0, row.commit_ts.0, row.table.0]
                    .into_iter()
                    .for_each(|word| out.put_u64_le(word));
                out.put_u32_le(row.order);
                row.schema.put(out);
                row.change.put(out);
            }
            Self::Ddl(ddl) => {
                out.put_u8(2);
                ddl.put(out);
            }
        }
    }

    pub(super) fn take(
        reader: &mut Reader,
        schemas: &mut RecentSchemas,
    ) -> Result<Self, Malformed> {
        match reader.u8()? {
            1 => Ok(Self::Row(RedoRow {
                start_ts: Ts(reader.u64()?),
                commit_ts: Ts(reader.u64()?),
                table: TableId(reader.u64()?),
                order: reader.u32()?,
                schema: schemas.take(reader)?,
                change: Wire::take(reader)?,
            })),
            2 => Ok(Self::Ddl(Wire::take(reader)?)),
            _ => Err(Malformed::Damaged("an event is of no known kind")),
        }
    }
}
