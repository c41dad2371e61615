//! From addresses to files, lines and functions, by way of the program's own debug information.

#[cfg_attr(
    all(feature = "lines", target_os = "linux", target_arch = "x86_64"),
    path = "coverage/mod.rs"
)]
#[cfg_attr(
    not(all(feature = "lines", target_os = "linux", target_arch = "x86_64")),
    path = "coverage/absent.rs"
)]
mod coverage;
mod functions;
#[cfg(all(feature = "lines", target_os = "linux", target_arch = "x86_64"))]
mod go;
mod paths;
mod recorded;
#[cfg(all(feature = "lines", target_os = "linux", target_arch = "x86_64"))]
mod rows;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crashlab_disk::Site;
use serde::{Deserialize, Serialize};

use crate::record::{Frames, PollId, Record, Stack};
use functions::SourceFile;
pub use paths::within_crashlab;
use paths::{Role, Workspace};

pub(super) use coverage::{measure, own_lines};
#[cfg(all(feature = "lines", target_os = "linux", target_arch = "x86_64"))]
pub use rows::OwnCode;

/// How many lines an excerpt has on each side of its own.
const EXCERPT_REACH: u32 = 5;
/// A longer function does work of its own.
const WRAPPER_LINES_MAX: usize = 30;

/// A line of source. Its fields are the JSON interface.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    /// The file's path, which is relative to the workspace if the file is in it.
    pub file: String,
    pub line: u32,
    /// Such as `Writer::flush`. It is empty if that is not known.
    pub function: String,
}

impl Place {
    pub(super) fn folder(&self) -> &str {
        self.file.rsplit_once('/').map_or("", |(folder, _)| folder)
    }

    pub(crate) fn brief(&self) -> String {
        format!("{}:{}", brief_path(&self.file), self.line)
    }

    /// The file's path below its crate's source folder, without the extension.
    pub(super) fn path_in_crate(&self) -> &str {
        let tree = paths::source_tree(Path::new(&self.file)).as_os_str().len();
        self.file.get(tree..).unwrap_or_default().trim_end_matches(".rs")
    }

    pub(super) fn is_in_function_of(&self, other: &Self) -> bool {
        (&self.file, &self.function) == (&other.file, &other.function)
    }

    /// The function's name, or else the file's.
    pub(super) fn name(&self) -> &str {
        if self.function.is_empty() { &self.file } else { &self.function }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{}  {}", self.brief(), self.function).trim_end())
    }
}

/// The path, or for a published crate only the part from that crate's folder on. Of a path on the machine that
/// built the program, only the last three names are left.
pub(crate) fn brief_path(file: &str) -> &str {
    let in_registry = file.split_once("/registry/src/").and_then(|(_, rest)| rest.split_once('/'));
    let is_elsewhere = file.starts_with('/') && !Path::new(file).exists();
    let last_names = file.rmatch_indices('/').nth(2).filter(|(at, _)| is_elsewhere && *at > 0);
    match (in_registry, last_names) {
        (Some((_, rest)), _) => rest,
        (None, Some((at, _))) => &file[at + 1..],
        (None, None) => file,
    }
}

/// Some lines of a file, each with its number.
pub type Excerpt = Vec<(u32, String)>;

/// The paths and numbers of some lines, and the addresses of each.
type Lines = (Vec<(PathBuf, u32)>, Vec<&'static [u64]>);

/// Which lines of the code under test were executed.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Coverage {
    /// The paths and numbers of the lines that the failing run executed. The other fields index it.
    pub(super) lines: Vec<(PathBuf, u32)>,
    /// What each examined poll of the failing run executed.
    pub(super) by_poll: BTreeMap<PollId, Vec<usize>>,
    pub(super) others: Vec<OtherRun>,
    /// Whether the measuring process died before it had made all the other runs.
    pub(super) is_cut_short: bool,
}

