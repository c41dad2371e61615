//! Lists the mutants with cargo-mutants, and draws a seeded sample of those that compile.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, ensure};
use rand_mt::Mt;
use serde::{Deserialize, Serialize};

use super::schemata::Join;
use super::tree::{CRATE_ROOT, Tree};

/// One small change to one function.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Mutant {
    /// Its place in the shuffled list, from 1. `MUTANT=number` switches it on.
    pub(super) number: usize,
    /// cargo-mutants' description of the change.
    pub(super) name: String,
    /// The name without its line and column, so that it outlives edits elsewhere in the file. The
    /// second such change in one function ends in ` #2`.
    pub(super) key: String,
    /// The path from the workspace's root.
    pub(super) file: String,
    /// The line of the original file at which the change starts, from 1.
    pub(super) line: usize,
    /// The function's name, such as `Writer::flush`.
    pub(super) function: String,
    pub(super) function_lines: RangeInclusive<usize>,
    /// The bytes of the function's body, with its braces.
    #[serde(skip)]
    pub(super) body: Range<usize>,
    /// The bytes that `replacement` takes the place of. They lie inside `body`.
    #[serde(skip)]
    pub(super) replaced: Range<usize>,
    pub(super) replacement: String,
    #[serde(skip)]
    pub(super) join: Option<Join>,
    /// A `const fn` cannot read the switch, and only some `impl Trait`s have a [`Join`].
    pub(super) needs_own_build: bool,
}

impl Mutant {
    /// Whether the two are in one function, or one's function is inside the other's.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.file == other.file
            && self.body.start < other.body.end
            && other.body.start < self.body.end
    }

    #[cfg(test)]
    pub(super) fn example(number: usize) -> Self {
        Self {
            number,
            name: "f.rs:1:1: delete ! in f".to_owned(),
            key: format!("f.rs: delete ! in f #{number}"),
            file: "f.rs".to_owned(),
            line: 1,
            function: "f".to_owned(),
            function_lines: 1..=1,
            body: 0..0,
            replaced: 0..0,
            replacement: String::new(),
            join: None,
            needs_own_build: false,
        }
    }
}

pub(super) struct Sample {
    pub(super) mutants: Vec<Mutant>,
    /// How many mutants it was drawn from.
    pub(super) listed: usize,
}

/// An entry of `cargo mutants --list --json`.
#[derive(Deserialize)]
struct Listed {
    name: String,
    #[serde(skip)]
    key: String,
    file: String,
    function: Option<Function>,
    genre: String,
    replacement: String,
    span: Span,
}

#[derive(Deserialize)]
struct Function {
    function_name: String,
    return_type: String,
    span: Span,
}

#[derive(Deserialize)]
struct Span {
    start: Position,
    end: Position,
}

/// Both count from 1, and columns count characters.
#[derive(Deserialize)]
struct Position {
    line: usize,
    column: usize,
}

impl Position {
    fn offset(&self, source: &str) -> Option<usize> {
        let line: usize =
            source.split_inclusive('\n').take(self.line.checked_sub(1)?).map(str::len).sum();
        let boundaries = source[line..].char_indices().map(|(offset, _)| line + offset);
        boundaries.chain([source.len()]).nth(self.column.checked_sub(1)?)
    }
}

impl Span {
    fn bytes(&self, source: &str) -> Option<Range<usize>> {
        Some(self.start.offset(source)?..self.end.offset(source)?)
    }
}

