//! The simulated object store.

use std::collections::BTreeSet;
use std::time::Duration;

use crashlab_env::{Condition, ObjectKey};
use crashlab_sim::{Script, SimStore};
use futures_util::FutureExt;

#[test]
fn it_keeps_the_contract_with_any_paging_and_order() {
    let listing = |seed| {
        Script::new(seed).run(|world| async move {
            let store = SimStore::new(&world, "store").client(&world.env());
            crashlab_env::contract::object_store(&*store).await;
            let page = store.list("", None).await.unwrap();
            (page.next.is_some(), page.keys.is_sorted())
        })
    };
    let kinds: BTreeSet<(bool, bool)> = (0..40).map(|seed| listing(seed).unwrap()).collect();
    assert_eq!(kinds.len(), 4, "paged or not, and in order or not");
}

#[test]
fn a_put_lands_after_its_sender_has_died() {
    let counts = Script::new(0).run(|world| async move {
        let (store, node) = (SimStore::new(&world, "store"), world.node("node-1"));
        let sender = store.clone();
        let life = node.run(|env| async move {
            let (client, key) = (sender.client(&env), ObjectKey::new("k").unwrap());
            assert!(client.put(&key, "v".into(), Condition::Always).now_or_never().is_none());
        });
        life.await.unwrap();
        let at_death = store.objects().0.len();
        world.sleep(Duration::from_secs(1)).await;
        (at_death, store.objects().0.len())
    });
    assert_eq!(counts, Ok((0, 1)));
}
