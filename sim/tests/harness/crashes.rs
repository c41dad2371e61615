//! What a crash does to a process, and what the oracle sees without one.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crashlab_env::{Env, File, Fs, OpenMode};
use crashlab_sim::disk::{DiskFile, Survival};
use crashlab_sim::{Invariant, Node, Script, SimEnv};
use futures_util::FutureExt;

const SECOND: Duration = Duration::from_secs(1);

/// Flushes on drop, in every way that a destructor can.
struct Buffered {
    env: SimEnv,
    blocking: DiskFile,
    file: Arc<<<SimEnv as Env>::Fs as Fs>::File>,
    dropped: Arc<AtomicBool>,
}

impl Drop for Buffered {
    fn drop(&mut self) {
        self.dropped.store(true, Ordering::Relaxed);
        _ = self.blocking.write_all_at(0, b"a");
        _ = self.file.write_at(1, "b".into()).now_or_never();
        let file = self.file.clone();
        self.env.spawn(async move { file.write_and_sync(2, "c".into()).await }).detach();
    }
}

/// The file's contents after `crash` has struck a process that holds a buffered writer.
fn flushed_on_drop(seed: u32, crash: Option<fn(&Node)>) -> Vec<u8> {
    let script = Script::new(seed).run(move |world| async move {
        let (node, dropped) = (world.node("node-1"), Arc::new(AtomicBool::new(false)));
        let (victim, flag) = (node.clone(), dropped.clone());
        let life = node.run(|env| async move {
            let file = Arc::new(env.fs().open("f".as_ref(), OpenMode::Create).await.unwrap());
            env.disk().sync_everything();
            let blocking = env.disk().mount().open("f", OpenMode::Write).unwrap();
            let writer = Buffered { env: env.clone(), blocking, file, dropped: flag };
            if let Some(crash) = crash {
                crash(&victim);
                pending::<()>().await;
            }
            drop(writer);
            env.sleep(SECOND).await;
        });
        assert_eq!(life.await.is_err(), crash.is_some());
        node.run(|env| env.sleep(SECOND)).await.unwrap();
        assert!(dropped.load(Ordering::Relaxed));
        node.disk().mount().read("f").unwrap()
    });
    script.unwrap()
}

#[test]
fn a_buffered_writer_dropped_by_a_crash_writes_nothing() {
    for seed in 0..20 {
        assert_eq!(flushed_on_drop(seed, None), b"abc");
        assert_eq!(flushed_on_drop(seed, Some(Node::kill)), b"");
        assert_eq!(flushed_on_drop(seed, Some(|node| node.power_loss(&Survival::Everything))), b"");
    }
}

#[test]
fn a_disk_call_after_a_crash_never_returns() {
    let script = Script::new(0).run(|world| async move {
        let node = world.node("node-1");
        let victim = node.clone();
        let life = node.run(|env| async move {
            victim.kill();
            env.fs().create_dir("d".as_ref()).await.is_ok()
        });
        (life.await.is_err(), node.disk().mount().list("/").unwrap())
    });
    assert_eq!(script, Ok((true, vec![])));
}

#[test]
fn a_sync_does_not_cover_a_write_that_races_with_it() {
    let script = Script::new(0).run(|world| async move {
        let env = world.env();
        let file = env.fs().open("f".as_ref(), OpenMode::Create).await.unwrap();
        env.disk().sync_everything();
        file.write_all_at(0, "a".into()).await.unwrap();
        let (synced, written) = tokio::join!(biased; file.sync(), file.write_all_at(1, "b".into()));
        synced.and(written).unwrap();
        env.disk().image(&Survival::Nothing).0.mount().read("f").unwrap()
    });
    assert_eq!(script.unwrap(), b"a");
}

#[test]
fn the_oracle_tests_a_promise_as_it_stood_when_it_was_made() {
    const KEPT: Invariant = Invariant::new("kept", "The file is there");
    let story = |sync_in_time: bool| {
        Script::new(0).run(move |world| async move {
            let node = world.node("node-1");
            node.disk().mount().open("f", OpenMode::Create).unwrap();
            if sync_in_time {
                node.disk().sync_everything();
            }
            node.promise(|| {
                |env: SimEnv| async move {
                    let file = env.fs().open("f".as_ref(), OpenMode::Read).await;
                    file.map(drop).map_err(|_| KEPT.broken("f is gone"))
                }
            });
            node.disk().sync_everything();
        })
    };
    assert_eq!(story(true), Ok(()));
    assert_eq!(
        story(false).unwrap_err().to_string(),
        "kept: if node-1 loses power at 0 µs, losing everything unsynced: f is gone"
    );
}
