//! Reads a sink's files with the `csv` and `serde_json` crates. A table must begin with the columns
//! `id` and `v`, and only those are read.

use crashlab_core::sink::Protocol;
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

pub fn parse_rows(options: &SinkOptions, file: &[u8]) -> Option<Vec<ParsedRow>> {
    let record = |name: TableName, commit_ts: u64, key: &str, text: Option<&str>| {
        let (commit_ts, key, text) = (Ts(commit_ts), key.parse().ok()?, text.map(str::to_owned));
        Some(ParsedRow { name, commit_ts, key, text })
    };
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
    let mut csv = csv::ReaderBuilder::new();
    for fields in csv.has_headers(false).buffer_capacity(512).from_reader(file).records() {
        let fields = fields.ok()?;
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
