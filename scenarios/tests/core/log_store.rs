//! The log store's contract, which every provider keeps, and the batch writer over it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_core::store::DirStore;
use crashlab_core::wal::broker::{BrokerLog, BrokerOptions};
use crashlab_core::wal::local::LocalLog;
use crashlab_core::wal::object::{ObjectLog, ObjectOptions};
use crashlab_core::wal::{
    ENTRY_SIZE_MAX, Entry, History, LogStore, NoopLog, Provider, ScanFrom, Wal, WalError,
};
use crashlab_core::{EntryId, RegionId, StoreId};
use crashlab_real::RealEnv;
use crashlab_sim::{SimLog, SimStore};
use futures_util::TryStreamExt;

use crate::{ONE, TWO, entry, scanned, simulated, small_segments};

async fn read(log: &dyn LogStore, region: RegionId, from: ScanFrom) -> Vec<Entry> {
    log.scan(region, from).await.unwrap().try_collect().await.unwrap()
}

/// Noop keeps it too, except that it keeps no entry and no history.
async fn contract(log: &dyn LogStore) {
    let stores = log.provider() != Provider::Noop;
    let kept = |entries: &[Entry]| if stores { entries.to_vec() } else { Vec::new() };
    let history = log.start_region_history(ONE).await.unwrap();
    let second = log.start_region_history(TWO).await.unwrap().watermark.next();
    assert_eq!(log.append_batch(vec![]).await.unwrap(), BTreeMap::new());
    let (mut written, mut last) = (Vec::new(), history.watermark);
    for size in (0..20).map(|n| n * n * 9).chain([3 << 20]) {
        let payload = Bytes::from_iter((0..size).map(|at| (at % 251) as u8));
        let proposed = Entry { region: ONE, id: last.next(), payload };
        let id = log.append_batch(vec![proposed.clone()]).await.unwrap()[&ONE];
        assert!(id > last, "ids increase from the watermark");
        written.push(Entry { id, ..proposed });
        last = id;
    }
    let batch = vec![entry(TWO, second.0), entry(TWO, second.0 + 1)];
    let ids = log.append_batch(batch.clone()).await.unwrap();
    log.wait_durable(ONE, last).await.unwrap();

    let from = |at: usize| ScanFrom::Id(written[at].id);
    assert_eq!(read(log, ONE, ScanFrom::Id(history.watermark.next())).await, kept(&written));
    assert_eq!(read(log, ONE, from(1)).await, kept(&written[1..]));
    assert_eq!(read(log, ONE, ScanFrom::Id(last.next())).await, []);
    assert_eq!(read(log, RegionId(9), ScanFrom::Oldest).await, []);
    let of_two = read(log, TWO, ScanFrom::Oldest).await;
    assert!(of_two.iter().map(|e| &e.payload).eq(kept(&batch).iter().map(|e| &e.payload)));
    assert!(of_two.last().is_none_or(|last| last.id == ids[&TWO]));

    for mark in [14, 9, 14] {
        log.obsolete(ONE, written[mark].id).await.unwrap();
    }
    log.claim_regions(&[ONE, TWO]).await.unwrap();
    let scans = log.scan_regions(&[(ONE, ScanFrom::Oldest), (TWO, ScanFrom::Oldest)]).await;
    let scans = scans.into_iter().map(|scan| scan.unwrap().try_collect::<Vec<_>>());
    let found = futures_util::future::try_join_all(scans).await.unwrap();
    assert_eq!(found, [kept(&written[15..]), of_two.clone()]);
    assert_eq!(matches!(log.scan(ONE, from(14)).await, Err(WalError::Trimmed { .. })), stores);
    assert_eq!(log.last_id(ONE).await.unwrap(), if stores { last } else { EntryId(0) });

    let check = |store, watermark| log.check_region_history(ONE, History { store, watermark });
    check(history.store, last).await.unwrap();
    let (short, other) =
        (check(history.store, EntryId::MAX).await, check(StoreId(!history.store.0), last).await);
    assert_eq!(matches!(short, Err(WalError::HistoryShort { .. })), stores);
    assert_eq!(matches!(other, Err(WalError::OtherStore { .. })), stores);

    log.delete_namespace(TWO).await.unwrap();
    assert_eq!(read(log, TWO, ScanFrom::Oldest).await, of_two);
    log.release_region(TWO).await.unwrap();
    log.obsolete_all(TWO).await.unwrap();
    assert_eq!(read(log, TWO, ScanFrom::Oldest).await, []);
    let next = log.start_region_history(TWO).await.unwrap().watermark.next();
    log.append_batch(vec![entry(TWO, next.0)]).await.unwrap();
    assert_eq!(read(log, TWO, ScanFrom::Id(next)).await.len(), usize::from(stores));
    assert!(log.stopped().is_none());
    log.close().await.unwrap();
}

