//! Columns and their values.

use std::cmp::Ordering;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// One column's value in one row.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Value {
    /// SQL's NULL, which is not empty text.
    Null,
    /// Of a signed integer column.
    Int(i64),
    /// Of an unsigned integer column.
    Unsigned(u64),
    /// Of a `DOUBLE` column. It must be finite.
    Double(Double),
    /// Of a `VARCHAR`, `DECIMAL`, `DATETIME` or `JSON` column, as SQL spells it.
    Text(Arc<str>),
    /// Of a `VARBINARY` column.
    Binary(Bytes),
}

/// An `f64` that is equal only to the same bits, so that rows can be ordered.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Double(pub f64);

impl Ord for Double {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Double {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Double {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Double {}

impl Value {
    /// The bytes that it holds outside itself.
    pub(crate) fn heap_size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Binary(bytes) => bytes.len(),
            _ => 0,
        }
    }
}

/// A column's SQL type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ColumnType {
    /// `INT`.
    Int,
    /// `INT UNSIGNED`.
    IntUnsigned,
    /// `BIGINT`.
    BigInt,
    /// `BIGINT UNSIGNED`.
    BigIntUnsigned,
    /// `DOUBLE`.
    Double,
    /// `DECIMAL(precision, scale)`.
    Decimal(u8, u8),
    /// `VARCHAR(length)`.
    Varchar(u32),
    /// `VARBINARY(length)`.
    Varbinary(u32),
    /// `DATETIME(fractional digits)`.
    Datetime(u8),
    /// `JSON`.
    Json,
}

impl ColumnType {
    /// Its name in upper case, without a length.
    pub fn name(self) -> &'static str {
        match self {
            Self::Int => "INT",
            Self::IntUnsigned => "INT UNSIGNED",
            Self::BigInt => "BIGINT",
            Self::BigIntUnsigned => "BIGINT UNSIGNED",
            Self::Double => "DOUBLE",
            Self::Decimal(..) => "DECIMAL",
            Self::Varchar(_) => "VARCHAR",
            Self::Varbinary(_) => "VARBINARY",
            Self::Datetime(_) => "DATETIME",
            Self::Json => "JSON",
        }
    }

    /// Its precision or length, and its scale, where it has them.
    pub(crate) fn dimensions(self) -> (Option<u32>, Option<u8>) {
        match self {
            Self::Int => (Some(11), None),
            Self::IntUnsigned => (Some(10), None),
            Self::BigInt | Self::BigIntUnsigned => (Some(20), None),
            Self::Double => (Some(22), None),
            Self::Decimal(precision, scale) => (Some(precision.into()), Some(scale)),
            Self::Varchar(length) | Self::Varbinary(length) => (Some(length), None),
            Self::Datetime(digits) => (None, Some(digits).filter(|digits| *digits > 0)),
            Self::Json => (None, None),
        }
    }

    /// The inverse of [`name`](Self::name) and [`dimensions`](Self::dimensions).
    pub(crate) fn named(name: &str, precision: u32, scale: u8) -> Option<Self> {
        let digits = u8::try_from(precision).unwrap_or(u8::MAX);
        let integers = [Self::Int, Self::IntUnsigned, Self::BigInt, Self::BigIntUnsigned];
        let sized =
            [Self::Decimal(digits, scale), Self::Varchar(precision), Self::Varbinary(precision)];
        let mut all = integers.into_iter().chain(sized).chain([
            Self::Double,
            Self::Datetime(scale),
            Self::Json,
        ]);
        all.find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    /// Whether `value` is NULL or of this type.
    pub fn admits(self, value: &Value) -> bool {
        match (self, value) {
            (_, Value::Null)
            | (Self::BigInt, Value::Int(_))
            | (Self::BigIntUnsigned, Value::Unsigned(_)) => true,
            (Self::Int, Value::Int(n)) => i32::try_from(*n).is_ok(),
            (Self::IntUnsigned, Value::Unsigned(n)) => u32::try_from(*n).is_ok(),
            (Self::Double, Value::Double(Double(x))) => x.is_finite(),
            (Self::Varbinary(_), Value::Binary(_)) => true,
            (
                Self::Decimal(..) | Self::Varchar(_) | Self::Datetime(_) | Self::Json,
                Value::Text(_),
            ) => true,
            _ => false,
        }
    }

    /// The value that `text` spells. `binary` decodes a binary one.
    pub(crate) fn parse(
        self,
        text: &str,
        binary: impl FnOnce(&str) -> Option<Vec<u8>>,
    ) -> Option<Value> {
        Some(match self {
            Self::Int | Self::BigInt => Value::Int(text.parse().ok()?),
            Self::IntUnsigned | Self::BigIntUnsigned => Value::Unsigned(text.parse().ok()?),
            Self::Double => Value::Double(Double(text.parse().ok()?)),
            Self::Varbinary(_) => Value::Binary(binary(text)?.into()),
            _ => Value::Text(text.into()),
        })
    }
}

/// A column of a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Column {
    /// Its name.
    pub name: String,
    /// Its type.
    pub kind: ColumnType,
    /// Whether it takes NULL.
    pub nullable: bool,
    /// Whether it is part of the primary key.
    pub primary_key: bool,
    /// What existing rows get when the column is added.
    pub default: Value,
}

impl Column {
    /// A nullable column with no default.
    pub fn new(name: impl Into<String>, kind: ColumnType) -> Self {
        Self { name: name.into(), kind, nullable: true, primary_key: false, default: Value::Null }
    }

    /// A column of the primary key.
    pub fn key(name: impl Into<String>, kind: ColumnType) -> Self {
        Self { nullable: false, primary_key: true, ..Self::new(name, kind) }
    }
}
