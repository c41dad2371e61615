use std::time::Duration;

use crate::Env;
use crate::meta_store::{
    Compare, LEASE_TTL_MIN, MetaError, MetaStore, Revision, TXN_OPS_MAX, TXN_SIZE_MAX, Txn, Write,
};

fn put(key: &str, value: &'static str) -> Write {
    Write::Put(key.into(), value.into(), None)
}

fn always(writes: impl Into<Vec<Write>>) -> Txn {
    Txn { compares: Vec::new(), writes: writes.into() }
}

/// Checks an empty [`MetaStore`]. It takes a few seconds of `env`'s time, for a lease to expire.
pub async fn meta_store(env: &impl Env, store: &dyn MetaStore) {
    transactions(store).await;
    watches(store).await;
    leases(env, store).await;
}

async fn transactions(store: &dyn MetaStore) {
    let start = store.list("").await.unwrap().revision;
    let if_at = |at, write| {
        store.commit(Txn {
            compares: vec![Compare::Modified("t/a".into(), at)],
            writes: vec![write],
        })
    };
    let first = if_at(Revision(0), put("t/a", "1")).await.unwrap();
    assert_eq!(first.0, start.0 + 1);
    assert_eq!(if_at(Revision(0), put("t/b", "1")).await, Err(MetaError::CompareFailed));
    let second = if_at(first, put("t/a", "1")).await.unwrap();
    assert_eq!(second.0, first.0 + 1, "the same value again is a change");
    assert_eq!(store.commit(always([Write::Delete("t/none".into())])).await, Ok(second));
    let absent = Txn { compares: vec![Compare::Exists("t/none".into())], writes: vec![] };
    assert_eq!(store.commit(absent).await, Err(MetaError::CompareFailed));

    let many: Vec<Write> = (0..=TXN_OPS_MAX).map(|n| put(&format!("t/{n}"), "")).collect();
    let large = Write::Put("t/b".into(), vec![0; TXN_SIZE_MAX + 1].into(), None);
    for refused in [many, vec![large], vec![put("t/b", "1"), put("t/b", "2")]] {
        assert!(matches!(store.commit(always(refused)).await, Err(MetaError::Refused(_))));
    }
    let listed = store.list("t/").await.unwrap().keys;
    let listed: Vec<_> = listed
        .iter()
        .flat_map(|(key, stored)| stored.iter().map(move |s| (&**key, s.created, s.modified)))
        .collect();
    assert_eq!(listed, [("t/a", first, second)]);
}

async fn watches(store: &dyn MetaStore) {
    let start = store.list("").await.unwrap().revision;
    store.commit(always([put("w/a", "1"), put("w/b", "1"), put("x", "1")])).await.unwrap();
    store.commit(always([put("x", "2")])).await.unwrap();
    let mut watch = store.watch("w/", start).await.unwrap();
    let collect = async {
        let mut seen = Vec::new();
        while seen.len() < 2 {
            seen.extend(watch.next().await.unwrap());
        }
        seen
    };
    let (seen, last) = tokio::join!(collect, store.commit(always([Write::Delete("w/a".into())])));
    assert_eq!((seen[0].revision.0, seen[0].keys.len()), (start.0 + 1, 2));
    assert_eq!((Ok(seen[1].revision), &seen[1].keys[..]), (last, &[("w/a".to_owned(), None)][..]));
}

async fn leases(env: &impl Env, store: &dyn MetaStore) {
    let (kept, lapsing) = (
        store.grant(Duration::from_secs(1)).await.unwrap(),
        store.grant(LEASE_TTL_MIN).await.unwrap(),
    );
    let attach = |key: &str, lease| Write::Put(key.into(), "".into(), Some(lease));
    store
        .commit(always([attach("l/a", kept), attach("l/b", kept), attach("l/c", lapsing)]))
        .await
        .unwrap();
    for _ in 0..3 {
        env.sleep(LEASE_TTL_MIN * 3 / 5).await;
        store.keep_alive(kept).await.unwrap();
    }
    assert_eq!(store.keep_alive(lapsing).await, Err(MetaError::LeaseEnded));
    assert_eq!(store.commit(always([attach("l/c", lapsing)])).await, Err(MetaError::LeaseEnded));
    let before = store.list("l/").await.unwrap();
    assert_eq!(before.keys.len(), 2);
    store.revoke(kept).await.unwrap();
    let after = store.list("l/").await.unwrap();
    assert_eq!((after.keys.len(), after.revision.0), (0, before.revision.0 + 1));
}
