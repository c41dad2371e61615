//! How well a piece of source matches the words of a failure, by the BM25 measure of text search.

use std::collections::{BTreeMap, BTreeSet};

/// A word is cut to this length, so that its forms match each other.
const STEM_LEN: usize = 5;
const WORD_LEN_MIN: usize = 3;
/// BM25's usual constants: how soon repeats stop counting, and how much a long text is discounted.
const SATURATION: f32 = 1.2;
const LENGTH_DISCOUNT: f32 = 0.75;
/// A shorter piece of a string literal could be in a message by chance.
const LITERAL_LEN_MIN: usize = 10;

/// How often each stem occurs in a text.
#[derive(Clone, Default)]
pub(super) struct Words(BTreeMap<String, f32>);

impl Words {
    /// Names are split at underscores and capitals. That leaves nothing of a constant's name, so
    /// the name of a planted bug cannot give its place away.
    pub(super) fn of<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut words = Self::default();
        for name in
            texts.into_iter().flat_map(|text| text.split(|c: char| !c.is_ascii_alphabetic()))
        {
            let capitals = name.match_indices(char::is_uppercase).map(|(at, _)| at);
            let cuts = Vec::from_iter([0].into_iter().chain(capitals).chain([name.len()]));
            for word in cuts.windows(2).map(|cut| &name[cut[0]..cut[1]]) {
                if word.len() >= WORD_LEN_MIN {
                    let stem = word[..word.len().min(STEM_LEN)].to_lowercase();
                    *words.0.entry(stem).or_default() += 1.0;
                }
            }
        }
        words
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.0.keys().any(|stem| other.0.contains_key(stem))
    }

    fn len(&self) -> f32 {
        self.0.values().sum()
    }

    /// How well each of `texts` matches these words. The best match gets 1.
    pub(super) fn matches(&self, texts: &[Self]) -> Vec<f32> {
        let all = texts.len() as f32;
        let usual_len = (texts.iter().map(Self::len).sum::<f32>() / all).max(1.0);
        let rarities = Vec::from_iter(self.0.keys().map(|stem| {
            let holders = texts.iter().filter(|text| text.0.contains_key(stem)).count() as f32;
            (stem, ((all + 1.0) / (holders + 0.5)).ln())
        }));
        let score = |text: &Self| {
            let damping =
                SATURATION * (1.0 - LENGTH_DISCOUNT + LENGTH_DISCOUNT * text.len() / usual_len);
            let found =
                rarities.iter().filter_map(|(stem, rarity)| Some((text.0.get(*stem)?, rarity)));
            found.map(|(count, rarity)| rarity * count / (count + damping)).sum::<f32>()
        };
        let scores = Vec::from_iter(texts.iter().map(score));
        let best = scores.iter().copied().fold(f32::EPSILON, f32::max);
        scores.iter().map(|score| score / best).collect()
    }
}

/// Whether `text` holds a fixed piece of one of the string literals in `code`.
pub(super) fn quotes(text: &str, code: &BTreeSet<String>) -> bool {
    let literals = code.iter().flat_map(|line| line.split('"').skip(1).step_by(2));
    let mut pieces = literals.flat_map(|literal| literal.split(['{', '}']).step_by(2));
    pieces.any(|piece| piece.len() >= LITERAL_LEN_MIN && text.contains(piece))
}

/// The number of conditions, comparisons and sums in a line of code.
pub(super) fn decisions(line: &str) -> usize {
    const SIGNS: [&str; 12] =
        ["if", "while", "==", "!=", "<=", ">=", "<", ">", "&&", "||", "+", "-"];
    let code = line.split("//").next().unwrap_or_default();
    code.split_whitespace().filter(|word| SIGNS.contains(word)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rare_word_counts_for_more_and_a_constant_for_nothing() {
        let code =
            ["fn write_index(file: File)", "fn write_rows(file: File)", "WRITES_INDEX_FILE", "é"];
        let found = Words::of(["an indexed file"]).matches(&code.map(|text| Words::of([text])));
        assert!(found[0] == 1.0 && found[1] > 0.0 && found[1] < 0.6, "{found:?}");
        assert_eq!(found[2..], [0.0, 0.0]);
        assert!(Words::of(["DataFile"]).overlaps(&Words::of(["a file"])));
    }

    #[test]
    fn a_message_is_traced_to_its_literal() {
        let code = BTreeSet::from([r#"bad("at {offset} the frame is cut short")"#.to_owned()]);
        assert!(quotes("cannot open: at 7 the frame is cut short", &code));
        assert!(!quotes("at 7", &code));
    }

    #[test]
    fn generics_and_comments_are_no_decisions() {
        assert_eq!(decisions("if a < Vec::<u8>::new().len() + 1 { // if so"), 3);
    }
}
