//! Checks that calls succeed and old files go once faults stop, and says what a cluster still waits
//! for. It does not check the time limit: the simulator does.

use serde_json::Value;

use super::require;
use crate::models::{
    RegionModel, SourceModel, captures, feeds, json_at, overflow, tables_in, ts_field,
};
use crate::prelude::*;

pub fn call_failed(why: &str) -> Violation {
    Invariant::CONVERGES.broken(format!("a call failed after faults had stopped: {why}"))
}

pub fn not_collected(what: impl Display) -> Violation {
    Invariant::CONVERGES.broken(format!("something was never collected; {what}"))
}

/// By now at most `limit` of these files may have this ending.
pub fn check_collected(files: &[String], ending: &str, limit: usize) -> Verdict {
    let left: Vec<_> = files.iter().filter(|path| path.ends_with(ending)).collect();
    let message = format_args!("files were never collected; {limit} may remain, and {left:?} do");
    require(left.len() <= limit, Invariant::CONVERGES, message)
}

/// A region that has taken `limit` bytes must ask for a flush, and one that has taken none must not.
pub fn check_due(region: RegionId, model: &RegionModel, limit: usize, is_due: bool) -> Verdict {
    let unflushed = model.entries.range(model.watermark.next()..);
    let values =
        unflushed.clone().flat_map(|(_, write)| write.iter()).filter_map(|row| row.value.as_ref());
    let bytes = values.map(Bytes::len).sum::<usize>();
    let holds = if is_due { unflushed.count() > 0 } else { bytes < limit };
    let asks = if is_due { "asks" } else { "does not ask" };
    let rest = format_args!("{asks} for a flush; it has taken {bytes} B, and its limit is {limit}");
    super::require_of(region, holds, Invariant::CONVERGES, rest)
}

/// A log that does not rotate can never be collected.
pub fn check_segment_sizes(disk: &Disk, limit: u64) -> Verdict {
    for (path, _) in
        disk.files().iter().filter(|(path, len)| path.ends_with(".log") && *len > limit)
    {
        if let Some(end) = disk.inspect(path).and_then(|file| overflow(&file.sound, limit)) {
            let message =
                format!("a segment has outgrown its limit; {path} has {end} B of {limit}");
            return Err(Invariant::CONVERGES.broken(message));
        }
    }
    Ok(())
}

/// What a cluster of captures must reach.
pub struct SteadyState<'a> {
    /// Every running changefeed must get here, or finish.
    pub last: Ts,
    pub tables: BTreeSet<TableId>,
    /// The captures' numbers of tables must be within one of each other.
    pub balanced: bool,
    /// The changefeeds that depend on something which has failed for good.
    pub blocked: BTreeSet<String>,
    /// Puts a timestamp into words.
    pub at: &'a dyn Fn(Ts) -> String,
}

impl SteadyState<'_> {
    pub fn unsettled(&self, meta: &MetaState, nodes: usize) -> Option<String> {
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
        let (job, target) = (json_at(meta, &format!("job/{feed}")), ts_field(info, "target-ts"));
        let of = |kind: &str, id: &u64| json_at(meta, &format!("task/{kind}/{id}/{feed}"));
        let listed: Vec<_> =
            live.iter().map(|(id, _)| tables_in(&of("status", id), "tables")).collect();
        let running = info["phase"] == "running";
        let required = if running { self.tables.clone() } else { BTreeSet::new() };
        let loads = || listed.iter().map(BTreeSet::len);
        let operation = |(id, node): &(u64, String)| {
            let table = tables_in(&of("status", id), "operations").pop_first()?;
            Some(format!("{node} to finish its operation on table {table} of {feed}"))
        };
        if running && self.blocked.contains(feed) {
            None
        } else if let Some(operation) = live.iter().find_map(operation) {
            Some(operation)
        } else if info["phase"] == "removed" {
            Some(format!("the keys of {feed} to be deleted"))
        } else if running && job.is_null() {
            Some(format!("the owner to start {feed}"))
        } else if running && (ts_field(&job, "checkpoint-ts") < self.last || target <= self.last) {
            let [checkpoint, resolved] =
                ["checkpoint-ts", "resolved-ts"].map(|field| ts_field(&job, field));
            let [from, limit, to] = [checkpoint, resolved, self.last.min(target)].map(self.at);
            let holds_back = |((id, node), tables): (&(u64, String), &BTreeSet<TableId>)| {
                let position = of("position", id);
                let ids: Vec<u64> = tables.iter().map(|table| table.0).collect();
                if ts_field(&position, "checkpoint-ts") < resolved {
                    return Some(format!(
                        "{node} to write its tables {ids:?} downstream up to {limit}"
                    ));
                }
                let behind = ts_field(&position, "resolved-ts") <= resolved;
                behind.then(|| format!("{node} to receive its tables {ids:?} past {limit}"))
            };
            let who = live.iter().zip(&listed).find_map(holds_back);
            let who = who.unwrap_or_else(|| format!("the owner, {}", live[0].1));
            Some(format!("{who}, so that {feed} can go from {from} to {to}"))
        } else if listed.iter().flatten().copied().collect::<BTreeSet<_>>() != required {
            Some(format!("the owner to give each table of {feed}, and no other, a capture"))
        } else {
            (self.balanced && loads().max() > loads().min().map(|least| least + 1))
                .then(|| format!("{feed} to be balanced"))
        }
    }
}

/// A reader has confirmed these positions, so its slot must have reached them, unless it is gone.
pub fn check_confirmed(
    model: &SourceModel,
    name: &str,
    positions: &BTreeMap<NodeId, Ts>,
) -> Verdict {
    let Some(slot) = model.slots.get(name) else { return Ok(()) };
    let behind = positions.iter().find(|(node, ts)| slot.checkpoint_on(**node) < **ts);
    behind.map_or(Ok(()), |(node, ts)| {
        let detail = format!("{name} is below {} on data node {node}", model.at(*ts));
        Err(Invariant::CONVERGES.broken(format!("a confirmation has not moved its slot; {detail}")))
    })
}

/// A new table has gone to `holder`, whose tables must have had the least total workload.
pub fn check_placement(holder: &str, totals: &BTreeMap<&str, u32>) -> Verdict {
    let message = format_args!(
        "a new table went to a busier capture; {holder} has it, and the workloads were {totals:?}"
    );
    require(totals.get(holder) == totals.values().min(), Invariant::CONVERGES, message)
}
