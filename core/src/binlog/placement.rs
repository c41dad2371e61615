//! Which data node a key belongs to.
//!
//! A new key goes to the node with the highest hash of both. Adding a node changes that only to the
//! new one, so a key can be only on one of the nodes that were ever its home.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::change::{Row, Wire};
use crate::{NodeId, Ts};

/// A key as regions store it. It is never empty.
pub(super) fn stored_key(key: &Row) -> Vec<u8> {
    let mut bytes = Vec::new();
    key.put(&mut bytes);
    bytes
}

/// The nodes that have been the key's home, oldest first. The last is its home now.
pub(super) fn homes(nodes: &[(NodeId, Ts)], key: &Row) -> Vec<NodeId> {
    let (key, mut best) = (stored_key(key), None);
    let mut homes = Vec::new();
    for together in nodes.chunk_by(|a, b| a.1 == b.1) {
        let scores = together.iter().map(|(node, _)| (xxh3_64_with_seed(&key, node.0), *node));
        let winner = scores.max().filter(|winner| Some(*winner) > best);
        homes.extend(winner.map(|(_, node)| node));
        best = winner.or(best);
    }
    homes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::change::Value;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_new_node_only_ever_takes_keys(key: i64, ids in prop::collection::btree_set(any::<u64>(), 2..8)) {
            let key = vec![Value::Int(key)];
            let nodes: Vec<_> = ids.into_iter().zip(0..).map(|(id, ts)| (NodeId(id), Ts(ts))).collect();
            let (before, after) = (homes(&nodes[..nodes.len() - 1], &key), homes(&nodes, &key));
            prop_assert!(after == before || after == [before, vec![nodes[nodes.len() - 1].0]].concat());
            let at_once: Vec<_> = nodes.iter().map(|(node, _)| (*node, Ts(0))).collect();
            prop_assert_eq!(homes(&at_once, &key), &after[after.len() - 1..]);
        }
    }
}
