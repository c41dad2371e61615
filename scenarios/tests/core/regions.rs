//! Regions under misuse and operators' mistakes.

use std::path::Path;

use crashlab_core::EntryId;
use crashlab_core::region::{Mutation, RegionError, RegionOptions, Regions};
use crashlab_core::wal::{ENTRY_SIZE_MAX, LogStore, Provider, Wal, WalError};
use crashlab_sim::SimEnv;

use crate::{ONE, TWO, open_node, simulated};

/// Region 1 with one flushed row and one logged row, closed.
async fn prepare(env: &SimEnv) {
    let (log, regions) = open_node(env, Path::new(""), RegionOptions::default()).await;
    let region = regions.open_or_create(ONE, Provider::Local).await.unwrap();
    regions.write(&region, vec![Mutation::put("flushed", "1")]).await.unwrap();
    region.flush().await.unwrap();
    regions.write(&region, vec![Mutation::put("logged", "2")]).await.unwrap();
    log.close().await.unwrap();
}

#[test]
fn a_wiped_log_is_refused_unless_that_is_accepted() {
    simulated(|env| async move {
        prepare(&env).await;
        env.disk().mount().rename("wal", "elsewhere").unwrap();
        for accept in [false, true] {
            let mut options = RegionOptions::default();
            options.accept_missing_history = accept;
            let (log, regions) = open_node(&env, Path::new(""), options).await;
            let opened = regions.open_region(ONE, Provider::Local).await;
            assert_eq!(
                matches!(opened, Err(RegionError::Wal(WalError::OtherStore { .. }))),
                !accept
            );
            assert_eq!(regions.histories_missed(), u64::from(accept));
            log.close().await.unwrap();
        }
        let (_log, regions) = open_node(&env, Path::new(""), RegionOptions::default()).await;
        let region = regions.open_region(ONE, Provider::Local).await.unwrap().unwrap();
        assert_eq!(Vec::from_iter(region.snapshot().await.unwrap().rows.into_keys()), ["flushed"]);
        assert_eq!(regions.write(&region, vec![]).await.unwrap(), EntryId(2));
    });
}

#[test]
fn another_provider_or_a_missing_manifest_fails_the_open() {
    simulated(|env| async move {
        prepare(&env).await;
        let (_log, regions) = open_node(&env, Path::new(""), RegionOptions::default()).await;
        let refusal = regions.open_or_create(ONE, Provider::Noop).await.unwrap_err();
        assert_eq!(refusal.to_string(), "region 1 uses the local provider, not noop");
        env.disk().mount().remove_file("regions/1/MANIFEST").unwrap();
        let refusal = regions.open_or_create(ONE, Provider::Local).await.unwrap_err();
        assert!(refusal.to_string().contains("it is missing, and data files remain"), "{refusal}");
        assert!(env.disk().inspect("regions/1/000001.data").is_some());
    });
}

#[test]
fn a_refused_write_leaves_the_region_usable() {
    simulated(|env| async move {
        let mut options = RegionOptions::default();
        options.memtable_size = 10;
        let (_log, regions) = open_node(&env, Path::new(""), options).await;
        let region = regions.open_or_create(TWO, Provider::Local).await.unwrap();
        let huge = regions.write(&region, vec![Mutation::put("k", vec![0; ENTRY_SIZE_MAX])]).await;
        assert!(matches!(huge, Err(RegionError::Wal(WalError::TooLarge { .. }))));
        let twice = regions.write_batch(vec![(&region, vec![]), (&region, vec![])]).await;
        assert!(matches!(twice, Err(RegionError::BadBatch(TWO))));
        assert!(regions.due_for_flush().is_empty());
        assert_eq!(
            regions.write(&region, vec![Mutation::put("k", "v")]).await.unwrap(),
            EntryId(1)
        );
        assert_eq!(regions.due_for_flush().len(), 1);
    });
}

#[test]
fn a_handle_keeps_the_directory_locked() {
    simulated(|env| async move {
        let (log, regions) = open_node(&env, Path::new(""), RegionOptions::default()).await;
        let region = regions.open_or_create(ONE, Provider::Local).await.unwrap();
        let reopen = || {
            Regions::open(env.clone(), "regions", Wal::new(log.clone()), RegionOptions::default())
        };
        drop(regions);
        assert!(matches!(reopen().await, Err(RegionError::Locked(_))));
        drop(region);
        reopen().await.unwrap();
    });
}

#[test]
fn a_drop_removes_a_region_that_was_half_created() {
    simulated(|env| async move {
        let (log, regions) = open_node(&env, Path::new(""), RegionOptions::default()).await;
        regions.open_or_create(ONE, Provider::Local).await.unwrap();
        env.disk().mount().rename("regions/1/MANIFEST", "regions/1/MANIFEST.tmp").unwrap();
        regions.drop_region(ONE).await.unwrap();
        assert_eq!((regions.list().await.unwrap(), log.namespaces()), (vec![], vec![]));
    });
}