impl Listed {
    /// Finds the change in its file. It returns `None` if the spans do not fit the text.
    fn locate(&self, number: usize, source: &str) -> Option<Mutant> {
        let function = self.function.as_ref()?;
        let whole = function.span.bytes(source)?;
        // rustfmt ends a signature, and nothing before it, with a brace at the end of a line.
        let (signature, _) = source.get(whole.clone())?.split_once("{\n")?;
        let body = whole.start + signature.len()..whole.end;
        let mut replaced = self.span.bytes(source)?;
        // A deleted arm or field must take its comma with it.
        if matches!(&*self.genre, "MatchArm" | "StructField")
            && source[replaced.end..].starts_with(',')
        {
            replaced.end += 1;
        }
        let join = Join::of(&function.return_type);
        [body.start, replaced.start, replaced.end, body.end].is_sorted().then(|| Mutant {
            number,
            name: self.name.clone(),
            key: self.key.clone(),
            file: self.file.clone(),
            line: self.span.start.line,
            function: function.function_name.clone(),
            function_lines: function.span.start.line..=function.span.end.line,
            body,
            replaced,
            replacement: self.replacement.clone(),
            join,
            needs_own_build: signature.contains("const fn")
                || function.return_type.contains("impl ") && join.is_none(),
        })
    }
}

/// A Fisher-Yates shuffle on MT19937. The published figures name their sample by its seed, so the
/// order must never change, and `rand` does not promise that of its own shuffle.
fn shuffle<T>(items: &mut [T], seed: u32) {
    let mut random = Mt::new_with_key([seed]);
    for last in (1..items.len()).rev() {
        let bits = (last + 1).ilog2() + 1;
        let chosen = loop {
            let drawn = (random.next_u32() >> u32::BITS.saturating_sub(bits)) as usize;
            if drawn <= last {
                break drawn;
            }
        };
        items.swap(last, chosen);
    }
}

/// A function inside another mutated function is copied with each of the outer bodies, so it
/// cannot hold a switch of its own.
fn isolate_nested(mutants: &mut [Mutant]) {
    for index in 0..mutants.len() {
        let inner = &mutants[index];
        let encloses = |outer: &Mutant| {
            outer.file == inner.file
                && outer.body != inner.body
                && outer.body.contains(&inner.body.start)
        };
        let is_nested = mutants.iter().any(encloses);
        mutants[index].needs_own_build |= is_nested;
    }
}

/// Gives each entry its [key](Mutant::key). Equal changes are listed in the order of the source.
fn assign_keys(listing: &mut [Listed]) {
    let mut occurrences = BTreeMap::<String, usize>::new();
    for listed in listing {
        let change = listed.name.split_once(": ").map_or(&*listed.name, |(_, change)| change);
        let change = Vec::from_iter(change.split_whitespace()).join(" ");
        let key = format!("{}: {change}", listed.file);
        let occurrence = occurrences.entry(key.clone()).or_default();
        *occurrence += 1;
        listed.key = if *occurrence == 1 { key } else { format!("{key} #{occurrence}") };
    }
}

fn list(tree: &Tree) -> Result<Vec<Listed>> {
    let mut listing: Vec<Listed> = tree.list_mutants()?;
    // Mutants outside functions change constants: sizes and defaults. The crate's root has no
    // code but the switch between mutants.
    listing.retain(|listed| listed.function.is_some() && listed.file != CRATE_ROOT);
    assign_keys(&mut listing);
    Ok(listing)
}

/// Takes the first `count` of these numbered entries that compile.
fn first_viable<'l>(
    tree: &mut Tree,
    entries: impl Iterator<Item = (usize, &'l Listed)>,
    count: usize,
) -> Result<Vec<Mutant>> {
    let mut candidates = Vec::new();
    for (number, listed) in entries {
        let mutant = listed.locate(number, tree.original(&listed.file)?);
        candidates.push(
            mutant.with_context(|| format!("cannot find the body that holds {}", listed.name))?,
        );
    }
    isolate_nested(&mut candidates);

    let switched =
        tree.keep_viable(candidates.iter().filter(|mutant| !mutant.needs_own_build).collect())?;
    let mut mutants = Vec::new();
    for mutant in &candidates {
        if mutants.len() == count {
            break;
        }
        if switched.iter().any(|other| other.number == mutant.number) {
            mutants.push(mutant.clone());
        } else if mutant.needs_own_build || mutant.join.is_some() {
            // The compiler may have rejected the join, and not the change.
            let alone = Mutant { needs_own_build: true, ..mutant.clone() };
            if tree.compiles_alone(&switched, &alone)? {
                mutants.push(alone);
            }
        }
    }
    Ok(mutants)
}

