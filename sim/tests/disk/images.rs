//! Properties of crash images, over random workloads.

use std::collections::BTreeSet;

use crashlab_sim::disk::{Disk, OpenMode, Profile, Survival};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{create, disk_with, read};

type Contents = Vec<(String, Vec<u8>)>;

#[derive(Clone, Debug)]
enum Op {
    Write(&'static str, u64, usize),
    SetLen(&'static str, u64),
    Rename(&'static str, &'static str),
    Remove(&'static str),
    Sync(&'static str),
    SyncAll(&'static str),
    SyncDir,
}

fn ops() -> impl Strategy<Value = Vec<Op>> {
    let name = || prop::sample::select(&["a", "b", "c"][..]);
    let offset = || prop_oneof![0..700_u64, 3900..4200_u64];
    let op = prop_oneof![
        4 => (name(), offset(), 1..500_usize).prop_map(|(f, at, len)| Op::Write(f, at, len)),
        1 => (name(), offset()).prop_map(|(f, len)| Op::SetLen(f, len)),
        2 => (name(), name()).prop_map(|(from, to)| Op::Rename(from, to)),
        1 => name().prop_map(Op::Remove),
        1 => name().prop_map(Op::Sync),
        1 => name().prop_map(Op::SyncAll),
        1 => Just(Op::SyncDir),
    ];
    prop::collection::vec(op, 0..5)
}

fn run(profile: Profile, ops: &[Op]) -> Disk {
    let disk = disk_with(profile, &[("a", &[b'o'; 600])]);
    let mount = disk.mount();
    for (byte, op) in (1..).zip(ops) {
        // A missing name fails alike under every profile.
        _ = match op {
            Op::Write(f, at, len) => create(&disk, f).write_all_at(*at, &vec![byte; *len]),
            Op::SetLen(f, len) => create(&disk, f).set_len(*len),
            Op::Rename(from, to) => mount.rename(from, to),
            Op::Remove(f) => mount.remove_file(f),
            Op::Sync(f) => mount.open(f, OpenMode::Write).and_then(|file| file.sync()),
            Op::SyncAll(f) => mount.open(f, OpenMode::Write).and_then(|file| file.sync_all()),
            Op::SyncDir => mount.sync_dir("/"),
        };
    }
    disk
}

fn contents(disk: &Disk) -> Contents {
    disk.files().into_iter().map(|(path, _)| (path.clone(), read(disk, &path).unwrap())).collect()
}

fn images(disk: &Disk) -> Option<BTreeSet<Contents>> {
    Some(disk.survivals(20_000)?.iter().map(|s| contents(&disk.image(s).0)).collect())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn each_profile_permits_every_outcome_of_the_next(ops in ops()) {
        let outcomes: Option<Vec<_>> = Profile::ALL.iter().map(|p| images(&run(*p, &ops))).collect();
        prop_assume!(outcomes.is_some());
        for pair in outcomes.unwrap().windows(2) {
            prop_assert!(pair[1].is_subset(&pair[0]));
        }
    }

    #[test]
    fn each_file_system_lies_between_linux_and_ordered(ops in ops()) {
        let of = |profile| images(&run(profile, &ops));
        let (Some(most), Some(least)) = (of(Profile::Linux), of(Profile::Ordered)) else { return Ok(()) };
        for profile in Profile::FILE_SYSTEMS {
            let own = of(*profile).unwrap();
            prop_assert!(own.is_subset(&most) && least.is_subset(&own), "{profile:?}");
        }
    }

    #[test]
    fn keeping_everything_or_syncing_everything_changes_nothing(ops in ops(), seed: u64) {
        for profile in Profile::ALL.iter().chain(Profile::FILE_SYSTEMS) {
            let disk = run(*profile, &ops);
            let before = contents(&disk);
            prop_assert_eq!(&contents(&disk.image(&Survival::Everything).0), &before);
            disk.sync_everything();
            prop_assert_eq!(&contents(&disk.image(&Survival::Random(seed)).0), &before);
        }
    }
}

#[test]
fn a_rename_may_leave_both_names_but_never_neither() {
    let disk = disk_with(Profile::Posix, &[("a", b"x")]);
    disk.mount().rename("a", "b").unwrap();
    let names = |image: Contents| image.into_iter().map(|(path, _)| path).collect::<String>();
    let seen: Vec<String> = images(&disk).unwrap().into_iter().map(names).collect();
    assert_eq!(seen, ["a", "ab", "b"]);
}

#[test]
fn a_length_persists_apart_from_the_data_written_after_it() {
    let disk = disk_with(Profile::Ext4, &[("f", b"old")]);
    let file = create(&disk, "f");
    file.set_len(5).unwrap();
    file.write_all_at(0, b"new").unwrap();
    let seen: Vec<Vec<u8>> =
        images(&disk).unwrap().into_iter().map(|mut i| i.remove(0).1).collect();
    assert_eq!(seen, [&b"new"[..], b"new\0\0", b"old", b"old\0\0"]);
}

#[test]
fn a_lost_change_names_its_source_line() {
    let disk = disk_with(Profile::Posix, &[("f", b"")]);
    let line = line!() + 1;
    create(&disk, "f").write_all_at(0, b"x").unwrap();
    let changes = disk.power_loss(&Survival::Nothing).changes;
    assert_eq!(changes.len(), 1);
    assert_eq!((changes[0].site.file(), changes[0].site.line()), (file!(), line));
    assert_eq!(changes[0].to_string(), "the write of bytes 0..1 of f");
}
