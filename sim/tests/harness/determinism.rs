//! The usual sources of nondeterminism are all seeded.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crashlab_env::Env;
use crashlab_sim::{Script, World};
use parking_lot::Mutex;
use tokio::sync::watch;

/// What each source decided.
async fn decisions(world: World) -> [String; 5] {
    let mut selects = String::new();
    for _ in 0..200 {
        tokio::select! {
            () = async {} => selects.push('a'),
            () = async {} => selects.push('b'),
        }
    }

    let (sender, receiver) = watch::channel(0);
    let woken = Arc::new(Mutex::new(String::new()));
    let waiters = (0..9).map(|index| {
        let (mut receiver, woken) = (receiver.clone(), woken.clone());
        world.spawn(async move {
            while receiver.changed().await.is_ok() {
                *woken.lock() += &index.to_string();
            }
        })
    });
    let _waiters: Vec<_> = waiters.collect();
    for round in 0..20 {
        world.sleep(Duration::from_millis(1)).await;
        sender.send(round).unwrap();
    }

    let map: HashMap<u32, ()> = (0..50).map(|key| (key, ())).collect();
    let read_clocks = |env: crashlab_sim::SimEnv| async move {
        assert_eq!(SystemTime::now(), env.wall_clock());
        format!("{:?} {:?}", Instant::now(), SystemTime::now())
    };
    let clocks = world.node("node").run(read_clocks).await.unwrap();
    let woken = woken.lock().clone();
    [selects, woken, format!("{:?}", map.keys()), clocks, world.env().random().to_string()]
}

#[test]
fn select_watch_hash_map_clocks_and_randomness_replay_exactly() {
    let all = || (0..40).map(|seed| Script::new(seed).run(decisions).unwrap()).collect::<Vec<_>>();
    let first = all();
    assert_eq!(first, all());
    assert_eq!(first, std::thread::spawn(all).join().unwrap());
    for source in 0..5 {
        let distinct: BTreeSet<&String> = first.iter().map(|run| &run[source]).collect();
        assert_eq!(distinct.len(), 40, "source {source} must vary with the seed");
    }
}

#[test]
fn a_sleep_can_be_shorter_than_a_millisecond() {
    let slept = Script::new(0).run(|world| async move {
        let start = world.now();
        world.sleep(Duration::from_micros(10)).await;
        world.now() - start
    });
    assert_eq!(slept.unwrap().as_micros(), 10);
}
