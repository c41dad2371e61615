use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use crashlab_sim::{Invariant, SharedState, World};
use crashlab_tokio::io::{AsyncReadExt, AsyncWriteExt};
use crashlab_tokio::net::{TcpListener, TcpStream};
use crashlab_tokio::{fs, spawn, time};

use crate::{on_a_node, script};

const SECOND: Duration = Duration::from_secs(1);

/// Starts a host that sends back what it reads, and connects to it.
async fn echo(world: &World) -> TcpStream {
    world.node("server").host::<_, std::io::Error>(|_| async {
        let listener = TcpListener::bind("0.0.0.0:7").await?;
        loop {
            let (mut reader, mut writer) = listener.accept().await?.0.into_split();
            spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
        }
    });
    time::sleep(SECOND).await;
    let mut stream = TcpStream::connect("Server:7").await.unwrap();
    stream.write_u8(1).await.unwrap();
    stream.read_u8().await.unwrap();
    stream
}

#[test]
fn a_kill_closes_a_connection_and_a_power_loss_leaves_it_half_open() {
    let ended = script(0, |world| async move {
        let mut stream = echo(&world).await;
        world.node("server").kill();
        let after_kill = stream.read(&mut [0]).await.unwrap();
        time::sleep(SECOND).await;
        let mut stream = TcpStream::connect("server:7").await.unwrap();
        world.crash("server");
        let is_silent = time::timeout(SECOND * 60, stream.read_u8()).await.is_err();
        stream.write_u8(1).await.unwrap();
        (after_kill, is_silent, stream.read_u8().await.unwrap_err().kind())
    });
    assert_eq!(ended, Ok((0, true, ErrorKind::ConnectionReset)));
}

#[test]
fn a_partition_and_a_pause_hold_an_answer_back() {
    let waited = script(0, |world| async move {
        let mut stream = echo(&world).await;
        world.partition("scenario", "server");
        stream.write_u8(2).await.unwrap();
        assert!(time::timeout(SECOND * 60, stream.read_u8()).await.is_err());
        world.heal_partition("scenario", "server");
        assert_eq!(stream.read_u8().await.unwrap(), 2);

        let start = Instant::now();
        world.pause("server", SECOND * 5);
        stream.write_u8(3).await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), 3);
        start.elapsed().as_secs()
    });
    assert_eq!(waited, Ok(5));
}

#[test]
fn one_write_sometimes_arrives_in_two_reads() {
    let first_read = |seed| {
        script(seed, |world| async move {
            let mut stream = echo(&world).await;
            stream.write_all(&[0; 100]).await.unwrap();
            stream.read(&mut [0; 100]).await.unwrap()
        })
    };
    let sizes = BTreeSet::from_iter((0..100).map(|seed| first_read(seed).unwrap()));
    assert!(sizes.len() > 2 && sizes.contains(&100), "{sizes:?}");
}

#[test]
fn a_loopback_listener_is_out_of_reach_and_an_unknown_name_lists_the_hosts() {
    let errors = script(0, |world| async move {
        world.node("server").host::<_, std::io::Error>(|_| async {
            TcpListener::bind("127.0.0.1:7").await?.accept().await.map(drop)
        });
        time::sleep(SECOND).await;
        let unknown = TcpStream::connect("sever:7").await.unwrap_err().to_string();
        (
            TcpStream::connect("server:7").await.unwrap_err().kind(),
            unknown.ends_with("\"sever\", only server"),
        )
    });
    assert_eq!(errors, Ok((ErrorKind::ConnectionRefused, true)));
}

#[test]
fn tasks_run_in_every_order_and_a_seed_repeats_its_own() {
    let order = |seed| {
        on_a_node(seed, || async {
            let order = SharedState::new(Vec::new());
            let tasks = [1, 2, 3]
                .map(|n| (n, order.clone()))
                .map(|(n, order)| spawn(async move { order.lock().push(n) }));
            for task in tasks {
                task.await.unwrap();
            }
            order.lock().clone()
        })
        .unwrap()
    };
    assert_eq!(BTreeSet::from_iter((0..100).map(order)).len(), 6);
    assert!((0..10).all(|seed| order(seed) == order(seed)));
}

