use bytes::Bytes;

use crate::{Condition, ObjectKey, ObjectStore, StoreError};

fn key(text: &str) -> ObjectKey {
    ObjectKey::new(text).unwrap()
}

/// Checks an empty [`ObjectStore`].
pub async fn object_store(store: &dyn ObjectStore) {
    conditions(store).await;
    races(store).await;
    listings(store).await;
}

async fn conditions(store: &dyn ObjectStore) {
    let at = key("a/b c/é%2F.x");
    let put = |text: &'static str, condition| store.put(&at, Bytes::from(text), condition);
    assert_eq!(store.get(&at).await, Err(StoreError::NotFound));
    store.delete(&at).await.unwrap();

    let first = put("one", Condition::Absent).await.unwrap();
    assert_eq!(put("one", Condition::Absent).await, Err(StoreError::ConditionFailed));
    assert_eq!(store.get(&at).await.unwrap().etag, first);
    assert_eq!(store.get(&key("a/b c")).await, Err(StoreError::NotFound), "a prefix is no object");
    let second = put("two", Condition::Matches(first.clone())).await.unwrap();
    assert_eq!(put("three", Condition::Matches(first)).await, Err(StoreError::ConditionFailed));
    assert_eq!(store.get(&at).await.unwrap().data, "two");
    put("", Condition::Always).await.unwrap();
    assert_eq!(store.get(&at).await.unwrap().data, "");

    store.delete(&at).await.unwrap();
    assert_eq!(put("four", Condition::Matches(second)).await, Err(StoreError::ConditionFailed));
    assert_eq!(store.get(&at).await, Err(StoreError::NotFound));
}

async fn races(store: &dyn ObjectStore) {
    let at = key("race");
    let put = |text: &'static str| store.put(&at, Bytes::from(text), Condition::Absent);
    let winner = match tokio::join!(put("a"), put("b")) {
        (Ok(_), Err(StoreError::ConditionFailed)) => "a",
        (Err(StoreError::ConditionFailed), Ok(_)) => "b",
        other => panic!("exactly one create must win: {other:?}"),
    };
    assert_eq!(store.get(&at).await.unwrap().data, winner);
    store.delete(&at).await.unwrap();
}

async fn listings(store: &dyn ObjectStore) {
    let keys = ["d-1", "d/e/1", "d/e/2", "d/ef", "d/f", "g"].map(key);
    for key in &keys {
        store.put(key, Bytes::new(), Condition::Always).await.unwrap();
    }
    for (prefix, expected) in [
        ("", 0..6),
        ("d", 0..5),
        ("d/", 1..5),
        ("d/e", 1..4),
        ("d/e/", 1..3),
        ("g/", 0..0),
        ("x/y", 0..0),
        ("../", 0..0),
    ] {
        assert_eq!(store.list_all(prefix).await.unwrap(), keys[expected], "under {prefix:?}");
    }
}