/// A run that the failing one is compared with.
#[derive(Serialize, Deserialize)]
pub(super) struct OtherRun {
    pub(super) failed: bool,
    /// Which of the failing run's lines it executed too.
    pub(super) lines: Vec<usize>,
}

/// One function on a stack, whether or not it was inlined.
struct Frame {
    symbol: String,
    line: Option<(PathBuf, u32)>,
}

pub(super) struct Sources {
    workspace: Workspace,
    frames: RefCell<BTreeMap<usize, Rc<[Frame]>>>,
    binaries: RefCell<recorded::Binaries>,
    files: RefCell<BTreeMap<String, Option<Rc<SourceFile>>>>,
    /// Whether any line of the user's code was found.
    has_debug_info: bool,
    /// Whether the stacks are those of a recorded program.
    is_recorded: bool,
}

impl Sources {
    /// `test_file` is the test's own file as the compiler names it, and `record` has some stacks.
    pub(super) fn new(test_file: &str, record: &Record) -> Self {
        let workspace = Workspace::find(test_file, &[]);
        let mut sources = Self {
            workspace,
            frames: RefCell::default(),
            files: RefCell::default(),
            binaries: RefCell::default(),
            has_debug_info: false,
            is_recorded: !record.calls.is_empty()
                || record.events.iter().any(|event| event.origin.caller().is_some()),
        };
        let wakeups = record.polls.iter().filter_map(|poll| poll.woken_by.as_ref()?.stack.as_ref());
        let stacks = record.events.iter().filter_map(|event| event.origin.stack()).chain(wakeups);
        let frames = Vec::from_iter(stacks.flat_map(|stack| sources.resolve(stack)));
        let lines = frames.iter().flat_map(|frames| frames.iter()).filter_map(|f| f.line.as_ref());
        let paths = Vec::from_iter(lines.map(|(path, _)| path.as_path()));
        sources.workspace = Workspace::find(test_file, &paths);
        sources.has_debug_info = paths.iter().any(|path| sources.is_own(path));
        sources
    }

    /// The frames of each address of the stack, with the innermost first.
    fn resolve(&self, stack: &Stack) -> Vec<Rc<[Frame]>> {
        let addresses = match stack {
            Stack::Own(addresses) => addresses.iter(),
            Stack::Recorded(caller) => {
                let resolve = |stack: &Frames| self.binaries.borrow_mut().resolve(stack);
                let is_own =
                    |frame: &Frame| frame.line.as_ref().is_some_and(|(path, _)| self.is_own(path));
                let mut all = [&caller.frames].into_iter().chain(&caller.requests).map(resolve);
                let telling =
                    all.find(|stack| stack.iter().any(|frames| frames.iter().any(is_own)));
                return telling.unwrap_or_else(|| resolve(&caller.frames));
            }
        };
        let frames_at = |address: usize| {
            let mut frames = Vec::new();
            backtrace::resolve(address as *mut _, |symbol| {
                let line = symbol.filename().map(Path::to_owned).zip(symbol.lineno());
                let name = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
                frames.push(Frame { symbol: name, line: line.filter(|(_, number)| *number > 0) });
            });
            frames.into()
        };
        let known = &mut *self.frames.borrow_mut();
        addresses.map(|at| known.entry(*at).or_insert_with(|| frames_at(*at)).clone()).collect()
    }

    /// The frames of the code under test and of the test, with the innermost first.
    pub(super) fn own_frames(&self, stack: &Stack) -> Vec<Place> {
        let mut places: Vec<Place> = Vec::new();
        for frame in self.resolve(stack).iter().flat_map(|frames| frames.iter()) {
            if let Some((path, line)) = frame.line.as_ref().filter(|(path, _)| self.is_own(path)) {
                let mut place = self.place(path, *line);
                if self.file(&place.file).is_none() || self.is_recorded && place.function.is_empty()
                {
                    place.function = functions::from_symbol(&frame.symbol);
                }
                // A closure or an async block makes a second frame in the same function.
                if !places.last().is_some_and(|last| last.is_in_function_of(&place)) {
                    places.push(place);
                }
            }
        }
        places
    }

