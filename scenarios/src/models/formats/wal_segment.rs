//! Reads a segment of the local log, with a parser that shares no code with the core's.

use std::ops::Range;

use super::number;
use crate::prelude::*;

pub const LOG_DIR: &str = "wal";
const FRAME_HEAD: usize = 24;

pub struct Frame<'a> {
    pub range: Range<u64>,
    /// How much of the segment had been synced when the frame was written.
    pub synced: u64,
    pub body: &'a [u8],
}

/// The end of the header or frame that starts at `offset` of a sound segment.
pub fn record_end(file: &[u8], offset: u64) -> Option<u64> {
    match offset {
        0 => number(file, 8, 8)?.checked_add(20),
        _ => Some(offset + FRAME_HEAD as u64 + number(file, offset as usize + 4, 4)?),
    }
}

/// The frames that follow the header without a break.
pub fn frames(file: &[u8]) -> Option<Vec<Frame<'_>>> {
    let salt = number(file, 32, 4)?;
    let mut at = usize::try_from(record_end(file, 0)?).ok()?;
    let next = || {
        let end = at + FRAME_HEAD + number(file, at + 4, 4)? as usize;
        let body = file.get(at + FRAME_HEAD..end)?;
        let intact = number(file, at, 4)? == salt
            && number(file, at + 16, 4)? == u64::from(crc32fast::hash(body));
        let frame = Frame { range: at as u64..end as u64, synced: number(file, at + 8, 8)?, body };
        at = end;
        intact.then_some(frame)
    };
    Some(std::iter::from_fn(next).collect())
}

/// The entries of a frame's body, which holds either entries or one other record.
pub fn entries(mut body: &[u8]) -> impl Iterator<Item = (RegionId, EntryId)> {
    std::iter::from_fn(move || {
        let (region, id) = (number(body, 1, 8).filter(|_| body[0] == 1)?, number(body, 9, 8)?);
        body = body.get(21 + number(body, 17, 4)? as usize..)?;
        Some((RegionId(region), EntryId(id)))
    })
}

/// The end of the first frame that takes a segment past its limit. A segment's first commit may do
/// so, and is told apart by recording no sync of an earlier frame.
pub fn overflow(segment: &[u8], limit: u64) -> Option<u64> {
    let frames = frames(segment)?;
    let first = frames.first()?.range.start;
    frames.iter().find(|frame| frame.synced > first && frame.range.end > limit).map(|f| f.range.end)
}
