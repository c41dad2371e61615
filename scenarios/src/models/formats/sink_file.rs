//! Reads a sink's files with the `csv` and `serde_json` crates. A table must begin with the columns
//! `id` and `v`.

use std::cell::RefCell;
use std::io::{Cursor, SeekFrom};

use base64::prelude::{BASE64_STANDARD, Engine};
use crashlab_core::change::{self, Double};
use crashlab_core::sink::{BinaryEncoding, Protocol};
use csv::StringRecord;
use serde_json::{Value, json};

use crate::prelude::*;

thread_local! {
    /// The readers of this run, by delimiter and quote. Making one costs more than reading a file.
    static CSV_READERS: RefCell<BTreeMap<[u8; 2], csv::Reader<Cursor<String>>>> = RefCell::default();
}

/// How the keys of a sink's own record begin.
pub const RECORD: &str = "meta/v1/";
/// The only keys of a sink that its writers delete.
pub const MARKS: [&str; 3] = ["meta/v1/checkpoints/", ROW_MARKS, "meta/v1/notices/"];
/// Each key here is a ts up to which the sink may have rows.
pub const ROW_MARKS: &str = "meta/v1/rows/";

pub struct ParsedRow {
    pub name: TableName,
    pub commit_ts: Ts,
    pub key: i64,
    /// `None` for a delete.
    pub text: Option<String>,
    pub is_update: bool,
    /// Every column's value as it is written: a string, or in canal-json perhaps null.
    pub fields: Vec<Value>,
    /// The same for the row that an update has replaced, if the file has that.
    pub replaced: Option<Vec<Value>>,
}

/// The field that the manual promises for a value.
pub fn field_of(options: &SinkOptions, value: &change::Value) -> Value {
    use change::Value::{Binary, Int, Null, Text, Unsigned};
    let (is_csv, csv) = (options.protocol == Protocol::Csv, &options.csv);
    Value::String(match value {
        Null if !is_csv => return Value::Null,
        Null if csv.quote.is_none() => unescaped(&csv.null, &csv.delimiter).as_slice().to_owned(),
        Null => csv.null.clone(),
        Int(number) => number.to_string(),
        Unsigned(number) => number.to_string(),
        change::Value::Double(Double(x))
            if is_csv && *x != 0.0 && !(1e-4..1e6).contains(&x.abs()) =>
        {
            let plain = format!("{x:e}");
            let (digits, exponent) = plain.split_once('e').unwrap_or_default();
            let sign = if x.abs() < 1.0 { '-' } else { '+' };
            format!("{digits}e{sign}{:0>2}", exponent.trim_start_matches('-'))
        }
        change::Value::Double(Double(x)) => x.to_string(),
        Text(text) => text.to_string(),
        Binary(bytes) if !is_csv => bytes.iter().copied().map(char::from).collect(),
        Binary(bytes) if csv.binary_encoding == BinaryEncoding::Hex => {
            bytes.iter().map(|byte| format!("{byte:02x}")).collect()
        }
        Binary(bytes) => BASE64_STANDARD.encode(bytes),
        other => format!("{other:?}, of a kind that this model does not know"),
    })
}

/// What a sink's `metadata` says.
pub fn parse_checkpoint(metadata: &[u8]) -> Option<Ts> {
    serde_json::from_slice::<Value>(metadata).ok()?["checkpoint-ts"].as_u64().map(Ts)
}

/// How a statement must define the columns that a schema file lists.
pub fn definitions_of(file: &Value) -> Option<Vec<String>> {
    let definition = |column: &Value| {
        let (name, kind) = (column["ColumnName"].as_str()?, column["ColumnType"].as_str()?);
        let precision = column["ColumnPrecision"].as_str();
        let scale = column["ColumnScale"].as_str().unwrap_or("0");
        let size = match kind {
            "VARCHAR" | "VARBINARY" => format!("({})", precision?),
            "DECIMAL" => format!("({},{scale})", precision?),
            "DATETIME" => format!("({scale})"),
            _ => String::new(),
        };
        let null = if column["ColumnNullable"] == "false" { " NOT NULL" } else { "" };
        let literal = |default: &Value| match (default.as_str(), kind) {
            (None, _) => default.to_string(),
            (Some(bytes), "VARBINARY") => {
                format!(
                    "X'{}'",
                    String::from_iter(bytes.chars().map(|c| format!("{:02x}", u32::from(c))))
                )
            }
            (Some(text), "JSON") => format!("('{text}')"),
            (Some(text), "VARCHAR" | "DECIMAL" | "DATETIME") => {
                format!("'{}'", text.replace('\'', "''"))
            }
            (Some(number), _) => number.to_owned(),
        };
        let default = column.get("ColumnDefault").map(|it| format!(" DEFAULT {}", literal(it)));
        Some(format!("`{name}` {kind}{size}{null}{}", default.unwrap_or_default()))
    };
    file["TableColumns"].as_array().into_iter().flatten().map(definition).collect()
}

