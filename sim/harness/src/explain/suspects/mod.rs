//! Where to look: the functions of the failing run, ranked by the evidence against each.
//!
//! [`spectrum`] compares the lines that failing and passing runs execute, [`evidence`] ties
//! functions to the events that led to the violation, and [`wording`] compares their source with
//! the words of the failure. [`structure`] reads the shape of that source, and [`clues`] weighs all of that.

mod clues;
mod evidence;
mod spectrum;
mod structure;
mod wording;

use std::collections::BTreeMap;

use super::source::Place;

pub(super) use evidence::Facts;
pub(super) use spectrum::Spectrum;

const SUSPECTS_MAX: usize = 10;
/// The list begins with the best function of each of this many files.
const LEADING_FILES: usize = 3;
/// A function with this many different callers is a helper that many paths go through.
const SHARED_CALLERS_MIN: usize = 3;

struct Suspect {
    place: Place,
    /// How likely the mistake is to be here, beside the other suspects.
    odds: f32,
    callers: usize,
    /// A store or a protocol from a published crate is on the stack of every call, and is seldom at fault.
    is_users: bool,
}

/// The likeliest comes first.
pub(super) struct Ranking(Vec<Suspect>);

impl Ranking {
    pub(super) fn new(facts: &Facts<'_>) -> Self {
        let Facts { sources, .. } = facts;
        let functions = evidence::gather(facts);
        // The test's own file counts if it holds all of the user's code.
        let has_more = functions.iter().any(|found| {
            sources.is_users(&found.place) && sources.is_under_test(&found.place.file)
        });
        let suspects = functions.into_iter().map(|function| Suspect {
            odds: function.clues.odds(),
            callers: function.callers.len(),
            is_users: sources.is_users(&function.place)
                && (!has_more || sources.is_under_test(&function.place.file)),
            place: function.place,
        });
        let mut suspects = Vec::from_iter(suspects);
        suspects.sort_by(|a, b| b.odds.total_cmp(&a.odds));
        Self(suspects)
    }

    /// Evidence tells files apart better than it does the functions of one file. So a few files
    /// get one place each, before any gets a second.
    pub(super) fn suspects(&self) -> Vec<Place> {
        let mut files: BTreeMap<&str, (f32, usize)> = BTreeMap::new();
        for (index, suspect) in self.0.iter().enumerate() {
            files.entry(&suspect.place.file).or_insert((0.0, index)).0 += suspect.odds;
        }
        let mut files = Vec::from_iter(files.into_values());
        files.sort_by(|a, b| b.0.total_cmp(&a.0));
        let leading = Vec::from_iter(files.iter().take(LEADING_FILES).map(|(_, best)| *best));
        let rest = (0..self.0.len()).filter(|index| !leading.contains(index));
        let mut order = Vec::from_iter(leading.iter().copied().chain(rest));
        order.sort_by_key(|index| !self.0[*index].is_users);
        order.into_iter().take(SUSPECTS_MAX).map(|index| self.0[index].place.clone()).collect()
    }

    pub(super) fn of_folder(&self, place: &Place) -> f32 {
        let neighbours = self.0.iter().filter(|suspect| suspect.place.folder() == place.folder());
        neighbours.map(|suspect| suspect.odds).sum()
    }

    pub(super) fn is_shared_helper(&self, place: &Place) -> bool {
        let found = self.0.iter().find(|suspect| suspect.place.is_in_function_of(place));
        found.is_some_and(|suspect| suspect.callers >= SHARED_CALLERS_MIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_files_come_first_and_a_file_counts_with_all_its_functions() {
        let all =
            [("a", 9.0), ("a", 8.0), ("d", 5.0), ("b", 4.0), ("b", 3.0), ("c", 2.0), ("e", 1.0)];
        let suspects = all.into_iter().zip(1..).map(|((file, odds), line)| Suspect {
            place: Place { file: file.into(), line, function: format!("f{line}") },
            odds,
            callers: 0,
            is_users: false,
        });
        let order = Ranking(suspects.collect()).suspects();
        assert_eq!(Vec::from_iter(order.iter().map(|place| place.line)), [1, 4, 3, 2, 5, 6, 7]);
    }
}
