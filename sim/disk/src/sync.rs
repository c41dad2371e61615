//! What each profile's syncs make durable, and what a failed one leaves behind.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::Path;

use super::change::{ChangeId, Fate};
use super::data::pieces;
use super::faults::{DiskFault, Notice, eio, enospc};
use super::names::Ino;
use super::state::State;
use super::{BLOCK, Profile};
use crate::random::{Ratio, Rng, mix};

impl State {
    pub(crate) fn has_unsynced(&self) -> bool {
        !self.dirty.is_empty() || !self.names.journal.is_empty()
    }

    /// Syncs a file's changes up to `last`. Later ones raced with the call and are not covered.
    pub(crate) fn sync_file(&mut self, ino: Ino, last: ChangeId) -> io::Result<()> {
        if let Some(seed) = self.strike(DiskFault::SyncError) {
            return Err(self.fail_sync(ino, seed)?);
        }
        let named_by = self.file(ino)?.named_by;
        match self.profile {
            Profile::Posix => {}
            Profile::Ext4 => self.names.persist_through(named_by.max(self.last_dir_move).min(last)),
            Profile::Ordered => self.persist_all(last),
        }
        self.persist_file(ino, last);
        Ok(())
    }

    /// Syncs the pages of `range`, as a write under `O_DSYNC` or an `msync` does.
    pub(crate) fn sync_range(&mut self, ino: Ino, range: Range<u64>) -> io::Result<()> {
        let is_failing = self.armed.iter().any(|(fault, _)| *fault == DiskFault::SyncError);
        let profile = self.profile;
        let file = self.file(ino)?;
        // A truncation cannot be settled in part, so then the whole file is synced.
        let has_shrunk = file.pending.iter().any(|edit| edit.len_after < edit.len_before);
        if is_failing || has_shrunk || profile == Profile::Ordered {
            return self.sync_file(ino, ChangeId::MAX);
        } else if range.start < range.end.min(file.cache.len()) {
            file.persist_range(range);
        }
        let named_by = file.named_by;
        if file.pending.is_empty() {
            self.dirty.remove(&ino);
        }
        if profile == Profile::Ext4 {
            self.names.persist_through(named_by.max(self.last_dir_move));
        }
        Ok(())
    }

    /// The changes that a power loss now could take, in program order.
    pub(crate) fn unsynced(&self) -> Vec<ChangeId> {
        let edits =
            self.dirty.iter().filter_map(|ino| self.files.get(ino)).flat_map(|f| &f.pending);
        let mut ids =
            Vec::from_iter(edits.map(|edit| edit.id).chain(self.names.journal.keys().copied()));
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    pub(crate) fn sync_dir(&mut self, path: &Path, last: ChangeId) -> io::Result<()> {
        let dir = self.find_dir(path)?;
        if self.strike(DiskFault::SyncError).is_some() {
            return Err(eio());
        }
        match self.profile {
            Profile::Posix => self.names.persist_dir(dir, last),
            Profile::Ext4 => self.names.persist_through(last),
            Profile::Ordered => self.persist_all(last),
        }
        Ok(())
    }

    pub(crate) fn persist_all(&mut self, last: ChangeId) {
        self.names.persist_through(last);
        for ino in self.dirty.clone() {
            self.persist_file(ino, last);
        }
    }

    pub(crate) fn persist_file(&mut self, ino: Ino, last: ChangeId) {
        if let Some(file) = self.files.get_mut(&ino) {
            file.persist_through(last);
            if file.pending.is_empty() {
                self.dirty.remove(&ino);
            }
        }
    }

    /// Fails a sync as Linux does: the length is committed, some blocks are not written, and all
    /// are marked clean. Returns the error to report.
    fn fail_sync(&mut self, ino: Ino, seed: u64) -> io::Result<io::Error> {
        let mut rng = Rng::new(seed);
        let every_block = rng.chance(Ratio(1, 2));
        let garbage = rng.chance(Ratio(1, 2));
        let edits = std::mem::take(&mut self.file(ino)?.pending);
        self.dirty.remove(&ino);
        if self.profile == Profile::Ordered {
            self.persist_all(ChangeId::MAX);
        }
        let spared = edits.iter().filter(|edit| self.spared.contains(&edit.id));
        let spared: BTreeSet<u64> =
            spared.flat_map(|edit| pieces(edit.range(), BLOCK)).map(|(block, _)| block).collect();
        let fails = |b: u64| !spared.contains(&b) && (every_block || mix(seed, b) & 1 == 0);

        let file = self.file(ino)?;
        let mut changes = Vec::new();
        for edit in edits {
            file.durable.resize(edit.len_after);
            let mut kept = Vec::new();
            for (block, piece) in pieces(edit.range(), BLOCK) {
                if !fails(block) {
                    edit.write_piece(&piece, &mut file.durable);
                    kept.push(piece);
                    continue;
                }
                file.stale.insert(block);
                let fresh = piece.start.max(edit.len_before);
                if garbage && fresh < piece.end {
                    let junk = Rng::new(mix(seed, fresh)).bytes((piece.end - fresh) as usize);
                    file.durable.write(fresh, &junk);
                }
            }
            if !edit.range().is_empty() {
                changes.push(edit.describe(&file.path, Fate::of_write(&edit.range(), kept)));
            }
        }
        file.sync_failures += 1;
        match rng.below(4) {
            0 => file.evict(),
            1 => file.evict_on_kill = true,
            _ => {}
        }
        self.notices.push(Notice::Dropped(changes));
        Ok(if rng.chance(Ratio(1, 4)) { enospc() } else { eio() })
    }
}
