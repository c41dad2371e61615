//! Schema files: one for each DDL, and one for each table that began without one.

use bytes::Bytes;
use crashlab_env::ObjectKey;
use serde::{Deserialize, Serialize};
use serde_json::ser::{PrettyFormatter, Serializer};

use super::SinkError;
use super::canal::{from_latin1, plain_text};
use super::layout::schema_key;
use crate::Ts;
use crate::change::{Column, ColumnType, Ddl, DdlKind, TableName, TableSchema, Value};

/// TiCDC's consumer reads numbers as doubles and then computes the checksum, so a larger default
/// must be a string.
const EXACT_MAX: u64 = 1 << 53;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Document {
    table: String,
    schema: String,
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    table_version: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    query: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<u8>,
    table_columns: Option<Vec<ColumnEntry>>,
    table_columns_total: usize,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ColumnEntry {
    column_name: String,
    column_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    column_default: Option<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column_precision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column_scale: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column_nullable: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column_is_pk: Option<String>,
}

impl ColumnEntry {
    fn new(column: &Column) -> Self {
        let (precision, scale) = column.kind.dimensions();
        Self {
            column_name: column.name.clone(),
            column_type: column.kind.name().to_owned(),
            column_default: match &column.default {
                Value::Int(n) if n.unsigned_abs() <= EXACT_MAX => Some((*n).into()),
                Value::Unsigned(n) if *n <= EXACT_MAX => Some((*n).into()),
                other => plain_text(other).map(Into::into),
            },
            column_precision: precision.map(|precision| precision.to_string()),
            column_scale: scale.map(|scale| scale.to_string()),
            column_nullable: (!column.nullable).then(|| "false".to_owned()),
            column_is_pk: column.primary_key.then(|| "true".to_owned()),
        }
    }

    fn column(self) -> Result<Column, String> {
        let bad = || {
            format!("the column {:?} has a type or default that is not supported", self.column_name)
        };
        let precision = self.column_precision.as_deref().and_then(|text| text.parse().ok());
        let scale = self.column_scale.as_deref().and_then(|text| text.parse().ok());
        let kind = ColumnType::named(&self.column_type, precision.unwrap_or(0), scale.unwrap_or(0))
            .ok_or_else(bad)?;
        let default = match &self.column_default {
            None => Some(Value::Null),
            Some(serde_json::Value::String(text)) => kind.parse(text, from_latin1),
            Some(number) => kind.parse(&number.to_string(), from_latin1),
        };
        Ok(Column {
            default: default.ok_or_else(bad)?,
            nullable: self.column_nullable.as_deref() != Some("false"),
            primary_key: self.column_is_pk.as_deref() == Some("true"),
            name: self.column_name,
            kind,
        })
    }
}

impl Document {
    fn text(&self) -> String {
        let mut out = Vec::new();
        // Strings and numbers cannot fail to serialise into memory.
        _ = self.serialize(&mut Serializer::with_formatter(
            &mut out,
            PrettyFormatter::with_indent(b"    "),
        ));
        let escaped = |text: String, c: char| text.replace(c, &format!("\\u{:04x}", c as u32));
        ['<', '>', '&', '\u{2028}', '\u{2029}']
            .into_iter()
            .fold(String::from_utf8_lossy(&out).into(), escaped)
    }
}

/// The file's key and content. The checksum in the key covers the table's shape and not the
/// statement, so a table's worker and the owner agree on it.
pub(super) fn encode(
    schema: &TableSchema,
    kind: DdlKind,
    query: &str,
) -> Result<(ObjectKey, Bytes), SinkError> {
    let mut columns: Vec<ColumnEntry> = schema.columns.iter().map(ColumnEntry::new).collect();
    let document = Document {
        table: schema.name.table.clone(),
        schema: schema.name.schema.clone(),
        version: 1,
        table_version: Some(schema.version.0),
        query: Some(query.to_owned()),
        r#type: Some(kind as u8),
        table_columns: (!columns.is_empty()).then(|| columns.clone()),
        table_columns_total: columns.len(),
    };
    columns.sort_by(|a, b| a.column_name.cmp(&b.column_name));
    let shape = Document {
        version: 0,
        table_version: None,
        query: None,
        r#type: None,
        table_columns: Some(columns),
        ..document.clone()
    };
    let key = schema_key(&schema.name, schema.version, crc32fast::hash(shape.text().as_bytes()))?;
    Ok((key, document.text().into()))
}

pub(super) fn decode(bytes: &[u8]) -> Result<Ddl, String> {
    let document: Document = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    if document.version != 1 {
        return Err(format!("it has version {}, and this program reads 1", document.version));
    }
    let kind = document.r#type.and_then(DdlKind::numbered).ok_or("its Type is not supported")?;
    let version = Ts(document.table_version.ok_or("it has no TableVersion")?);
    let columns = document
        .table_columns
        .into_iter()
        .flatten()
        .map(ColumnEntry::column)
        .collect::<Result<_, _>>()?;
    let schema =
        TableSchema::new(TableName::new(document.schema, document.table), version, columns);
    Ok(Ddl {
        kind,
        query: document.query.unwrap_or_default(),
        start_ts: version,
        schema: schema.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::change::Double;

    #[test]
    fn the_checksums_are_those_of_ticdc() {
        let key = |table, columns| {
            encode(
                &TableSchema::new(TableName::new("depot", table), Ts(5), columns),
                DdlKind::None,
                "",
            )
            .unwrap()
            .0
        };
        assert_eq!(key("", vec![]).as_str(), "depot/meta/schema_5_0074995763.json");
        let bins =
            vec![Column::key("id", ColumnType::Int), Column::new("tag", ColumnType::Varchar(40))];
        assert_eq!(key("bins", bins).as_str(), "depot/bins/meta/schema_5_3944334581.json");
    }

    #[test]
    fn a_default_that_a_double_would_round_is_a_string() {
        let stored = |default| {
            ColumnEntry::new(&Column { default, ..Column::new("c", ColumnType::BigInt) })
                .column_default
        };
        assert_eq!(stored(Value::Int(-(1 << 53))), Some((-9_007_199_254_740_992_i64).into()));
        assert_eq!(stored(Value::Int(-(1 << 53) - 1)), Some("-9007199254740993".into()));
        assert_eq!(stored(Value::Unsigned((1 << 53) + 1)), Some("9007199254740993".into()));
    }

    #[test]
    fn every_type_and_default_reads_back() {
        let columns = [
            (ColumnType::IntUnsigned, Value::Unsigned(7)),
            (ColumnType::BigInt, Value::Int(i64::MIN)),
            (ColumnType::BigIntUnsigned, Value::Unsigned(u64::MAX)),
            (ColumnType::Double, Value::Double(Double(0.1))),
            (ColumnType::Decimal(9, 0), Value::Text("12".into())),
            (ColumnType::Varbinary(4), Value::Binary(vec![0, 255].into())),
            (ColumnType::Datetime(3), Value::Null),
            (ColumnType::Json, Value::Text("\"<&>\"".into())),
        ];
        let columns =
            columns.map(|(kind, default)| Column { default, ..Column::new(kind.name(), kind) });
        let schema = TableSchema::new(TableName::new("d", "t"), Ts(5), columns.into());
        let (_, bytes) = encode(&schema, DdlKind::CreateTable, "a < b").unwrap();
        assert!(bytes.starts_with(b"{\n    \"Table\": \"t\",\n    \"Schema\": \"d\",\n    \"Version\": 1,\n    \"TableVersion\": 5,\n    \"Query\": \"a \\u003c b\",\n    \"Type\": 3,"));
        assert!(bytes.ends_with(b"],\n    \"TableColumnsTotal\": 8\n}"));
        assert_eq!(*decode(&bytes).unwrap().schema, schema);
    }
}
