//! Checks the captures' keys after every revision: who changed the schedule, that no table has two
//! holders, and the order of the watermarks. What the watermarks cover is each scenario's to check.

use std::collections::{BTreeMap, BTreeSet};

use crashlab_core::scheduler::Watermarks;
use crashlab_core::{CaptureId, TableId, Ts};
use crashlab_env::meta_store::{Changes, MetaState};
use crashlab_sim::{Violation, World};
use serde_json::Value;

use super::meta::{PREFIX, captures, tables, ts, value};
use crate::invariants::{SINGLE_WRITER, WATERMARK_MONOTONIC, WATERMARK_ORDER};

/// A changefeed's new watermarks.
pub(crate) struct Publication {
    pub(crate) feed: String,
    pub(crate) info: Value,
    /// The checkpoint before.
    pub(crate) before: Ts,
    pub(crate) job: Watermarks,
}

/// What earlier revisions showed.
#[derive(Default)]
pub(crate) struct Watcher {
    checkpoints: BTreeMap<String, Ts>,
    /// By changefeed and capture: the tables listed, and those held.
    statuses: BTreeMap<(String, CaptureId), (BTreeSet<TableId>, BTreeSet<TableId>)>,
    owner: Option<(u64, String)>,
}

impl Watcher {
    /// The capture that holds a table.
    pub(crate) fn holder(&self, feed: &str, table: TableId) -> Option<CaptureId> {
        let mut statuses = self.statuses.iter();
        statuses
            .find(|((of, _), (_, held))| of == feed && held.contains(&table))
            .map(|((_, id), _)| *id)
    }

    /// `source` is the source's resolved ts.
    pub(crate) fn observe(
        &mut self,
        world: &World,
        source: Ts,
        (meta, author, changes): (&MetaState, Option<&str>, &Changes),
    ) -> Result<Option<Publication>, Violation> {
        let (mut scheduled, mut published, mut gained) = (None, None, Vec::new());
        for (key, stored) in &changes.keys {
            let Some(key) = key.strip_prefix(PREFIX) else { continue };
            match *key.split('/').collect::<Vec<_>>() {
                ["capture", _] => {
                    let owner = captures(meta).into_iter().next();
                    if self.owner != owner {
                        world.assign("owner", owner.as_ref().map(|(_, node)| node.as_str()));
                        self.owner = owner;
                    }
                }
                ["job", feed] if stored.is_none() => drop(self.checkpoints.remove(feed)),
                ["job", feed] => (scheduled, published) = (Some(key), Some(feed)),
                ["task", "status", capture, feed] => {
                    let id = CaptureId(capture.parse().unwrap_or_default());
                    let (status, slot) = (value(meta, key), (feed.to_owned(), id));
                    let listed = tables(&status, "tables");
                    let held = &listed | &tables(&status, "operations");
                    let (listed_before, held_before) =
                        self.statuses.remove(&slot).unwrap_or_default();
                    for table in &held_before - &held {
                        world.assign(format_args!("{feed} table {table}"), None);
                    }
                    gained
                        .extend((&held - &held_before).into_iter().map(|table| (feed, table, id)));
                    if stored.is_some() {
                        scheduled = scheduled.or((listed_before != listed).then_some(key));
                        self.statuses.insert(slot, (listed, held));
                    }
                }
                _ => {}
            }
        }
        let owner = self.owner.as_ref().map(|(_, node)| node.as_str());
        if let Some(key) = scheduled.filter(|_| owner != author) {
            let (author, owner) = (author.unwrap_or("nobody"), owner.unwrap_or("nobody"));
            return Err(
                SINGLE_WRITER.broken(format!("{author} changed {key} while {owner} was the owner"))
            );
        }
        for (feed, table, id) in gained {
            let node = value(meta, &format!("capture/{id}"));
            world.assign(format_args!("{feed} table {table}"), node["address"].as_str());
            let holders = self
                .statuses
                .iter()
                .filter(|((of, _), (_, held))| of == feed && held.contains(&table));
            if holders.count() > 1 {
                return Err(
                    SINGLE_WRITER.broken(format!("two captures hold table {table} of {feed}"))
                );
            }
        }
        published.map(|feed| self.publication(meta, feed, source)).transpose()
    }

    fn publication(
        &mut self,
        meta: &MetaState,
        feed: &str,
        source: Ts,
    ) -> Result<Publication, Violation> {
        let (job, info) =
            (value(meta, &format!("job/{feed}")), value(meta, &format!("changefeed/info/{feed}")));
        let (checkpoint, resolved) = (ts(&job, "checkpoint-ts"), ts(&job, "resolved-ts"));
        let before =
            self.checkpoints.insert(feed.to_owned(), checkpoint).unwrap_or(ts(&info, "start-ts"));
        let limit = source.min(ts(&info, "target-ts"));
        if checkpoint < before {
            Err(WATERMARK_MONOTONIC
                .broken(format!("the checkpoint of {feed} went from {before} to {checkpoint}")))
        } else if checkpoint > resolved || resolved > limit {
            Err(WATERMARK_ORDER.broken(format!(
                "{feed} has checkpoint {checkpoint} and resolved ts {resolved}, and may reach only {limit}"
            )))
        } else {
            Ok(Publication {
                feed: feed.to_owned(),
                info,
                before,
                job: Watermarks { checkpoint, resolved },
            })
        }
    }
}
