//! Which outcomes each profile allows and forbids. The verdicts follow Ferrite (ASPLOS'16), ALICE
//! and BOB (OSDI'14) and fsync(2).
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
    verdicts: [bool; 3],
    setup: &[(&str, &[u8])],
    operations: impl Fn(&mut Run),
    outcome: impl Fn(&Disk) -> bool,
) {
    for (profile, allowed) in Profile::ALL.iter().zip(verdicts) {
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

fn overwrite(verdicts: [bool; 3], len: usize, outcome: impl Fn(&[u8]) -> bool) {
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
    litmus([A, A, F], &[("f", &[b'a'; 2500])], append, |d| holds(d, "f", &zero_filled));
}

#[test]
fn t02_replace_via_rename() {
    litmus([A, A, F], &[("f", b"old")], write_then_rename, neither_old_nor_new);
}

#[test]
fn t03_create_via_rename() {
    litmus([A, A, F], &[], write_then_rename, |d| read(d, "f").is_some_and(|f| f != b"new"));
}

#[test]
fn t04_same_file_overwrites() {
    let operations = |run: &mut Run| {
        run.write("f", 40_959, b"n");
        run.write("f", 0, b"n");
    };
    let only_first = runs(&[(b'n', 1), (b'o', 40_959)]);
    litmus([A, A, F], &[("f", &[b'o'; 40_960])], operations, |d| holds(d, "f", &only_first));
}

#[test]
fn t05_two_file_overwrites() {
    let operations = |run: &mut Run| {
        run.write("f", 0, b"n");
        run.write("g", 0, b"n");
    };
    let only_g = |d: &Disk| holds(d, "f", b"o") && holds(d, "g", b"n");
    litmus([A, A, F], &[("f", b"o"), ("g", b"o")], operations, only_g);
}

fn write_sync_crash(run: &mut Run) {
    run.write("f", 0, b"x").sync().unwrap();
    run.then_crash();
}

#[test]
fn t06_implied_directory_fsync() {
    litmus([A, F, F], &[], write_sync_crash, |d| read(d, "f").is_none());
}

#[test]
fn t07_synced_append() {
    litmus([F, F, F], &[("f", b"")], write_sync_crash, |d| !holds(d, "f", b"x"));
}

#[test]
fn t08_synced_replace() {
    let operations = |run: &mut Run| {
        let file = run.write("t", 0, b"new");
        run.step(file.sync());
        run.rename("t", "f");
    };
    litmus([F, F, F], &[("f", b"old")], operations, neither_old_nor_new);
}

fn rename_then_crash(verdicts: [bool; 3], sync: bool) {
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
    rename_then_crash([A, A, A], false);
}

#[test]
fn t10_synced_rename() {
    rename_then_crash([F, F, F], true);
}

#[test]
fn t11_torn_sector() {
    overwrite([F, F, F], 512, mixed);
}

#[test]
fn t12_torn_block() {
    overwrite([A, A, F], 4096, mixed);
}

#[test]
fn t13_torn_write() {
    overwrite([A, A, A], 8192, |bytes| bytes == runs(&[(b'n', 4096), (b'o', 4096)]));
}

#[test]
fn t14_garbage_tail() {
    let garbage = |d: &Disk| read(d, "f").unwrap().iter().any(|byte| ![0, b'x'].contains(byte));
    litmus([A, F, F], &[("f", b"")], |run| drop(run.write("f", 0, &[b'x'; 4096])), garbage);
}

#[test]
fn t15_directory_order() {
    let operations = |run: &mut Run| {
        ["d", "e"].iter().for_each(|dir| run.disk.mount().create_dir(dir).unwrap());
        run.disk.sync_everything();
        run.open("d/a", OpenMode::CreateNew);
        run.open("e/b", OpenMode::CreateNew);
    };
    litmus([A, F, F], &[], operations, |d| read(d, "d/a").is_none() && read(d, "e/b").is_some());
}

#[test]
fn t16_replace_via_truncate() {
    let operations = |run: &mut Run| {
        run.open("f", OpenMode::Truncate).write_all_at(0, b"new").unwrap();
        run.then_crash();
    };
    litmus([A, A, A], &[("f", b"old")], operations, |d| holds(d, "f", b""));
}

#[test]
fn t17_kill_then_power_loss() {
    let operations = |run: &mut Run| {
        run.write("f", 0, b"x");
        run.disk.kill_process();
        assert!(holds(&run.disk, "f", b"x"));
        run.then_crash();
    };
    litmus([A, A, A], &[("f", b"")], operations, |d| holds(d, "f", b""));
}

#[test]
fn t18_preallocated_log() {
    let operations = |run: &mut Run| {
        create(&run.disk, "f").allocate(8192).unwrap();
        run.disk.sync_everything();
        run.write("f", 0, &[b'n'; 4096]);
        run.write("f", 4096, &[b'n'; 4096]);
    };
    litmus([A, A, F], &[], operations, |d| holds(d, "f", &runs(&[(0, 4096), (b'n', 4096)])));
}

#[test]
fn t19_link_then_unlink() {
    let operations = |run: &mut Run| {
        run.step(run.disk.mount().hard_link("temporary", "final"));
        run.step(run.disk.mount().remove_file("temporary"));
    };
    let has_no_name = |d: &Disk| read(d, "temporary").is_none() && read(d, "final").is_none();
    litmus([A, F, F], &[("temporary", b"x")], operations, has_no_name);
}

#[test]
fn t20_links_share_their_data() {
    let operations = |run: &mut Run| {
        run.disk.mount().hard_link("a", "b").unwrap();
        run.disk.sync_everything();
        run.write("b", 0, b"new");
    };
    litmus([F, F, F], &[("a", b"old")], operations, |d| read(d, "a") != read(d, "b"));
}

#[test]
fn t21_exchange_is_atomic_and_not_durable() {
    let setup: &[(&str, &[u8])] = &[("a", b"1"), ("b", b"2")];
    let operations = |run: &mut Run| run.step(run.disk.mount().exchange("a", "b"));
    litmus([F, F, F], setup, operations, |d| read(d, "a") == read(d, "b"));
    litmus([A, A, A], setup, operations, |d| holds(d, "a", b"1"));
    litmus([A, A, A], setup, operations, |d| holds(d, "a", b"2") && holds(d, "b", b"1"));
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
    litmus([A, A, F], &[], publish(false), is_partial);
    litmus([F, F, F], &[], publish(true), is_partial);
}

#[test]
fn t23_range_sync_saves_only_its_range() {
    let operations = |run: &mut Run| {
        run.write("f", 0, b"n");
        run.write("f", 8192, b"n").sync_range(8192..8193).unwrap();
        run.then_crash();
    };
    let setup: &[(&str, &[u8])] = &[("f", &[b'o'; 8192])];
    litmus([A, A, F], setup, operations, |d| read(d, "f").unwrap()[0] == b'o');
    litmus([F, F, F], setup, operations, |d| read(d, "f").unwrap().get(8192) != Some(&b'n'));
}

#[test]
fn t24_symbolic_link_needs_its_directory_synced() {
    let is_lost = |d: &Disk| d.mount().list("/").unwrap().is_empty();
    let link = |run: &mut Run| run.step(run.disk.mount().symlink("target", "link"));
    litmus([A, A, A], &[], link, is_lost);
    let link_and_sync = |run: &mut Run| {
        link(run);
        run.disk.mount().sync_dir("/").unwrap();
        run.then_crash();
    };
    litmus([F, F, F], &[], link_and_sync, is_lost);
}

#[test]
fn one_change_can_be_lost_alone() {
    let disk = disk_with(Profile::Posix, &[("a", b"o"), ("b", b"o"), ("c", b"o")]);
    ["a", "b", "c"].iter().for_each(|path| create(&disk, path).write_all_at(0, b"n").unwrap());
    let (image, _) =
        disk.image(&Survival::AllBut(vec![disk.unsynced()[1]], Survival::Nothing.into()));
    assert_eq!(["a", "b", "c"].map(|path| read(&image, path).unwrap()).concat(), b"non");
}
