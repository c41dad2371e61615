//! Rewrites one source file to hold mutants, and remembers where each of its lines came from.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::sample::Mutant;

/// This is appended to the root of the mutated crate. Without `MUTANT`, no mutant is on.
pub(super) const SWITCH: &str = r#"
pub(crate) fn mutant() -> usize {
    static CHOSEN: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::env::var("MUTANT").map_or(0, |n| n.parse().unwrap()));
    *CHOSEN
}
"#;

/// Explanations go by the indentation to find a line's function, so an arm must lie deeper than that.
const ARM_INDENT: &str = "            ";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    /// A body becomes a `match` with an arm for each mutant, and the original as its last arm.
    Switched,
    /// A body is replaced by that of its one mutant, which is always on.
    Alone,
}

/// A file with mutants in it. All line numbers count from 1.
#[derive(Default)]
pub(super) struct Rewritten {
    pub(super) text: String,
    /// For each line of `text`, the line of the original file on which it starts.
    origins: Vec<usize>,
    /// The lines of `text` that each mutant's arm takes, by the mutant's number.
    arms: BTreeMap<usize, Range<usize>>,
}

impl Rewritten {
    /// Rewrites `source`. All the mutants must belong to that file.
    pub(super) fn new(source: &str, mutants: &[&Mutant], layout: Layout) -> Result<Self> {
        let mut functions = BTreeMap::<_, Vec<&Mutant>>::new();
        for mutant in mutants {
            functions.entry((mutant.body.start, mutant.body.end)).or_default().push(mutant);
        }
        let (mut file, mut position) = (Self::default(), 0);
        for ((start, end), mutants) in functions {
            let name = &mutants[0].name;
            ensure!(position <= start, "{name} is inside another mutated function");
            file.copy(source, position..start);
            match layout {
                Layout::Alone => {
                    ensure!(mutants.len() == 1, "{name} shares its function with another mutant");
                    file.mutated_body(source, mutants[0]);
                }
                Layout::Switched => file.switch(source, start..end, &mutants),
            }
            position = end;
        }
        file.copy(source, position..source.len());
        Ok(file)
    }

    /// Maps a line that a panic, a report or the compiler names back to the original file.
    pub(super) fn original_line(&self, line: usize) -> Option<usize> {
        self.origins.get(line.checked_sub(1)?).copied()
    }

    /// The number of the mutant whose arm holds this line.
    pub(super) fn mutant_at(&self, line: usize) -> Option<usize> {
        self.arms.iter().find_map(|(number, lines)| lines.contains(&line).then_some(*number))
    }

    fn switch(&mut self, source: &str, body: Range<usize>, mutants: &[&Mutant]) {
        let opening = line_of(source, body.start);
        self.insert("{ match crate::mutant() {\n", opening);
        for mutant in mutants {
            let first = self.origins.len() + 1;
            self.insert(&format!("{ARM_INDENT}{} => ", mutant.number), opening);
            self.mutated_body(source, mutant);
            self.text.push('\n');
            self.arms.insert(mutant.number, first..self.origins.len() + 1);
        }
        self.insert(&format!("{ARM_INDENT}_ => "), opening);
        self.copy(source, body);
        self.text += " } }";
    }

    fn mutated_body(&mut self, source: &str, mutant: &Mutant) {
        self.copy(source, mutant.body.start..mutant.replaced.start);
        self.insert(&mutant.replacement, mutant.line);
        self.copy(source, mutant.replaced.end..mutant.body.end);
    }

    /// Appends a piece of the original file.
    fn copy(&mut self, source: &str, bytes: Range<usize>) {
        for (origin, line) in
            (line_of(source, bytes.start)..).zip(source[bytes].split_inclusive('\n'))
        {
            self.insert(line, origin);
        }
    }

    /// Appends text. Every line that starts in it maps to the original line `origin`.
    fn insert(&mut self, text: &str, origin: usize) {
        for line in text.split_inclusive('\n') {
            if self.text.is_empty() || self.text.ends_with('\n') {
                self.origins.push(origin);
            }
            self.text += line;
        }
    }
}

fn line_of(source: &str, offset: usize) -> usize {
    source[..offset].matches('\n').count() + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "\
fn f(n: u8) -> u8 {
    let m = n + 1;
    m * 2
}
const LAST: u8 = 0;
";

    fn mutant(number: usize, from: &str, to: &str) -> Mutant {
        let start = SOURCE.find(from).unwrap();
        Mutant {
            number,
            name: format!("replace {from} with {to}"),
            file: "f.rs".to_owned(),
            line: line_of(SOURCE, start),
            function: "f".to_owned(),
            function_lines: 1..=4,
            body: SOURCE.find('{').unwrap()..SOURCE.find('}').unwrap() + 1,
            replaced: start..start + from.len(),
            replacement: to.to_owned(),
            needs_own_build: false,
        }
    }

    fn switched() -> Rewritten {
        let mutants = [&mutant(7, "+", "-"), &mutant(3, "let m = n + 1;\n    m * 2", "0")];
        Rewritten::new(SOURCE, &mutants, Layout::Switched).unwrap()
    }

    fn origins(file: &Rewritten) -> Vec<usize> {
        (1..).map_while(|line| file.original_line(line)).collect()
    }

    #[test]
    fn each_mutant_gets_an_arm_and_the_original_comes_last() {
        let expected = "\
fn f(n: u8) -> u8 { match crate::mutant() {
            7 => {
    let m = n - 1;
    m * 2
}
            3 => {
    0
}
            _ => {
    let m = n + 1;
    m * 2
} } }
const LAST: u8 = 0;
";
        assert_eq!(switched().text, expected);
    }

    #[test]
    fn every_line_maps_back_to_the_original() {
        assert_eq!(origins(&switched()), [1, 1, 2, 3, 4, 1, 2, 4, 1, 2, 3, 4, 5]);
        assert_eq!(switched().original_line(0), None);
    }

    #[test]
    fn a_line_is_blamed_on_the_mutant_whose_arm_holds_it() {
        let blamed = Vec::from_iter((1..=10).map(|line| switched().mutant_at(line).unwrap_or(0)));
        assert_eq!(blamed, [0, 7, 7, 7, 7, 3, 3, 3, 0, 0]);
    }

    #[test]
    fn a_mutant_alone_replaces_the_body() {
        let file = Rewritten::new(SOURCE, &[&mutant(1, "+", "\n-")], Layout::Alone).unwrap();
        assert_eq!(file.text, SOURCE.replace('+', "\n-"));
        assert_eq!(origins(&file), [1, 2, 2, 3, 4, 5]);
    }

    #[test]
    fn a_file_without_mutants_is_unchanged() {
        let file = Rewritten::new(SOURCE, &[], Layout::Switched).unwrap();
        assert_eq!((&*file.text, origins(&file)), (SOURCE, vec![1, 2, 3, 4, 5]));
    }

    #[test]
    fn mutants_that_cannot_share_a_file_are_refused() {
        let (first, second) = (mutant(1, "+", "-"), mutant(2, "*", "/"));
        assert!(Rewritten::new(SOURCE, &[&first, &second], Layout::Alone).is_err());
        let nested = Mutant { body: second.replaced.clone(), ..second };
        assert!(Rewritten::new(SOURCE, &[&first, &nested], Layout::Switched).is_err());
    }
}
