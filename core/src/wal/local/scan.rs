//! Reads one region's entries back, a window of the file at a time.

use std::path::PathBuf;
use std::sync::Arc;

use crashlab_env::{DynEnv, Limit, OpenMode};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::format::{NO_CHECKSUM, Record};
use super::index::{Index, Position};
use super::segments::LIVE;
use crate::codec::Malformed;
use crate::files::{IoContext, numbered};
use crate::wal::{Entries, Entry, WalError};
use crate::{EntryId, FileError, RegionId};

/// One read spans at most this much, unless a single frame is larger.
const WINDOW: Limit = Limit::new("wal-scan-window", 256 << 10, 128);

pub(super) struct Scan {
    pub(super) env: DynEnv,
    pub(super) dir: PathBuf,
    pub(super) index: Arc<Mutex<Index>>,
    pub(super) region: RegionId,
    pub(super) next: EntryId,
    /// The tail when the scan began.
    pub(super) last: EntryId,
}

impl Scan {
    pub(super) fn into_stream(self) -> Entries {
        let windows = stream::try_unfold(self, |mut scan| async move {
            let entries = scan.read_window().await?;
            Ok::<_, WalError>(entries.map(|entries| (stream::iter(entries).map(Ok), scan)))
        });
        windows.try_flatten().boxed()
    }

    /// The frames that hold the next entries; none at the end.
    pub(super) fn window(&self) -> Result<Vec<Position>, WalError> {
        let (index, region, wanted) = (self.index.lock(), self.region, self.next);
        if let Some(stopped) = &index.stopped {
            // After a failed sync the file may no longer hold what the index says.
            return Err(stopped.clone());
        } else if wanted > self.last {
            return Ok(Vec::new());
        }
        let stream = index.streams.get(&region).filter(|stream| stream.last >= self.last);
        let first = stream.map_or(self.last, |stream| stream.floor()).next();
        let positions = stream.and_then(|stream| stream.from(wanted));
        let positions = positions.ok_or(WalError::Trimmed { region, wanted, first })?;
        let (mut window, size_max) = (Vec::<Position>::new(), self.env.limit(WINDOW) as u64);
        for (position, _) in positions.zip(wanted.0..=self.last.0) {
            let start = window.first().unwrap_or(&position);
            if position != *start
                && (position.segment != start.segment || position.end() - start.offset > size_max)
            {
                break;
            }
            window.push(position);
        }
        window.dedup();
        Ok(window)
    }

    async fn read_window(&mut self) -> Result<Option<Vec<Entry>>, WalError> {
        let window = self.window()?;
        let (Some(first), Some(last)) = (window.first(), window.last()) else { return Ok(None) };
        match self.read(*first, last.end(), &window).await {
            Ok(entries) => Ok(Some(entries)),
            // The file may have been purged and reused in the meantime. That is no damage.
            Err(error) => self.window().and(Err(error.into())),
        }
    }

    async fn read(
        &mut self,
        first: Position,
        end: u64,
        window: &[Position],
    ) -> Result<Vec<Entry>, FileError> {
        let path = self.dir.join(numbered(first.segment.number, LIVE));
        let file = self.env.fs().open(&path, OpenMode::Read).await.context("open", &path)?;
        let bytes = file
            .read_at(first.offset, (end - first.offset) as usize)
            .await
            .context("read", &path)?;
        let (mut entries, mut next) = (Vec::new(), self.next);
        for Position { segment, offset, .. } in window {
            let bad = |malformed: Malformed| malformed.at(&path, *offset);
            let rest = bytes.slice(bytes.len().min((offset - first.offset) as usize)..);
            let frame = segment.frame(rest, *offset, self.env.planted(NO_CHECKSUM));
            let frame = frame
                .ok_or(Malformed::Damaged("a frame's checksum does not match"))
                .map_err(bad)?;
            let before = next;
            for record in frame.records().map_err(bad)? {
                if let Record::Entry(entry) = record
                    && (entry.region, entry.id) == (self.region, next)
                    && next <= self.last
                {
                    next = next.next();
                    entries.push(entry);
                }
            }
            if next == before {
                return Err(bad(Malformed::Damaged("a frame lacks the entry that it held")));
            }
        }
        self.next = next;
        Ok(entries)
    }
}
