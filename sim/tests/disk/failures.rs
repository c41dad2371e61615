//! Errors, damage and dead handles.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use crashlab_sim::disk::{Disk, DiskFault, OpenMode, Profile, Survival, is_injected};

use crate::{create, disk_with, read};

fn after_power_loss(disk: &Disk, path: &str) -> Vec<u8> {
    read(&disk.image(&Survival::Everything).0, path).unwrap()
}

#[test]
fn a_retried_sync_succeeds_without_writing_and_a_rewrite_mends_it() {
    let mut seen = BTreeSet::new();
    for (seed, profile) in (0..90).zip(Profile::ALL.iter().cycle()) {
        let disk = disk_with(*profile, &[("f", b"old")]);
        let file = create(&disk, "f");
        file.write_all_at(0, b"new").unwrap();
        disk.inject(DiskFault::SyncError, seed);
        assert!(is_injected(&file.sync().unwrap_err()));
        file.sync().unwrap();
        let cached = read(&disk, "f").unwrap();
        disk.kill_process();
        let states = [cached, read(&disk, "f").unwrap(), after_power_loss(&disk, "f")];
        seen.insert(states.map(|bytes| String::from_utf8(bytes).unwrap()).join(" "));

        // Dirtying one byte sends the whole cached page to the disk.
        let file = create(&disk, "f");
        file.write_all_at(3, b"!").unwrap();
        file.sync().unwrap();
        assert_eq!(after_power_loss(&disk, "f"), read(&disk, "f").unwrap());
    }
    let expected = ["new new new", "new new old", "new old old", "old old old"];
    assert_eq!(seen, expected.map(String::from).into());
}

#[test]
fn each_handle_open_at_a_failed_sync_hears_of_it_once() {
    let disk = disk_with(Profile::Ext4, &[("f", b"old")]);
    let (first, second) = (create(&disk, "f"), create(&disk, "f"));
    disk.inject(DiskFault::SyncError, 1);
    assert!(first.sync().is_err());
    let late = create(&disk, "f");
    assert!(second.sync().is_err());
    assert!([first, second, late].iter().all(|file| file.sync().is_ok()));
}

#[test]
fn a_full_disk_refuses_growth_and_names_but_not_overwrites() {
    let disk = disk_with(Profile::Posix, &[("f", b"old")]);
    let file = create(&disk, "f");
    disk.inject(DiskFault::Full, 3);
    assert_eq!(file.write_all_at(3, &[1; 5000]).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(file.allocate(9000).unwrap_err().kind(), ErrorKind::StorageFull);
    assert_eq!(disk.mount().create_dir("d").unwrap_err().kind(), ErrorKind::StorageFull);
    file.write_all_at(0, b"new").unwrap();
    disk.free_space();
    file.write_all_at(3, &[1; 5000]).unwrap();
}

#[test]
fn armed_errors_strike_once() {
    let disk = disk_with(Profile::Posix, &[("f", b"")]);
    let file = create(&disk, "f");
    disk.inject(DiskFault::WriteError, 0);
    disk.inject(DiskFault::ShortWrite, 0);
    disk.inject(DiskFault::ReadError, 0);
    assert!(file.write_at(0, b"abcdef").is_err());
    let count = file.write_at(0, b"abcdef").unwrap();
    assert!((1..6).contains(&count));
    assert!(file.read_at(0, 9).is_err());
    assert_eq!(file.read_at(0, 9).unwrap(), b"abcdef"[..count]);
}

#[test]
fn a_bad_block_outlasts_a_power_loss_until_it_is_written_whole() {
    let disk = disk_with(Profile::Posix, &[("f", b"old")]);
    disk.inject(DiskFault::BadBlock, 0);
    disk.power_loss(&Survival::Nothing);
    assert_eq!(read(&disk, "f"), None);
    assert_eq!(disk.inspect("f").unwrap().unreadable.len(), 1);
    create(&disk, "f").write_all_at(0, b"new").unwrap();
    assert_eq!(read(&disk, "f").unwrap(), b"new");
}

#[test]
fn rot_is_reported_at_exactly_the_bytes_that_changed() {
    let sound: Vec<u8> = (0..6000_u32).map(|i| (i % 251) as u8).collect();
    let mut changed = 0;
    for seed in 0..100 {
        let disk = disk_with(Profile::Posix, &[("f", &sound)]);
        disk.inject(DiskFault::BitRot, seed);
        disk.power_loss(&Survival::Nothing);
        let (found, view) = (read(&disk, "f").unwrap(), disk.inspect("f").unwrap());
        let differing: Vec<u64> =
            (0..6000).filter(|i| found[*i as usize] != sound[*i as usize]).collect();
        assert_eq!((&view.sound, &view.rotten), (&sound, &differing));
        assert_eq!(disk.is_rotten("f"), !differing.is_empty());
        changed += usize::from(!differing.is_empty());
    }
    assert!(changed > 90);
}

#[test]
fn a_kill_ends_handles_and_locks() {
    let disk = Disk::new(Profile::Posix);
    let (mount, file) = (disk.mount(), create(&disk, "f"));
    let stale_lock = mount.lock("lock").unwrap();
    disk.kill_process();
    assert!(file.write_at(0, b"x").is_err() && mount.open("g", OpenMode::Create).is_err());
    let _held = disk.mount().lock("lock").unwrap();
    drop(stale_lock);
    assert_eq!(disk.mount().lock("lock").unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(disk.files(), [("f".into(), 0), ("lock".into(), 0)]);
}

#[test]
fn a_file_has_a_size_limit() {
    let file = create(&Disk::new(Profile::Posix), "f");
    assert_eq!(file.write_at(u64::MAX, b"x").unwrap_err().kind(), ErrorKind::FileTooLarge);
    assert_eq!(file.set_len(u64::MAX).unwrap_err().kind(), ErrorKind::FileTooLarge);
}
