//! Panics, deadlocks, livelocks and stray tasks become violations.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::Env;
use crashlab_sim::{Script, World};

fn breaks<F: Future<Output = ()> + Send + 'static>(
    invariant: &str,
    words: &str,
    script: impl FnOnce(World) -> F + Send + 'static,
) {
    let violation = Script::new(0).run(script).unwrap_err();
    assert_eq!(violation.invariant.name(), invariant, "{violation}");
    assert!(violation.message.contains(words), "{violation}");
}

#[test]
fn a_panic_in_a_task_that_nobody_joins() {
    breaks("no-panic", "supervision.rs", |world| async move {
        world.spawn(async { panic!("boom") }).detach();
        world.sleep(Duration::from_secs(1)).await;
    });
}

#[test]
fn a_panic_in_the_destructor_of_a_killed_task() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("boom");
        }
    }
    breaks("no-panic", "a destructor panicked", |world| async move {
        let node = world.node("node-1");
        let victim = node.clone();
        let life = node.run(|_| async move {
            let _bomb = Bomb;
            victim.kill();
            pending::<()>().await;
        });
        assert!(life.await.is_err());
    });
}

#[test]
fn a_deadlock_lists_the_tasks_that_are_left() {
    breaks(
        "no-deadlock",
        "1 on node-1 from sim/tests/harness/supervision.rs",
        |world| async move {
            let stuck = |env: crashlab_sim::SimEnv| env.spawn(pending::<()>());
            _ = world.node("node-1").run(stuck).await;
        },
    );
}

#[test]
fn a_run_that_does_not_settle_says_what_it_waits_for() {
    breaks("converges", "it waits for the sun", |world| async move {
        world.heal().await;
        world.waiting_for("the sun");
        loop {
            world.sleep(Duration::from_secs(1)).await;
        }
    });
}

#[test]
fn a_livelock_that_yields() {
    breaks("no-livelock", "without waiting", |_| async {
        loop {
            tokio::task::yield_now().await;
        }
    });
}

#[test]
fn a_task_given_to_tokio() {
    breaks("simulated", "tokio::spawn", |_| async { tokio::spawn(async {}).await.unwrap() });
}

#[test]
fn unfinished_tasks_are_freed_even_after_a_panic() {
    let held = Arc::new(());
    let inside = held.clone();
    breaks("no-panic", "boom", |world| async move {
        let keeper = world.clone();
        world
            .spawn(async move {
                let _held = (inside, keeper);
                pending::<()>().await;
            })
            .detach();
        panic!("boom");
    });
    assert_eq!(Arc::strong_count(&held), 1);
}
