//! Says what keeps a cluster from being at rest once faults have stopped.

use std::collections::BTreeSet;

use crashlab_core::{TableId, Ts};
use crashlab_env::meta_store::MetaState;
use serde_json::Value;

use super::meta::{captures, feeds, tables, ts, value};

pub(crate) struct Rest<'a> {
    /// Every running changefeed must get here, or finish.
    pub(crate) last: Ts,
    pub(crate) tables: BTreeSet<TableId>,
    /// The captures' numbers of tables must be within one of each other.
    pub(crate) balanced: bool,
    /// Puts a timestamp into words.
    pub(crate) at: &'a dyn Fn(Ts) -> String,
}

impl Rest<'_> {
    pub(super) fn unsettled(&self, meta: &MetaState, nodes: usize) -> Option<String> {
        let live = captures(meta);
        if live.len() != nodes {
            return Some(format!("{nodes} captures to be alive, not {}", live.len()));
        }
        feeds(meta).into_iter().find_map(|(feed, info)| self.feed(meta, &live, &feed, &info))
    }

    fn feed(
        &self,
        meta: &MetaState,
        live: &[(u64, String)],
        feed: &str,
        info: &Value,
    ) -> Option<String> {
        let (job, target) = (value(meta, &format!("job/{feed}")), ts(info, "target-ts"));
        let of = |kind: &str, id: &u64| value(meta, &format!("task/{kind}/{id}/{feed}"));
        let listed: Vec<_> =
            live.iter().map(|(id, _)| tables(&of("status", id), "tables")).collect();
        let running = info["phase"] == "running";
        let required = if running { self.tables.clone() } else { BTreeSet::new() };
        let loads = || listed.iter().map(BTreeSet::len);
        let operation = |(id, node): &(u64, String)| {
            let table = tables(&of("status", id), "operations").pop_first()?;
            Some(format!("{node} to finish its operation on table {table} of {feed}"))
        };
        if let Some(operation) = live.iter().find_map(operation) {
            Some(operation)
        } else if info["phase"] == "removed" {
            Some(format!("the keys of {feed} to be deleted"))
        } else if running && job.is_null() {
            Some(format!("the owner to start {feed}"))
        } else if running && (ts(&job, "checkpoint-ts") < self.last || target <= self.last) {
            let [checkpoint, resolved] =
                ["checkpoint-ts", "resolved-ts"].map(|field| ts(&job, field));
            let holds_back = |((id, node), tables): (&(u64, String), &BTreeSet<TableId>)| {
                let position = of("position", id);
                let (ids, at): (Vec<u64>, _) =
                    (tables.iter().map(|table| table.0).collect(), self.at);
                if ts(&position, "checkpoint-ts") < resolved {
                    Some(format!(
                        "{node} to write its tables {ids:?} downstream up to {}",
                        at(resolved)
                    ))
                } else {
                    let behind = ts(&position, "resolved-ts") <= resolved;
                    behind.then(|| {
                        format!("{node} to receive its tables {ids:?} past {}", at(resolved))
                    })
                }
            };
            let who = live.iter().zip(&listed).find_map(holds_back);
            Some(format!(
                "{}, so that {feed} can go from {} to {}",
                who.unwrap_or_else(|| format!("the owner, {}", live[0].1)),
                (self.at)(checkpoint),
                (self.at)(self.last.min(target))
            ))
        } else if listed.iter().flatten().copied().collect::<BTreeSet<_>>() != required {
            Some(format!("the owner to give each table of {feed}, and no other, a capture"))
        } else {
            (self.balanced && loads().max() > loads().min().map(|least| least + 1))
                .then(|| format!("{feed} to be balanced"))
        }
    }
}
