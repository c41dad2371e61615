//! Which outcomes each profile allows and forbids. The verdicts follow Ferrite (ASPLOS'16), ALICE
//! and BOB (OSDI'14), fsync(2), and what the file systems do under [`real`](crate::real).
//!
//! Every image is enumerated, so "forbidden" is exhaustive. An allowed outcome must also turn up
//! among random images, which is what a search draws.

use crashlab_sim::disk::{Disk, DiskFile, OpenMode, Profile, Survival};

use crate::{create, disk_with, read};

const A: bool = true;
const F: bool = false;

/// Runs a test's operations, keeping a copy of the disk after each as a place to crash.
struct Run {
    disk: Disk,
    points: Vec<Disk>,
}

impl Run {
    fn step<T>(&mut self, result: std::io::Result<T>) -> T {
        self.points.push(self.disk.fork());
        result.unwrap()
    }

    fn open(&mut self, path: &str, mode: OpenMode) -> DiskFile {
        self.step(self.disk.mount().open(path, mode))
    }

    fn write(&mut self, path: &str, offset: u64, data: &[u8]) -> DiskFile {
        let file = self.open(path, OpenMode::Create);
        self.step(file.write_all_at(offset, data));
        file
    }

    fn rename(&mut self, from: &str, to: &str) {
        self.step(self.disk.mount().rename(from, to));
    }

    /// Power fails only after the last operation.
    fn then_crash(&mut self) {
        self.points = vec![self.disk.fork()];
    }
}

fn litmus(
    verdicts: [bool; 4],
    setup: &[(&str, &[u8])],
    operations: impl Fn(&mut Run),
    outcome: impl Fn(&Disk) -> bool,
) {
    under(Profile::ALL, &verdicts, setup, operations, outcome);
}

/// The verdicts are those of `linux`, `ext4`, `xfs`, `btrfs` and `zfs`.
fn on_linux(
    verdicts: [bool; 5],
    setup: &[(&str, &[u8])],
    operations: impl Fn(&mut Run),
    outcome: impl Fn(&Disk) -> bool,
) {
    under(
        &[&[Profile::Linux], Profile::FILE_SYSTEMS].concat(),
        &verdicts,
        setup,
        operations,
        outcome,
    );
}

fn under(
    profiles: &[Profile],
    verdicts: &[bool],
    setup: &[(&str, &[u8])],
    operations: impl Fn(&mut Run),
    outcome: impl Fn(&Disk) -> bool,
) {
    for (profile, &allowed) in profiles.iter().zip(verdicts) {
        let mut run = Run { disk: disk_with(*profile, setup), points: Vec::new() };
        operations(&mut run);
        let seen_among = |survivals: &dyn Fn(&Disk) -> Vec<Survival>| {
            run.points.iter().any(|disk| survivals(disk).iter().any(|s| outcome(&disk.image(s).0)))
        };
        let every = seen_among(&|disk| disk.survivals(100_000).unwrap());
        assert_eq!(every, allowed, "{profile:?}, over every image");
        let random = seen_among(&|_| (0..3000).map(Survival::Random).collect());
        assert_eq!(random, allowed, "{profile:?}, over random images");
    }
}

fn runs(parts: &[(u8, usize)]) -> Vec<u8> {
    parts.iter().flat_map(|(byte, count)| vec![*byte; *count]).collect()
}

fn holds(disk: &Disk, path: &str, contents: &[u8]) -> bool {
    read(disk, path).is_some_and(|found| found == contents)
}

fn neither_old_nor_new(disk: &Disk) -> bool {
    !holds(disk, "f", b"old") && !holds(disk, "f", b"new")
}

fn mixed(bytes: &[u8]) -> bool {
    bytes.contains(&b'o') && bytes.contains(&b'n')
}

fn overwrite(verdicts: [bool; 4], len: usize, outcome: impl Fn(&[u8]) -> bool) {
    let write = |run: &mut Run| drop(run.write("f", 0, &vec![b'n'; len]));
    litmus(verdicts, &[("f", &vec![b'o'; len])], write, |d| outcome(&read(d, "f").unwrap()));
}

fn write_then_rename(run: &mut Run) {
    run.write("t", 0, b"new");
    run.rename("t", "f");
}

#[test]
fn t01_prefix_append() {
    let append = |run: &mut Run| drop(run.write("f", 2500, &[b'b'; 2500]));
    let zero_filled = runs(&[(b'a', 2500), (0, 1596)]);
    litmus([A, A, A, F], &[("f", &[b'a'; 2500])], append, |d| holds(d, "f", &zero_filled));
}

