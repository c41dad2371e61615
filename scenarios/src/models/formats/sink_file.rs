//! Reads a sink's files with the `csv` and `serde_json` crates. A table must begin with the columns
//! `id` and `v`, and only those are read.

use std::borrow::Cow;

use crashlab_core::sink::Protocol;
use csv::StringRecord;
use serde_json::{Value, json};

use crate::prelude::*;

pub struct ParsedRow {
    pub name: TableName,
    pub commit_ts: Ts,
    pub key: i64,
    /// `None` for a delete.
    pub text: Option<String>,
}

/// What a sink's `metadata` says.
pub fn parse_checkpoint(metadata: &[u8]) -> Option<Ts> {
    serde_json::from_slice::<Value>(metadata).ok()?["checkpoint-ts"].as_u64().map(Ts)
}

/// Whether a canal-json message says of itself, and of `id` and `v`, what its readers rely on.
fn is_described(message: &Value, commit_ts: Ts) -> bool {
    let types = |group: &str| json!([message[group]["id"], message[group]["v"]]);
    message["es"] == commit_ts.millis()
        && message["isDdl"] == false
        && message["old"].is_null() != (message["type"] == "UPDATE")
        && types("sqlType") == json!([-5, 12])
        && types("mysqlType") == json!(["bigint", "varchar"])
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
    let (mut csv, first) = (csv::ReaderBuilder::new(), delimiter.get(..1)?);
    csv.has_headers(false).buffer_capacity(512).delimiter(first.as_bytes()[0]).quote(quote as u8);
    let shortened =
        if first == delimiter { text.into() } else { Cow::from(text.replace(delimiter, first)) };
    csv.from_reader(shortened.as_bytes()).records().map(Result::ok).collect()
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
    let record = |name: TableName, commit_ts: u64, key: &str, text: Option<&str>| {
        let (commit_ts, key, text) = (Ts(commit_ts), key.parse().ok()?, text.map(str::to_owned));
        Some(ParsedRow { name, commit_ts, key, text })
    };
    file.ends_with(options.terminator.as_bytes()).then_some(())?;
    if options.protocol == Protocol::CanalJson {
        let messages = serde_json::Deserializer::from_slice(file).into_iter::<Value>();
        let parse_rows = |message: Value| {
            let name = TableName::new(message["database"].as_str()?, message["table"].as_str()?);
            let row = &message["data"][0];
            let text = Some(row["v"].as_str()?).filter(|_| message["type"] != "DELETE");
            let commit_ts = message["_tidb"]["commitTs"].as_u64()?;
            is_described(&message, Ts(commit_ts)).then_some(())?;
            record(name, commit_ts, row["id"].as_str()?, text)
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
            let text = fields.get(first + 1).filter(|_| !deletes);
            records.push(record(name, fields.get(3)?.parse().ok()?, fields.get(first)?, text)?);
        }
    }
    Some(records)
}