    /// Whether this place is in the workspace of a test that runs programs, whose own lines are shown first.
    pub(super) fn is_users(&self, place: &Place) -> bool {
        self.is_recorded && self.workspace.contains(&self.workspace.absolute(&place.file))
    }

    /// Its [own frames](Self::own_frames), with [the user's](Self::is_users) before those of other crates.
    pub(super) fn users_first(&self, stack: &Stack) -> Vec<Place> {
        let mut places = self.own_frames(stack);
        places.sort_by_key(|place| !self.is_users(place));
        places
    }

    pub(super) fn has_workspace(&self) -> bool {
        self.workspace.has_root()
    }

    /// The line of a call, unless it is in a library.
    pub(super) fn own_site(&self, site: Site) -> Option<Place> {
        let path = self.workspace.absolute(site.file());
        self.is_own(&path).then(|| self.place(&path, site.line()))
    }

    /// The paths and names of the library frames inside the innermost of the user's own.
    pub(super) fn frames_in_libraries(&self, stack: &Stack) -> Vec<String> {
        let all = self.resolve(stack);
        let frames = all.iter().flat_map(|frames| frames.iter());
        let inner = frames
            .take_while(|frame| !frame.line.as_ref().is_some_and(|(path, _)| self.is_own(path)));
        let text = |frame: &Frame| {
            let path = frame
                .line
                .as_ref()
                .map(|(path, _)| within_crashlab(path).unwrap_or(path.display().to_string()));
            format!("{} {}", path.unwrap_or_default(), frame.symbol)
        };
        inner.map(text).collect()
    }

    /// The first frame of the code under test that is not in the crate of the call at `site`. If
    /// that is in an adapter, this is the engine's line. A tail call leaves the adapter no frame.
    pub(super) fn caller_in_another_crate(&self, site: Site, stack: &Stack) -> Option<Place> {
        let tree = |file: &str| paths::source_tree(&self.workspace.absolute(file)).to_owned();
        let mut frames = self.own_frames(stack).into_iter();
        frames.find(|place| {
            self.is_under_test(&place.file) && !tree(&place.file).ends_with(tree(site.file()))
        })
    }

    fn is_own(&self, path: &Path) -> bool {
        self.role(path) != Role::Library
    }

    fn role(&self, path: &Path) -> Role {
        if self.is_recorded && paths::is_in_another_language(path) {
            Role::UnderTest
        } else {
            self.workspace.role(path)
        }
    }

    pub(super) fn is_under_test(&self, file: &str) -> bool {
        self.role(&self.workspace.absolute(file)) == Role::UnderTest
    }

    /// Whether the lines of this file are worth measuring: the user's own, inside the workspace.
    pub(super) fn is_measured(&self, path: &Path) -> bool {
        self.workspace.contains(path) && self.workspace.role(path) == Role::UnderTest
    }

    pub(super) fn place(&self, path: &Path, line: u32) -> Place {
        let file = self.workspace.relative(path);
        let function =
            self.file(&file).and_then(|source| source.function_at(line).map(str::to_owned));
        Place { file, line, function: function.unwrap_or_default() }
    }

    fn file(&self, file: &str) -> Option<Rc<SourceFile>> {
        if let Some(known) = self.files.borrow().get(file) {
            return known.clone();
        }
        let text = std::fs::read_to_string(self.workspace.absolute(file)).ok();
        let source = text.map(|text| Rc::new(SourceFile::parse(&text)));
        self.files.borrow_mut().insert(file.to_owned(), source.clone());
        source
    }

    pub(super) fn can_read(&self, place: &Place) -> bool {
        self.file(&place.file).is_some()
    }

    pub(super) fn line(&self, place: &Place) -> Option<String> {
        self.file(&place.file)?.line(place.line).map(str::to_owned)
    }

