//! Puts the records of a table's data nodes into commit order.

use std::collections::BTreeMap;

use crate::Ts;
use crate::binlog::{Record, RecordKind};
use crate::change::RowChange;

#[derive(Default)]
pub(super) struct Merge(BTreeMap<Ts, Vec<RowChange>>);

impl Merge {
    /// Takes whole transactions, each once.
    pub(super) fn push(&mut self, records: Vec<Record>) {
        let mut before = None;
        for Record { csn, kind, values, .. } in records {
            let change = match kind {
                RecordKind::Before => {
                    before = Some(values);
                    continue;
                }
                RecordKind::Delete => RowChange::from_images(Some(values), None),
                RecordKind::Insert | RecordKind::Update => {
                    RowChange::from_images(before.take(), Some(values))
                }
            };
            self.0.entry(csn).or_default().extend(change);
        }
    }

    /// The next transaction, if it is no later than a ts that is complete.
    pub(super) fn pop(&mut self, complete: Ts) -> Option<(Ts, Vec<RowChange>)> {
        Some(self.0.first_entry().filter(|first| *first.key() <= complete)?.remove_entry())
    }
}