#[test]
fn t02_replace_via_rename() {
    litmus([A, A, A, F], &[("f", b"old")], write_then_rename, neither_old_nor_new);
}

#[test]
fn t03_create_via_rename() {
    litmus([A, A, A, F], &[], write_then_rename, |d| read(d, "f").is_some_and(|f| f != b"new"));
}

#[test]
fn t04_same_file_overwrites() {
    let operations = |run: &mut Run| {
        run.write("f", 40_959, b"n");
        run.write("f", 0, b"n");
    };
    let only_first = runs(&[(b'n', 1), (b'o', 40_959)]);
    litmus([A, A, A, F], &[("f", &[b'o'; 40_960])], operations, |d| holds(d, "f", &only_first));
}

#[test]
fn t05_two_file_overwrites() {
    let operations = |run: &mut Run| {
        run.write("f", 0, b"n");
        run.write("g", 0, b"n");
    };
    let only_g = |d: &Disk| holds(d, "f", b"o") && holds(d, "g", b"n");
    litmus([A, A, A, F], &[("f", b"o"), ("g", b"o")], operations, only_g);
}

fn write_sync_crash(run: &mut Run) {
    run.write("f", 0, b"x").sync().unwrap();
    run.then_crash();
}

#[test]
fn t06_implied_directory_fsync() {
    litmus([A, F, F, F], &[], write_sync_crash, |d| read(d, "f").is_none());
}

#[test]
fn t07_synced_append() {
    litmus([F, F, F, F], &[("f", b"")], write_sync_crash, |d| !holds(d, "f", b"x"));
}

#[test]
fn t08_synced_replace() {
    let operations = |run: &mut Run| {
        let file = run.write("t", 0, b"new");
        run.step(file.sync());
        run.rename("t", "f");
    };
    litmus([F, F, F, F], &[("f", b"old")], operations, neither_old_nor_new);
}

fn rename_then_crash(verdicts: [bool; 4], sync: bool) {
    let operations = |run: &mut Run| {
        run.rename("t", "f");
        if sync {
            run.disk.mount().sync_dir("/").unwrap();
        }
        run.then_crash();
    };
    litmus(verdicts, &[("f", b"old"), ("t", b"new")], operations, |d| holds(d, "f", b"old"));
}

#[test]
fn t09_unsynced_rename() {
    rename_then_crash([A, A, A, A], false);
}

#[test]
fn t10_synced_rename() {
    rename_then_crash([F, F, F, F], true);
}

#[test]
fn t11_torn_sector() {
    overwrite([F, F, F, F], 512, mixed);
}

#[test]
fn t12_torn_block() {
    overwrite([A, A, A, F], 4096, mixed);
}

#[test]
fn t13_torn_write() {
    overwrite([A, A, A, A], 8192, |bytes| bytes == runs(&[(b'n', 4096), (b'o', 4096)]));
}

#[test]
fn t14_garbage_tail() {
    let garbage = |d: &Disk| read(d, "f").unwrap().iter().any(|byte| ![0, b'x'].contains(byte));
    litmus([A, F, F, F], &[("f", b"")], |run| drop(run.write("f", 0, &[b'x'; 4096])), garbage);
}

#[test]
fn t15_directory_order() {
    let operations = |run: &mut Run| {
        ["d", "e"].iter().for_each(|dir| run.disk.mount().create_dir(dir).unwrap());
        run.disk.sync_everything();
        run.open("d/a", OpenMode::CreateNew);
        run.open("e/b", OpenMode::CreateNew);
    };
    litmus([A, A, F, F], &[], operations, |d| read(d, "d/a").is_none() && read(d, "e/b").is_some());
}

#[test]
fn t16_replace_via_truncate() {
    let operations = |run: &mut Run| {
        run.open("f", OpenMode::Truncate).write_all_at(0, b"new").unwrap();
        run.then_crash();
    };
    litmus([A, A, A, A], &[("f", b"old")], operations, |d| holds(d, "f", b""));
}

#[test]
fn t17_kill_then_power_loss() {
    let operations = |run: &mut Run| {
        run.write("f", 0, b"x");
        run.disk.kill_process();
        assert!(holds(&run.disk, "f", b"x"));
        run.then_crash();
    };
    litmus([A, A, A, A], &[("f", b"")], operations, |d| holds(d, "f", b""));
}

