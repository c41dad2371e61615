//! Checks each batch that a reader delivers, and that neither a reader nor a slot has passed a
//! change that is not downstream.

use std::collections::{BTreeMap, BTreeSet};

use crashlab_core::binlog::{Batch, Record, RecordKind};
use crashlab_core::{NodeId, TableId, Ts};
use crashlab_sim::Violation;

use crate::invariants::{CHECKPOINT_COVERED, NO_PHANTOM, SLOT_SAFE, TABLE_ORDER};
use crate::shards::{Change, Model, key_and_text};

/// What one slot's consumer has made durable.
#[derive(Default)]
pub(super) struct Downstream {
    pub(super) changes: BTreeSet<Change>,
    pub(super) positions: BTreeMap<NodeId, Ts>,
    /// What its reader has called complete.
    pub(super) complete: Ts,
}

pub(super) fn covered(
    model: &Model,
    downstreams: &BTreeMap<String, Downstream>,
) -> Result<(), Violation> {
    for (name, slot) in &model.slots {
        let downstream = downstreams.get(name);
        let owed = model
            .facts(slot.start, Ts::MAX)
            .filter(|((_, table, _), _)| slot.table == Some(*table));
        for (change, fact) in
            owed.filter(|(change, _)| downstream.is_none_or(|d| !d.changes.contains(change)))
        {
            let complete = downstream.map(|downstream| downstream.complete).unwrap_or_default();
            let (invariant, claim) = match fact.node.map(|node| slot.checkpoint_on(node)) {
                _ if complete >= change.0 => {
                    (CHECKPOINT_COVERED, format!("a reader calls {} complete", model.at(complete)))
                }
                Some(passed) if passed >= change.0 => {
                    (SLOT_SAFE, format!("slot {name} has passed {}", model.at(passed)))
                }
                _ => continue,
            };
            let message = format!("{claim}, and {} is not downstream", model.describe(*change));
            return Err(invariant.broken(message).about(format_args!("table {}", change.1)));
        }
    }
    Ok(())
}

/// Gives the changes of a batch that follows `after`.
pub(super) fn batch(
    model: &mut Model,
    (table, after, selective): (TableId, Ts, bool),
    Batch { node, records, through, .. }: Batch,
) -> Result<Vec<Change>, Violation> {
    let broken = |what: &str| TABLE_ORDER.broken(format!("a batch of table {table} {what}"));
    if !records.is_sorted_by(|a, b| (a.csn, a.order) < (b.csn, b.order)) {
        return Err(broken("is out of order"));
    } else if through > model.now() || records.iter().any(|r| r.csn <= after || r.csn > through) {
        return Err(broken("reaches outside its window"));
    }
    let (mut changes, mut before) = (Vec::new(), None);
    for Record { csn, kind, mut values, .. } in records {
        if selective {
            values.reverse();
        }
        let row = key_and_text(&values).filter(|_| !selective || values.len() == 2);
        let (key, text) = row.ok_or_else(|| {
            NO_PHANTOM.broken(format!("a record of table {table} has other columns"))
        })?;
        let (change, earlier) = ((csn, table, key), (csn.previous(), table, key));
        let wanted = (kind == RecordKind::Update && !selective).then_some(change);
        if before.take() != wanted || (selective && kind == RecordKind::Before) {
            return Err(broken("has a before image out of place"));
        }
        if kind != RecordKind::Update {
            let replaced = Some(&*text).filter(|_| kind != RecordKind::Insert);
            model.check_read(earlier, earlier.0, replaced, Ts::MAX)?;
        }
        if kind == RecordKind::Before {
            before = Some(change);
        } else {
            model.witness(
                change,
                Some(&*text).filter(|_| kind != RecordKind::Delete),
                Some(node),
            )?;
            changes.push(change);
        }
    }
    Ok(changes)
}