    /// The different lines of the function round `place`.
    pub(super) fn function_text(&self, place: &Place) -> BTreeSet<String> {
        self.file(&place.file).map(|source| source.function_text(place.line)).unwrap_or_default()
    }

    /// Whether the function round `place` only does what its caller has decided: it takes a future or a
    /// closure, or it passes the call on to a method of its own name.
    pub(super) fn is_wrapper(&self, place: &Place) -> bool {
        let bounds = [": impl Future", ": impl Fn", ": impl AsyncFn", ": Future<"];
        let own_call = format!(".{}(", place.function.rsplit("::").next().unwrap_or_default());
        let lines = self.function_text(place);
        lines.len() <= WRAPPER_LINES_MAX
            && (lines.iter().any(|line| bounds.iter().any(|bound| line.contains(bound)))
                || self.line(place).is_some_and(|line| line.contains(&own_call)))
    }

    /// The path of the place's file, and the lines of its function there.
    pub(super) fn extent(&self, place: &Place) -> (PathBuf, RangeInclusive<u32>) {
        let lines = self.file(&place.file).and_then(|source| source.function_lines(place.line));
        (self.workspace.absolute(&place.file), lines.unwrap_or(place.line..=place.line))
    }

    /// The lines of all the functions of its file.
    pub(super) fn all_functions_text(&self, place: &Place) -> Vec<String> {
        self.file(&place.file).map(|source| source.all_functions_text()).unwrap_or_default()
    }

    /// The comment with which its file begins.
    pub(super) fn header(&self, place: &Place) -> String {
        let Some(source) = self.file(&place.file) else { return String::new() };
        (1..)
            .map_while(|number| source.line(number).filter(|line| line.starts_with("//!")))
            .collect()
    }

    pub(super) fn excerpt(&self, place: &Place) -> Option<Excerpt> {
        let source = self.file(&place.file)?;
        let numbers = place.line.saturating_sub(EXCERPT_REACH)..=place.line + EXCERPT_REACH;
        Some(numbers.filter_map(|number| Some((number, source.line(number)?.to_owned()))).collect())
    }

    pub(super) fn is_recorded(&self) -> bool {
        self.is_recorded
    }

    pub(super) fn has_debug_info(&self) -> bool {
        self.has_debug_info
    }

    /// What an explanation with these suspects lacks, and why.
    pub(super) fn limits(&self, suspects: &[Place]) -> Vec<String> {
        let unread = suspects.iter().find(|place| !self.can_read(place));
        let limit = match unread {
            _ if !self.has_debug_info && self.is_recorded => {
 Some("the program is interpreted or has no debug information, so no lines of its source are known.".to_owned()) }
            _ if !self.has_debug_info => Some(
                "this build has no line tables, so only the lines of calls are known, and no task's stack. \
                 Set `debug = \"line-tables-only\"` in its Cargo profile, and do not strip it."
                    .to_owned(),
            ),
            Some(place) => Some(format!(
                "{} cannot be read here, so the report shows no source for it, and names of \
                 functions may be missing.",
                self.workspace.absolute(&place.file).display()
            )),
            None => None,
        };
        Vec::from_iter(limit)
    }
}

/// The user's own frames of a stack that `record` holds, one on each line.
pub fn describe_stack(test_file: &str, record: &Record, stack: &Stack) -> String {
    let sources = Sources::new(test_file, record);
    let places = sources.own_frames(stack).into_iter().map(|place| format!("  {place}"));
    let limits = sources.limits(&[]).into_iter().map(|limit| format!("  {limit}"));
    places.chain(limits).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_that_cannot_be_opened_here_loses_its_start() {
        let here = concat!(env!("CARGO_MANIFEST_DIR"), "/src/explain/source/mod.rs");
        for whole in [here, "core/src/wal/local/writer.rs", "/build/src/aof.c"] {
            assert_eq!(brief_path(whole), whole);
        }
        assert_eq!(brief_path("/builder/job-17/valkey/src/aof.c"), "valkey/src/aof.c");
    }
}
