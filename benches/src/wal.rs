//! Durable commits of 1 KiB on a real disk. Every log starts empty, with its default settings, and
//! each writer waits for its commit before it makes the next.
//!
//! Our log does not fill its first segment here, while okaywal by default starts a new file every 768 KiB.
//! So okaywal also runs with a file that holds all the work, and the faster of its two runs counts.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_core::wal::local::{LocalLog, LocalOptions};
use crashlab_core::wal::{Provider, Wal};
use crashlab_core::{EntryId, RegionId};
use crashlab_real::RealEnv;

use crate::measure::{Contender, Result, Row, ensure, per_second};

static PAYLOAD: [u8; 1024] = [0x5a; 1024];

#[derive(Clone, Copy)]
struct Work {
    writers: u64,
    each: u64,
}

type Log = fn(&Path, Work) -> Result<f64>;

pub fn rows(dir: &Path) -> Vec<Row> {
    let row = |name, target, work, peers: &[(&'static str, Log)]| {
        let contender = |log: Log| -> Contender {
            let dir = dir.to_owned();
            Box::new(move || {
                let scratch = tempfile::tempdir_in(&dir)?;
                let rate = log(scratch.path(), work)?;
                // The next contender must not pay for this one's removal.
                scratch.close()?;
                std::fs::File::open(&dir)?.sync_all()?;
                Ok(rate)
            })
        };
        let peers = peers.iter().map(|(name, log)| (*name, contender(*log))).collect();
        let (unit, ours) = ("commits per second", contender(ours));
        Row { name, unit, target, needs_quiet: true, ours, peers }
    };
    let logs: &[(_, Log)] = &[
        ("okaywal", okaywal),
        ("okaywal with one file", okaywal_with_one_file),
        ("raft-engine", raft_engine),
    ];
    let many = Work { writers: 64, each: 750 };
    vec![
        row("wal-1", 1.0, Work { writers: 1, each: 4_000 }, logs),
        row("wal-16", 2.5, Work { writers: 16, each: 1_500 }, logs),
        row("wal-64", 2.5, many, logs),
        row("wal-limit", 0.5, many, &[("a bare loop", bare_loop)]),
    ]
}

/// Each writer is a task, on tokio's default runtime.
fn ours(dir: &Path, Work { writers, each }: Work) -> Result<f64> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _entered = runtime.enter();
    let opening = LocalLog::open(RealEnv::new()?, dir.join("wal"), LocalOptions::default());
    let wal = Wal::new(Arc::new(runtime.block_on(opening)?));
    let write = |wal: Wal, region| async move {
        for id in (1..=each).map(EntryId) {
            let mut batch = wal.batch();
            batch.add_entry(region, id, Bytes::from_static(&PAYLOAD), Provider::Local)?;
            batch.submit().await?;
        }
        let last = wal.region(region, Provider::Local)?.last_id().await?;
        ensure(last == EntryId(each), "the log holds every commit")
    };
    per_second(writers * each, || {
        let tasks = (1..=writers).map(|region| runtime.spawn(write(wal.clone(), RegionId(region))));
        runtime.block_on(futures_util::future::try_join_all(tasks))?.into_iter().collect()
    })
}

/// The peers block, so each writer is a thread.
fn on_threads(work: Work, commit: impl Fn(u64, u64) -> Result<()> + Sync) -> Result<f64> {
    let write = |writer| (0..work.each).try_for_each(|index| commit(writer, index));
    per_second(work.writers * work.each, || {
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (1..=work.writers).map(|n| scope.spawn(move || write(n))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "it panicked")?)
        })
    })
}

fn okaywal(dir: &Path, work: Work) -> Result<f64> {
    okaywal_with(okaywal::Configuration::default_for(dir), work)
}

fn okaywal_with_one_file(dir: &Path, work: Work) -> Result<f64> {
    const SIZE: u32 = 64 << 20;
    let settings = okaywal::Configuration::default_for(dir).preallocate_bytes(SIZE);
    okaywal_with(settings.checkpoint_after_bytes(SIZE.into()), work)
}

fn okaywal_with(settings: okaywal::Configuration, work: Work) -> Result<f64> {
    let log = settings.open(okaywal::LogVoid)?;
    let rate = on_threads(work, |_, _| {
        let mut entry = log.begin_entry()?;
        entry.write_chunk(&PAYLOAD)?;
        entry.commit()?;
        Ok(())
    });
    log.shutdown()?;
    rate
}

fn raft_engine(dir: &Path, work: Work) -> Result<f64> {
    let dir = dir.to_str().ok_or("the directory's name is not UTF-8")?.to_owned();
    let engine = raft_engine::Engine::open(raft_engine::Config { dir, ..Default::default() })?;
    on_threads(work, |writer, _| {
        let mut batch = raft_engine::LogBatch::default();
        batch.put(writer, b"key".to_vec(), PAYLOAD.to_vec())?;
        engine.write(&mut batch, true)?;
        Ok(())
    })
}

/// One write for all the writers, over blocks that the file already has, and one `fdatasync`.
fn bare_loop(dir: &Path, Work { writers, each }: Work) -> Result<f64> {
    let (file, batch) = (std::fs::File::create(dir.join("log"))?, PAYLOAD.repeat(writers as usize));
    let offsets = || (0..each).map(|index| index * batch.len() as u64);
    offsets().try_for_each(|offset| file.write_all_at(&batch, offset))?;
    file.sync_all()?;
    let commit = |offset| file.write_all_at(&batch, offset).and_then(|()| file.sync_data());
    per_second(writers * each, || Ok(offsets().try_for_each(commit)?))
}
