//! The log store's contract, on the real and on the simulated disk, and the batch writer over it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crashlab_core::wal::local::LocalLog;
use crashlab_core::wal::{
    ENTRY_SIZE_MAX, History, LogStore, NoopLog, Provider, ScanFrom, Wal, WalError,
};
use crashlab_core::{EntryId, RegionId, StoreId};
use crashlab_real::RealEnv;

use crate::{ONE, TWO, entry, scanned, simulated, small_segments};

const NONE: [u64; 0] = [];

async fn contract(log: &dyn LogStore) {
    let from = |id| ScanFrom::Id(EntryId(id));
    let history = log.start_region_history(ONE).await.unwrap();
    assert_eq!(log.append_batch(vec![]).await.unwrap(), BTreeMap::new());
    let ids = log.append_batch(vec![entry(ONE, 1), entry(TWO, 1), entry(ONE, 2)]).await.unwrap();
    assert_eq!(ids, [(ONE, EntryId(2)), (TWO, EntryId(1))].into());
    for id in 3..=20 {
        log.append_batch(vec![entry(ONE, id)]).await.unwrap();
    }
    log.wait_durable(ONE, EntryId(20)).await.unwrap();
    assert_eq!(scanned(log, ONE, from(2)).await, Vec::from_iter(2..=20));
    assert_eq!(scanned(log, ONE, from(21)).await, NONE);
    assert_eq!(scanned(log, RegionId(9), ScanFrom::Oldest).await, NONE);

    for mark in [15, 10, 15] {
        log.obsolete(ONE, EntryId(mark)).await.unwrap();
    }
    assert_eq!(scanned(log, ONE, ScanFrom::Oldest).await, Vec::from_iter(16..=20));
    assert!(matches!(
        log.scan(ONE, from(15)).await,
        Err(WalError::Trimmed { first: EntryId(16), .. })
    ));

    let check =
        |store, id| log.check_region_history(ONE, History { store, watermark: EntryId(id) });
    check(history.store, 20).await.unwrap();
    assert!(matches!(check(history.store, 21).await, Err(WalError::HistoryShort { .. })));
    assert!(matches!(check(StoreId(!history.store.0), 0).await, Err(WalError::OtherStore { .. })));

    log.delete_namespace(TWO).await.unwrap();
    assert_eq!(scanned(log, TWO, from(1)).await, [1]);
    log.release_region(TWO).await.unwrap();
    log.obsolete_all(TWO).await.unwrap();
    assert_eq!(scanned(log, TWO, ScanFrom::Oldest).await, NONE);
    assert_eq!(log.start_region_history(TWO).await.unwrap().watermark, EntryId(0));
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
