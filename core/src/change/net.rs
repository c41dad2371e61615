//! Reduces a transaction to one change per key, so that any piece of it can be applied twice.

use std::collections::BTreeMap;

use super::{Row, RowChange, TableSchema, key_of};

#[derive(Default)]
struct Net {
    old: Option<Row>,
    new: Option<Row>,
    /// `new` came by an update of another key.
    moved_in: bool,
}

/// The same effect with one change per key: deletes, then updates, then inserts. An update of the
/// primary key becomes a delete and an insert. A table without a key is left as it is.
pub(crate) fn net(schema: &TableSchema, rows: Vec<RowChange>) -> Vec<RowChange> {
    let single = matches!(rows.as_slice(), [] | [RowChange::Insert(_) | RowChange::Delete(_)]);
    if single || !schema.has_key() {
        return rows;
    }
    let mut keys: BTreeMap<Row, Net> = BTreeMap::new();
    for change in rows {
        let (old, new) = match change {
            RowChange::Insert(new) => (None, Some(new)),
            RowChange::Update(old, new) => (Some(old), Some(new)),
            RowChange::Delete(old) => (Some(old), None),
        };
        let is_update = old.is_some() && new.is_some();
        let from = old.map(|old| {
            let key = key_of(&schema.columns, &old);
            let net = keys.entry(key.clone()).or_default();
            // When one statement swaps or shifts keys, a row can be listed as arriving before the
            // row that it displaces is listed as leaving.
            let displaced =
                is_update && net.moved_in && net.old.is_none() && net.new.as_ref() != Some(&old);
            if displaced || net.new.take().is_none() {
                net.old.get_or_insert(old);
            }
            net.moved_in &= displaced;
            key
        });
        if let Some(new) = new {
            let key = key_of(&schema.columns, &new);
            let moved_in = from.is_some_and(|from| from != key);
            let net = keys.entry(key).or_default();
            (net.new, net.moved_in) = (Some(new), moved_in);
        }
    }
    let mut rows: Vec<RowChange> =
        keys.into_values().filter_map(|net| RowChange::from_images(net.old, net.new)).collect();
    rows.sort_by_key(|change| match change {
        RowChange::Delete(_) => 0,
        RowChange::Update(..) => 1,
        RowChange::Insert(_) => 2,
    });
    rows
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Ts;
    use crate::change::{Column, ColumnType, TableName, Value};

    fn schema() -> TableSchema {
        let columns = vec![Column::key("id", ColumnType::Int), Column::new("v", ColumnType::Int)];
        TableSchema::new(TableName::new("d", "t"), Ts(1), columns)
    }

    fn row(id: i64, value: i64) -> Row {
        vec![Value::Int(id), Value::Int(value)]
    }

    #[test]
    fn one_statement_can_swap_two_keys() {
        let swap = vec![
            RowChange::Update(row(1, 10), row(2, 10)),
            RowChange::Update(row(2, 20), row(1, 20)),
        ];
        let expected =
            [RowChange::Update(row(1, 10), row(1, 20)), RowChange::Update(row(2, 20), row(2, 10))];
        assert_eq!(net(&schema(), swap), expected);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn it_has_the_same_effect_with_one_change_per_key(
            before in prop::collection::btree_map(0..4_i64, 0..3_i64, 0..4),
            edits in prop::collection::vec((0..4_i64, prop::option::of((0..4_i64, 0..3_i64))), 0..8),
        ) {
            let (mut after, mut rows) = (before.clone(), Vec::new());
            for (id, to) in edits {
                let old = after.remove(&id).map(|value| row(id, value));
                let new = to.filter(|(id, _)| !after.contains_key(id)).map(|(id, value)| {
                    after.insert(id, value);
                    row(id, value)
                });
                rows.extend(RowChange::from_images(old, new));
            }
            let table = |rows: BTreeMap<i64, i64>| rows.into_iter().map(|(id, v)| (Value::Int(id), row(id, v)));
            let mut state: BTreeMap<Value, Row> = table(before).collect();
            let mut seen = Vec::new();
            for change in net(&schema(), rows) {
                let id = change.rows().next().unwrap()[0].clone();
                prop_assert!(!seen.contains(&id) && change.rows().all(|row| row[0] == id));
                prop_assert_eq!(state.remove(&id), change.images().0.cloned());
                state.extend(change.images().1.map(|new| (id.clone(), new.clone())));
                seen.push(id);
            }
            prop_assert_eq!(state, table(after).collect::<BTreeMap<_, _>>());
        }
    }
}
