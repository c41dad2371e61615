//! What is particular to the Local provider.

use std::time::Duration;

use crashlab_core::wal::local::{Acknowledge, LocalLog, LocalOptions, Recovery};
use crashlab_core::wal::{LogStore, ScanFrom, WalError};
use crashlab_core::{EntryId, RegionId};
use crashlab_env::OpenMode;
use crashlab_sim::SimEnv;
use crashlab_sim::disk::Survival;
use crashlab_sim::{Script, disk::Disk};
use futures_util::future::try_join_all;

use crate::{ONE, TWO, entry, scanned, simulated, small_segments};

async fn open(env: &SimEnv, options: LocalOptions) -> Result<LocalLog, WalError> {
    LocalLog::open(env.clone(), "wal", options).await
}

/// A closed log of several segments, with entries 1 to `count` of region 1.
async fn write_log(env: &SimEnv, count: u64) {
    let log = open(env, small_segments()).await.unwrap();
    for id in 1..=count {
        log.append_batch(vec![entry(ONE, id)]).await.unwrap();
    }
    log.close().await.unwrap();
}

fn overwrite(disk: &Disk, path: &str, offset: u64) {
    disk.mount().open(path, OpenMode::Write).unwrap().write_all_at(offset, b"junk").unwrap();
}

#[test]
fn gaps_and_overwrites_fail_the_whole_batch_and_no_other() {
    simulated(|env| async move {
        let log = open(&env, small_segments()).await.unwrap();
        let (first, gap, again) = tokio::join!(
            biased;
            log.append_batch(vec![entry(ONE, 1)]),
            log.append_batch(vec![entry(TWO, 1), entry(ONE, 3)]),
            log.append_batch(vec![entry(ONE, 1)]),
        );
        first.unwrap();
        assert_eq!(gap.unwrap_err().to_string(), "region 1 appended entry 3, and its next id is 2");
        assert!(matches!(again, Err(WalError::OutOfSequence { .. })));
        assert_eq!(log.last_id(TWO).await.unwrap(), EntryId(0));
    });
}

#[test]
fn a_mark_past_the_tail_clears_it_and_outlasts_a_reopen() {
    simulated(|env| async move {
        write_log(&env, 2).await;
        let log = open(&env, LocalOptions::default()).await.unwrap();
        log.obsolete(ONE, EntryId(50)).await.unwrap();
        log.append_batch(vec![entry(ONE, 51)]).await.unwrap();
        log.delete_namespace(ONE).await.unwrap();
        log.close().await.unwrap();
        let log = open(&env, small_segments()).await.unwrap();
        assert_eq!(scanned(&log, ONE, ScanFrom::Oldest).await, [51]);
        assert_eq!(log.namespaces(), []);
    });
}

#[test]
fn concurrent_appends_share_a_sync() {
    simulated(|env| async move {
        let log = open(&env, LocalOptions::default()).await.unwrap();
        let start = env.world().now();
        try_join_all((1..=200).map(|region| log.append_batch(vec![entry(RegionId(region), 1)])))
            .await
            .unwrap();
        // In simulated time, where no sync takes less than 250 µs.
        assert!(env.world().now() - start < 40 * Duration::from_micros(250));
    });
}

#[test]
fn small_commits_overwrite_zeros_which_a_close_removes() {
    simulated(|env| async move {
        let log = open(&env, LocalOptions::default()).await.unwrap();
        let mut lengths = Vec::new();
        for id in 1..=3 {
            log.append_batch(vec![entry(ONE, id)]).await.unwrap();
            lengths.push(env.disk().files()[0].1);
        }
        assert_eq!(lengths, [64 << 10; 3]);
        let large =
            crashlab_core::wal::Entry { payload: vec![7; 64 << 10].into(), ..entry(ONE, 4) };
        log.append_batch(vec![large]).await.unwrap();
        assert!(env.disk().files()[0].1 > 1 << 20);
        log.close().await.unwrap();
        assert!(env.disk().files()[0].1 < 65 << 10);
    });
}

