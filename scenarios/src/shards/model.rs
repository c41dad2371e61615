//! What the source holds, built from its clients' calls and replies and from the meta store.
//!
//! A transaction of unknown outcome becomes a fact when one of its rows is seen downstream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::change::{Replica, Row, TableName, Value};
use crashlab_core::{NodeId, TableId, Ts};
use crashlab_sim::Violation;

use crate::invariants::{ACKED_DURABLE, NO_PHANTOM};

/// One key's change by one commit.
pub(crate) type Change = (Ts, TableId, i64);

#[derive(Clone, Debug)]
pub(crate) struct Fact {
    /// The row as it was sent, or `None` for a delete.
    row: Option<Row>,
    /// Unknown for an unanswered delete that was seen downstream.
    pub(crate) node: Option<NodeId>,
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    pub(super) name: String,
    pub(super) created: Ts,
    pub(crate) dropped: Option<Ts>,
    /// Each with when it was added.
    pub(crate) nodes: Vec<(NodeId, Ts)>,
    /// When each further column was added, and its default.
    pub(super) added: Vec<(Ts, i64)>,
}

/// A transaction that was sent to a data node.
#[derive(Debug)]
pub(super) struct Attempt {
    pub(super) table: TableId,
    pub(super) node: NodeId,
    /// The oracle's ts when it was sent.
    pub(super) began: Ts,
    pub(super) edits: BTreeMap<i64, Option<Row>>,
    pub(super) ts: Option<Ts>,
    /// It has had no definite answer.
    pub(super) open: bool,
}

#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) table: Option<TableId>,
    pub(crate) start: Ts,
    pub(crate) checkpoint: Ts,
    pub(crate) nodes: BTreeMap<NodeId, Ts>,
    pub(super) changed_at: Duration,
}

