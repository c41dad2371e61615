//! Reads the captures' keys in the meta store as an outsider would, from their JSON.

use std::collections::BTreeSet;

use crashlab_core::{TableId, Ts};
use crashlab_env::meta_store::MetaState;
use serde_json::Value;

pub(super) const PREFIX: &str = "crashlab/v1/";

pub(crate) fn value(meta: &MetaState, key: &str) -> Value {
    meta.get(&format!("{PREFIX}{key}"))
        .and_then(|stored| serde_json::from_slice(&stored.value).ok())
        .unwrap_or_default()
}

/// Each changefeed's name and definition.
pub(crate) fn feeds(meta: &MetaState) -> Vec<(String, Value)> {
    let prefix = format!("{PREFIX}changefeed/info/");
    let parse = |value| serde_json::from_slice(value).unwrap_or_default();
    meta.under(&prefix)
        .map(|(key, stored)| (key[prefix.len()..].to_owned(), parse(&stored.value)))
        .collect()
}

/// One that is absent is after every commit.
pub(crate) fn ts(value: &Value, field: &str) -> Ts {
    Ts(value[field].as_u64().unwrap_or(u64::MAX))
}

pub(super) fn tables(status: &Value, map: &str) -> BTreeSet<TableId> {
    status[map]
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(table, _)| table.parse().ok().map(TableId))
        .collect()
}

/// Each live capture's id and node, the owner first.
pub(super) fn captures(meta: &MetaState) -> Vec<(u64, String)> {
    let prefix = format!("{PREFIX}capture/");
    let mut keys: Vec<_> = meta.under(&prefix).collect();
    keys.sort_by_key(|(_, stored)| stored.created);
    let capture = |key: &str| {
        Some((
            key[prefix.len()..].parse().ok()?,
            value(meta, &key[PREFIX.len()..])["address"].as_str()?.to_owned(),
        ))
    };
    keys.into_iter().filter_map(|(key, _)| capture(key)).collect()
}
