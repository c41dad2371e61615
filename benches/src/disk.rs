//! The simulated disks. The same code runs on ours and on turmoil-fs.

use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use crashlab_sim::disk::{Disk, DiskFile, OpenMode, Profile, SECTOR, Survival};
use turmoil_fs::shim::std::fs as shim;

use crate::measure::{Result, Row, cpu_time, ensure, per_cpu_second};

const RECORD: usize = 128;
const LOGS: u64 = 200;
const APPENDS: u64 = 1_000;
const CYCLES: u64 = 5_000;

pub fn rows() -> Vec<Row> {
    let unit = "synced writes per CPU-second";
    vec![
        Row {
            name: "disk-sync",
            unit,
            target: 2.0,
            needs_quiet: false,
            ours: Box::new(|| synced_writes::<Ours>(0)),
            peers: vec![("turmoil-fs", Box::new(|| synced_writes::<Turmoil>(0)))],
        },
        Row {
            name: "disk-dirty",
            unit,
            target: 0.8,
            needs_quiet: false,
            ours: Box::new(|| synced_writes::<Ours>(10_000)),
            peers: vec![("ours, with nothing unsynced", Box::new(|| synced_writes::<Ours>(0)))],
        },
        Row {
            name: "disk-crash",
            unit: "cycles per CPU-second",
            target: 1.2,
            needs_quiet: false,
            ours: Box::new(crash_cycles::<Ours>),
            peers: vec![("turmoil-fs", Box::new(crash_cycles::<Turmoil>))],
        },
    ]
}

/// Appends and syncs, beside another file with this many unsynced writes.
fn synced_writes<D: Simulated>(unsynced: u64) -> Result<f64> {
    let mut spent = Duration::ZERO;
    for seed in 0..LOGS {
        let disk = D::new(seed);
        let (other, log) = (disk.create("/other")?, disk.create("/log")?);
        (0..unsynced).try_for_each(|index| D::write(&other, index))?;
        spent += cpu_time(|| {
            Ok((0..APPENDS).try_for_each(|index| D::write(&log, index).and(D::sync(&log)))?)
        })?;
        ensure(intact(&disk.read("/log")?) == APPENDS, "the log holds every record")?;
    }
    Ok((LOGS * APPENDS) as f64 / spent.as_secs_f64())
}

/// A log of 12 appends, of which the first 9 are synced one by one. Then a crash, and a recovery
/// that reads it and cuts its tail.
fn crash_cycles<D: Simulated>() -> Result<f64> {
    let cycle = |seed| {
        let disk = D::new(seed);
        let log = disk.create("/log")?;
        for index in 0..12 {
            D::write(&log, index)?;
            if index < 9 {
                D::sync(&log)?;
            }
        }
        drop(log);
        disk.crash(seed);
        let records = intact(&disk.read("/log")?);
        disk.cut("/log", records * RECORD as u64)?;
        ensure(records >= 9, "the synced records survive")
    };
    per_cpu_second(CYCLES, || (0..CYCLES).try_for_each(cycle))
}

fn record(index: u64) -> [u8; RECORD] {
    [index as u8 | 0x80; RECORD]
}

fn intact(log: &[u8]) -> u64 {
    log.chunks(RECORD).zip(0..).take_while(|(bytes, index)| **bytes == record(*index)).count()
        as u64
}

trait Simulated {
    type File;
    fn new(seed: u64) -> Self;
    /// A new file with a durable name.
    fn create(&self, path: &str) -> io::Result<Self::File>;
    fn write(file: &Self::File, index: u64) -> io::Result<()>;
    fn sync(file: &Self::File) -> io::Result<()>;
    /// Loses or tears what is unsynced.
    fn crash(&self, seed: u64);
    fn read(&self, path: &str) -> io::Result<Vec<u8>>;
    fn cut(&self, path: &str, len: u64) -> io::Result<()>;
}

struct Ours(Disk);

impl Simulated for Ours {
    type File = DiskFile;

    fn new(_: u64) -> Self {
        Self(Disk::new(Profile::Posix))
    }

    fn create(&self, path: &str) -> io::Result<DiskFile> {
        let mount = self.0.mount();
        let file = mount.open(path, OpenMode::CreateNew)?;
        mount.sync_dir("/").map(|()| file)
    }

    fn write(file: &DiskFile, index: u64) -> io::Result<()> {
        file.write_all_at(index * RECORD as u64, &record(index))
    }

    fn sync(file: &DiskFile) -> io::Result<()> {
        file.sync()
    }

    fn crash(&self, seed: u64) {
        self.0.power_loss(&Survival::Random(seed));
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        self.0.mount().read(path)
    }

    fn cut(&self, path: &str, len: u64) -> io::Result<()> {
        let file = self.0.mount().open(path, OpenMode::Write)?;
        file.set_len(len).and_then(|()| file.sync())
    }
}

struct Turmoil {
    fs: turmoil_fs::Fs,
    _entered: turmoil_fs::FsEnterGuard,
}

impl Simulated for Turmoil {
    type File = shim::File;

    fn new(seed: u64) -> Self {
        let fs = turmoil_fs::Fs::builder().seed(seed).block_size(SECTOR).build();
        Self { _entered: fs.enter(), fs }
    }

    fn create(&self, path: &str) -> io::Result<shim::File> {
        let file = shim::File::create(path)?;
        shim::sync_dir("/").map(|()| file)
    }

    fn write(file: &shim::File, index: u64) -> io::Result<()> {
        file.write_all_at(&record(index), index * RECORD as u64)
    }

    fn sync(file: &shim::File) -> io::Result<()> {
        file.sync_data()
    }

    fn crash(&self, _: u64) {
        self.fs.crash();
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        shim::read(path)
    }

    fn cut(&self, path: &str, len: u64) -> io::Result<()> {
        let file = shim::OpenOptions::new().write(true).open(path)?;
        file.set_len(len).and_then(|()| file.sync_data())
    }
}
