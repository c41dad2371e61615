//! Links, exchanges, unnamed files and modes, compared with the real kernel. The comparison goes through
//! an export, so it tests that too.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;

use crashlab_sim::disk::{Disk, Mount, OpenMode, Profile, Survival};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use rustix::fs::{AtFlags, CWD, RenameFlags, linkat, renameat_with};

const PATHS: &[&str] = &["a", "a", "b", "c", "d", "d/a", "d/b", "d/e", "d/e/a"];

#[derive(Clone, Debug)]
enum Op {
    /// Writes one byte, and perhaps syncs it.
    Write(&'static str, u64, bool),
    CreateDir(&'static str),
    Remove(&'static str),
    Rename(&'static str, &'static str),
    Exchange(&'static str, &'static str),
    HardLink(&'static str, &'static str),
    Symlink(&'static str),
    LinkUnnamed(&'static str),
}

fn op() -> impl Strategy<Value = Op> {
    let path = || select(PATHS);
    prop_oneof![
        3 => (path(), 0..20_000_u64, any::<bool>()).prop_map(|(path, at, syncs)| Op::Write(path, at, syncs)),
        2 => select(&["d", "d/e"][..]).prop_map(Op::CreateDir),
        2 => path().prop_map(Op::Remove),
        2 => (path(), path()).prop_map(|(from, to)| Op::Rename(from, to)),
        3 => (path(), path()).prop_map(|(one, other)| Op::Exchange(one, other)),
        3 => (path(), path()).prop_map(|(from, to)| Op::HardLink(from, to)),
        1 => path().prop_map(Op::Symlink),
        1 => path().prop_map(Op::LinkUnnamed),
    ]
}

/// It differs from call to call, and always lets the owner in.
fn mode_at(offset: u64) -> u32 {
    0o700 | offset as u32 & 0o77
}

fn simulated(disk: &Mount, op: &Op) -> io::Result<()> {
    match *op {
        Op::Write(path, offset, syncs) => {
            let file = disk.open(path, OpenMode::Create)?;
            file.write_all_at(offset, b"x")?;
            file.sync_range(offset..offset + u64::from(syncs))?;
            disk.set_mode(path, mode_at(offset))
        }
        Op::CreateDir(path) => disk.create_dir(path).and_then(|()| disk.set_mode(path, 0o750)),
        Op::Remove(path) => disk.remove_file(path),
        Op::Rename(from, to) => disk.rename(from, to),
        Op::Exchange(one, other) => disk.exchange(one, other),
        Op::HardLink(from, to) => disk.hard_link(from, to),
        Op::Symlink(path) => disk.symlink("nowhere", path),
        Op::LinkUnnamed(path) => {
            let file = disk.create_unnamed()?;
            file.write_all_at(0, b"unnamed")
                .and_then(|()| file.link(path))
                .and_then(|()| disk.set_mode(path, 0o600))
        }
    }
}

fn real(root: &Path, op: &Op) -> io::Result<()> {
    let (at, open) = (
        |path| root.join(path),
        |flags| File::options().write(true).custom_flags(flags).mode(0o600).clone(),
    );
    match *op {
        Op::Write(path, offset, _) => {
            let file = open(libc::O_CREAT | libc::O_NOFOLLOW).open(at(path))?;
            file.write_all_at(b"x", offset)
                .and_then(|()| file.set_permissions(Permissions::from_mode(mode_at(offset))))
        }
        Op::CreateDir(path) => fs::create_dir(at(path))
            .and_then(|()| fs::set_permissions(at(path), Permissions::from_mode(0o750))),
        Op::Remove(path) => fs::remove_file(at(path)),
        Op::Rename(from, to) => fs::rename(at(from), at(to)),
        Op::Exchange(one, other) => {
            Ok(renameat_with(CWD, at(one), CWD, at(other), RenameFlags::EXCHANGE)?)
        }
        Op::HardLink(from, to) => fs::hard_link(at(from), at(to)),
        Op::Symlink(path) => symlink("nowhere", at(path)),
        Op::LinkUnnamed(path) => {
            let file = open(libc::O_TMPFILE).open(root)?;
            file.write_all_at(b"unnamed", 0)?;
            Ok(linkat(
                CWD,
                format!("/proc/self/fd/{}", file.as_raw_fd()),
                CWD,
                at(path),
                AtFlags::SYMLINK_FOLLOW,
            )?)
        }
    }
}

/// Each name below `dir`, with all that can be seen of it.
fn listing(dir: &Path) -> Vec<String> {
    let mut entries = Vec::from_iter(fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()));
    entries.sort();
    let describe = |path: &Path| {
        let (found, name) = (path.symlink_metadata().unwrap(), path.file_name().unwrap());
        match found.is_dir() {
            true => format!("{name:?} {:o} {:?}", found.mode(), listing(path)),
            false => {
                let bytes = fs::read(path).unwrap_or_default();
                let written =
                    Vec::from_iter(bytes.iter().enumerate().filter(|(_, byte)| **byte != 0));
                format!(
                    "{name:?} {:o} {} {} {written:?} {:?}",
                    found.mode(),
                    found.nlink(),
                    bytes.len(),
                    path.read_link().ok()
                )
            }
        }
    };
    entries.iter().map(|path| describe(path)).collect()
}

fn exported(disk: &Disk) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    disk.export(dir.path()).unwrap();
    listing(dir.path())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 128, ..ProptestConfig::default()
    })]

    #[test]
    fn the_same_calls_succeed_and_leave_the_same_tree(ops in prop::collection::vec(op(), 0..60), profile in select(Profile::ALL)) {
        let (dir, disk) = (tempfile::tempdir().unwrap(), Disk::new(profile));
        for op in &ops {
            prop_assert_eq!(real(dir.path(), op).is_ok(), simulated(&disk.mount(), op).is_ok(), "{:?}", op);
        }
        let expected = listing(dir.path());
        prop_assert_eq!(&exported(&disk), &expected);
        prop_assert_eq!(&exported(&disk.image(&Survival::Everything).0), &expected);
        let imported = Disk::import(dir.path(), profile).unwrap();
        prop_assert_eq!(&exported(&imported.image(&Survival::Nothing).0), &expected);
        // Whatever a crash leaves is a tree that can be written out.
        (0..4).for_each(|seed| _ = exported(&disk.image(&Survival::Random(seed)).0));
    }
}
