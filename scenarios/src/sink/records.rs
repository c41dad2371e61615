//! Reads a sink's data file with other people's parsers. Its table must begin with the columns `id`
//! and `v`, and only those are read.

use crashlab_core::Ts;
use crashlab_core::change::TableName;
use crashlab_core::sink::{Protocol, SinkOptions};
use serde_json::{Value, json};

pub(crate) struct Parsed {
    pub(crate) name: TableName,
    pub(crate) commit_ts: Ts,
    pub(crate) key: i64,
    /// `None` for a delete.
    pub(crate) text: Option<String>,
}

/// What a sink's `metadata` says.
pub(crate) fn checkpoint(metadata: &[u8]) -> Option<Ts> {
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

pub(crate) fn parse(options: &SinkOptions, file: &[u8]) -> Option<Vec<Parsed>> {
    let record = |name: TableName, commit_ts: u64, key: &str, text: Option<&str>| {
        let (commit_ts, key, text) = (Ts(commit_ts), key.parse().ok()?, text.map(str::to_owned));
        Some(Parsed { name, commit_ts, key, text })
    };
    if options.protocol == Protocol::CanalJson {
        let messages = serde_json::Deserializer::from_slice(file).into_iter::<Value>();
        let parse = |message: Value| {
            let (name, row) = (
                TableName::new(message["database"].as_str()?, message["table"].as_str()?),
                &message["data"][0],
            );
            let text = Some(row["v"].as_str()?).filter(|_| message["type"] != "DELETE");
            let commit_ts = message["_tidb"]["commitTs"].as_u64()?;
            is_described(&message, Ts(commit_ts)).then_some(())?;
            record(name, commit_ts, row["id"].as_str()?, text)
        };
        return messages.map(|message| parse(message.ok()?)).collect();
    }
    let first = 4 + usize::from(options.csv.output_old_value);
    let mut records = Vec::new();
    for fields in csv::ReaderBuilder::new()
        .has_headers(false)
        .buffer_capacity(512)
        .from_reader(file)
        .records()
    {
        let fields = fields.ok()?;
        let (deletes, is_half_an_update) =
            (fields.get(0)? == "D", first == 5 && fields.get(4)? == "true");
        if !(deletes && is_half_an_update) {
            let (name, text) = (
                TableName::new(fields.get(2)?, fields.get(1)?),
                fields.get(first + 1).filter(|_| !deletes),
            );
            records.push(record(name, fields.get(3)?.parse().ok()?, fields.get(first)?, text)?);
        }
    }
    Some(records)
}
