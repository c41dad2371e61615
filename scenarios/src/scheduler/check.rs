//! Checks the meta store after every revision, reading its JSON as an outsider would: who changed
//! the schedule, that no table has two holders, and each published watermark.

use std::collections::{BTreeMap, BTreeSet};

use crashlab_core::{TableId, Ts};
use crashlab_env::meta_store::{Changes, MetaState};
use crashlab_sim::{Violation, World};
use serde_json::Value;

use super::model::Model;
use crate::invariants::{CHECKPOINT_COVERED, SINGLE_WRITER, WATERMARK_MONOTONIC, WATERMARK_ORDER};

const PREFIX: &str = "crashlab/v1/";

/// The values under `directory`, by the rest of their keys.
fn values(meta: &MetaState, directory: &str) -> Vec<(String, Value)> {
    let prefix = format!("{PREFIX}{directory}");
    let parse = |value| serde_json::from_slice(value).unwrap_or_default();
    meta.under(&prefix)
        .map(|(key, stored)| (key[prefix.len()..].to_owned(), parse(&stored.value)))
        .collect()
}

fn value(meta: &MetaState, key: &str) -> Value {
    meta.get(&format!("{PREFIX}{key}"))
        .and_then(|stored| serde_json::from_slice(&stored.value).ok())
        .unwrap_or_default()
}

fn ts(value: &Value, field: &str) -> Ts {
    Ts(value[field].as_u64().unwrap_or(u64::MAX))
}

