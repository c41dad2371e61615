//! Holds the profiles against real file systems. `.ci/file-systems` runs it, since it needs root.
//!
//! Each seed makes a few calls on a file system in an image file, and on the simulated disk. A copy of the image
//! file has what was sent to the device and nothing of the page cache, so mounting it shows what a power loss
//! leaves. That must be one of the simulated disk's images. Torn sectors and a device's own cache do not show.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crashlab_sim::disk::{Disk, Mount, OpenMode, Profile};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::read;

const FILES: &[&str] = &["a/f", "a/f", "a/g", "a/new", "a/new", "b/f", "b/new", "a/d/new", "z/f"];
const DIRS: &[&str] = &["a", "a", "b", "a/d", "."];
const IMAGES_MAX: usize = 30_000;

#[derive(Clone, Debug)]
enum Op {
    Append(&'static str, usize),
    Overwrite(&'static str, u64),
    SetLen(&'static str, u64),
    Rename(&'static str, &'static str),
    Link(&'static str, &'static str),
    Remove(&'static str),
    CreateDir,
    MoveDir,
    Fsync(&'static str),
    Fdatasync(&'static str),
    SyncDir(&'static str),
    /// What the kernel may do at any time: it writes a file's pages from this offset on.
    WriteBack(&'static str, u64),
    /// Another program syncs a file of its own.
    OtherSync,
}

fn op() -> impl Strategy<Value = Op> {
    let file = || select(FILES);
    prop_oneof![
        4 => (file(), select(&[50, 50, 8192][..])).prop_map(|(path, len)| Op::Append(path, len)),
        1 => (file(), select(&[0, 4090][..])).prop_map(|(path, at)| Op::Overwrite(path, at)),
        2 => (file(), select(&[0, 100, 9000][..])).prop_map(|(path, len)| Op::SetLen(path, len)),
        4 => (file(), file()).prop_map(|(from, to)| Op::Rename(from, to)),
        1 => (file(), file()).prop_map(|(from, to)| Op::Link(from, to)),
        1 => file().prop_map(Op::Remove),
        1 => Just(Op::CreateDir),
        1 => Just(Op::MoveDir),
        3 => file().prop_map(Op::Fsync),
        3 => file().prop_map(Op::Fdatasync),
        2 => select(DIRS).prop_map(Op::SyncDir),
        2 => (file(), select(&[0, 8192][..])).prop_map(|(path, at)| Op::WriteBack(path, at)),
        1 => Just(Op::OtherSync),
    ]
}

fn simulate(op: &Op, byte: u8, mount: &Mount) -> io::Result<()> {
    let open = |path| mount.open(path, OpenMode::Write);
    match *op {
        Op::Append(path, len) => {
            let file = mount.open(path, OpenMode::Create)?;
            file.write_all_at(file.size()?, &vec![byte; len])
        }
        Op::Overwrite(path, at) => open(path)?.write_all_at(at, &[byte; 10]),
        Op::SetLen(path, len) => open(path)?.set_len(len),
        Op::Rename(from, to) => mount.rename(from, to),
        Op::Link(from, to) => mount.hard_link(from, to),
        Op::Remove(path) => mount.remove_file(path),
        Op::CreateDir => mount.create_dir("a/d"),
        Op::MoveDir => mount.rename("b", "z"),
        Op::Fsync(path) => open(path)?.sync_all(),
        Op::Fdatasync(path) => open(path)?.sync(),
        Op::SyncDir(path) => mount.sync_dir(path),
        Op::WriteBack(path, _) => open(path).map(drop),
        Op::OtherSync => Ok(()),
    }
}

#[allow(unsafe_code)]
fn perform(op: &Op, byte: u8, root: &Path) -> io::Result<()> {
    let at = |path| root.join(path);
    let open = |path| File::options().write(true).open(at(path));
    match *op {
        Op::Append(path, len) => {
            let file = File::options().write(true).create(true).truncate(false).open(at(path))?;
            file.write_all_at(&vec![byte; len], file.metadata()?.len())
        }
        Op::Overwrite(path, offset) => open(path)?.write_all_at(&[byte; 10], offset),
        Op::SetLen(path, len) => open(path)?.set_len(len),
        Op::Rename(from, to) => fs::rename(at(from), at(to)),
        Op::Link(from, to) => fs::hard_link(at(from), at(to)),
        Op::Remove(path) => fs::remove_file(at(path)),
        Op::CreateDir => fs::create_dir(at("a/d")),
        Op::MoveDir => fs::rename(at("b"), at("z")),
        Op::Fsync(path) => open(path)?.sync_all(),
        Op::Fdatasync(path) => open(path)?.sync_data(),
        Op::SyncDir(path) => File::open(at(path))?.sync_all(),
        Op::WriteBack(path, offset) => {
            let file = open(path)?;
            let flags = libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
            // SAFETY: it takes no pointer.
            assert_eq!(
                unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, 0, flags) },
                0
            );
            Ok(())
        }
        Op::OtherSync => {
            let file = File::create(at("../other"))?;
            file.write_all_at(&[byte], 0).and_then(|()| file.sync_all())
        }
    }
}

fn run(words: &str, paths: &[&Path]) {
    let mut words = words.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).args(paths).output().unwrap();
    assert!(output.status.success(), "{paths:?}: {}", String::from_utf8_lossy(&output.stderr));
}

struct Mounted(PathBuf);

impl Mounted {
    fn new(image: &Path) -> Self {
        let dir = image.with_extension("mounted");
        fs::create_dir_all(&dir).unwrap();
        run("mount -o loop", &[image, &dir]);
        Self(dir)
    }

    fn root(&self) -> PathBuf {
        self.0.join("root")
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        _ = Command::new("umount").arg(&self.0).status();
    }
}

/// Each name, with a file's bytes as runs of equal ones.
fn contents(disk: &Disk) -> BTreeMap<String, Vec<(u8, usize)>> {
    let runs = |bytes: Vec<u8>| bytes.chunk_by(u8::eq).map(|run| (run[0], run.len())).collect();
    let files =
        disk.files().into_iter().map(|(path, _)| (path.clone(), runs(read(disk, &path).unwrap())));
    let dirs = ["a", "b", "z", "a/d"].into_iter().filter(|dir| disk.mount().list(dir).is_ok());
    files.chain(dirs.map(|dir| (format!("{dir}/"), Vec::new()))).collect()
}

fn hold_against(profile: Profile, mkfs: &str) {
    let seeds = std::env::var("SEEDS").map_or(1_200, |seeds| seeds.parse().unwrap());
    let scratch = tempfile::tempdir().unwrap();
    let [base, live, crashed] = ["base", "live", "crashed"].map(|name| scratch.path().join(name));
    File::create(&base).unwrap().set_len(320 << 20).unwrap();
    run(mkfs, &[&base]);
    let mounted = Mounted::new(&base);
    ["a", "b"].iter().for_each(|dir| fs::create_dir_all(mounted.root().join(dir)).unwrap());
    for (path, len) in [("a/f", 4096), ("a/g", 100), ("b/f", 4096)] {
        fs::write(mounted.root().join(path), vec![b'o'; len]).unwrap();
    }
    let starts =
        [profile, Profile::Linux].map(|profile| Disk::import(mounted.root(), profile).unwrap());
    drop(mounted);
    run("fallocate --dig-holes", &[&base]);

    let mut runner = TestRunner::deterministic();
    let mut lossy = 0;
    let mut unlisted = 0;
    let mut forbidden = Vec::new();
    for _ in 0..seeds {
        let mut ops = prop::collection::vec(op(), 2..9).new_tree(&mut runner).unwrap().current();
        let disks = starts.each_ref().map(Disk::fork);
        run("cp --sparse=always", &[&base, &live]);
        let mounted = Mounted::new(&live);
        run("sync -f", &[&mounted.0]);
        let mut byte = b'A';
        ops.retain(|op| {
            byte += 1;
            let works = perform(op, byte, &mounted.root()).is_ok();
            assert!(
                disks.iter().all(|disk| simulate(op, byte, &disk.mount()).is_ok() == works),
                "{op:?}"
            );
            works
        });
        // A copy is not atomic, so the writes that are under way must end first.
        std::thread::sleep(std::time::Duration::from_millis(20));
        run("cp --sparse=always", &[&live, &crashed]);
        drop(mounted);
        let recovered = Mounted::new(&crashed);
        let seen = contents(&Disk::import(recovered.root(), profile).unwrap());
        lossy += usize::from(seen != contents(&disks[0]));
        for (disk, profile) in disks.iter().zip([profile, Profile::Linux]) {
            let images = disk.survivals(IMAGES_MAX);
            unlisted += usize::from(images.is_none());
            if images.is_some_and(|all| all.iter().all(|one| contents(&disk.image(one).0) != seen))
            {
                forbidden.push(format!("{profile:?} forbids {seen:?}\n  after {ops:?}"));
            }
        }
    }
    println!(
        "{profile:?}: {seeds} sequences, of which {lossy} lost something; {unlisted} comparisons had too many images to list"
    );
    assert!(lossy > 0, "nothing was lost, so no profile could have failed");
    assert!(forbidden.is_empty(), "{}", forbidden.join("\n"));
}

#[test]
#[ignore = "it needs root; run .ci/file-systems"]
fn ext4_does_only_what_its_profile_allows() {
    hold_against(Profile::Ext4, "mkfs.ext4 -qF -b 4096 -E lazy_itable_init=0,lazy_journal_init=0");
}

#[test]
#[ignore = "it needs root; run .ci/file-systems"]
fn xfs_does_only_what_its_profile_allows() {
    hold_against(Profile::Xfs, "mkfs.xfs -qf");
}

#[test]
#[ignore = "it needs root; run .ci/file-systems"]
fn btrfs_does_only_what_its_profile_allows() {
    hold_against(Profile::Btrfs, "mkfs.btrfs -qf");
}
