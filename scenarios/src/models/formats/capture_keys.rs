//! Reads the captures' keys in the meta store as an outsider would, from their JSON.

use serde_json::Value;

use crate::prelude::*;

pub const CAPTURE_PREFIX: &str = "crashlab/v1/";

pub fn json_at(meta: &MetaState, key: &str) -> Value {
    meta.get(&format!("{CAPTURE_PREFIX}{key}"))
        .and_then(|stored| serde_json::from_slice(&stored.value).ok())
        .unwrap_or_default()
}

/// Each changefeed's name and definition.
pub fn feeds(meta: &MetaState) -> Vec<(String, Value)> {
    let prefix = format!("{CAPTURE_PREFIX}changefeed/info/");
    let parse = |value| serde_json::from_slice(value).unwrap_or_default();
    meta.under(&prefix)
        .map(|(key, stored)| (key[prefix.len()..].to_owned(), parse(&stored.value)))
        .collect()
}

/// An absent timestamp counts as later than every commit.
pub fn ts_field(value: &Value, field: &str) -> Ts {
    Ts(value[field].as_u64().unwrap_or(u64::MAX))
}

pub fn tables_in(status: &Value, map: &str) -> BTreeSet<TableId> {
    status[map]
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(table, _)| table.parse().ok().map(TableId))
        .collect()
}

/// Each live capture's id and node, the owner first.
pub fn captures(meta: &MetaState) -> Vec<(u64, String)> {
    let prefix = format!("{CAPTURE_PREFIX}capture/");
    let mut keys: Vec<_> = meta.under(&prefix).collect();
    keys.sort_by_key(|(_, stored)| stored.created);
    let capture = |key: &str| {
        Some((
            key[prefix.len()..].parse().ok()?,
            json_at(meta, &key[CAPTURE_PREFIX.len()..])["address"].as_str()?.to_owned(),
        ))
    };
    keys.into_iter().filter_map(|(key, _)| capture(key)).collect()
}

/// A changefeed's new watermarks.
pub struct Publication {
    pub feed: String,
    pub info: Value,
    /// The previous checkpoint.
    pub before: Ts,
    pub job: Watermarks,
}

/// A capture that holds a table, and since when.
pub struct Holder {
    pub capture: CaptureId,
    pub node: String,
    pub since: Duration,
}