#[test]
fn t18_preallocated_log() {
    let operations = |run: &mut Run| {
        create(&run.disk, "f").allocate(8192).unwrap();
        run.disk.sync_everything();
        run.write("f", 0, &[b'n'; 4096]);
        run.write("f", 4096, &[b'n'; 4096]);
    };
    litmus([A, A, A, F], &[], operations, |d| holds(d, "f", &runs(&[(0, 4096), (b'n', 4096)])));
}

#[test]
fn t19_link_then_unlink() {
    let operations = |run: &mut Run| {
        run.step(run.disk.mount().hard_link("temporary", "final"));
        run.step(run.disk.mount().remove_file("temporary"));
    };
    let has_no_name = |d: &Disk| read(d, "temporary").is_none() && read(d, "final").is_none();
    litmus([A, A, F, F], &[("temporary", b"x")], operations, has_no_name);
}

#[test]
fn t20_links_share_their_data() {
    let operations = |run: &mut Run| {
        run.disk.mount().hard_link("a", "b").unwrap();
        run.disk.sync_everything();
        run.write("b", 0, b"new");
    };
    litmus([F, F, F, F], &[("a", b"old")], operations, |d| read(d, "a") != read(d, "b"));
}

#[test]
fn t21_exchange_is_atomic_and_not_durable() {
    let setup: &[(&str, &[u8])] = &[("a", b"1"), ("b", b"2")];
    let operations = |run: &mut Run| run.step(run.disk.mount().exchange("a", "b"));
    litmus([F, F, F, F], setup, operations, |d| read(d, "a") == read(d, "b"));
    litmus([A, A, A, A], setup, operations, |d| holds(d, "a", b"1"));
    litmus([A, A, A, A], setup, operations, |d| holds(d, "a", b"2") && holds(d, "b", b"1"));
}

#[test]
fn t22_unnamed_file_linked_into_place() {
    let publish = |syncs: bool| {
        move |run: &mut Run| {
            let file = run.step(run.disk.mount().create_unnamed());
            run.step(file.write_all_at(0, b"whole"));
            if syncs {
                run.step(file.sync());
            }
            run.step(file.link("f"));
        }
    };
    let is_partial = |d: &Disk| read(d, "f").is_some_and(|found| found != b"whole");
    litmus([A, A, A, F], &[], publish(false), is_partial);
    litmus([F, F, F, F], &[], publish(true), is_partial);
}

#[test]
fn t23_range_sync_saves_only_its_range() {
    let operations = |run: &mut Run| {
        run.write("f", 0, b"n");
        run.write("f", 8192, b"n").sync_range(8192..8193).unwrap();
        run.then_crash();
    };
    let setup: &[(&str, &[u8])] = &[("f", &[b'o'; 8192])];
    litmus([A, A, A, F], setup, operations, |d| read(d, "f").unwrap()[0] == b'o');
    litmus([F, F, F, F], setup, operations, |d| read(d, "f").unwrap().get(8192) != Some(&b'n'));
}

#[test]
fn t24_symbolic_link_needs_its_directory_synced() {
    let is_lost = |d: &Disk| d.mount().list("/").unwrap().is_empty();
    let link = |run: &mut Run| run.step(run.disk.mount().symlink("target", "link"));
    litmus([A, A, A, A], &[], link, is_lost);
    let link_and_sync = |run: &mut Run| {
        link(run);
        run.disk.mount().sync_dir("/").unwrap();
        run.then_crash();
    };
    litmus([F, F, F, F], &[], link_and_sync, is_lost);
}

#[test]
fn t25_appended_blocks_of_zeros() {
    let append = |run: &mut Run| drop(run.write("f", 0, &[b'n'; 8192]));
    let empty: &[(&str, &[u8])] = &[("f", b"")];
    on_linux([A, A, F, F, F], empty, append, |d| holds(d, "f", &[0; 8192]));
    on_linux([A, A, A, A, F], empty, append, |d| holds(d, "f", &runs(&[(0, 4096), (b'n', 4096)])));
    on_linux([F, F, F, F, F], empty, append, |d| holds(d, "f", &runs(&[(0, 512), (b'n', 7680)])));
}