fn tables(status: &Value, map: &str) -> BTreeSet<TableId> {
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

/// What earlier revisions showed.
#[derive(Default)]
pub(super) struct Watcher {
    checkpoints: BTreeMap<String, Ts>,
    /// By changefeed and capture: the tables listed, and those held.
    statuses: BTreeMap<(String, String), (BTreeSet<TableId>, BTreeSet<TableId>)>,
}

impl Watcher {
    pub(super) fn observe(
        &mut self,
        world: &World,
        model: &Model,
        (meta, author, changes): (&MetaState, Option<&str>, &Changes),
    ) -> Result<(), Violation> {
        let mut scheduled = None;
        for (key, stored) in &changes.keys {
            let key = key.strip_prefix(PREFIX).unwrap_or(key);
            match *key.split('/').collect::<Vec<_>>() {
                ["job", feed] if stored.is_none() => drop(self.checkpoints.remove(feed)),
                ["job", feed] => {
                    scheduled = Some(key);
                    self.check_watermarks(world, model, meta, feed)?;
                }
                ["task", "status", capture, feed] => {
                    let (status, slot) = (value(meta, key), (feed.to_owned(), capture.to_owned()));
                    let listed = tables(&status, "tables");
                    let held = &listed | &tables(&status, "operations");
                    let (before, _) = self.statuses.remove(&slot).unwrap_or_default();
                    if stored.is_some() {
                        scheduled = scheduled.or((before != listed).then_some(key));
                        self.statuses.insert(slot, (listed, held));
                    }
                }
                _ => {}
            }
        }
        if let Some(key) = scheduled {
            let owner = captures(meta).into_iter().next().map(|(_, node)| node);
            if owner.as_deref() != author {
                let (author, owner) =
                    (author.unwrap_or("nobody"), owner.as_deref().unwrap_or("nobody"));
                return Err(SINGLE_WRITER
                    .broken(format!("{author} changed {key} while {owner} was the owner")));
            }
            let mut holders = BTreeSet::new();
            let mut held = self
                .statuses
                .iter()
                .flat_map(|((feed, _), (_, held))| held.iter().map(move |table| (feed, table)));
            if let Some((feed, table)) = held.find(|holding| !holders.insert(*holding)) {
                return Err(
                    SINGLE_WRITER.broken(format!("two captures hold table {table} of {feed}"))
                );
            }
        }
        Ok(())
    }

    fn check_watermarks(
        &mut self,
        world: &World,
        model: &Model,
        meta: &MetaState,
        feed: &str,
    ) -> Result<(), Violation> {
        let (job, info) =
            (value(meta, &format!("job/{feed}")), value(meta, &format!("changefeed/info/{feed}")));
        let (checkpoint, resolved) = (ts(&job, "checkpoint-ts"), ts(&job, "resolved-ts"));
        world.publish(format_args!("{feed} checkpoint"), checkpoint.0);
        world.publish(format_args!("{feed} resolved"), resolved.0);
        let before =
            self.checkpoints.insert(feed.to_owned(), checkpoint).unwrap_or(ts(&info, "start-ts"));
        let limit = model.now.min(ts(&info, "target-ts"));
        if checkpoint < before {
            return Err(WATERMARK_MONOTONIC
                .broken(format!("the checkpoint of {feed} went from {before} to {checkpoint}")));
        } else if checkpoint > resolved || resolved > limit {
            let message = format!(
                "{feed} has checkpoint {checkpoint} and resolved ts {resolved}, and may reach only {limit}"
            );
            return Err(WATERMARK_ORDER.broken(message));
        }
        let downstream = model.downstreams.get(feed);
        if let Some((ts, table)) = model
            .rows(before, checkpoint)
            .find(|row| downstream.is_none_or(|d| !d.rows.contains(row)))
        {
            let message = format!(
                "{feed} has checkpoint {checkpoint}, and the row at {ts} of table {table} is not downstream"
            );
            return Err(CHECKPOINT_COVERED.broken(message).about(format_args!("table {table}")));
        }
        let mut passed =
            model.catalogs.keys().filter(|ddl| **ddl > ts(&info, "start-ts") && **ddl < resolved);
        match passed.find(|ddl| downstream.is_none_or(|d| !d.ddls.contains(ddl))) {
            Some(ddl) => Err(CHECKPOINT_COVERED
                .broken(format!("{feed} has passed the DDL at {ddl}, which has not run"))),
            None => Ok(()),
        }
    }
}

/// What keeps the cluster from being at rest with a capture on each of `nodes`. With `balanced`,
/// the captures' numbers of tables must also be within one of each other.
pub(super) fn unsettled(
    model: &Model,
    meta: &MetaState,
    nodes: usize,
    balanced: bool,
) -> Option<String> {
    let live = captures(meta);
    if live.len() != nodes {
        return Some(format!("{nodes} captures to be alive, not {}", live.len()));
    }
    values(meta, "changefeed/info/").into_iter().find_map(|(feed, info)| {
        let (job, target) = (value(meta, &format!("job/{feed}")), ts(&info, "target-ts"));
        let statuses: Vec<Value> =
            live.iter().map(|(id, _)| value(meta, &format!("task/status/{id}/{feed}"))).collect();
        let listed: Vec<BTreeSet<TableId>> =
            statuses.iter().map(|status| tables(status, "tables")).collect();
        let running = info["phase"] == "running";
        let required = if running { model.catalog(model.now).tables } else { BTreeSet::new() };
        let loads = || listed.iter().map(BTreeSet::len);
        if let Some((node, table)) = live
            .iter()
            .zip(&statuses)
            .find_map(|((_, node), s)| Some((node, tables(s, "operations").pop_first()?)))
        {
            Some(format!("{node} to finish its operation on table {table} of {feed}"))
        } else if info["phase"] == "removed" {
            Some(format!("the keys of {feed} to be deleted"))
        } else if running && (job["checkpoint-ts"] != model.now.0 || target <= model.now) {
            Some(format!("the owner to take {feed} from {job} to {}", model.now.min(target)))
        } else if listed.iter().flatten().copied().collect::<BTreeSet<_>>() != required {
            Some(format!("the owner to give each table of {feed}, and no other, a capture"))
        } else {
            (balanced && loads().max() > loads().min().map(|least| least + 1))
                .then(|| format!("{feed} to be balanced"))
        }
    })
}
