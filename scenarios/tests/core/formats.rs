//! Files stored by each format version still open. A fixture is never regenerated: a new version
//! adds another.

use std::path::Path;

use crashlab_core::region::{Mutation, RegionOptions};
use crashlab_core::wal::{LogStore, Provider};
use crashlab_core::{EntryId, RegionId};
use crashlab_real::RealEnv;

use crate::{ONE, TWO, open_node};

pub(crate) fn copy_tree(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_tree(&entry.path(), &to.join(entry.file_name())),
            false => _ = std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
        }
    }
}

/// What `fixtures/node-v1` was made by.
async fn write_node(env: &RealEnv, dir: &Path) {
    let (log, regions) = open_node(env, dir, RegionOptions::default()).await;
    let one = regions.open_or_create(ONE, Provider::Local).await.unwrap();
    let two = regions.open_or_create(TWO, Provider::Noop).await.unwrap();
    let rows = || vec![Mutation::put("a", "1"), Mutation::put("b", ""), Mutation::delete("c")];
    regions.write_batch(vec![(&one, rows()), (&two, rows())]).await.unwrap();
    one.flush().await.and(two.flush().await).unwrap();
    regions
        .write(&one, vec![Mutation::delete("a"), Mutation::put("d", vec![7; 400])])
        .await
        .unwrap();
    regions.open_or_create(RegionId(3), Provider::Local).await.unwrap();
    regions.drop_region(RegionId(3)).await.unwrap();
    regions.write(&one, vec![Mutation::put("e", "5")]).await.unwrap();
    log.close().await.unwrap();
}

async fn check_node(env: &RealEnv, dir: &Path) {
    let (log, regions) = open_node(env, dir, RegionOptions::default()).await;
    assert_eq!((regions.list().await.unwrap(), log.namespaces()), (vec![ONE, TWO], vec![ONE]));
    let one =
        regions.open_region(ONE, Provider::Local).await.unwrap().unwrap().snapshot().await.unwrap();
    assert_eq!((one.entry, one.watermark), (EntryId(3), EntryId(1)));
    assert_eq!(
        one.rows,
        [("b".into(), "".into()), ("d".into(), vec![7; 400].into()), ("e".into(), "5".into())]
            .into()
    );
    let two = regions.open_region(TWO, Provider::Noop).await.unwrap().unwrap();
    assert_eq!(two.get(b"a").await.unwrap(), Some("1".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_written_now_and_one_of_version_1_read_the_same() {
    let (env, dir) = (RealEnv::new().unwrap(), tempfile::tempdir().unwrap());
    write_node(&env, dir.path()).await;
    check_node(&env, dir.path()).await;

    check_node(&env, crate::fixture("node-v1").path()).await;
}