#[test]
fn t26_only_fsync_is_sure_to_save_a_rename() {
    let rename_and = |sync: fn(&DiskFile) -> std::io::Result<()>| {
        move |run: &mut Run| {
            run.rename("f", "r");
            sync(&run.write("r", 0, b"n")).unwrap();
            run.then_crash();
        }
    };
    let is_lost = |d: &Disk| read(d, "r").is_none();
    on_linux([A, A, F, F, F], &[("f", b"o")], rename_and(DiskFile::sync), is_lost);
    on_linux([F, F, F, F, F], &[("f", b"o")], rename_and(DiskFile::sync_all), is_lost);
}

#[test]
fn t27_a_file_sync_does_not_save_the_move_of_its_directory() {
    let operations = |run: &mut Run| {
        run.disk.mount().create_dir("a").unwrap();
        let file = run.write("a/f", 0, b"x");
        run.disk.sync_everything();
        run.rename("a", "z");
        file.sync_all().unwrap();
        run.then_crash();
    };
    on_linux([A, A, A, A, F], &[], operations, |d| read(d, "z/f").is_none());
}

#[test]
fn t28_a_new_file_takes_its_new_parents_along() {
    let operations = |run: &mut Run| {
        ["a", "a/b"].iter().for_each(|dir| run.disk.mount().create_dir(dir).unwrap());
        run.write("a/b/f", 0, b"x").sync().unwrap();
        run.then_crash();
    };
    litmus([A, F, F, F], &[], operations, |d| !holds(d, "a/b/f", b"x"));
}

#[test]
fn t29_the_sync_of_an_unchanged_directory() {
    let operations = |run: &mut Run| {
        run.disk.mount().create_dir("other").unwrap();
        run.disk.sync_everything();
        run.open("f", OpenMode::Create);
        run.disk.mount().sync_dir("other").unwrap();
        run.then_crash();
    };
    on_linux([A, F, A, A, F], &[], operations, |d| read(d, "f").is_none());
}

#[test]
fn t30_a_truncation_is_journalled_with_the_names() {
    let operations = |run: &mut Run| {
        run.open("f", OpenMode::Truncate);
        run.open("g", OpenMode::Create);
    };
    on_linux([A, F, F, A, A], &[("f", b"old")], operations, |d| {
        holds(d, "f", b"old") && holds(d, "g", b"")
    });
}

#[test]
fn t31_a_cut_zeroes_its_block_before_the_length_changes() {
    let cut = |run: &mut Run| run.step(create(&run.disk, "f").set_len(100));
    let zeroed = runs(&[(b'o', 100), (0, 3996)]);
    on_linux([A, A, A, F, F], &[("f", &[b'o'; 4096])], cut, |d| holds(d, "f", &zeroed));
}

#[test]
fn t32_a_rename_in_one_directory_leaves_one_name() {
    let has_both = |d: &Disk| read(d, "a").is_some() && read(d, "b").is_some();
    litmus([A, F, F, F], &[("a", b"x")], |run| run.rename("a", "b"), has_both);
}

#[test]
fn t33_what_a_rename_without_a_sync_leaves() {
    on_linux([A, A, A, A, F], &[("f", b"old")], write_then_rename, |d| holds(d, "f", b""));
    on_linux([A, A, F, F, F], &[("f", b"old")], write_then_rename, |d| holds(d, "f", &[0; 3]));
}

#[test]
fn t34_removals_in_one_directory_keep_their_order() {
    let remove = |run: &mut Run| {
        ["a", "b"].iter().for_each(|path| run.step(run.disk.mount().remove_file(path)))
    };
    let only_a = |d: &Disk| read(d, "a").is_some() && read(d, "b").is_none();
    litmus([A, F, F, F], &[("a", b"x"), ("b", b"x")], remove, only_a);
}

#[test]
fn t35_a_name_that_is_used_again_does_not_save_the_rename_before_that() {
    let operations = |run: &mut Run| {
        write_then_rename(run);
        run.write("t", 0, b"x").sync_all().unwrap();
        run.then_crash();
    };
    on_linux([A, F, F, A, F], &[("f", b"old")], operations, |d| holds(d, "f", b"old"));
}

#[test]
fn one_change_can_be_lost_alone() {
    let disk = disk_with(Profile::Posix, &[("a", b"o"), ("b", b"o"), ("c", b"o")]);
    ["a", "b", "c"].iter().for_each(|path| create(&disk, path).write_all_at(0, b"n").unwrap());
    let (image, _) =
        disk.image(&Survival::AllBut(vec![disk.unsynced()[1]], Survival::Nothing.into()));
    assert_eq!(["a", "b", "c"].map(|path| read(&image, path).unwrap()).concat(), b"non");
}
