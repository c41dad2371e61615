//! What a power loss leaves of one file, where the profile lets its edits persist out of order.
//!
//! The length is one that the file once had, or lies part of the way through an append. Each
//! sector holds some version that it once held.

use std::collections::{BTreeMap, BTreeSet};

use super::choice::{Aspect, Chooser};
use crate::change::{Change, ChangeId, Fate};
use crate::data::{Data, pieces};
use crate::file::{Edit, EditKind, FileNode};
use crate::random::{Rng, mix};
use crate::{BLOCK, Profile, SECTOR};

/// What one edit's change of length came to.
#[derive(Clone, Copy)]
struct Length {
    len: u64,
    /// Whether the appended bytes below `len` are sure to be there.
    backed: bool,
}

pub(super) struct Contents<'a, 'b> {
    pub(super) file: &'a FileNode,
    pub(super) key: u64,
    pub(super) profile: Profile,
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
                None if edit.len_after < edit.len_before => ceiling = ceiling.min(edit.len_after),
                None => {}
            }
            let end = data.len().min(ceiling);
            let mut kept = Vec::new();
            let mut shows_garbage = false;
            for (sector, piece) in pieces(edit.range().start..edit.range().end.min(end), SECTOR) {
                if newest.get(&sector).is_none_or(|newest| *newest >= Some(index)) {
                    let is_sure = self.spared.contains(&edit.id)
                        || length
                            .is_some_and(|length| length.backed && piece.end > edit.len_before);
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

    /// Fills `range`, which the file gained without its data, with garbage if that is chosen. Says whether it is.
    fn expose(&mut self, edit: &Edit, range: std::ops::Range<u64>, data: &mut Data) -> bool {
        let possible = self.profile == Profile::Posix && !self.spared.contains(&edit.id);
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
        let kept = (self.chooser.pick(Aspect::Length, self.key, resizes.len() + 1))
            .max(resizes.partition_point(|index| Some(*index) <= last_spared));
        let backed = self.profile == Profile::Ext4;
        let mut lengths = vec![None; edits.len()];
        for index in &resizes[..kept] {
            lengths[*index] = Some(Length { len: edits[*index].len_after, backed });
        }
        if let Some(&index) = resizes.get(kept)
            && let edit @ Edit { kind: EditKind::Write(..), .. } = &edits[index]
        {
            let unit = if backed { BLOCK } else { SECTOR };
            let first = edit.len_before / unit + 1;
            let last = edit.len_after.div_ceil(unit);
            let mut options = vec![None];
            options.extend((first..last).map(|i| Some(Length { len: i * unit, backed })));
            if backed && !edit.len_before.is_multiple_of(BLOCK) {
                // A block that the file already had needs no allocation, so ext4 does not hold
                // the length back for its data.
                let len = (first * BLOCK).min(edit.len_after);
                options.push(Some(Length { len, backed: false }));
            }
            lengths[index] = options[self.chooser.pick(Aspect::Progress, self.key, options.len())];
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
                let appended = |length: Length| {
                    length.backed && piece.end > edit.len_before && piece.start < length.len
                };
                if length.is_some_and(appended) || self.spared.contains(&edit.id) {
                    options.clear();
                }
                options.push(Some(index));
            }
        }
        let together = self.chooser.sectors_together();
        let choose = |(sector, options): (u64, Vec<Option<usize>>)| {
            let key = mix(self.key, sector / together);
            let pick = self.chooser.pick(Aspect::Data, key, options.len());
            (sector, options[pick])
        };
        versions.into_iter().map(choose).collect()
    }
}
