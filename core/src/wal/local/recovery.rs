//! Opening a log: rebuilding the index, and making durable whatever it then relies on.

use std::path::Path;

use bytes::Bytes;
use crashlab_env::{Bug, DynEnv, OpenMode, Probe};

use super::Recovery;
use super::format::{Header, NO_CHECKSUM, SegmentId};
use super::index::{Index, Position};
use super::segments::{Active, LIVE, SPARE, STAGING, Segments};
use crate::codec::Malformed;
use crate::files::{IoContext, names_in, number_of, read_whole, remove_if_present};
use crate::wal::WalError;
use crate::{FileError, StoreId};

/// Planted where recovery ends.
pub const APPEND_AFTER_TORN_TAIL: Bug =
    Bug::new("wal-append-after-torn-tail", "A reopened log continues behind a torn record");

pub(super) const TAIL_CUT: Probe = Probe::new("wal-tail-cut");
pub(super) const FRAME_BEHIND_TEAR: Probe = Probe::new("wal-frame-behind-tear");
pub(super) const TAIL_REWRITTEN: Probe = Probe::new("wal-tail-rewritten");

pub(super) struct Recovered {
    pub(super) store: StoreId,
    pub(super) index: Index,
    pub(super) active: Active,
}

/// One segment, read as far as its frames are intact.
struct Scanned {
    header: Header,
    header_len: u64,
    bytes: Bytes,
    end: u64,
    /// The highest sync offset that those frames record.
    synced: u64,
}

fn damaged(path: &Path, offset: u64, reason: &'static str) -> WalError {
    Malformed::Damaged(reason).at(path, offset).into()
}

pub(super) async fn recover(
    segments: &mut Segments,
    mode: Recovery,
) -> Result<Recovered, WalError> {
    let numbers = tidy(segments).await?;
    let env = &segments.env;
    let mut index = Index::default();
    let mut newest: Option<Scanned> = None;
    for number in numbers {
        let path = segments.path(number, LIVE);
        let bytes = read_whole(env.fs(), &path).await?;
        let (header, header_len) = Header::decode(&bytes).map_err(|bad| bad.at(&path, 0))?;
        if header.segment.number != number {
            return Err(damaged(&path, 0, "its header is that of another segment"));
        }
        if let Some(previous) = newest {
            let before = previous.header.segment.number;
            if before + 1 != number || previous.header.store != header.store {
                return Err(damaged(
                    &path,
                    0,
                    "the segment before it is missing, or of another log",
                ));
            }
            if previous.end != header.previous_len {
                let reason = "a frame of a finished segment is bad or missing";
                return Err(damaged(&segments.path(before, LIVE), previous.end, reason));
            }
            index.sealed.push_back((before, previous.end));
        }
        index.restore(&header.regions);
        let mut scanned =
            Scanned { header, header_len, bytes, end: header_len, synced: header_len };
        scanned.replay(&mut index, &path, env.planted(NO_CHECKSUM))?;
        newest = Some(scanned);
    }

    let (store, active, end) = match newest {
        Some(newest) => {
            (newest.header.store, resume(segments, &newest, mode).await?, newest.resume_at(env))
        }
        None => {
            let (store, segment) =
                (StoreId(env.random()), SegmentId { number: 1, salt: env.random() as u32 });
            let active = segments
                .create(&Header { store, segment, previous_len: 0, regions: vec![] })
                .await?;
            let end = active.header_len;
            (store, active, end)
        }
    };
    (index.active, index.synced, index.written) = (active.id.number, end, end);
    Ok(Recovered { store, index, active })
}

/// Removes what a former process left half done, and gives the segments' numbers in order.
async fn tidy(segments: &Segments) -> Result<Vec<u64>, WalError> {
    let fs = segments.env.fs();
    let names = names_in(fs, &segments.dir).await?;
    // A spare cannot be trusted: after a crash it can be a second name of a live segment.
    for name in
        names.iter().filter(|name| number_of(name, SPARE).or(number_of(name, STAGING)).is_some())
    {
        remove_if_present(fs, &segments.dir.join(name)).await?;
    }
    let mut numbers: Vec<u64> = names.iter().filter_map(|name| number_of(name, LIVE)).collect();
    numbers.sort_unstable();
    if !numbers.is_empty() {
        // A killed process may have left these names unsynced.
        segments.sync_dir().await?;
    }
    Ok(numbers)
}

impl Scanned {
    fn replay(&mut self, index: &mut Index, path: &Path, trusting: bool) -> Result<(), FileError> {
        let segment = self.header.segment;
        while let Some(frame) =
            segment.frame(self.bytes.slice(self.end as usize..), self.end, trusting)
        {
            let position = Position { segment, offset: self.end, len: frame.len };
            let records = frame.records().map_err(|bad| bad.at(path, self.end))?;
            if !records.iter().all(|record| index.apply(record, position)) {
                return Err(Malformed::Damaged("an entry's id goes back").at(path, self.end));
            }
            self.synced = self.synced.max(frame.synced.min(self.end));
            self.end = position.end();
        }
        Ok(())
    }

    fn resume_at(&self, env: &DynEnv) -> u64 {
        if env.planted(APPEND_AFTER_TORN_TAIL) { self.bytes.len() as u64 } else { self.end }
    }
}

/// Readies the newest segment for appends.
async fn resume(segments: &Segments, newest: &Scanned, mode: Recovery) -> Result<Active, WalError> {
    let (env, id) = (&segments.env, newest.header.segment);
    let path = segments.path(id.number, LIVE);
    let has_tail = newest.resume_at(env) < newest.bytes.len() as u64;
    if has_tail && mode == Recovery::Absolute {
        return Err(damaged(&path, newest.end, "the log ends in an incomplete frame"));
    }
    // Unsynced frames reach the disk in any order, so intact ones may follow a torn one. But if
    // one of them records a sync that covered the bad frame, that frame was once whole.
    for frame in id.frames_behind(&newest.bytes, newest.end) {
        env.probe(FRAME_BEHIND_TEAR);
        if frame.synced > newest.end {
            return Err(damaged(&path, newest.end, "a frame that had been synced is bad"));
        }
    }

    let file = env.fs().open(&path, OpenMode::Write).await.context("open", &path)?;
    if has_tail {
        env.probe(TAIL_CUT);
        tracing::info!(path = %path.display(), offset = newest.end, "cutting the log's torn or unused tail");
        file.set_len(newest.end).await.context("truncate", &path)?;
    }
    // After a failed sync the cache shows bytes that the disk lacks, and no later sync writes
    // them. Only writing them again does.
    let tail = newest.bytes.slice(newest.synced as usize..newest.end as usize);
    if !tail.is_empty() {
        env.probe(TAIL_REWRITTEN);
    }
    file.write_and_sync(newest.synced, tail).await.context("write", &path)?;
    Ok(Active { id, path, file, header_len: newest.header_len, prepared: 0 })
}
