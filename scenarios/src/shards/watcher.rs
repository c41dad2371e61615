//! Follows the source's keys in the meta store, as an outsider would. It checks that the oracle, the
//! slots and the floor never go back, that the floor passes no slot, and that none expires early.

use std::time::Duration;

use crashlab_core::{NodeId, TableId, Ts};
use crashlab_env::meta_store::Changes;
use crashlab_sim::Violation;
use serde_json::Value;

use super::model::{Model, Slot, Table};
use crate::invariants::{SLOT_SAFE, WATERMARK_MONOTONIC};

const PREFIX: &str = "crashlab/source/v1/";

fn ts(value: &Value) -> Ts {
    Ts(value.as_u64().unwrap_or_default())
}

impl Model {
    /// The lowest ts that a slot has passed, and its name.
    pub(crate) fn slowest_slot(&self) -> Option<(Ts, &str)> {
        let passed = |slot: &Slot| {
            let nodes =
                slot.table.iter().filter_map(|table| self.tables.get(table)).flat_map(|t| &t.nodes);
            nodes
                .map(|(node, added)| slot.checkpoint_on(*node).max(*added))
                .min()
                .unwrap_or(slot.checkpoint)
        };
        self.slots.iter().map(|(name, slot)| (passed(slot), name.as_str())).min()
    }

    /// Says whether a slot has changed.
    pub(super) fn observe(
        &mut self,
        (now, slot_ttl): (Duration, Duration),
        author: Option<&str>,
        changes: &Changes,
    ) -> Result<bool, Violation> {
        let fell = |what: &str| Err(WATERMARK_MONOTONIC.broken(format!("{what} went back")));
        let mut slot_changed = false;
        for (key, stored) in &changes.keys {
            let Some(key) = key.strip_prefix(PREFIX) else { continue };
            let value =
                stored.as_ref().and_then(|stored| serde_json::from_slice(&stored.value).ok());
            match (key.split_once('/').unwrap_or((key, "")), value.unwrap_or(Value::Null)) {
                (("oracle", _), stamp) if ts(&stamp["ts"]) <= self.now() => {
                    return fell("the oracle");
                }
                (("oracle", _), stamp) => self.stamps.push(ts(&stamp["ts"])),
                (("floor", _), floor) if ts(&floor) < self.floor => return fell("the floor"),
                (("floor", _), floor) => self.floor = ts(&floor),
                (("catalog", _), change) => self.observe_catalog(&change),
                (("slot", name), Value::Null) => {
                    let idle = self.slots.remove(name).map(|slot| now - slot.changed_at);
                    // A clock may run a quarter fast.
                    let early = idle.filter(|idle| *idle * 5 / 4 < slot_ttl);
                    if let Some((author, idle)) =
                        author.filter(|a| a.starts_with("data-")).zip(early)
                    {
                        let message = format!("{author} removed slot {name} after only {idle:?}");
                        return Err(SLOT_SAFE.broken(message));
                    }
                }
                (("slot", name), value) => {
                    let (old, checkpoint) = (self.slots.remove(name), ts(&value["checkpoint"]));
                    let nodes = value["nodes"].as_object().into_iter().flatten();
                    let nodes = nodes.filter_map(|(id, at)| {
                        Some((NodeId(id.parse().ok()?), ts(&at["checkpoint"])))
                    });
                    let new = Slot {
                        table: value["table"].as_u64().map(TableId),
                        start: old.as_ref().map_or(checkpoint, |old| old.start),
                        checkpoint,
                        nodes: nodes.collect(),
                        changed_at: now,
                    };
                    let lower = |old: Slot| {
                        checkpoint < old.checkpoint
                            || old.nodes.iter().any(|(id, ts)| new.checkpoint_on(*id) < *ts)
                    };
                    if old.is_some_and(lower) {
                        return fell(&format!("slot {name}"));
                    }
                    self.slots.insert(name.to_owned(), new);
                    slot_changed = true;
                }
                _ => {}
            }
        }
        match self.slowest_slot().filter(|(passed, _)| *passed < self.floor) {
            Some((passed, name)) => Err(SLOT_SAFE.broken(format!(
                "records up to {} may be dropped, and slot {name} is at {}",
                self.at(self.floor),
                self.at(passed)
            ))),
            None => Ok(slot_changed),
        }
    }

    fn observe_catalog(&mut self, change: &Value) {
        let (at, name) = (ts(&change["ts"]), change["table"].as_str().unwrap_or_default());
        let created = || Table { name: name.to_owned(), created: at, ..Table::default() };
        let table = self.tables.entry(TableId(ts(&change["id"]).0)).or_insert_with(created);
        let nodes = change["nodes"].as_array().into_iter().flatten().skip(table.nodes.len());
        table.nodes.extend(nodes.map(|node| (NodeId(ts(&node[0]).0), at)));
        if change["kind"] == "drop-table" {
            table.dropped = Some(at);
        } else if change["kind"] == "add-column" {
            let column = &change["columns"][2 + table.added.len()];
            table.added.push((at, column["default"]["int"].as_i64().unwrap_or_default()));
        }
    }
}
