//! Parsers of what the core stores. They are independent of the core, so its bugs cannot hide.

mod capture_keys;
mod descriptions;
mod redo_file;
mod sink_file;
mod wal_segment;

pub use self::{capture_keys::*, descriptions::*, redo_file::*, sink_file::*, wal_segment::*};

/// A little-endian number of `width` bytes.
pub fn number(bytes: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(bytes.get(at..at + width)?.iter().rev().fold(0, |n, byte| n << 8 | u64::from(*byte)))
}
