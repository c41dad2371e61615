//! Without a crash, the simulated disk and the real kernel cannot be told apart.
#![allow(clippy::unwrap_used)]

use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use crashlab_env::{Env, File, Fs, OpenMode};
use crashlab_real::RealEnv;
use crashlab_sim::Script;
use crashlab_sim::disk::Profile;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const PATHS: &[&str] =
    &["a", "a", "a", "b", "b", "d", "d/a", "d/a", "d/e", "d/e/a", "e", "e/a", "a/a"];
const DIRS: &[&str] = &["", "a", "d", "d", "d", "d/e", "e"];
const MODES: &[OpenMode] = &[
    OpenMode::Read,
    OpenMode::Write,
    OpenMode::Create,
    OpenMode::Create,
    OpenMode::CreateNew,
    OpenMode::Truncate,
];
const HANDLES: usize = 3;

/// Handles stay open while their names are renamed, unlinked and created again.
#[derive(Clone, Debug)]
enum Op {
    Open(usize, &'static str, OpenMode),
    Write(usize, u64, usize, u8),
    Read(usize, u64, usize),
    SetLen(usize, u64),
    Allocate(usize, u64),
    Sync(usize),
    Rename(&'static str, &'static str),
    RemoveFile(&'static str),
    CreateDir(&'static str),
    RemoveDir(&'static str),
    SyncDir(&'static str),
    Lock(usize, &'static str),
}

fn op() -> impl Strategy<Value = Op> {
    let (handle, path, dir) = (|| 0..HANDLES, || select(PATHS), || select(&DIRS[1..]));
    let size = || prop_oneof![0..20_usize, 4090..4100_usize, 0..9000_usize];
    let offset = || size().prop_map(|size| size as u64);
    prop_oneof![
        6 => (handle(), path(), select(MODES)).prop_map(|(h, path, mode)| Op::Open(h, path, mode)),
        6 => (handle(), offset(), size(), 1..=255_u8).prop_map(|(h, at, len, b)| Op::Write(h, at, len, b)),
        2 => (handle(), offset(), size()).prop_map(|(h, at, len)| Op::Read(h, at, len)),
        2 => (handle(), offset()).prop_map(|(h, len)| Op::SetLen(h, len)),
        1 => (handle(), offset()).prop_map(|(h, len)| Op::Allocate(h, len + 1)),
        1 => handle().prop_map(Op::Sync),
        4 => (path(), path()).prop_map(|(from, to)| Op::Rename(from, to)),
        2 => path().prop_map(Op::RemoveFile),
        3 => dir().prop_map(Op::CreateDir),
        1 => dir().prop_map(Op::RemoveDir),
        1 => select(DIRS).prop_map(Op::SyncDir),
        1 => (handle(), path()).prop_map(|(h, path)| Op::Lock(h, path)),
    ]
}

fn shown<T: Debug>(result: io::Result<T>) -> String {
    format!("{:?}", result.map_err(|error| error.kind()))
}

/// Bytes as their length and checksum.
fn brief(bytes: Bytes) -> (usize, u32) {
    (bytes.len(), crc32fast::hash(&bytes))
}

/// Every operation's result, and then everything that can still be seen.
async fn observe<F: Fs>(fs: &F, root: &Path, ops: &[Op]) -> Vec<String> {
    let mut files: [Option<(F::File, OpenMode)>; HANDLES] = Default::default();
    let mut locks: [Option<F::Lock>; HANDLES] = Default::default();
    let at = |path: &str| -> PathBuf { root.join(path) };
    let mut seen = Vec::new();
    for op in ops {
        let result = match *op {
            Op::Open(h, path, mode) => {
                shown(fs.open(&at(path), mode).await.map(|file| files[h] = Some((file, mode))))
            }
            Op::Rename(from, to) => shown(fs.rename(&at(from), &at(to)).await),
            Op::RemoveFile(path) => shown(fs.remove_file(&at(path)).await),
            Op::CreateDir(path) => shown(fs.create_dir(&at(path)).await),
            Op::RemoveDir(path) => shown(fs.remove_dir(&at(path)).await),
            Op::SyncDir(path) => shown(fs.sync_dir(&at(path)).await),
            Op::Lock(h, path) => shown(fs.lock(&at(path)).await.map(|lock| locks[h] = Some(lock))),
            Op::Write(h, ..)
            | Op::Read(h, ..)
            | Op::SetLen(h, _)
            | Op::Allocate(h, _)
            | Op::Sync(h) => {
                let Some((file, mode)) = &files[h] else { continue };
                // EBADF has no stable `ErrorKind`, so through a read-only handle only failure compares.
                let change = |result: io::Result<()>| match mode {
                    OpenMode::Read => result.is_ok().to_string(),
                    _ => shown(result),
                };
                match *op {
                    Op::Write(_, at, len, byte) => {
                        change(file.write_all_at(at, vec![byte; len].into()).await)
                    }
                    Op::Read(_, at, len) => shown(file.read_at(at, len).await.map(brief)),
                    Op::SetLen(_, len) => change(file.set_len(len).await),
                    Op::Allocate(_, len) => change(file.allocate(len).await),
                    _ => shown(file.sync().await),
                }
            }
        };
        seen.push(format!("{op:?}: {result}"));
    }
    for (file, _) in files.iter().flatten() {
        seen.push(shown(file.size().await) + &shown(file.read_at(0, usize::MAX).await.map(brief)));
    }
    for path in PATHS.iter().chain(DIRS) {
        let contents =
            async { fs.open(&at(path), OpenMode::Read).await?.read_at(0, usize::MAX).await };
        seen.push(format!(
            "{path}: {} {}",
            shown(contents.await.map(brief)),
            shown(fs.list(&at(path)).await)
        ));
    }
    seen
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn the_same_bytes_listings_and_error_kinds(
        ops in prop::collection::vec(op(), 0..120), profile in select(Profile::ALL),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let real = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            observe(RealEnv::new().unwrap().fs(), dir.path(), &ops).await
        });
        let simulated = Script::new(0).profile(profile).run(|world| async move {
            observe(world.env().fs(), Path::new("/"), &ops).await
        });
        let simulated = simulated.unwrap();
        prop_assert_eq!(real.len(), simulated.len());
        for (real, simulated) in real.iter().zip(&simulated) {
            prop_assert_eq!(real, simulated);
        }
    }
}
