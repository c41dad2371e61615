//! What a script or a scenario gets from the library: hosts, waits, checks and faults by name.

use std::future::pending;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{Condition, Connection, Env, Listener, Net, ObjectKey};
use crashlab_sim::{FaultKind, Invariant, Script, SharedState, SimEnv, SimStore, Violation};

const SECOND: Duration = Duration::from_secs(1);
const KEPT: Invariant = Invariant::new("kept", "Nothing is replaced");

async fn echo(env: SimEnv, boots: SharedState<u32>) -> io::Result<()> {
    boots.update(|boots| *boots += 1);
    let connection = env.net().listen("server:1").await?.accept().await?;
    while let Some(frame) = connection.receive().await? {
        connection.send(frame).await?;
    }
    pending().await
}

#[test]
fn a_host_restarts_after_each_crash_until_it_is_stopped() {
    let counts = Script::new(0).run(|world| async move {
        let (boots, crashes) = (SharedState::new(0), SharedState::new(0));
        let (booted, crashed) = (boots.clone(), crashes.clone());
        let host = world.node("server").host(move |env| echo(env, booted.clone()));
        let host = host.restart_delay(SECOND).on_crash(move || {
            crashed.update(|crashes| *crashes += 1);
            Ok(())
        });
        for boot in 1..=3 {
            boots.until(|boots| (*boots == boot).then_some(())).await;
            world.crash("server");
        }
        host.stop();
        let stopped_at = world.now().as_secs();
        world.sleep(5 * SECOND).await;
        (*boots.lock(), *crashes.lock(), stopped_at)
    });
    assert_eq!(counts, Ok((3, 2, 2)));
}

#[test]
fn a_violation_of_a_host_ends_the_run() {
    let result = Script::new(0).run(|world| async move {
        world.node("server").host(|_| async { Err::<(), Violation>(KEPT.broken("gone")) });
        world.sleep(SECOND).await;
    });
    assert_eq!(result, Err(KEPT.broken("gone")));
}

#[test]
fn a_partition_holds_frames_and_calls_back_until_it_heals() {
    let times = Script::new(0).run(|world| async move {
        let (env, store) = (world.env(), SimStore::new(&world, "store"));
        world.node("server").host(|env| echo(env, SharedState::new(0)));
        world.sleep(SECOND).await;
        let connection = env.net().connect("server:1").await.unwrap();
        world.partition("scenario", "server");
        world.partition("store", "scenario");
        connection.send(Bytes::from("ping")).await.unwrap();
        let (clock, client) = (world.clone(), store.client(&env));
        let listed =
            world.spawn(async move { client.list("", None).await.map(|_| clock.now().as_secs()) });
        assert!(env.timeout(9 * SECOND, connection.receive()).await.is_err());
        world.heal_partition("server", "scenario");
        assert_eq!(connection.receive().await.unwrap().unwrap(), "ping");
        let answered = world.now().as_secs();
        world.sleep(5 * SECOND).await;
        world.heal().await;
        (answered, listed.await.unwrap().unwrap())
    });
    assert_eq!(times, Ok((10, 15)));
}

#[test]
fn a_pause_holds_a_process_up() {
    let woke = Script::new(0).run(|world| async move {
        let inner = world.clone();
        let nap = |env: SimEnv| async move {
            inner.pause("node-1", 7 * SECOND);
            env.sleep(SECOND).await;
            inner.now().as_secs()
        };
        world.node("node-1").run(nap).await
    });
    assert_eq!(woke, Ok(Ok(7)));
}

#[test]
fn the_record_says_what_struck_whom_and_when() {
    let answers = Script::new(0).run(|world| async move {
        let _nodes = [world.node("a"), world.node("b")];
        world.sleep(SECOND).await;
        world.crash("a");
        let (loss, kill) = (FaultKind::PowerLoss, FaultKind::Kill);
        [("a", loss, 1), ("a", loss, 2), ("a", kill, 0), ("b", loss, 0)]
            .map(|(node, kind, since)| world.has_struck(node, &[kind], since * SECOND))
    });
    assert_eq!(answers, Ok([true, false, false, false]));
}

#[test]
fn a_misspelt_name_is_refused() {
    let result = Script::new(0).run(|world| async move {
        world.node("node-1");
        world.crash("nod-1");
    });
    assert!(result.unwrap_err().message.contains("the nearest is `node-1`"));
}

#[test]
fn a_check_of_a_store_ends_the_run_and_knows_the_author() {
    let result = Script::new(0).run(|world| async move {
        let store = SimStore::new(&world, "store");
        store.check(|change| match change.before {
            Some(_) => Err(KEPT.broken(format!("{} replaced {}", change.author, change.key))),
            None => Ok(()),
        });
        let (client, key) = (store.client(&world.env()), ObjectKey::new("k").unwrap());
        loop {
            client.put(&key, Bytes::new(), Condition::Always).await.unwrap();
        }
    });
    assert_eq!(result, Err::<(), _>(KEPT.broken("scenario replaced k")));
}

#[test]
fn a_wait_that_never_ends_says_what_is_missing() {
    let result = Script::new(0).run(|world| async move {
        world.heal().await;
        world.wait_until(SECOND, || Err("the sun".to_owned())).await;
    });
    assert!(result.unwrap_err().message.contains("it waits for the sun"));
}

#[test]
fn a_fault_strikes_the_node_of_exactly_that_name() {
    let struck = Script::new(0).run(|world| async move {
        let names = ["n_1", "n-1"];
        names.iter().for_each(|name| drop(world.node(name)));
        world.crash("n-1");
        names.map(|name| world.has_struck(name, &[FaultKind::PowerLoss], Duration::ZERO))
    });
    assert_eq!(struck, Ok([false, true]));
}
