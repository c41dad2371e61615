//! What a power loss leaves of one file, where the profile lets its edits persist out of order.
//!
//! The length is one that the file once had, or lies part of the way through an append. Each
//! sector holds some version that it once held.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::choice::{Aspect, Chooser};
use crate::change::{Change, ChangeId, Fate};
use crate::data::{Data, pieces};
use crate::file::{Edit, EditKind, FileNode};
use crate::profile::{Append, Rules};
use crate::random::{Rng, mix};
use crate::{BLOCK, SECTOR};

const SECTORS_IN_A_BLOCK: u64 = BLOCK / SECTOR;

/// What one edit's change of length came to.
#[derive(Clone, Copy)]
struct Length {
    len: u64,
    /// The appended bytes from this offset up to `len` are sure to be there.
    backed_from: u64,
}

impl Length {
    /// Whether this length makes sure of a piece of the edit that left it.
    fn backs(self, edit: &Edit, piece: &Range<u64>) -> bool {
        piece.end > edit.len_before.max(self.backed_from) && piece.start < self.len
    }
}

pub(super) struct Contents<'a, 'b> {
    pub(super) file: &'a FileNode,
    pub(super) key: u64,
    pub(super) rules: &'a Rules,
    /// The last change that the journal had committed.
    pub(super) committed: ChangeId,
    pub(super) spared: &'a BTreeSet<ChangeId>,
    pub(super) chooser: &'a mut Chooser<'b>,
}

impl Contents<'_, '_> {
    pub(super) fn settle(mut self, changes: &mut Vec<Change>) -> Data {
        let lengths = self.choose_lengths();
        let newest = self.choose_sectors(&lengths);
        let mut data = self.file.durable.clone();
        // Bytes written above a lost truncation went to blocks that the file never got.
        let mut ceiling = u64::MAX;
        for (index, (edit, length)) in self.file.pending.iter().zip(lengths).enumerate() {
            let before = data.len();
            match length {
                Some(length) => data.resize(length.len),
                None if edit.len_after < edit.len_before.min(ceiling) => {
                    ceiling = self.lose_cut(edit, &mut data).min(ceiling);
                }
                None => {}
            }
            let end = data.len().min(ceiling);
            let mut kept = Vec::new();
            let mut shows_garbage = false;
            for (sector, piece) in pieces(edit.range().start..edit.range().end.min(end), SECTOR) {
                if newest.get(&sector).is_none_or(|newest| *newest >= Some(index)) {
                    let is_sure = self.spared.contains(&edit.id)
                        || length.is_some_and(|length| {
                            piece.end > edit.len_before.max(length.backed_from)
                        });
                    let piece = if newest.get(&sector) == Some(&Some(index)) && !is_sure {
                        self.chooser.tear(mix(self.key, sector), piece)
                    } else {
                        piece
                    };
                    edit.write_piece(&piece, &mut data);
                    kept.push(piece);
                } else {
                    shows_garbage |=
                        self.expose(edit, piece.start.max(before)..piece.end, &mut data);
                }
            }
            if matches!(edit.kind, EditKind::Allocate) {
                shows_garbage |= self.expose(edit, before..data.len(), &mut data);
            }
            let fate = match edit.kind {
                EditKind::Write(..) => Fate::of_write(&edit.range(), kept),
                _ => Fate::all_or_nothing(length.is_some()),
            };
            changes.push(Change { shows_garbage, ..edit.describe(&self.file.path, fate) });
        }
        data
    }

    /// A truncation zeroes the rest of its last block, which can reach the disk although the length does not.
    /// Gives the offset up to which later writes can still show.
    fn lose_cut(&mut self, cut: &Edit, data: &mut Data) -> u64 {
        let tail = cut.len_after..cut.len_after.next_multiple_of(BLOCK).min(data.len());
        let is_possible = self.rules.cut_zeroes_tail && !tail.is_empty();
        if is_possible && self.chooser.pick(Aspect::Data, mix(self.key, !cut.id.0), 2) == 1 {
            data.write(tail.start, &vec![0; (tail.end - tail.start) as usize]);
            tail.end
        } else {
            cut.len_after
        }
    }

    /// Fills `range`, which the file gained without its data, with garbage if that is chosen. Says whether it is.
    fn expose(&mut self, edit: &Edit, range: Range<u64>, data: &mut Data) -> bool {
        let possible = self.rules.append == Append::Garbage && !self.spared.contains(&edit.id);
        let is_chosen =
            possible && !range.is_empty() && self.chooser.pick(Aspect::Fill, self.key, 2) == 1;
        if is_chosen {
            let len = (range.end - range.start) as usize;
            data.write(range.start, &Rng::new(mix(edit.id.0, range.start)).bytes(len));
        }
        is_chosen
    }

