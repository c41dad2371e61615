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
pub(crate) enum Either<L, R> { Left(L), Right(R) }
impl<L: Iterator, R: Iterator<Item = L::Item>> Iterator for Either<L, R> {
    type Item = L::Item;
    fn next(&mut self) -> Option<L::Item> {
        match self { Self::Left(it) => it.next(), Self::Right(it) => it.next() }
    }
    fn size_hint(&self) -> (usize, Option<usize>) {
        match self { Self::Left(it) => it.size_hint(), Self::Right(it) => it.size_hint() }
    }
}
impl<L: std::fmt::Display, R: std::fmt::Display> std::fmt::Display for Either<L, R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self { Self::Left(it) => it.fmt(f), Self::Right(it) => it.fmt(f) }
    }
}
"#;

/// Explanations go by the indentation to find a line's function, so an arm must lie deeper than that.
const ARM_INDENT: &str = "            ";

/// Two bodies that return `impl Trait` have two types. An `Either` round each makes them one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Join {
    /// The path of an `Either` that has the trait if both of its sides do.
    either: &'static str,
    /// Whether the `impl Trait` is inside an `Option`.
    is_optional: bool,
}

impl Join {
    /// Takes a return type such as `-> impl Display`, and knows only the common traits.
    pub(super) fn of(return_type: &str) -> Option<Self> {
        let returned = return_type.strip_prefix("-> ")?;
        let optional = returned.strip_prefix("Option<");
        let bounds = optional.unwrap_or(returned).strip_prefix("impl ")?;
        let either = match bounds.split(['<', '>', ' ']).next()?.rsplit("::").next()? {
            "Iterator" | "Display" => "crate::Either",
            "Future" => "futures_util::future::Either",
            _ => return None,
        };
        Some(Self { either, is_optional: optional.is_some() })
    }

