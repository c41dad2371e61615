//! Puts what the encoders finish in any order back in the order of admission.

use std::collections::BTreeMap;

use crashlab_env::{Bug, Probe};

use crate::change::TableName;

/// Planted where encoded transactions are released.
pub const DEFRAGMENTER_BYPASSED: Bug = Bug::new(
    "sink-defragmenter-bypassed",
    "Encoded transactions reach workers in the order they finish",
);

pub(super) const HELD_BACK: Probe = Probe::new("sink-fragment-held-back");

/// Numbers start at 1 and have no gaps.
pub(super) struct Defragmenter<T> {
    released: u64,
    early: BTreeMap<u64, T>,
}

impl<T> Defragmenter<T> {
    pub(super) fn new() -> Self {
        Self { released: 0, early: BTreeMap::new() }
    }

    /// Takes one item, and gives those that are now in turn.
    pub(super) fn push(&mut self, number: u64, item: T) -> Vec<T> {
        self.early.insert(number, item);
        let next = || self.early.remove(&(self.released + 1)).inspect(|_| self.released += 1);
        std::iter::from_fn(next).collect()
    }
}

/// The worker of a table. All its partitions and versions go to one, which keeps them in order.
pub(super) fn worker_of(name: &TableName, workers: usize) -> usize {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(name.schema.as_bytes());
    hasher.update(name.table.as_bytes());
    hasher.finalize() as usize % workers
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn tables_go_to_the_workers_that_ticdc_gives_them() {
        let name = TableName::new("depot", "bins");
        assert_eq!((worker_of(&name, usize::MAX), worker_of(&name, 16)), (2_186_209_530, 10));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn each_item_is_released_as_soon_as_all_before_it_are(order in Just(Vec::from_iter(1..=12_u64)).prop_shuffle()) {
            let (mut defragmenter, mut released) = (Defragmenter::new(), Vec::new());
            for (count, number) in (1..).zip(&order) {
                released.extend(defragmenter.push(*number, *number));
                prop_assert_eq!(&released, &Vec::from_iter((1..).take_while(|n| order[..count].contains(n))));
            }
        }
    }
}
