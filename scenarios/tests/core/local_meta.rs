//! The embedded meta store.

use crashlab_core::meta::LocalMeta;
use crashlab_env::contract;
use crashlab_env::meta_store::{LEASE_TTL_MIN, MetaStore, Txn, Write};
use crashlab_real::RealEnv;
use crashlab_sim::Script;
use crashlab_sim::disk::{DiskFault, Survival};

use crate::simulated;

#[test]
fn it_keeps_the_contract_on_the_simulated_disk() {
    simulated(|env| async move {
        contract::meta_store(
            &env,
            &LocalMeta::open(env.clone().into(), "meta".into()).await.unwrap(),
        )
        .await;
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn it_keeps_the_contract_on_the_real_disk() {
    let (dir, env) = (tempfile::tempdir().unwrap(), RealEnv::new().unwrap());
    contract::meta_store(
        &env,
        &LocalMeta::open(env.clone().into(), dir.path().into()).await.unwrap(),
    )
    .await;
}

#[test]
fn keys_revisions_and_lease_numbers_outlive_power_losses_and_failed_syncs() {
    let script = |world: crashlab_sim::World| async move {
        let (node, mut before) = (world.node("node-1"), None);
        for (life, commits) in [3, 1_200, 0, 40, 1].into_iter().enumerate() {
            let live = |env: crashlab_sim::SimEnv| async move {
                let meta = LocalMeta::open(env.clone().into(), "meta".into()).await.unwrap();
                let (found, lease) =
                    (meta.list("").await.unwrap(), meta.grant(LEASE_TTL_MIN).await.unwrap());
                let commit = |writes| meta.commit(Txn { compares: Vec::new(), writes });
                for n in 0..commits {
                    let put = Write::Put(format!("k{}", n % 7), vec![n as u8; 2_000].into(), None);
                    commit(vec![put, Write::Delete(format!("k{}", (n + 3) % 7))]).await.unwrap();
                }
                let kept = meta.list("").await.unwrap();
                let last = commit(vec![Write::Put("leased".into(), "".into(), Some(lease))])
                    .await
                    .unwrap();
                env.disk().inject(DiskFault::SyncError, life as u64);
                assert!(meta.revoke(lease).await.is_err() && meta.list("").await.is_err());
                (found, lease, (kept.keys, last, lease))
            };
            let (found, lease, left) = node.run(live).await.unwrap();
            if let Some((keys, revision, former_lease)) = before.replace(left) {
                assert!(found.keys == keys && found.revision > revision && lease > former_lease);
            }
            node.power_loss(&Survival::Random(life as u64));
        }
        assert!(node.disk().files().iter().map(|(_, len)| len).sum::<u64>() < 4 << 20);
    };
    Script::new(0).run(script).unwrap();
}
