//! Simpler versions of a JSON value, knowing nothing of what it means.

use serde_json::Value;

/// Each value that differs from `value` in one place, boldest first. The scenario's types and its
/// `validate` weed out those that make no sense.
pub(super) fn simpler(value: &Value) -> Vec<Value> {
    match value {
        Value::Bool(true) => vec![false.into()],
        Value::Number(number) => {
            let Some(n) = number.as_u64() else { return vec![0.into()] };
            let round = 10_u64.pow(n.checked_ilog10().unwrap_or(0));
            let mut lower = vec![0, 1, n / 8, n / 2, n / round * round];
            lower.retain(|candidate| *candidate < n);
            lower.sort_unstable();
            lower.dedup();
            lower.into_iter().map(Value::from).collect()
        }
        Value::String(text) if text.chars().count() > 16 => {
            vec![text.chars().take(8).collect::<String>().into()]
        }
        Value::Array(items) => {
            let mut found = Vec::new();
            if items.len() > 2 {
                let (front, back) = items.split_at(items.len() / 2);
                found.extend([front.into(), back.into()]);
            }
            found.extend((0..items.len()).map(|i| [&items[..i], &items[i + 1..]].concat().into()));
            for (index, item) in items.iter().enumerate() {
                found.extend(simpler(item).into_iter().map(|new| replaced(value, index, new)));
            }
            found
        }
        Value::Object(fields) => (fields.iter())
            .flat_map(|(key, field)| {
                simpler(field).into_iter().map(move |new| replaced(value, key, new))
            })
            .collect(),
        _ => Vec::new(),
    }
}

pub(super) fn replaced(whole: &Value, at: impl serde_json::value::Index, part: Value) -> Value {
    let mut whole = whole.clone();
    if let Some(slot) = whole.get_mut(at) {
        *slot = part;
    }
    whole
}