    /// For each edit, the length it left, if it changed the length and that reached the disk.
    fn choose_lengths(&mut self) -> Vec<Option<Length>> {
        let edits = &self.file.pending;
        let resizes: Vec<usize> = (0..edits.len()).filter(|i| edits[*i].resizes()).collect();
        let last_spared = edits.iter().rposition(|edit| self.spared.contains(&edit.id));
        let mut least = resizes.partition_point(|index| Some(*index) <= last_spared);
        let mut most = resizes.len();
        if self.rules.journals_lengths {
            let is_committed = |index: &usize| edits[*index].id <= self.committed;
            let is_metadata = |index: &usize| edits[*index].is_metadata();
            let last_kept = resizes.iter().rposition(|i| is_metadata(i) && is_committed(i));
            least = least.max(last_kept.map_or(0, |last| last + 1));
            most = resizes.iter().position(|i| is_metadata(i) && !is_committed(i)).unwrap_or(most);
        }
        let kept = self.chooser.pick(Aspect::Length, self.key, most + 1).max(least);
        let partial = resizes.get(kept).filter(|index| !edits[**index].is_metadata());
        let append = self.rules.append;
        let length = |len: u64| match append {
            Append::Garbage | Append::Zeros => Length { len, backed_from: u64::MAX },
            Append::LastBlockFirst => {
                Length { len, backed_from: len.saturating_sub(1) / BLOCK * BLOCK }
            }
            Append::Prefix => Length { len, backed_from: 0 },
        };
        let mut lengths = vec![None; edits.len()];
        for index in &resizes[..kept] {
            lengths[*index] = Some(length(edits[*index].len_after));
        }
        if let Some(&index) = partial {
            let edit = &edits[index];
            let unit = if append == Append::Garbage { SECTOR } else { BLOCK };
            let first = edit.len_before / unit + 1;
            let last = edit.len_after.div_ceil(unit);
            let mut options = vec![None];
            options.extend((first..last).map(|i| Some(length(i * unit))));
            if append == Append::Prefix && !edit.len_before.is_multiple_of(BLOCK) {
                // A block that the file already had needs no allocation, so the length does not wait for it.
                let len = (first * BLOCK).min(edit.len_after);
                options.push(Some(Length { len, backed_from: u64::MAX }));
            }
            lengths[index] = options[self.chooser.pick(Aspect::Progress, self.key, options.len())];
        }
        if append == Append::LastBlockFirst {
            // Only the last block of the length that the file ends up with is sure.
            let last =
                lengths.iter().zip(edits).rev().find_map(|(length, edit)| Some((edit, (*length)?)));
            let from = last
                .filter(|(edit, _)| !edit.is_metadata())
                .map_or(u64::MAX, |(_, last)| last.backed_from);
            lengths.iter_mut().flatten().for_each(|length| length.backed_from = from);
        }
        lengths
    }

    /// For each written sector that the file still has, the last edit to reach the disk there.
    fn choose_sectors(&mut self, lengths: &[Option<Length>]) -> BTreeMap<u64, Option<usize>> {
        let len = lengths.iter().flatten().last().map_or(self.file.durable.len(), |last| last.len);
        let mut versions: BTreeMap<u64, Vec<Option<usize>>> = BTreeMap::new();
        for (index, (edit, length)) in self.file.pending.iter().zip(lengths).enumerate() {
            for (sector, piece) in pieces(edit.range().start..edit.range().end.min(len), SECTOR) {
                let options = versions.entry(sector).or_insert_with(|| vec![None]);
                if length.is_some_and(|length| length.backs(edit, &piece))
                    || self.spared.contains(&edit.id)
                {
                    options.clear();
                }
                options.push(Some(index));
            }
        }
        let together = self.chooser.sectors_together();
        let mut newest = BTreeMap::new();
        for (sector, options) in &versions {
            let first = sector - sector % SECTORS_IN_A_BLOCK;
            let shared =
                newest.get(&first).copied().filter(|_| self.is_written_whole(first, &versions));
            let key = mix(self.key, sector / together);
            let mut pick = || options[self.chooser.pick(Aspect::Data, key, options.len())];
            newest.insert(*sector, shared.unwrap_or_else(&mut pick));
        }
        newest
    }

    /// Whether the block that starts at this sector is new and has had one write. Linux's file systems show
    /// such a block only once all of it has reached the disk.
    fn is_written_whole(&self, first: u64, versions: &BTreeMap<u64, Vec<Option<usize>>>) -> bool {
        let mut sectors = versions.range(first..first + SECTORS_IN_A_BLOCK).map(|(_, all)| all);
        let Some(own @ [None, Some(index)]) = versions.get(&first).map(Vec::as_slice) else {
            return false;
        };
        matches!(self.rules.append, Append::Zeros | Append::LastBlockFirst)
            && self.file.pending[*index].len_before <= first * SECTOR
            && sectors.all(|other| other == own)
    }
}
