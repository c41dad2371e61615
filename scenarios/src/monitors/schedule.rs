//! Follows the captures' keys in the meta store: who owns the schedule, who holds each table, and
//! the published watermarks. Each scenario checks what those cover.

use crate::checkers::{about, single_writer, watermark_monotonic, watermark_order};
use crate::models::{Holder, Publication, capture_key, captures, json_at, tables_in, ts_field};
use crate::prelude::*;

/// What earlier revisions showed.
#[derive(Default)]
pub struct ScheduleMonitor {
    checkpoints: BTreeMap<String, Ts>,
    /// By changefeed and capture: the tables listed, and those held.
    statuses: BTreeMap<(String, CaptureId), (BTreeSet<TableId>, BTreeSet<TableId>)>,
    /// By changefeed and table: the capture that took it last.
    holders: BTreeMap<(String, TableId), Holder>,
    owner: Option<(u64, String)>,
}

impl ScheduleMonitor {
    pub fn holding(&self, feed: &str, table: TableId) -> impl Iterator<Item = CaptureId> {
        let statuses = self.statuses.iter();
        statuses
            .filter(move |((of, _), (_, held))| of == feed && held.contains(&table))
            .map(|((_, id), _)| *id)
    }

    /// `source` is the source's resolved ts, and `subject` names a table for a violation.
    pub fn observe(
        &mut self,
        change: MetaChange<'_>,
        source: Ts,
        subject: impl Fn(TableId) -> String,
    ) -> Verdict<Option<Publication>> {
        let MetaChange { world, state: meta, author, changes, .. } = change;
        let (mut scheduled, mut published, mut gained) = (None, None, Vec::new());
        for (key, stored) in &changes.keys {
            let Some(key) = capture_key(key) else { continue };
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
                    let (status, slot) = (json_at(meta, key), (feed.to_owned(), id));
                    let listed = tables_in(&status, "tables");
                    let held = &listed | &tables_in(&status, "operations");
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
        if let Some(key) = scheduled {
            let feed = key.rsplit('/').next().unwrap_or(key);
            single_writer::check_owner(key, author, owner).map_err(about(feed))?;
        }
        for (feed, table, capture) in gained {
            let info = json_at(meta, &format!("capture/{capture}"));
            let node = info["address"].as_str();
            world.assign(format_args!("{feed} table {table}"), node);
            let new =
                Holder { capture, node: node.unwrap_or("no node").into(), since: world.now() };
            let key = (feed.to_owned(), table);
            let former = self.holders.get(&key).filter(|former| former.capture != capture);
            let holds = |former: &&Holder| self.holding(feed, table).any(|id| id == former.capture);
            if let Some(former) = former.filter(holds) {
                return Err(
                    single_writer::two_holders(feed, table, former, &new).about(subject(table))
                );
            }
            self.holders.insert(key, new);
        }
        published.map(|feed| self.publication(meta, feed, source).map_err(about(feed))).transpose()
    }

    fn publication(&mut self, meta: &MetaState, feed: &str, source: Ts) -> Verdict<Publication> {
        let (job, info) = (
            json_at(meta, &format!("job/{feed}")),
            json_at(meta, &format!("changefeed/info/{feed}")),
        );
        let (checkpoint, resolved) =
            (ts_field(&job, "checkpoint-ts"), ts_field(&job, "resolved-ts"));
        let before = self
            .checkpoints
            .insert(feed.to_owned(), checkpoint)
            .unwrap_or(ts_field(&info, "start-ts"));
        let limit = source.min(ts_field(&info, "target-ts"));
        watermark_monotonic::check(format_args!("the checkpoint of {feed}"), before, checkpoint)?;
        watermark_order::check("a checkpoint", checkpoint, "its resolved ts", resolved)?;
        watermark_order::check("a resolved ts", resolved, "the source or the target", limit)?;
        let job = Watermarks { checkpoint, resolved };
        Ok(Publication { feed: feed.to_owned(), info, before, job })
    }
}
