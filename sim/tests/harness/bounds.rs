//! Bounds on lag and on a node at rest, and convergence as a lack of progress.

use std::future::pending;
use std::time::Duration;

use crashlab_env::{Condition, Env, File, Fs, ObjectKey, OpenMode};
use crashlab_sim::disk::DiskFault;
use crashlab_sim::{
    CountingAllocator, FaultKind, RestLimits, Script, SharedState, SimEnv, SimStore, Violation,
    World,
};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const SECOND: Duration = Duration::from_secs(1);

fn broken<T>(result: Result<T, Violation>) -> Option<&'static str> {
    result.err().map(|violation| violation.invariant.name())
}

/// One piece of work takes this many seconds, where the bound is 4. Its node is paused for `paused`.
fn lag(seconds: u32, paused: u32) -> Option<&'static str> {
    broken(Script::new(0).run(move |world| async move {
        let done = SharedState::new(false);
        let seen = done.clone();
        world
            .bound_lag(4 * SECOND, move || Vec::from_iter((!*seen.lock()).then(|| "a row".into())));
        let _host = world.node("node-1").host(|_| pending::<Result<(), Violation>>());
        world.sleep(SECOND / 10).await;
        world.pause("node-1", paused * SECOND);
        world.sleep(seconds * SECOND).await;
        done.update(|done| *done = true);
    }))
}

#[test]
fn late_work_breaks_its_bound_and_stuck_work_breaks_convergence() {
    assert_eq!(
        [3, 8, 100].map(|seconds| lag(seconds, 0)),
        [None, Some("bounded"), Some("converges")]
    );
}

#[test]
fn the_time_of_a_fault_is_no_lag() {
    assert_eq!(lag(100, 98), None);
}

/// Makes a block go bad, and then reads it once a second, for the first `reads` of 30 seconds.
async fn read_a_bad_block(world: &World, reads: u32) {
    let node = world.node("node-1");
    let work = node.run(move |env| async move {
        let file = env.fs().open("f".as_ref(), OpenMode::CreateNew).await.unwrap();
        file.write_and_sync(0, "data".into()).await.unwrap();
        env.disk().inject(DiskFault::BadBlock, 0);
        for second in 0..30 {
            assert!(second >= reads || file.read_at(0, 4).await.is_err());
            env.sleep(SECOND).await;
        }
    });
    work.await.unwrap();
}

#[test]
fn a_bad_block_is_in_force_only_while_reads_fail_at_it() {
    let in_force = |reads: u32| {
        let found = Script::new(0).run(move |world| async move {
            read_a_bad_block(&world, reads).await;
            world.find_fault(world.now() - 2 * SECOND, |fault| fault.target == "node-1")
        });
        found.unwrap()
    };
    assert_eq!([30, 3].map(in_force), [Some(FaultKind::BadBlock), None]);
}

#[test]
fn a_bad_block_does_not_excuse_the_lag_of_other_work() {
    let run = Script::new(0).run(|world| async move {
        world.bound_lag(4 * SECOND, || vec!["a row of another node".into()]);
        read_a_bad_block(&world, 30).await;
    });
    assert_eq!(broken(run), Some("converges"));
}

#[test]
fn a_run_converges_for_as_long_as_it_makes_progress() {
    let run = |steps: u32, step_seconds: u32| {
        broken(Script::new(0).run(move |world| async move {
            let done = SharedState::new(0);
            let seen = done.clone();
            world.track_progress(10 * SECOND, move || *seen.lock());
            world.heal().await;
            for _ in 0..steps {
                world.sleep(step_seconds * SECOND).await;
                done.update(|done| *done += 1);
            }
        }))
    };
    assert_eq!(run(20, 8), None, "it takes far longer than the usual minute");
    assert_eq!(run(1, 20), Some("converges"), "it stands still");
    assert_eq!(run(1_000, 8), Some("converges"), "it never comes to rest");
}

/// A process with two tasks, one file and 100 kB, which makes ten calls a second.
async fn idle(env: SimEnv) -> Result<(), Violation> {
    let (_task, held) = (env.spawn(pending::<()>()), vec![1_u8; 100_000]);
    env.fs().open("f".as_ref(), OpenMode::CreateNew).await.unwrap();
    loop {
        env.sleep(SECOND / 10).await;
        env.fs().list(".".as_ref()).await.unwrap();
        std::hint::black_box(&held);
    }
}

#[test]
fn each_limit_of_a_node_at_rest_holds_and_can_be_broken() {
    let complaint = |limits: RestLimits| {
        let checked = Script::new(0).run(move |world| async move {
            let _host = world.node("node-1").host(idle);
            world.sleep(SECOND).await;
            world.node("node-1").check_at_rest(SECOND, limits).await
        });
        checked.unwrap().err().map(|violation| violation.message)
    };
    let enough = RestLimits::default().tasks(2).files(1).calls_per_second(11).memory(150_000);
    assert_eq!(complaint(enough), None);
    for (limits, words) in [
        (enough.tasks(1), "has 2 tasks and may have 1"),
        (enough.files(0), "has 1 file and may have 0: f"),
        (enough.calls_per_second(5), "calls a second and may make 5"),
        (enough.memory(90_000), "B and may hold 90000"),
    ] {
        let found = complaint(limits).unwrap();
        assert!(found.contains(words), "{found}");
    }
}

#[test]
fn a_large_read_that_a_process_keeps_counts_as_its_memory() {
    const SIZE: usize = 2 << 20;
    async fn hoard(env: SimEnv) -> Result<(), Violation> {
        let file = env.fs().open("f".as_ref(), OpenMode::CreateNew).await.unwrap();
        file.set_len(SIZE as u64).await.unwrap();
        let _held = file.read_at(0, SIZE).await.unwrap();
        pending().await
    }
    let checked = Script::new(0).run(|world| async move {
        let _host = world.node("node-1").host(hoard);
        world.sleep(SECOND).await;
        world.node("node-1").check_at_rest(SECOND, RestLimits::default().memory(1 << 20)).await
    });
    assert!(checked.unwrap().unwrap_err().message.contains("holds too much memory"));
}

#[test]
fn only_another_nodes_write_is_a_rival() {
    let rivals =
        Script::new(0).run(|world| async move {
            let (store, env) = (SimStore::new(&world, "store"), world.env());
            let put = move |env: SimEnv| {
                let client = store.client(&env);
                async move {
                    client.put(&ObjectKey::new("k").unwrap(), "v".into(), Condition::Always).await
                }
            };
            put(env.clone()).await.unwrap();
            let after_own = env.had_rival("store", Duration::ZERO);
            world.node("other").run(put).await.unwrap().unwrap();
            world.sleep(SECOND).await;
            let rival = |since| env.had_rival("store", since);
            [
                after_own,
                rival(Duration::ZERO),
                rival(SECOND),
                env.had_late_write("store", Duration::ZERO),
            ]
        });
    assert_eq!(rivals, Ok([false, true, false, false]));
}

#[test]
fn a_write_that_lands_after_its_caller_gave_up_is_late_and_a_rival() {
    let found = Script::new(0).run(|world| async move {
        let (store, env) = (SimStore::new(&world, "store").with_latency(SECOND), world.env());
        let (client, key) = (store.client(&env), ObjectKey::new("k").unwrap());
        env.timeout(SECOND / 10, client.put(&key, "v".into(), Condition::Always))
            .await
            .unwrap_err();
        world.sleep(5 * SECOND).await;
        [env.had_late_write("store", Duration::ZERO), env.had_rival("store", Duration::ZERO)]
    });
    assert_eq!(found, Ok([true, true]));
}