/// Takes the first `count` viable mutants of the shuffled list, looking at twice as many at most.
pub(super) fn draw(tree: &mut Tree, seed: u32, count: usize) -> Result<Sample> {
    let mut listing = list(tree)?;
    shuffle(&mut listing, seed);
    let mutants = first_viable(tree, (1..).zip(&listing).take(count.saturating_mul(2)), count)?;
    ensure!(!mutants.is_empty(), "none of the candidates compiles");
    Ok(Sample { mutants, listed: listing.len() })
}

/// Finds those of an earlier run's mutants that still exist and compile. They keep their numbers.
pub(super) fn find_again(tree: &mut Tree, earlier: &[Mutant]) -> Result<Vec<Mutant>> {
    let listing = list(tree)?;
    let entries = earlier.iter().filter_map(|mutant| {
        Some((mutant.number, listing.iter().find(|listed| listed.key == mutant.key)?))
    });
    first_viable(tree, entries, earlier.len())
}

/// The mutants of the shuffled list whose keys are `wanted`, and which compile beside each other.
/// It looks at `count` of them at most. Each patch of the core becomes one more mutant, with the key that comes with it.
pub(super) fn switched(
    tree: &mut Tree,
    (seed, count): (u32, usize),
    wanted: impl Fn(&str) -> bool,
    patched: &[Patched],
) -> Result<Vec<Mutant>> {
    let mut listing = list(tree)?;
    shuffle(&mut listing, seed);
    let mut mutants = Vec::new();
    for (number, patched) in (listing.len() + 1..).zip(patched) {
        let source = tree.original(&patched.file)?;
        let in_file = listing.iter().filter(|listed| listed.file == patched.file);
        let hosts = in_file.filter_map(|listed| listed.locate(number, source));
        mutants.extend(patched.as_mutant(source, hosts));
    }
    let entries = (1..).zip(&listing).filter(|(_, listed)| wanted(&listed.key));
    for (number, listed) in entries.take(count) {
        mutants.extend(listed.locate(number, tree.original(&listed.file)?));
    }
    isolate_nested(&mut mutants);
    let together = mutants.iter().filter(|mutant| !mutant.needs_own_build).collect();
    Ok(tree.keep_viable(together)?.into_iter().cloned().collect())
}

/// The one file that a patch changes, as it is afterwards.
pub(super) struct Patched {
    pub(super) key: String,
    pub(super) file: String,
    pub(super) text: String,
}

