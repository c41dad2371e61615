//! Reads the captures' keys in the meta store as an outsider would, from their JSON.

use serde_json::Value;

use crate::prelude::*;

/// The names that a cluster is given. The first is the default.
pub const CLUSTERS: [&str; 2] = ["crashlab", "blue"];
const PREFIXES: [&str; 2] = ["crashlab/v1/", "blue/v1/"];

/// What the captures' keys start with. A meta store holds one cluster.
pub fn capture_prefix(meta: &MetaState) -> &'static str {
    PREFIXES[usize::from(meta.under(CLUSTERS[1]).next().is_some())]
}

/// The rest of a key, if it is one of the captures'.
pub fn capture_key(key: &str) -> Option<&str> {
    PREFIXES.iter().find_map(|prefix| key.strip_prefix(prefix))
}

/// Whether any capture says that it cannot write for a changefeed.
pub fn is_shown_as_failing(meta: &MetaState, feed: &str) -> bool {
    let prefix = format!("{}task/error/", capture_prefix(meta));
    meta.under(&prefix).any(|(key, _)| key.rsplit('/').next() == Some(feed))
}

pub fn json_at(meta: &MetaState, key: &str) -> Value {
    meta.get(&[capture_prefix(meta), key].concat())
        .and_then(|stored| serde_json::from_slice(&stored.value).ok())
        .unwrap_or_default()
}

/// Each changefeed's name and definition.
pub fn feeds(meta: &MetaState) -> Vec<(String, Value)> {
    let prefix = format!("{}changefeed/info/", capture_prefix(meta));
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
    let prefix = format!("{}capture/", capture_prefix(meta));
    let mut keys: Vec<_> = meta.under(&prefix).collect();
    keys.sort_by_key(|(_, stored)| stored.created);
    let capture = |key: &str| {
        Some((
            key[prefix.len()..].parse().ok()?,
            json_at(meta, capture_key(key)?)["address"].as_str()?.to_owned(),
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
