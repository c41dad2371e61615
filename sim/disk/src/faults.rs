//! Failures other than crashes: errors armed for the next call, a full disk, and damage.

use std::io;
use std::ops::Range;
use std::path::Path;

use super::change::Change;
use super::state::State;
use super::{BLOCK, SECTOR};
use crate::random::{Ratio, Rng, mix};

const EIO: i32 = 5;
const ENOSPC: i32 = 28;

#[doc(hidden)]
pub fn eio() -> io::Error {
    io::Error::from_raw_os_error(EIO)
}

pub(crate) fn enospc() -> io::Error {
    io::Error::from_raw_os_error(ENOSPC)
}

/// Whether a fault caused this error of the simulated disk, as opposed to the caller.
pub fn is_injected(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(EIO | ENOSPC))
}

/// A failure of the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskFault {
    /// The next sync fails. A file's unwritten blocks are marked clean, so reads may show bytes
    /// that the disk lacks, and a second sync succeeds without writing them.
    SyncError,
    /// The next write fails and writes nothing.
    WriteError,
    /// The next write takes only a prefix.
    ShortWrite,
    /// The next read fails.
    ReadError,
    /// Little or no space is left, until [`Disk::free_space`](super::Disk::free_space).
    Full,
    /// One synced block becomes unreadable until it is written whole.
    BadBlock,
    /// Synced data changes silently: a flipped bit, or a zeroed or misplaced sector.
    BitRot,
}

#[derive(Clone, Debug)]
#[doc(hidden)]
pub enum Notice {
    /// A fault took effect.
    Struck(DiskFault),
    /// Damage struck this range of this file.
    Damaged(DiskFault, String, Range<u64>),
    /// A read has failed at a block that went bad earlier.
    MetBadBlock,
    /// A failed sync did this to a file's writes.
    Dropped(Vec<Change>),
}

/// A file as reads see it, and what damage has done to it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileView {
    /// The contents as they would be without bit rot.
    pub sound: Vec<u8>,
    /// The offsets at which reads return something else, ascending.
    pub rotten: Vec<u64>,
    /// The ranges that cannot be read.
    pub unreadable: Vec<Range<u64>>,
}

impl State {
    pub(crate) fn inject(&mut self, fault: DiskFault, seed: u64) {
        match fault {
            DiskFault::Full => self.space = Some(mix(seed, 0) % 2 * (mix(seed, 1) % BLOCK / 4)),
            DiskFault::BadBlock | DiskFault::BitRot => _ = self.damage(fault, Rng::new(seed)),
            _ => self.armed.push((fault, mix(seed, 0))),
        }
    }

    /// Fires `fault` if it is armed, and gives its seed.
    pub(crate) fn strike(&mut self, fault: DiskFault) -> Option<u64> {
        let index = self.armed.iter().position(|(armed, _)| *armed == fault)?;
        self.notices.push(Notice::Struck(fault));
        Some(self.armed.remove(index).1)
    }

    /// Grants as much of `wanted` as is left.
    pub(crate) fn take_space(&mut self, wanted: u64) -> u64 {
        let Some(left) = &mut self.space else { return wanted };
        let granted = wanted.min(*left);
        *left -= granted;
        granted
    }

    pub(crate) fn out_of_space(&mut self) -> io::Error {
        self.notices.push(Notice::Struck(DiskFault::Full));
        enospc()
    }

    pub(crate) fn need_room_for_a_name(&mut self) -> io::Result<()> {
        if self.space == Some(0) { Err(self.out_of_space()) } else { Ok(()) }
    }

    /// Strikes a block that no pending edit will replace, if there is one.
    fn damage(&mut self, fault: DiskFault, mut rng: Rng) -> Option<()> {
        let mut files = self.named_files();
        files.retain(|(_, _, file)| file.durable.len() > 0);
        let (path, ino) = rng.pick(&files).map(|(path, ino, _)| (path.clone(), *ino))?;
        let file = self.files.get_mut(&ino)?;
        let len = file.durable.len();
        let at = rng.below(len);
        let block = at / BLOCK * BLOCK..(at / BLOCK + 1) * BLOCK;
        let replaced = file.pending.iter().any(|edit| {
            let written = edit.range();
            edit.len_after < block.end.min(len)
                || (written.start < block.end && block.start < written.end)
        });
        if replaced || file.stale.contains(&(at / BLOCK)) {
            return None;
        }
        let range = if fault == DiskFault::BadBlock {
            file.bad.insert(at / BLOCK);
            block.start..block.end.min(len)
        } else {
            let sector = at / SECTOR * SECTOR..((at / SECTOR + 1) * SECTOR).min(len);
            let size = sector.end - sector.start;
            let (start, bytes) = match rng.below(4) {
                0 => (sector.start, vec![0; size as usize]),
                1 if len >= 2 * SECTOR => {
                    let from = rng.below(len / SECTOR) * SECTOR;
                    (sector.start, file.durable.read(from..from + size))
                }
                _ => (at, vec![file.durable.read(at..at + 1).first()? ^ (1 << rng.below(8))]),
            };
            file.durable.corrupt(start, &bytes);
            if rng.chance(Ratio(1, 4)) {
                // The cache hides it for now.
                file.stale.insert(at / BLOCK);
            } else {
                file.cache.corrupt(start, &bytes);
            }
            start..start + bytes.len() as u64
        };
        self.damaged = true;
        self.notices.push(Notice::Damaged(fault, path, range));
        Some(())
    }

    pub(crate) fn inspect(&self, path: &Path) -> Option<FileView> {
        let file = self.files.get(&self.find(path).ok()?)?;
        let sound = file.cache.read_sound(0..u64::MAX);
        let rotten = file.cache.rotten().map(|(at, _)| at).collect();
        let unreadable = file.bad.iter().map(|block| block * BLOCK..(block + 1) * BLOCK).collect();
        Some(FileView { sound, rotten, unreadable })
    }
}