impl Slot {
    pub(crate) fn checkpoint_on(&self, node: NodeId) -> Ts {
        self.nodes.get(&node).map_or(self.checkpoint, |ts| self.checkpoint.max(*ts))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Model {
    /// Every timestamp that the oracle has given.
    pub(super) stamps: Vec<Ts>,
    pub(crate) tables: BTreeMap<TableId, Table>,
    pub(crate) slots: BTreeMap<String, Slot>,
    pub(crate) floor: Ts,
    pub(super) attempts: Vec<Attempt>,
    facts: BTreeMap<Change, Fact>,
}

fn text(row: Option<&Row>) -> Option<&str> {
    match row?.get(1)? {
        Value::Text(text) => Some(text),
        _ => None,
    }
}

/// The key and the text of a row.
pub(crate) fn key_and_text(row: &[Value]) -> Option<(i64, Arc<str>)> {
    match row {
        [Value::Int(key), Value::Text(text), ..] => Some((*key, text.clone())),
        _ => None,
    }
}

impl Model {
    pub(crate) fn now(&self) -> Ts {
        self.stamps.last().copied().unwrap_or_default()
    }

    /// How many timestamps the oracle had given by `ts`. Real ones jump with the clocks.
    pub(crate) fn ordinal(&self, ts: Ts) -> u64 {
        self.stamps.partition_point(|stamp| *stamp <= ts) as u64
    }

    /// A timestamp as people read it.
    pub(crate) fn at(&self, ts: Ts) -> String {
        format!("ts {}", self.ordinal(ts))
    }

    pub(crate) fn describe(&self, (ts, table, key): Change) -> String {
        format!("the change of k{key} in table {table} at {}", self.at(ts))
    }

    /// The tables that exist at `ts`.
    pub(crate) fn tables_at(&self, ts: Ts) -> impl Iterator<Item = (TableId, &Table)> {
        let exists =
            move |table: &Table| table.created <= ts && table.dropped.is_none_or(|at| at > ts);
        self.tables.iter().filter(move |(_, table)| exists(table)).map(|(id, table)| (*id, table))
    }

    pub(crate) fn named(&self, name: &TableName, ts: Ts) -> Option<TableId> {
        self.tables_at(ts).find(|(_, table)| table.name == name.table).map(|(id, _)| id)
    }

    /// The changes in `(after, through]` that are known to have been committed.
    pub(crate) fn facts(
        &self,
        after: Ts,
        through: Ts,
    ) -> impl DoubleEndedIterator<Item = (&Change, &Fact)> {
        let end = |ts| std::ops::Bound::Included((ts, TableId(u64::MAX), i64::MAX));
        let start = std::ops::Bound::Excluded((after, TableId(u64::MAX), i64::MAX));
        self.facts.range((start, end(through.max(after))))
    }

    fn latest(&self, (ts, table, key): Change) -> Option<(Ts, &Fact)> {
        let mut facts = self.facts(Ts(0), ts).rev();
        facts
            .find(|((_, of, at), _)| (*of, *at) == (table, key))
            .map(|((ts, ..), fact)| (*ts, fact))
    }

    /// The unanswered transactions that would leave this text in a key.
    fn open(&self, table: TableId, key: i64, left: Option<&str>) -> impl Iterator<Item = &Attempt> {
        let leaves =
            move |a: &Attempt| a.edits.get(&key).is_some_and(|row| text(row.as_ref()) == left);
        self.attempts.iter().filter(move |a| a.open && a.table == table && leaves(a))
    }

    fn phantom(&self, change: Change, why: &str) -> Violation {
        let about = format!("table {}", change.1);
        NO_PHANTOM.broken(format!("{} {why}", self.describe(change))).about(about)
    }

    /// Gives a transaction its commit ts, which makes facts of the rows that it put.
    fn settle(&mut self, attempt: usize, change @ (ts, ..): Change) -> Result<(), Violation> {
        let taken =
            self.attempts.iter().enumerate().any(|(at, a)| at != attempt && a.ts == Some(ts));
        let Attempt { table, node, began, edits, ts: known, .. } = &mut self.attempts[attempt];
        if taken || *known.get_or_insert(ts) != ts || ts <= *began {
            return Err(self.phantom(change, "is not at a commit ts of its own transaction"));
        }
        for (key, row) in edits.iter().filter(|(_, row)| row.is_some()) {
            self.facts.insert((ts, *table, *key), Fact { row: row.clone(), node: Some(*node) });
        }
        Ok(())
    }

    /// `existed` says, in the order of the keys, which had a row.
    pub(super) fn acknowledged(
        &mut self,
        attempt: usize,
        ts: Ts,
        existed: &[bool],
    ) -> Result<(), Violation> {
        self.attempts[attempt].open = false;
        let Attempt { table, node, .. } = self.attempts[attempt];
        let edits: Vec<_> =
            self.attempts[attempt].edits.iter().map(|(key, row)| (*key, row.is_none())).collect();
        for ((key, deletes), existed) in edits.into_iter().zip(existed) {
            self.settle(attempt, (ts, table, key))?;
            if *existed && deletes {
                self.facts.insert((ts, table, key), Fact { row: None, node: Some(node) });
            } else if !existed {
                self.check_read((ts.previous(), table, key), ts.previous(), None, Ts::MAX)?;
            }
        }
        Ok(())
    }

    /// Checks a change that has been seen downstream, where it left this text.
    pub(crate) fn witness(
        &mut self,
        change: Change,
        left: Option<&str>,
        node: Option<NodeId>,
    ) -> Result<(), Violation> {
        let (ts, table, key) = change;
        match self.facts.get(&change) {
            Some(fact) if text(fact.row.as_ref()) == left => return Ok(()),
            Some(_) => return Err(self.phantom(change, "has another value than was written")),
            None => {}
        }
        let fits = |a: &&Attempt| a.began < ts && a.ts.is_none_or(|known| known == ts);
        let found = self.open(table, key, left).find(fits).filter(|_| ts <= self.now());
        let found = found.ok_or_else(|| self.phantom(change, "was never committed"))?;
        match self.attempts.iter().position(|attempt| std::ptr::eq(attempt, found)) {
            Some(attempt) if left.is_some() => self.settle(attempt, change),
            // Deletes all look alike, so this one does not say whose it is.
            _ => {
                self.facts.insert(change, Fact { row: None, node });
                Ok(())
            }
        }
    }

    /// Checks what a key was found to hold at some moment from the change's ts up to `until`. Every
    /// transaction sent since `seen_since` would have been seen downstream if it had committed.
    pub(crate) fn check_read(
        &self,
        change @ (since, table, key): Change,
        until: Ts,
        found: Option<&str>,
        seen_since: Ts,
    ) -> Result<(), Violation> {
        let before = self.latest(change);
        let later = self.facts(since, until).filter(|((_, of, at), _)| (*of, *at) == (table, key));
        let mut held = later
            .map(|(_, fact)| fact.row.as_ref())
            .chain([before.and_then(|(_, f)| f.row.as_ref())]);
        let unseen = |a: &Attempt| a.began < seen_since && (found.is_none() || a.ts.is_none());
        if held.any(|row| text(row) == found) || self.open(table, key, found).any(unseen) {
            return Ok(());
        }
        let expected = before
            .map_or("no change".to_owned(), |(ts, _)| format!("the change at {}", self.at(ts)));
        let found = found.map_or("no row".to_owned(), |text| format!("{text:.12?}"));
        let message = format!("k{key} of table {table} should show {expected}, and has {found}");
        Err(ACKED_DURABLE.broken(message).about(format_args!("table {table}")))
    }

    /// How `replica` differs from what the commits in `(start, ts]` give. A table that has had no
    /// rows may be absent.
    pub(crate) fn difference(&self, start: Ts, ts: Ts, replica: &Replica) -> Option<String> {
        if let Some(name) = replica.tables().keys().find(|name| self.named(name, ts).is_none()) {
            return Some(format!("it has {name}, which does not exist"));
        }
        self.tables_at(ts).find_map(|(id, table)| {
            let defaults =
                table.added.iter().filter(|(at, _)| *at <= ts).map(|(_, n)| Value::Int(*n));
            let mut expected = BTreeMap::new();
            for ((.., key), fact) in self.facts(start, ts).filter(|((_, of, _), _)| *of == id) {
                let padded = |row: &Row| {
                    row.iter().cloned().chain(defaults.clone().skip(row.len() - 2)).collect()
                };
                expected.insert(*key, fact.row.as_ref().map::<Row, _>(padded));
            }
            let found = replica.tables().iter().find(|(name, _)| name.table == table.name);
            let found: Vec<&Row> =
                found.into_iter().flat_map(|(_, table)| table.rows.values()).collect();
            let expected: Vec<&Row> = expected.values().flatten().collect();
            let odd = found
                .iter()
                .chain(&expected)
                .find(|row| found.contains(row) != expected.contains(row))?;
            Some(format!("k{} of table {id} differs", key_and_text(odd).map_or(-1, |(key, _)| key)))
        })
    }
}
