//! The choices that a power loss makes, and the ways of making them.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::random::{mix, scale};
use crate::{BLOCK, ChangeId, SECTOR};

/// Which unsynced changes survive a power loss, within what the profile permits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Survival {
    /// None.
    Nothing,
    /// The directory operations, and as little data as the profile allows beside them.
    NamesOnly,
    /// All.
    Everything,
    /// A mix drawn from this seed.
    Random(u64),
    /// One exact image, from [`Disk::survivals`](crate::Disk::survivals).
    Chosen(Vec<u32>),
    /// All but these changes, with whatever the survivors depend on. The second field decides what
    /// is left of these.
    AllBut(Vec<ChangeId>, Box<Survival>),
}

impl Survival {
    /// What decides the fate of the changes that it does not simply keep.
    #[doc(hidden)]
    pub fn of_changes_at_risk(self) -> Self {
        if let Self::AllBut(_, inner) = self { *inner } else { self }
    }
}

impl fmt::Display for Survival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nothing => "losing everything unsynced",
            Self::NamesOnly => "keeping unsynced names but not their data",
            Self::Everything => "keeping everything written",
            Self::AllBut(changes, _) if changes.len() == 1 => "keeping all but one unsynced change",
            Self::Random(_) | Self::Chosen(_) | Self::AllBut(..) => {
                "keeping part of what was unsynced"
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Aspect {
    Name,
    Length,
    Data,
    /// How far the one operation that was in progress got.
    Progress,
    /// Zeros or garbage where the length ran ahead of the data.
    Fill,
    /// Whether a sector's last write is whole, or has only its start or its end.
    Tear,
}

pub(super) struct Chooser<'a> {
    pub(super) survival: &'a Survival,
    pub(super) tears_sectors: bool,
    /// The number of options at each choice made so far, under `Survival::Chosen`.
    pub(super) arities: Vec<u32>,
}

impl<'a> Chooser<'a> {
    pub(super) fn new(survival: &'a Survival, tears_sectors: bool) -> Self {
        Self { survival, tears_sectors, arities: Vec::new() }
    }

    /// What is left of the last write to reach a sector, which covered `piece` of it.
    pub(super) fn tear(&mut self, key: u64, piece: Range<u64>) -> Range<u64> {
        let places = (piece.end - piece.start).saturating_sub(1) as usize;
        let side =
            if self.tears_sectors && places > 0 { self.pick(Aspect::Tear, key, 3) } else { 2 };
        let mut cut = || piece.start + 1 + self.pick(Aspect::Progress, key, places) as u64;
        match side {
            0 => piece.start..cut(),
            1 => cut()..piece.end,
            _ => piece,
        }
    }

    /// How many neighbouring sectors share their luck: some crashes tear only between blocks.
    pub(super) fn sectors_together(&self) -> u64 {
        match self.survival {
            Survival::Random(seed) if mix(*seed, BLOCK).is_multiple_of(4) => BLOCK / SECTOR,
            _ => 1,
        }
    }

    /// Picks from `0..options`, where a higher number keeps more. `key` names the choice, so that
    /// a random pick does not depend on which others were made.
    pub(super) fn pick(&mut self, aspect: Aspect, key: u64, options: usize) -> usize {
        let most = options.saturating_sub(1);
        match self.survival {
            _ if most == 0 => 0,
            Survival::NamesOnly if aspect == Aspect::Name => most,
            Survival::Nothing | Survival::NamesOnly => 0,
            // `AllBut` has been taken apart before any choice is made.
            Survival::Everything | Survival::AllBut(..) => most,
            Survival::Chosen(script) => {
                let pick = script.get(self.arities.len()).map_or(0, |pick| *pick as usize);
                self.arities.push(options as u32);
                pick.min(most)
            }
            Survival::Random(seed) => {
                // Each crash leans its own way on each aspect. Fair coins alone would almost
                // never lose just one sector of many, or keep a length with none of its data.
                let lean = mix(*seed, aspect as u64);
                let word = mix(lean, key);
                let fair = scale(word, options as u64) as usize;
                match (aspect, lean % 8) {
                    (Aspect::Progress | Aspect::Fill, _) => fair,
                    (_, 0) => 0,
                    (Aspect::Name | Aspect::Length | Aspect::Tear, 1 | 2) => most,
                    (_, 1..=4) if !word.is_multiple_of(3) => most,
                    _ => fair,
                }
            }
        }
    }
}