#[test]
fn a_dead_node_closes_its_connections_in_the_same_order_in_every_run() {
    let ends = || {
        // tokio's own order follows the ids of its tasks, and these move them on.
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.spawn(async {});
        script(0, |world| async move {
            let mut streams = vec![echo(&world).await];
            for _ in 0..6 {
                streams.push(TcpStream::connect("server:7").await.unwrap());
            }
            time::sleep(SECOND).await;
            world.node("server").kill();
            let ends = streams.into_iter().map(|mut stream| async move {
                assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
                World::current().unwrap().now().as_micros()
            });
            crashlab_tokio::task::JoinSet::from_iter(ends).join_all().await
        })
    };
    let closed_at = ends().unwrap();
    assert!((0..8).all(|_| ends().as_ref() == Ok(&closed_at)));
}

#[test]
fn a_dependencys_task_dies_with_its_node_and_its_panic_fails_the_run() {
    let ticks = script(0, |world| async move {
        let ticks = SharedState::new(0);
        let counted = ticks.clone();
        let tick = async move {
            loop {
                tokio::time::sleep(SECOND).await;
                *counted.lock() += 1;
            }
        };
        let main = |_| async {
            tokio::spawn(tick);
            time::sleep(SECOND * 7 / 2).await;
        };
        world.node("node").run(main).await.unwrap();
        time::sleep(SECOND * 10).await;
        *ticks.lock()
    });
    assert_eq!(ticks, Ok(3));
    let panicked = on_a_node(0, || async {
        tokio::spawn(async { panic!("nobody joins this") });
        time::sleep(SECOND).await;
    });
    assert!(
        panicked.is_err_and(|broken| broken.invariant == Invariant::NO_PANIC
            && broken.message.contains("nobody joins"))
    );
}

#[test]
fn a_timer_is_exact_to_tokios_millisecond() {
    for millis in [1, 63, 65, 5_000, 1_000_000] {
        let slept = on_a_node(0, move || async move {
            let (world, wanted) = (World::current().unwrap(), Duration::from_millis(millis));
            let start = world.now();
            time::sleep(wanted).await;
            world.now() - start - wanted
        });
        assert!(slept.as_ref().is_ok_and(|late| late.as_micros() <= 1_001), "{slept:?}");
    }
}

#[test]
fn the_oracle_tests_a_promise_with_tokios_files() {
    const KEPT: Invariant = Invariant::new("kept", "The file survives");
    let promise = |syncs: bool| {
        on_a_node(0, move || async move {
            let mut file = fs::File::create("f").await.unwrap();
            file.write_all(b"data").await.unwrap();
            if syncs { file.sync_all().await } else { file.flush().await }.unwrap();
            fs::File::open(".").await.unwrap().sync_all().await.unwrap();
            let check = |_| async {
                let found = spawn(fs::read("f")).await.unwrap().unwrap();
                if found == b"data" { Ok(()) } else { Err(KEPT.broken("it is lost")) }
            };
            World::current().unwrap().node("node").promise(|| check);
        })
    };
    assert_eq!(
        (promise(true), promise(false).map_err(|broken| broken.invariant)),
        (Ok(()), Err(KEPT))
    );
}

#[test]
fn what_main_does_before_its_first_await_belongs_to_its_node() {
    let files = script(0, |world| async move {
        world.node("node").run(|_| spawn(fs::write("f", ""))).await.unwrap().unwrap().unwrap();
        world.node("node").disk().files().len()
    });
    assert_eq!(files, Ok(1));
}

#[test]
fn an_aborted_blocking_closure_does_not_run_after_its_handle_has_resolved() {
    for seed in 0..10 {
        let agree = on_a_node(seed, || async {
            let has_run = SharedState::new(false);
            let flag = has_run.clone();
            let closure = crashlab_tokio::task::spawn_blocking(move || *flag.lock() = true);
            closure.abort();
            _ = closure.await;
            let then = *has_run.lock();
            time::sleep(SECOND).await;
            then == *has_run.lock()
        });
        assert_eq!(agree, Ok(true));
    }
}
