//! Where tables go. A table goes to the capture with the least total workload, and the lowest id wins
//! a tie. A rebalance evens out the numbers of tables instead, since workloads keep changing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{FeedState, Patch, Stage};
use crate::{CaptureId, TableId, Ts};

/// What a capture runs.
#[derive(Clone, Copy)]
struct Load {
    tables: usize,
    workload: u64,
}

/// One tick's adds and removals, and the loads that they lead to.
pub(super) struct Pass<'a> {
    state: &'a FeedState,
    checkpoint: Ts,
    patches: &'a mut Vec<Patch>,
    loads: BTreeMap<CaptureId, Load>,
    removed: BTreeSet<TableId>,
}

impl<'a> Pass<'a> {
    pub(super) fn new(state: &'a FeedState, checkpoint: Ts, patches: &'a mut Vec<Patch>) -> Self {
        let load = |capture: &CaptureId| {
            let listed =
                state.statuses.get(capture).into_iter().flat_map(|status| status.tables.keys());
            let workload =
                listed.clone().map(|table| u64::from(state.workload(*capture, *table))).sum();
            (*capture, Load { tables: listed.count(), workload })
        };
        Self {
            state,
            checkpoint,
            patches,
            loads: state.captures.iter().map(load).collect(),
            removed: BTreeSet::new(),
        }
    }

    fn remove(&mut self, from: CaptureId, table: TableId) -> bool {
        let listed =
            self.state.statuses.get(&from).is_some_and(|status| status.tables.contains_key(&table));
        let removes = listed && self.removed.insert(table);
        if removes {
            self.patches.push(Patch::Remove(from, table, self.checkpoint));
            self.loads.entry(from).and_modify(|load| {
                load.tables -= 1;
                load.workload -= u64::from(self.state.workload(from, table));
            });
        }
        removes
    }

    pub(super) fn taken(&self) -> usize {
        self.removed.len()
    }

    /// Removes a table, unless it is still being added.
    pub(super) fn take(&mut self, from: CaptureId, table: TableId) -> bool {
        let operation =
            self.state.statuses.get(&from).and_then(|status| status.operations.get(&table));
        operation.is_none_or(|operation| operation.stage == Stage::Finished)
            && self.remove(from, table)
    }

    /// Removes the held tables that are not required, and gives the required ones that nobody holds.
    pub(super) fn remove_surplus(
        &mut self,
        holders: &[(TableId, CaptureId)],
        required: &BTreeSet<TableId>,
    ) -> Vec<TableId> {
        let (mut required, mut unplaced) = (required.iter().copied().peekable(), Vec::new());
        for (table, capture) in holders {
            unplaced.extend(std::iter::from_fn(|| required.next_if(|wanted| wanted < table)));
            if required.next_if_eq(table).is_none() {
                self.remove(*capture, *table);
            }
        }
        unplaced.extend(required);
        unplaced
    }

    /// `tables` ascend. Those with a live target go first, so that the others can even the loads out.
    pub(super) fn place(
        &mut self,
        tables: &[TableId],
        targets: &mut BTreeMap<TableId, CaptureId>,
        is_rebalancing: bool,
    ) {
        let weight = |load: &Load| if is_rebalancing { load.tables as u64 } else { load.workload };
        let aimed: BTreeMap<TableId, CaptureId> = targets
            .extract_if(.., |table, _| tables.binary_search(table).is_ok())
            .filter(|(_, target)| self.loads.contains_key(target))
            .collect();
        let free =
            tables.iter().filter(|table| !aimed.contains_key(table)).map(|table| (*table, None));
        self.patches.reserve(tables.len());
        for (table, target) in aimed.iter().map(|(table, to)| (*table, Some(*to))).chain(free) {
            let lightest = || {
                self.loads.iter().min_by_key(|(_, load)| weight(load)).map(|(capture, _)| *capture)
            };
            let Some(capture) = target.or_else(lightest) else { return };
            self.patches.push(Patch::Add(capture, table, self.checkpoint));
            self.loads.entry(capture).and_modify(|load| {
                load.tables += 1;
                load.workload += 1;
            });
        }
    }

    /// Removes the fewest tables that let `total` end evenly spread. False if some were busy.
    pub(super) fn rebalance(&mut self, total: usize) -> bool {
        let mut heaviest: Vec<(CaptureId, usize)> =
            self.loads.iter().map(|(capture, load)| (*capture, load.tables)).collect();
        heaviest.sort_by_key(|(_, load)| Reverse(*load));
        let (state, captures, mut complete) = (self.state, heaviest.len(), true);
        for (rank, (capture, load)) in heaviest.into_iter().enumerate() {
            let excess =
                load.saturating_sub(total / captures + usize::from(rank < total % captures));
            let tables =
                state.statuses.get(&capture).into_iter().flat_map(|status| status.tables.keys());
            complete &=
                tables.filter(|table| self.take(capture, **table)).take(excess).count() == excess;
        }
        complete
    }
}