    /// The text before and after the body of the arm at `index`. The arms become `Left(a)`,
    /// `Right(Left(b))` and so on, and the last one has only `Right`s.
    fn round_arm(self, index: usize, is_last: bool) -> (String, String) {
        let sides = std::iter::repeat_n("Right", index).chain((!is_last).then_some("Left"));
        let opening: String = sides.map(|side| format!("{}::{side}(", self.either)).collect();
        let closing = ")".repeat(index + usize::from(!is_last));
        if self.is_optional {
            ("Option::map(".to_owned(), format!(", |it| {opening}it{closing}),"))
        } else {
            (opening, closing + ",")
        }
    }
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
    ///
    /// A body becomes a `match` with an arm for each mutant, and the original as its last arm. A
    /// mutant that needs its own build replaces the body instead, and so is always on.
    pub(super) fn new(source: &str, mutants: &[&Mutant]) -> Result<Self> {
        let mut functions = BTreeMap::<_, Vec<&Mutant>>::new();
        for mutant in mutants {
            functions.entry((mutant.body.start, mutant.body.end)).or_default().push(mutant);
        }
        let (mut file, mut position) = (Self::default(), 0);
        for ((start, end), mutants) in functions {
            let name = &mutants[0].name;
            ensure!(position <= start, "{name} is inside another mutated function");
            file.copy(source, position..start);
            if mutants.iter().any(|mutant| mutant.needs_own_build) {
                ensure!(mutants.len() == 1, "{name} shares its function with another mutant");
                file.mutated_body(source, mutants[0]);
            } else {
                file.switch(source, start..end, &mutants);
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
        let round_arm = |index| {
            let join = mutants[0].join;
            join.map(|join| join.round_arm(index, index == mutants.len())).unwrap_or_default()
        };
        for (index, mutant) in mutants.iter().enumerate() {
            let (first, (before, after)) = (self.origins.len() + 1, round_arm(index));
            self.insert(&format!("{ARM_INDENT}{} => {before}", mutant.number), opening);
            self.mutated_body(source, mutant);
            self.text.extend([&after, "\n"]);
            self.arms.insert(mutant.number, first..self.origins.len() + 1);
        }
        let (before, after) = round_arm(mutants.len());
        self.insert(&format!("{ARM_INDENT}_ => {before}"), opening);
        self.copy(source, body);
        self.text.extend([&after, " } }"]);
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
            line: line_of(SOURCE, start),
            body: SOURCE.find('{').unwrap()..SOURCE.find('}').unwrap() + 1,
            replaced: start..start + from.len(),
            replacement: to.to_owned(),
            ..Mutant::example(number)
        }
    }

    fn alone(mutant: Mutant) -> Mutant {
        Mutant { needs_own_build: true, ..mutant }
    }

    fn switched() -> Rewritten {
        let mutants = [&mutant(7, "+", "-"), &mutant(3, "let m = n + 1;\n    m * 2", "0")];
        Rewritten::new(SOURCE, &mutants).unwrap()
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
    fn arms_of_different_types_are_joined() {
        let round = |returned, index, is_last| {
            let (before, after) = Join::of(returned).unwrap().round_arm(index, is_last);
            format!("{before}x{after}").replace("crate::Either::", "")
        };
        assert_eq!(round("-> impl fmt::Display", 0, false), "Left(x),");
        assert_eq!(round("-> impl Iterator<Item = u8>", 1, false), "Right(Left(x)),");
        assert_eq!(round("-> Option<impl Iterator>", 1, true), "Option::map(x, |it| Right(it)),");
        assert_eq!([Join::of("-> impl Fn(u8)"), Join::of("-> Option<u8>")], [None, None]);
    }

    #[test]
    fn joined_arms_compile() {
        let dir = tempfile::tempdir().unwrap();
        for (returned, value) in [
            ("-> impl Iterator<Item = u8>", "(0..*n).map(move |m| m + n)"),
            (
                "-> Option<impl Iterator<Item = u8>>",
                "Some((0..n.checked_sub(1)?).map(move |m| m + n))",
            ),
            ("-> impl std::fmt::Display", "std::fmt::from_fn(move |f| write!(f, \"{}\", 1 + n))"),
        ] {
            let source = format!("pub fn f(n: &u8) {returned} {{\n    {value}\n}}");
            let (body, plus) = (source.find('{').unwrap(), source.find('+').unwrap());
            let [first, second] = [(1, "-"), (2, "*")].map(|(number, operator)| Mutant {
                body: body..source.len(),
                replaced: plus..plus + 1,
                replacement: operator.to_owned(),
                join: Join::of(returned),
                ..Mutant::example(number)
            });
            let text = Rewritten::new(&source, &[&first, &second]).unwrap().text + SWITCH;
            crate::write(&dir.path().join("f.rs"), text).unwrap();
            let mut rustc = std::process::Command::new("rustc");
            rustc.args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "f.rs"]);
            crate::process::stdout(rustc.current_dir(dir.path())).unwrap();
        }
    }

    #[test]
    fn a_mutant_alone_replaces_the_body() {
        let file = Rewritten::new(SOURCE, &[&alone(mutant(1, "+", "\n-"))]).unwrap();
        assert_eq!(file.text, SOURCE.replace('+', "\n-"));
        assert_eq!(origins(&file), [1, 2, 2, 3, 4, 5]);
    }

    #[test]
    fn a_file_without_mutants_is_unchanged() {
        let file = Rewritten::new(SOURCE, &[]).unwrap();
        assert_eq!((&*file.text, origins(&file)), (SOURCE, vec![1, 2, 3, 4, 5]));
    }

    #[test]
    fn mutants_that_cannot_share_a_file_are_refused() {
        let (first, second) = (mutant(1, "+", "-"), mutant(2, "*", "/"));
        assert!(Rewritten::new(SOURCE, &[&alone(first.clone()), &second]).is_err());
        let nested = Mutant { body: second.replaced.clone(), ..second };
        assert!(Rewritten::new(SOURCE, &[&first, &nested]).is_err());
    }
}
