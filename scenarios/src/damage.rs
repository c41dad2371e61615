//! Decides whether a fault explains an error about a file.
//!
//! An injected error explains itself. A complaint of damage is excused only if the disk confirms
//! that rot or a bad block touched the very record complained of.

use std::future::poll_fn;
use std::path::Path;
use std::pin::pin;

use crashlab_core::FileError;
use crashlab_sim::disk::{Disk, is_injected};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Explained {
    /// It will pass once faults stop.
    Passing,
    /// The file is damaged for good.
    Damaged,
}

/// Where the record that starts at an offset of a sound `.log` file ends.
pub(crate) type RecordEnd = fn(&[u8], u64) -> Option<u64>;

/// A bare file name in the error is taken to be in `dir`.
pub(crate) fn explain(
    disk: &Disk,
    dir: &str,
    error: &FileError,
    record_end: RecordEnd,
) -> Option<Explained> {
    let inspect =
        |path: &Path| disk.inspect(path).or_else(|| disk.inspect(Path::new(dir).join(path)));
    match error {
        FileError::Io { source, .. } if !is_injected(source) => None,
        FileError::Io { action: "read", path, .. }
            if inspect(path).is_some_and(|file| !file.unreadable.is_empty()) =>
        {
            Some(Explained::Damaged)
        }
        FileError::Io { .. } => Some(Explained::Passing),
        FileError::Damaged { path, offset, .. } => {
            let file = inspect(path)?;
            // Other files are one record each.
            let is_log = path.extension().is_some_and(|extension| extension == "log");
            let end = if is_log { record_end(&file.sound, *offset)? } else { u64::MAX };
            file.rotten
                .iter()
                .any(|rotten| (*offset..end).contains(rotten))
                .then_some(Explained::Damaged)
        }
        _ => None,
    }
}

/// Runs `recovery`, calling `look` before each of its steps once the disk is damaged. Rot can
/// strike during a recovery, which then cuts the evidence off.
pub(crate) async fn watching_for_rot<T>(
    disk: &Disk,
    look: impl Fn(),
    recovery: impl Future<Output = T>,
) -> T {
    let mut recovery = pin!(recovery);
    poll_fn(|cx| {
        if disk.was_damaged() {
            look();
        }
        recovery.as_mut().poll(cx)
    })
    .await
}

/// A little-endian number of `width` bytes.
pub(crate) fn number(bytes: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(bytes.get(at..at + width)?.iter().rev().fold(0, |n, byte| n << 8 | u64::from(*byte)))
}