#[test]
fn a_batch_survives_whole_or_not_at_all() {
    let survivors = |seed| {
        Script::new(0).run(move |world| async move {
            let node = world.node("node-1");
            let mut options = LocalOptions::default();
            options.acknowledge = Acknowledge::Early { sync_interval: Duration::from_secs(5) };
            let victim = node.clone();
            let life = node.run(|env| async move {
                let log = open(&env, options).await.unwrap();
                log.append_batch((1..=9).map(|region| entry(RegionId(region), 1)).collect())
                    .await
                    .unwrap();
                victim.power_loss(&Survival::Random(seed));
            });
            _ = life.await;
            node.run(
                |env| async move { open(&env, small_segments()).await.unwrap().namespaces().len() },
            )
            .await
        })
    };
    let counts: std::collections::BTreeSet<usize> =
        (0..100).map(|seed| survivors(seed).unwrap().unwrap()).collect();
    assert_eq!(counts, [0, 9].into());
}

#[test]
fn a_second_open_is_refused_until_the_first_closes() {
    simulated(|env| async move {
        let first = open(&env, small_segments()).await.unwrap();
        let refusal = open(&env, small_segments()).await.unwrap_err();
        assert_eq!(refusal.to_string(), "another process has the log in wal open");
        first.close().await.unwrap();
        assert!(matches!(first.append_batch(vec![entry(ONE, 1)]).await, Err(WalError::Closed)));
        open(&env, small_segments()).await.unwrap();
    });
}

#[test]
fn only_absolute_recovery_refuses_a_torn_tail() {
    simulated(|env| async move {
        write_log(&env, 1).await;
        let mut absolute = small_segments();
        absolute.recovery = Recovery::Absolute;
        open(&env, absolute.clone()).await.unwrap().close().await.unwrap();
        let end = env.disk().files()[0].1;
        overwrite(env.disk(), "wal/000001.log", end);
        let refusal = open(&env, absolute).await.unwrap_err().to_string();
        assert!(
            refusal.starts_with(&format!("wal/000001.log is damaged at offset {end}")),
            "{refusal}"
        );
        assert_eq!(
            scanned(&open(&env, small_segments()).await.unwrap(), ONE, ScanFrom::Oldest).await,
            [1]
        );
    });
}

#[test]
fn damage_is_refused_by_name_and_nothing_is_changed() {
    type Damage = fn(&Disk);
    let cases: [(Damage, &str); 5] = [
        (
            |disk| overwrite(disk, "wal/000004.log", 100),
            "000004.log is damaged at offset 73: a frame that had been synced",
        ),
        (|disk| overwrite(disk, "wal/000004.log", 20), "000004.log is damaged at offset 0"),
        (|disk| overwrite(disk, "wal/000002.log", 100), "000002.log is damaged at offset 73"),
        (
            |disk| {
                disk.mount().open("wal/000002.log", OpenMode::Write).unwrap().set_len(73).unwrap()
            },
            "000002.log is damaged",
        ),
        (
            |disk| disk.mount().remove_file("wal/000002.log").unwrap(),
            "the segment before it is missing",
        ),
    ];
    for (damage, words) in cases {
        simulated(move |env| async move {
            write_log(&env, 10).await;
            damage(env.disk());
            let before = env.disk().files();
            let refusal = open(&env, small_segments()).await.unwrap_err().to_string();
            assert!(refusal.contains(words), "{refusal}");
            assert_eq!(env.disk().files(), before);
        });
    }
}

#[test]
fn a_log_over_its_limit_names_the_regions_that_pin_it() {
    simulated(|env| async move {
        let mut options = small_segments();
        options.size_limit = 1000;
        let log = open(&env, options).await.unwrap();
        log.append_batch(vec![entry(TWO, 1)]).await.unwrap();
        assert_eq!(log.regions_to_flush(), []);
        for id in 1..=20 {
            log.append_batch(vec![entry(ONE, id)]).await.unwrap();
        }
        log.obsolete(ONE, EntryId(20)).await.unwrap();
        assert_eq!(log.regions_to_flush(), [TWO]);
        log.obsolete(TWO, EntryId(1)).await.unwrap();
        let endings: Vec<String> =
            env.disk().files().iter().map(|(path, _)| path[path.len() - 4..].to_owned()).collect();
        assert_eq!(endings, ["free", "free", ".log", "LOCK"]);
    });
}
