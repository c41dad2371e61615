//! canal-json: one compact object for each row.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};

use serde::Deserialize;

use super::SinkOptions;
use super::format::Record;
use crate::Ts;
use crate::change::{Column, ColumnType, Double, Row, RowChange, TableSchema, TableTxn, Value};

/// A value as text, with each binary byte as the code point of equal value. `None` for NULL.
pub(super) fn plain_text(value: &Value) -> Option<String> {
    Some(match value {
        Value::Null => return None,
        Value::Int(n) => n.to_string(),
        Value::Unsigned(n) => n.to_string(),
        Value::Double(Double(x)) => x.to_string(),
        Value::Text(text) => text.to_string(),
        Value::Binary(bytes) => bytes.iter().map(|byte| char::from(*byte)).collect(),
    })
}

pub(super) fn from_latin1(text: &str) -> Option<Vec<u8>> {
    text.chars().map(|c| u8::try_from(c).ok()).collect()
}

/// A JSON string with Go's escapes, which serde_json cannot be told to use.
fn quoted(text: &str) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_char('"')?;
        let mut rest = text;
        while let Some((at, c)) = rest.char_indices().find(|(_, c)| {
            matches!(c, ..' ' | '"' | '\\' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}')
        }) {
            f.write_str(&rest[..at])?;
            match c {
                '"' | '\\' | '\t' | '\r' | '\n' => write!(f, "{}", c.escape_default()),
                _ => write!(f, "\\u{:04x}", c as u32),
            }?;
            rest = &rest[at + c.len_utf8()..];
        }
        write!(f, "{rest}\"")
    })
}

/// The JDBC type. An unsigned value beyond the signed range takes the next wider one.
fn sql_type(kind: ColumnType, value: &Value) -> i32 {
    let above = |limit: u64| matches!(value, Value::Unsigned(n) if *n > limit);
    match kind {
        ColumnType::IntUnsigned if above(i32::MAX as u64) => -5,
        ColumnType::BigIntUnsigned if above(i64::MAX as u64) => 3,
        ColumnType::Int | ColumnType::IntUnsigned => 4,
        ColumnType::BigInt | ColumnType::BigIntUnsigned => -5,
        ColumnType::Double => 8,
        ColumnType::Decimal(..) => 3,
        ColumnType::Varchar(_) | ColumnType::Json => 12,
        ColumnType::Varbinary(_) => 2004,
        ColumnType::Datetime(_) => 93,
    }
}

/// An object with a member for each column for which `value` gives one.
fn members<D: Display>(columns: &[Column], value: impl Fn(usize) -> Option<D>) -> impl Display {
    fmt::from_fn(move |f| {
        f.write_char('{')?;
        let present =
            columns.iter().enumerate().filter_map(|(index, column)| Some((column, value(index)?)));
        for (position, (column, value)) in present.enumerate() {
            write!(f, "{}{}:{value}", if position == 0 { "" } else { "," }, quoted(&column.name))?;
        }
        f.write_char('}')
    })
}

fn cell(value: &Value) -> impl Display {
    fmt::from_fn(move |f| match plain_text(value) {
        Some(text) => quoted(&text).fmt(f),
        None => f.write_str("null"),
    })
}

/// `now_millis` is the Unix time of encoding. The rows must fit the schema.
pub(super) fn encode(txn: &TableTxn, options: &SinkOptions, now_millis: u64, out: &mut String) {
    let TableSchema { name, columns, .. } = &*txn.schema;
    let keys = columns
        .iter()
        .filter(|column| column.primary_key)
        .map(|column| quoted(&column.name).to_string());
    let keys = keys.collect::<Vec<_>>().join(",");
    let mysql_types =
        members(columns, |i| Some(format!("\"{}\"", columns[i].kind.name().to_lowercase())))
            .to_string();
    for change in &txn.rows {
        let (kind, old, data) = match change {
            RowChange::Insert(new) => ("INSERT", None, new),
            RowChange::Update(old, new) => ("UPDATE", Some(old), new),
            RowChange::Delete(old) => ("DELETE", None, old),
        };
        _ = write!(
            out,
            r#"{{"id":0,"database":{},"table":{},"pkNames":[{keys}],"isDdl":false,"type":"{kind}","es":{},"ts":{now_millis},"sql":"","sqlType":{},"mysqlType":{mysql_types},"old":"#,
            quoted(&name.schema),
            quoted(&name.table),
            txn.commit_ts.millis(),
            members(columns, |i| Some(sql_type(columns[i].kind, &data[i]))),
        );
        let wanted = |old: &Value, new: &Value| !options.canal.only_updated_columns || old != new;
        _ = match old {
            Some(old) => write!(
                out,
                "[{}]",
                members(columns, |i| wanted(&old[i], &data[i]).then(|| cell(&old[i])))
            ),
            None => write!(out, "null"),
        };
        _ = write!(out, r#","data":[{}]"#, members(columns, |i| Some(cell(&data[i]))));
        if options.canal.tidb_extension {
            _ = write!(out, r#","_tidb":{{"commitTs":{}}}"#, txn.commit_ts);
        }
        _ = write!(out, "}}{}", options.terminator);
    }
}

type Cells = BTreeMap<String, Option<String>>;

#[derive(Deserialize)]
struct Message {
    r#type: String,
    old: Option<[Cells; 1]>,
    data: [Cells; 1],
    #[serde(rename = "_tidb")]
    extension: Extension,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Extension {
    commit_ts: u64,
}

/// The file must have been written with the extension.
pub(super) fn decode(input: &str, schema: &TableSchema) -> Result<Vec<Record>, String> {
    let record = |line: &str| {
        let Message { r#type, old, data: [data], extension } =
            serde_json::from_str(line).map_err(|e| e.to_string())?;
        let row = |changed: Option<&Cells>| {
            let value = |column: &Column| match changed
                .and_then(|cells| cells.get(&column.name))
                .or(data.get(&column.name))?
            {
                Some(text) => column.kind.parse(text, from_latin1),
                None => Some(Value::Null),
            };
            schema
                .columns
                .iter()
                .map(value)
                .collect::<Option<Row>>()
                .ok_or("a value is missing or not of its column's type")
        };
        let change = match (r#type.as_str(), &old) {
            ("INSERT", _) => RowChange::Insert(row(None)?),
            ("DELETE", _) => RowChange::Delete(row(None)?),
            ("UPDATE", Some([old])) => RowChange::Update(row(Some(old))?, row(None)?),
            _ => return Err("it is not an insert, an update or a delete".to_owned()),
        };
        Ok((Ts(extension.commit_ts), change))
    };
    (1..)
        .zip(input.lines())
        .map(|(number, line)| record(line).map_err(|why| format!("record {number}: {why}")))
        .collect()
}
