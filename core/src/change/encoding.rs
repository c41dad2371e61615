//! The binary form of rows and schemas. `docs/formats.md` has the layout.

use bytes::BufMut;

use super::{Column, ColumnType, Ddl, DdlKind, Double, RowChange, TableName, TableSchema, Value};
use crate::Ts;
use crate::codec::{Malformed, Reader, put_sized};

pub(crate) trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(reader: &mut Reader) -> Result<Self, Malformed>;
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.len() as u32);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.list(T::take)
    }
}

impl Wire for Value {
    fn put(&self, out: &mut Vec<u8>) {
        let (tag, word, bytes) = match self {
            Self::Null => (0, None, None),
            Self::Int(n) => (1, Some(n.cast_unsigned()), None),
            Self::Unsigned(n) => (2, Some(*n), None),
            Self::Double(Double(x)) => (3, Some(x.to_bits()), None),
            Self::Text(text) => (4, None, Some(text.as_bytes())),
            Self::Binary(bytes) => (5, None, Some(&bytes[..])),
        };
        out.put_u8(tag);
        word.inspect(|word| out.put_u64_le(*word));
        bytes.inspect(|bytes| put_sized(out, bytes));
    }

    fn take(reader: &mut Reader) -> Result<Self, Malformed> {
        Ok(match reader.u8()? {
            0 => Self::Null,
            1 => Self::Int(reader.u64()?.cast_signed()),
            2 => Self::Unsigned(reader.u64()?),
            3 => Self::Double(Double(f64::from_bits(reader.u64()?))),
            4 => Self::Text(reader.text()?.into()),
            // Copied, or one small value would keep its whole file in memory.
            5 => Self::Binary(reader.sized()?.to_vec().into()),
            _ => return Err(Malformed::Damaged("a value is of no known kind")),
        })
    }
}

impl Wire for RowChange {
    fn put(&self, out: &mut Vec<u8>) {
        let (old, new) = self.images();
        out.put_u8(u8::from(old.is_some()) | u8::from(new.is_some()) << 1);
        self.rows().for_each(|row| row.put(out));
    }

    fn take(reader: &mut Reader) -> Result<Self, Malformed> {
        Ok(match reader.u8()? {
            1 => Self::Delete(Wire::take(reader)?),
            2 => Self::Insert(Wire::take(reader)?),
            3 => Self::Update(Wire::take(reader)?, Wire::take(reader)?),
            _ => return Err(Malformed::Damaged("a change is of no known kind")),
        })
    }
}

impl Wire for Column {
    fn put(&self, out: &mut Vec<u8>) {
        let (precision, scale) = self.kind.dimensions();
        put_sized(out, self.name.as_bytes());
        put_sized(out, self.kind.name().as_bytes());
        out.put_u32_le(precision.unwrap_or(0));
        out.put_u8(scale.unwrap_or(0));
        out.put_u8(u8::from(self.nullable) | u8::from(self.primary_key) << 1);
        self.default.put(out);
    }

    fn take(reader: &mut Reader) -> Result<Self, Malformed> {
        let name = reader.text()?;
        let kind = ColumnType::named(&reader.text()?, reader.u32()?, reader.u8()?);
        let kind = kind.ok_or(Malformed::Damaged("a column is of no known type"))?;
        let flags = reader.u8()?;
        Ok(Self {
            name,
            kind,
            nullable: flags & 1 != 0,
            primary_key: flags & 2 != 0,
            default: Wire::take(reader)?,
        })
    }
}

impl Wire for TableSchema {
    fn put(&self, out: &mut Vec<u8>) {
        put_sized(out, self.name.schema.as_bytes());
        put_sized(out, self.name.table.as_bytes());
        out.put_u64_le(self.version.0);
        out.put_u8(self.partitioned.into());
        self.columns.put(out);
    }

    fn take(reader: &mut Reader) -> Result<Self, Malformed> {
        let name = TableName { schema: reader.text()?, table: reader.text()? };
        Ok(Self {
            name,
            version: Ts(reader.u64()?),
            partitioned: reader.u8()? != 0,
            columns: Wire::take(reader)?,
        })
    }
}

impl Wire for Ddl {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u8(self.kind as u8);
        out.put_u64_le(self.start_ts.0);
        put_sized(out, self.query.as_bytes());
        self.schema.put(out);
    }

    fn take(reader: &mut Reader) -> Result<Self, Malformed> {
        let kind = DdlKind::numbered(reader.u8()?)
            .ok_or(Malformed::Damaged("a DDL is of no known kind"))?;
        let (start_ts, query) = (Ts(reader.u64()?), reader.text()?);
        Ok(Self { kind, start_ts, query, schema: TableSchema::take(reader)?.into() })
    }
}