#[test]
fn noop_keeps_the_contract() {
    simulated(|_| contract(&NoopLog));
}

#[test]
fn the_object_log_keeps_the_contract_in_both_modes() {
    for enqueued in [false, true] {
        simulated(move |env| async move {
            let (store, mut options) =
                (SimStore::new(env.world(), "store").client(&env), ObjectOptions::default());
            options.acknowledge_enqueued = enqueued;
            contract(&ObjectLog::open(env.into(), store, "wal", options).await.unwrap()).await;
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_object_log_keeps_the_contract_in_a_real_directory() {
    let (dir, env, mut options) =
        (tempfile::tempdir().unwrap(), RealEnv::new().unwrap(), ObjectOptions::default());
    options.batch_interval = std::time::Duration::ZERO;
    let store = Arc::new(DirStore::open(env.clone().into(), dir.path().into()).await.unwrap());
    contract(&ObjectLog::open(env.into(), store, "wal", options).await.unwrap()).await;
}

#[test]
fn the_broker_log_keeps_the_contract() {
    simulated(|env| async move {
        let (topic, store) =
            (SimLog::new(env.world(), "topic"), SimStore::new(env.world(), "store"));
        let mut options = BrokerOptions::default();
        options.prune_records = 1;
        let log = BrokerLog::open(
            env.clone().into(),
            topic.client(&env),
            store.client(&env),
            "snapshot",
            options,
        );
        contract(&log.await.unwrap()).await;
        assert!(topic.bounds().start.0 > 15);
    });
}

#[test]
fn local_keeps_the_contract_on_the_simulated_disk() {
    simulated(|env| async {
        contract(&LocalLog::open(env, "wal", small_segments()).await.unwrap()).await
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn local_keeps_the_contract_on_the_real_disk() {
    let dir = tempfile::tempdir().unwrap();
    contract(&LocalLog::open(RealEnv::new().unwrap(), dir.path(), small_segments()).await.unwrap())
        .await;
}

#[test]
fn a_bad_entry_fails_only_its_own_call() {
    simulated(|env| async {
        let log = Arc::new(LocalLog::open(env, "wal", small_segments()).await.unwrap());
        let wal = Wal::new(log.clone());
        let mut batch = wal.batch();
        batch.add_entry(ONE, EntryId(1), entry(ONE, 1).payload, Provider::Local).unwrap();
        batch.add_entry(TWO, EntryId(7), "unlogged".into(), Provider::Noop).unwrap();
        let second_provider = batch.add_entry(ONE, EntryId(2), "x".into(), Provider::Noop);
        assert!(matches!(second_provider, Err(WalError::WrongProvider { .. })));
        let huge =
            batch.add_entry(ONE, EntryId(2), vec![0; ENTRY_SIZE_MAX + 1].into(), Provider::Local);
        assert!(matches!(huge, Err(WalError::TooLarge { .. })));

        assert_eq!(batch.submit().await.unwrap(), [(ONE, EntryId(1)), (TWO, EntryId(7))].into());
        assert_eq!(scanned(&*log, ONE, ScanFrom::Oldest).await, [1]);
        assert_eq!(log.namespaces(), [ONE]);
        assert!(Wal::new(Arc::new(NoopLog)).region(ONE, Provider::Local).is_err());
    });
}