/// The name of a schema file's table, as a statement spells it.
pub fn quoted_table(file: &Value) -> Option<String> {
    Some(format!("`{}`.`{}`", file["Schema"].as_str()?, file["Table"].as_str()?))
}

/// The statement that a schema file should hold, going by its own `Type` and columns. It knows only
/// the statements of the real source.
pub fn statement_of(file: &Value) -> Option<String> {
    let (name, definitions) = (quoted_table(file)?, definitions_of(file)?);
    let columns = file["TableColumns"].as_array().map_or(&[][..], Vec::as_slice);
    let quoted = |column: &Value| Some(format!("`{}`", column["ColumnName"].as_str()?));
    Some(match file["Type"].as_u64()? {
        0 => String::new(),
        1 => format!("CREATE DATABASE IF NOT EXISTS `{}`", file["Schema"].as_str()?),
        3 => {
            let keys = columns.iter().filter(|column| column["ColumnIsPk"] == "true");
            let keys: Option<Vec<_>> = keys.map(quoted).collect();
            format!(
                "CREATE TABLE {name} ({}, PRIMARY KEY ({}))",
                definitions.join(", "),
                keys?.join(", ")
            )
        }
        4 => format!("DROP TABLE {name}"),
        5 => format!("ALTER TABLE {name} ADD COLUMN {}", definitions.last()?),
        // The file no longer has the column, or the former name.
        6 => {
            let query = file["Query"].as_str()?;
            let column = query.strip_prefix(&format!("ALTER TABLE {name} DROP COLUMN "))?;
            columns
                .iter()
                .all(|it| quoted(it).as_deref() != Some(column))
                .then(|| query.to_owned())?
        }
        11 => format!("TRUNCATE TABLE {name}"),
        14 => {
            let former = file["Query"].as_str()?.split(' ').nth(2).filter(|it| *it != name)?;
            format!("RENAME TABLE {former} TO {name}")
        }
        _ => return None,
    })
}

/// The JDBC type that canal-json gives a value. An unsigned one beyond the signed range takes the next
/// wider type.
fn sql_type(mysql_type: &str, value: &Value) -> Option<i64> {
    let is_above = |limit| value.as_str().and_then(|text| text.parse::<u64>().ok()) > Some(limit);
    Some(match mysql_type {
        "int unsigned" if is_above(u64::from(u32::MAX >> 1)) => -5,
        "bigint unsigned" if is_above(u64::MAX >> 1) => 3,
        "int" | "int unsigned" => 4,
        "bigint" | "bigint unsigned" => -5,
        "double" => 8,
        "decimal" => 3,
        "varchar" | "json" => 12,
        "varbinary" => 2004,
        "datetime" => 93,
        _ => return None,
    })
}

/// Whether a canal-json message says of itself, and of its columns, what its readers rely on.
fn is_described(options: &SinkOptions, message: &Value, commit_ts: Ts) -> Option<bool> {
    let (row, old) = (message["data"][0].as_object()?, &message["old"][0]);
    let fits = |(name, value): (&String, &Value)| {
        let has_type = message["sqlType"][name].as_i64()?
            == sql_type(message["mysqlType"][name].as_str()?, value)?;
        let has_old_value = match old.get(name) {
            _ if message["type"] != "UPDATE" => old.is_null(),
            before if options.canal.only_updated_columns => before != Some(value),
            before => before.is_some(),
        };
        Some(has_type && has_old_value)
    };
    Some(
        message["es"] == commit_ts.millis()
            && message["isDdl"] == false
            && message["pkNames"] == json!(["id"])
            && old.is_null() != (message["type"] == "UPDATE")
            && (&message["mysqlType"]["id"], &message["mysqlType"]["v"])
                == (&json!("bigint"), &json!("varchar"))
            && row.iter().all(|column| fits(column) == Some(true)),
    )
}

