//! Opening many regions from one topic. Memory is counted for the whole process, so this file has
//! one test.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::sync::Arc;

use crashlab_core::RegionId;
use crashlab_core::region::{Home, Mutation, RegionOptions, Regions};
use crashlab_core::store::RetryPolicy;
use crashlab_core::wal::broker::{BrokerLog, BrokerOptions};
use crashlab_core::wal::{Provider, Wal};
use crashlab_sim::{Script, SimLog, SimStore, World};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const REGIONS: u64 = 1_000;
const VALUE_SIZE: usize = 2_000;

/// How much the heap grows while opening regions that have each rewritten one row this often.
async fn growth(world: World, rewrites: u8) -> usize {
    let (env, topic, store) =
        (world.env(), SimLog::new(&world, "topic"), SimStore::new(&world, "store"));
    let start = async || {
        let log = BrokerLog::open(
            env.clone().into(),
            topic.client(&env),
            store.client(&env),
            "snapshot",
            BrokerOptions::default(),
        );
        let (wal, options) = (Wal::new(Arc::new(log.await.unwrap())), RegionOptions::default());
        let home = Home::Objects(store.client(&env), "regions".to_owned(), RetryPolicy::default());
        Regions::open(env.clone(), home, wal, options).await.unwrap()
    };
    let (ids, former, mut handles) =
        (BTreeSet::from_iter((1..=REGIONS).map(RegionId)), start().await, Vec::new());
    for id in &ids {
        handles.push(former.open_or_create(*id, Provider::Broker).await.unwrap());
    }
    for round in 1..=rewrites {
        let write = || vec![Mutation::put("key", vec![round; VALUE_SIZE])];
        former
            .write_batch(handles.iter().map(|region| (&**region, write())).collect())
            .await
            .unwrap();
    }

    let (fetched, before) = (topic.records_fetched(), HEAP.current_usage());
    HEAP.reset_peak_usage();
    let opened = start().await.open_regions(&ids, Provider::Broker).await;
    let growth = HEAP.peak_usage() - before;
    assert_eq!(topic.records_fetched() - fetched, topic.bounds().end.0, "each record is read once");
    for region in opened.into_values() {
        assert_eq!(
            region.unwrap().unwrap().get(b"key").await.unwrap().unwrap(),
            vec![rewrites; VALUE_SIZE]
        );
    }
    growth
}

#[test]
fn a_thousand_regions_open_in_one_pass_and_in_bounded_memory() {
    let [short, long] =
        [10, 100].map(|rewrites| Script::new(0).run(move |world| growth(world, rewrites)).unwrap());
    // The ledger keeps the place of each entry that is not yet flushed, and none of its payload.
    let per_entry = (long - short) / (90 * REGIONS as usize);
    assert!(per_entry < 64, "each entry of {VALUE_SIZE} B took {per_entry} B of memory");
}
