//! The directory store: on the real disk, on the simulated one, and through crashes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_core::store::DirStore;
use crashlab_env::{Condition, ObjectKey, ObjectStore, StoreError, contract};
use crashlab_real::RealEnv;
use crashlab_sim::{
    About, FaultKind, Invariant, Reply, Scenario, SimEnv, Suite, Violation, Workload, World,
};
use parking_lot::Mutex;
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::simulated;

#[tokio::test(flavor = "multi_thread")]
async fn it_keeps_the_contract_on_the_real_disk() {
    let dir = tempfile::tempdir().unwrap();
    contract::object_store(
        &DirStore::open(RealEnv::new().unwrap().into(), dir.path().into()).await.unwrap(),
    )
    .await;
}

#[test]
fn it_keeps_the_contract_on_the_simulated_disk() {
    simulated(|env| async {
        contract::object_store(&DirStore::open(env.into(), "store".into()).await.unwrap()).await
    });
}

#[test]
fn two_stores_on_one_directory_cannot_both_create_a_key() {
    simulated(|env| async move {
        let (a, b) = (
            DirStore::open(env.clone().into(), "s".into()).await.unwrap(),
            DirStore::open(env.into(), "s".into()).await.unwrap(),
        );
        let key = ObjectKey::new("d/k").unwrap();
        let (a, b) = tokio::join!(
            a.put(&key, "a".into(), Condition::Absent),
            b.put(&key, "b".into(), Condition::Absent)
        );
        assert_eq!(a.err().xor(b.err()), Some(StoreError::ConditionFailed));
    });
}

#[test]
fn a_key_cannot_leave_its_root() {
    for key in
        ["../x", "a/../../x", "/etc", "a//b", "a/", "", ".lock", "a\\..", "a\0", &"x".repeat(256)]
    {
        assert!(ObjectKey::new(key).is_err(), "{key:?}");
    }
}

const KEYS: [&str; 3] = ["a", "d/b", "d/e/c"];
const KEPT: Invariant = Invariant::new("acked-durable", "What a call has done or shown stays so");

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct NoSettings {}

/// Puts this many bytes, or with 0 deletes. With `create`, only if the key is free.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Write {
    key: u8,
    size: u16,
    create: bool,
}

impl fmt::Display for Write {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

/// What each key may hold: one value, or more after writes of unknown outcome.
type Model = BTreeMap<ObjectKey, Vec<Option<Bytes>>>;

/// Reads every key, which settles it.
async fn settle(
    env: &SimEnv,
    model: &mut Model,
) -> Result<Result<DirStore, Violation>, StoreError> {
    let store = DirStore::open(env.clone().into(), "store".into()).await?;
    let listed = store.list_all("").await?;
    for (key, allowed) in model {
        let found = match store.get(key).await {
            Err(StoreError::NotFound) => None,
            found => Some(found?.data),
        };
        if !allowed.contains(&found) || listed.contains(key) != found.is_some() {
            return Ok(Err(
                KEPT.broken(format!("{key} holds {:?} bytes", found.map(|data| data.len())))
            ));
        }
        *allowed = vec![found];
    }
    Ok(Ok(store))
}

struct Crashes;

impl Scenario for Crashes {
    type Settings = NoSettings;
    type Op = Write;

    fn about() -> About {
        // Like any object store's client, it leaves checksums to what it stores.
        let undamaging = FaultKind::NODE_AND_DISK
            .iter()
            .filter(|kind| !matches!(kind, FaultKind::BitRot | FaultKind::BadBlock));
        About::new("dir-store", "The directory store")
            .invariants(&[KEPT])
            .faults(&Vec::from_iter(undamaging.copied()))
            .test_seeds(1_500)
    }

    fn settings() -> impl Strategy<Value = NoSettings> {
        Just(NoSettings {})
    }

    fn operations(_: &NoSettings) -> impl Strategy<Value = Vec<Write>> {
        let write = (0..3_u8, prop_oneof![Just(0), 1..2000_u16, 1..9_u16], any::<bool>());
        prop::collection::vec(
            write.prop_map(|(key, size, create)| Write { key, size, create }),
            1..15,
        )
    }

    async fn run(world: World, _: NoSettings, workload: Workload<Write>) -> Result<(), Violation> {
        let model: Model =
            KEYS.iter().map(|key| (ObjectKey::new(key).unwrap(), vec![None])).collect();
        let (node, model) = (world.node("node-1"), Arc::new(Mutex::new(model)));
        loop {
            let (model, workload, promiser) = (model.clone(), workload.clone(), node.clone());
            let life = node.run(|env| async move {
                let mut settled = model.lock().clone();
                let Ok(store) = settle(&env, &mut settled).await else { return Ok(false) };
                let (store, turn) = (store?, Arc::new(tokio::sync::Mutex::new(())));
                *model.lock() = settled;
                let perform = |Write { key, size, create }| {
                    let (store, model, node, turn) =
                        (store.clone(), model.clone(), promiser.clone(), turn.clone());
                    async move {
                        let _turn = turn.lock().await;
                        let key = ObjectKey::new(KEYS[usize::from(key) % KEYS.len()]).unwrap();
                        let data =
                            (size > 0).then(|| Bytes::from(vec![size as u8 | 1; size.into()]));
                        model.lock().get_mut(&key).unwrap().push(data.clone());
                        let condition = if create { Condition::Absent } else { Condition::Always };
                        let result = match data.clone() {
                            Some(data) => store.put(&key, data, condition).await.map(drop),
                            None => store.delete(&key).await,
                        };
                        let mut model = model.lock();
                        let allowed = model.get_mut(&key).unwrap();
                        match result {
                            Ok(()) => *allowed = vec![data],
                            Err(StoreError::ConditionFailed) => {
                                allowed.pop();
                                allowed.retain(Option::is_some);
                            }
                            Err(error) => return Ok(Reply::Unknown(error.to_string())),
                        }
                        node.promise(|| {
                            let promised = model.clone();
                            move |env: SimEnv| {
                                let mut model = promised.clone();
                                async move { settle(&env, &mut model).await.unwrap().map(drop) }
                            }
                        });
                        Ok(Reply::Acknowledged(String::new()))
                    }
                };
                workload.drive(&env, perform).await;
                env.world().heal().await;
                Ok(true)
            });
            if life.await.unwrap_or(Ok(false))? {
                return Ok(());
            }
            world.sleep(Duration::from_millis(1)).await;
        }
    }
}

#[test]
fn it_keeps_what_it_acknowledged_on_the_crashing_disk() {
    Suite::new("core", env!("CARGO_PKG_VERSION")).with::<Crashes>().test("dir-store");
}
