//! The simulated disk, through its blocking interface.
#![allow(clippy::unwrap_used)]

mod failures;
mod images;
#[cfg(target_os = "linux")]
mod kernel;
mod litmus;
#[cfg(target_os = "linux")]
mod real;

use crashlab_sim::disk::{Disk, DiskFile, OpenMode, Profile};

/// A disk that durably holds these files.
fn disk_with(profile: Profile, files: &[(&str, &[u8])]) -> Disk {
    let disk = Disk::new(profile);
    for (path, contents) in files {
        create(&disk, path).write_all_at(0, contents).unwrap();
    }
    disk.sync_everything();
    disk
}

fn create(disk: &Disk, path: &str) -> DiskFile {
    disk.mount().open(path, OpenMode::Create).unwrap()
}

fn read(disk: &Disk, path: &str) -> Option<Vec<u8>> {
    disk.mount().read(path).ok()
}