/// The `csv` crate takes neither a long delimiter nor the escapes of a file without quotes.
fn csv_records(options: &SinkOptions, file: &[u8]) -> Option<Vec<StringRecord>> {
    let (delimiter, text) = (&*options.csv.delimiter, str::from_utf8(file).ok()?);
    let Some(quote) = options.csv.quote else {
        return Some(
            text.split_terminator(&options.terminator)
                .map(|line| unescaped(line, delimiter))
                .collect(),
        );
    };
    let first = delimiter.get(..1)?;
    let (shortened, dialect) = (text.replace(delimiter, first), [first.as_bytes()[0], quote as u8]);
    let records: Vec<StringRecord> = CSV_READERS.with_borrow_mut(|readers| {
        let reader = readers.entry(dialect).or_insert_with(|| {
            let mut csv = csv::ReaderBuilder::new();
            csv.has_headers(false).flexible(true).delimiter(dialect[0]).quote(dialect[1]);
            csv.from_reader(Cursor::default())
        });
        *reader.get_mut() = Cursor::new(shortened);
        reader.seek_raw(SeekFrom::Start(0), csv::Position::new()).ok()?;
        reader.records().map(Result::ok).collect::<Option<_>>()
    })?;
    records.iter().all(|record| record.len() == records[0].len()).then_some(records)
}

fn unescaped(mut line: &str, delimiter: &str) -> StringRecord {
    let (mut fields, mut field) = (StringRecord::new(), String::new());
    while !line.is_empty() {
        if let Some(rest) = line.strip_prefix(delimiter) {
            fields.push_field(&std::mem::take(&mut field));
            line = rest;
            continue;
        }
        let mut chars = line.chars();
        field.extend(match chars.next() {
            Some('\\') => chars.next().map(|c| match c {
                'r' => '\r',
                'n' => '\n',
                c => c,
            }),
            other => other,
        });
        line = chars.as_str();
    }
    fields.push_field(&field);
    fields
}

pub fn parse_rows(options: &SinkOptions, file: &[u8]) -> Option<Vec<ParsedRow>> {
    let record = |name: TableName, commit_ts: u64, fields: Vec<Value>, deletes: bool, is_update| {
        let (key, text) = (fields.first()?.as_str()?.parse().ok()?, fields.get(1)?.as_str()?);
        let text = (!deletes).then(|| text.to_owned());
        Some(ParsedRow {
            name,
            commit_ts: Ts(commit_ts),
            key,
            text,
            is_update,
            fields,
            replaced: None,
        })
    };
    file.ends_with(options.terminator.as_bytes()).then_some(())?;
    if options.protocol == Protocol::CanalJson {
        let messages = serde_json::Deserializer::from_slice(file).into_iter::<Value>();
        let parse_rows = |message: Value| {
            let name = TableName::new(message["database"].as_str()?, message["table"].as_str()?);
            let row = message["data"][0].as_object()?;
            row.keys().take(2).eq(["id", "v"]).then_some(())?;
            let commit_ts = message["_tidb"]["commitTs"].as_u64()?;
            is_described(options, &message, Ts(commit_ts))?.then_some(())?;
            let (fields, kind) = (row.values().cloned().collect(), &message["type"]);
            let before = |(name, value)| message["old"][0].get(name).unwrap_or(value).clone();
            let replaced = (kind == "UPDATE").then(|| row.iter().map(before).collect());
            let row = record(name, commit_ts, fields, kind == "DELETE", kind == "UPDATE")?;
            Some(ParsedRow { replaced, ..row })
        };
        return messages.map(|message| parse_rows(message.ok()?)).collect();
    }
    let first = 4 + usize::from(options.csv.output_old_value);
    let mut records = Vec::new();
    for fields in csv_records(options, file)? {
        let (deletes, is_half_an_update) =
            (fields.get(0)? == "D", first == 5 && fields.get(4)? == "true");
        if !(deletes && is_half_an_update) {
            let name = TableName::new(fields.get(2)?, fields.get(1)?);
            let values = fields.iter().skip(first).map(Value::from).collect();
            let is_update = is_half_an_update || fields.get(0)? == "U";
            records.push(record(name, fields.get(3)?.parse().ok()?, values, deletes, is_update)?);
        }
    }
    Some(records)
}

/// The number in a data file's name, such as `CDC000012.csv`.
pub fn data_file_number(name: &str) -> Option<u64> {
    name.strip_prefix("CDC")?.split('.').next()?.parse().ok()
}
