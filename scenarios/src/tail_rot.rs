//! Finds the entries that bit rot in the log's tail may take.
//!
//! Rot beyond the last sync that the log itself records looks exactly like a torn write, so
//! recovery cuts there. This reads the newest segment as it would be without the rot, with a
//! parser of its own, and gives those entries and no others.

use std::ops::Range;

use crashlab_core::{EntryId, RegionId};
use crashlab_sim::disk::Disk;

use crate::damage::number;

pub(crate) const LOG_DIR: &str = "wal";
const FRAME_HEAD: usize = 24;

struct Frame<'a> {
    range: Range<u64>,
    synced: u64,
    body: &'a [u8],
}

/// The end of the header or frame that starts at `offset` of a sound segment.
pub(crate) fn record_end(file: &[u8], offset: u64) -> Option<u64> {
    match offset {
        0 => number(file, 8, 8)?.checked_add(20),
        _ => Some(offset + FRAME_HEAD as u64 + number(file, offset as usize + 4, 4)?),
    }
}

/// The frames that follow the header without a break.
fn frames(file: &[u8]) -> Option<Vec<Frame<'_>>> {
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
fn entries(mut body: &[u8]) -> impl Iterator<Item = (RegionId, EntryId)> {
    std::iter::from_fn(move || {
        let (region, id) = (number(body, 1, 8).filter(|_| body[0] == 1)?, number(body, 9, 8)?);
        body = body.get(21 + number(body, 17, 4)? as usize..)?;
        Some((RegionId(region), EntryId(id)))
    })
}

pub(crate) fn rotten_tail(disk: &Disk) -> Option<Vec<(RegionId, EntryId)>> {
    let is_segment = |path: &String| path.starts_with(LOG_DIR) && path.ends_with(".log");
    let newest = disk.files().into_iter().map(|(path, _)| path).rfind(is_segment)?;
    let file = disk.inspect(newest).filter(|file| !file.rotten.is_empty())?;
    let frames = frames(&file.sound)?;
    let is_rotten = |frame: &Frame<'_>| file.rotten.iter().any(|at| frame.range.contains(at));
    let tail = &frames[frames.iter().position(is_rotten)?..];
    if tail.iter().any(|frame| !is_rotten(frame) && frame.synced > tail[0].range.start) {
        return None;
    }
    Some(tail.iter().flat_map(|frame| entries(frame.body)).collect())
}

/// Where a frame ends that its segment should have had no room for. Only a segment's first commit
/// may pass the limit, and a frame that records a sync of an earlier one is not of that.
pub(crate) fn overflow(segment: &[u8], limit: u64) -> Option<u64> {
    let frames = frames(segment)?;
    let first = frames.first()?.range.start;
    frames.iter().find(|frame| frame.synced > first && frame.range.end > limit).map(|f| f.range.end)
}