impl Patched {
    /// The change from `source`, if it lies inside the function of one of these mutants.
    fn as_mutant(&self, source: &str, mut hosts: impl Iterator<Item = Mutant>) -> Option<Mutant> {
        let [old, new] = [source, &self.text].map(|text| text.split_inclusive('\n'));
        let shared = |(old, new): (&str, &str)| (old == new).then_some(old.len());
        let start: usize = old.zip(new).map_while(shared).sum();
        let [old, new] = [source, &self.text].map(|text| text[start..].split_inclusive('\n').rev());
        let tail: usize = old.zip(new).map_while(shared).sum();
        let replaced = start..source.len() - tail;
        let host = hosts.find(|host| host.body.start < start && replaced.end < host.body.end)?;
        let replacement = self.text[start..self.text.len() - tail].to_owned();
        let (key, line) = (self.key.clone(), source[..start].lines().count() + 1);
        Some(Mutant { name: key.clone(), key, line, replaced, replacement, ..host })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOURCE: &str = "// é\nfn f(n: u8) -> u8 {\n    match n {\n        /* é */ 0 => 1,\n        _ => n,\n    }\n}\n";

    #[test]
    fn a_patch_is_a_mutant_if_it_stays_inside_one_function() {
        let host =
            Mutant { body: SOURCE.find('{').unwrap()..SOURCE.len() - 1, ..Mutant::example(1) };
        let change = |from, to| {
            let text = SOURCE.replace(from, to);
            let patched = Patched { key: "p".into(), file: "f.rs".into(), text };
            let mutant = patched.as_mutant(SOURCE, [host.clone()].into_iter())?;
            Some((mutant.line, &SOURCE[mutant.replaced], mutant.replacement))
        };
        assert_eq!(
            change("_ => n", "_ => 7"),
            Some((5, "        _ => n,\n", "        _ => 7,\n".into()))
        );
        assert_eq!(change("        _ => n,\n", ""), Some((5, "        _ => n,\n", String::new())));
        assert_eq!(change("n: u8", "n: u16"), None);
    }

    fn span([line, column]: [usize; 2], end: [usize; 2]) -> Span {
        Span { start: Position { line, column }, end: Position { line: end[0], column: end[1] } }
    }

    fn deleted_arm(return_type: &str) -> Listed {
        Listed {
            name: "delete match arm 0 in f".to_owned(),
            key: String::new(),
            file: "f.rs".to_owned(),
            function: Some(Function {
                function_name: "f".to_owned(),
                return_type: return_type.to_owned(),
                span: span([2, 1], [7, 2]),
            }),
            genre: "MatchArm".to_owned(),
            replacement: String::new(),
            span: span([4, 17], [4, 23]),
        }
    }

    #[test]
    fn columns_count_characters_and_an_arm_takes_its_comma() {
        let mutant = deleted_arm("-> u8").locate(1, SOURCE).unwrap();
        assert_eq!(&SOURCE[mutant.replaced], "0 => 1,");
        assert_eq!(&SOURCE[mutant.body], &SOURCE[SOURCE.find('{').unwrap()..SOURCE.len() - 1]);
        assert_eq!((mutant.line, &*mutant.function, mutant.needs_own_build), (4, "f", false));
    }

    #[test]
    fn spans_that_do_not_fit_the_text_are_refused() {
        assert!(deleted_arm("").locate(1, "fn f() {}\n").is_none());
        for span in [span([1, 1], [1, 2]), span([0, 0], [4, 23]), span([4, 23], [4, 17])] {
            assert!(Listed { span, ..deleted_arm("") }.locate(1, SOURCE).is_none());
        }
    }

    #[test]
    fn const_opaque_and_nested_functions_need_their_own_build() {
        let constant = SOURCE.replace("fn f", "const fn f");
        assert!(deleted_arm("-> u8").locate(1, &constant).unwrap().needs_own_build);
        assert!(!deleted_arm("-> impl Display").locate(1, SOURCE).unwrap().needs_own_build);
        assert!(deleted_arm("-> impl Copy").locate(1, SOURCE).unwrap().needs_own_build);

        let outer = deleted_arm("-> u8").locate(1, SOURCE).unwrap();
        let inner = Mutant { body: outer.replaced.clone(), ..outer.clone() };
        let mut mutants = [outer.clone(), inner, outer];
        isolate_nested(&mut mutants);
        assert_eq!(mutants.map(|mutant| mutant.needs_own_build), [false, true, false]);
    }

    #[test]
    fn a_key_has_no_position_and_counts_equal_changes() {
        let names =
            ["f.rs:2:5: delete ! in f", "f.rs:3:1: delete ! in f", "f.rs:9:1: delete ! in g"];
        let mut listing = names.map(|name| Listed { name: name.to_owned(), ..deleted_arm("") });
        assign_keys(&mut listing);
        assert_eq!(
            listing.map(|listed| listed.key),
            ["f.rs: delete ! in f", "f.rs: delete ! in f #2", "f.rs: delete ! in g"]
        );
    }

    #[test]
    fn a_seed_keeps_its_order() {
        let mut items = Vec::from_iter(0..2_000);
        shuffle(&mut items, 2);
        assert_eq!(items[..6], [1366, 1529, 468, 773, 748, 1164]);
    }
}
