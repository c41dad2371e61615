//! Finds out which lines a run executes, in an ordinary build.
//!
//! A search must not pay for instrumented code. So this works as a debugger does: a forked copy of
//! the process puts a breakpoint on every line of the code under test, and repeats the runs.

mod breakpoints;
mod child;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Coverage, OtherRun};
use crate::record::PollId;
use breakpoints::Breakpoints;

/// For each file, the addresses of each of its lines, as the program's file has them.
type LineTable = BTreeMap<String, BTreeMap<u32, Vec<u64>>>;

static LINE_TABLE: LazyLock<Result<LineTable, String>> = LazyLock::new(|| {
    read_line_table().map_err(|error| format!("the line tables cannot be read: {error}"))
});

fn read_line_table() -> Result<LineTable, Box<dyn std::error::Error>> {
    let loader = addr2line::Loader::new("/proc/self/exe")?;
    let mut table = LineTable::new();
    let mut previous = None;
    for (address, len, location) in loader.find_location_range(0, u64::MAX)? {
        let Some((file, line)) = location.file.zip(location.line) else { continue };
        // Half of all rows are the standard library's, and many repeat the line before them.
        let repeats = previous.replace((file, line, address + len)) == Some((file, line, address));
        if !repeats && !file.starts_with("/rustc/") {
            if !table.contains_key(file) {
                table.insert(file.to_owned(), BTreeMap::new());
            }
            table
                .get_mut(file)
                .into_iter()
                .for_each(|lines| lines.entry(line).or_default().push(address));
        }
    }
    Ok(table)
}

/// What the child has seen of the failing run so far.
struct Progress {
    breakpoints: &'static Breakpoints,
    examined: BTreeSet<PollId>,
    running: Option<PollId>,
    /// The lines that have been hit since they were last armed.
    disarmed: Vec<usize>,
    by_poll: BTreeMap<PollId, Vec<usize>>,
    executed: BTreeSet<usize>,
}

/// Only a child sets this.
static PROGRESS: Mutex<Option<Progress>> = Mutex::new(None);

impl Progress {
    /// Credits the latest hits to the poll that has ended, and prepares for the next.
    fn advance(&mut self, next: Option<PollId>) {
        let hits = self.breakpoints.take_hits();
        self.executed.extend(&hits);
        self.disarmed.extend(&hits);
        self.by_poll.extend(self.running.map(|poll| (poll, hits)));
        self.running = next.filter(|poll| self.examined.contains(poll));
        if self.running.is_some() {
            self.disarmed.drain(..).for_each(|line| self.breakpoints.arm(line));
        }
    }
}

/// What the child tells its parent. The other runs come one by one, since any may kill the child.
#[derive(Serialize, Deserialize)]
enum Message {
    Refusal(String),
    FailingRun(Coverage),
    OtherRun(OtherRun),
    Done,
}

/// `failing_run` must call its argument before each poll. The lines of `polls` are kept apart.
/// Each step of `other_runs` makes one more run, and says whether it failed.
pub(in crate::explain) fn measure(
    is_measured: impl Fn(&Path) -> bool,
    polls: &BTreeSet<PollId>,
    failing_run: impl FnOnce(fn(PollId)),
    mut other_runs: impl Iterator<Item = bool>,
) -> Result<Coverage, String> {
    let files = LINE_TABLE.as_ref()?.iter().filter(|(file, _)| is_measured(file.as_ref()));
    let lines =
        files.flat_map(|(file, lines)| lines.iter().map(move |(n, at)| ((file, *n), &at[..])));
    let (names, addresses): (Vec<_>, Vec<_>) = lines.unzip();
    if names.is_empty() {
        return Ok(Coverage::default());
    }
    let messages = child::run(|forked, send| {
        let breakpoints = match Breakpoints::install(forked, &addresses) {
            Ok(breakpoints) => breakpoints,
            Err(reason) => return send(Message::Refusal(reason)),
        };
        (0..names.len()).for_each(|line| breakpoints.arm(line));
        let Some(Progress { executed, by_poll, .. }) = follow(breakpoints, polls, failing_run)
        else {
            return;
        };
        let executed = Vec::from_iter(executed);
        let renumbered = |hits: Vec<usize>| {
            Vec::from_iter(hits.iter().filter_map(|line| executed.binary_search(line).ok()))
        };
        send(Message::FailingRun(Coverage {
            lines: executed.iter().map(|line| (names[*line].0.into(), names[*line].1)).collect(),
            by_poll: by_poll.into_iter().map(|(poll, hits)| (poll, renumbered(hits))).collect(),
            others: Vec::new(),
            is_cut_short: true,
        }));
        loop {
            executed.iter().for_each(|line| breakpoints.arm(*line));
            let Some(failed) = other_runs.next() else { return send(Message::Done) };
            send(Message::OtherRun(OtherRun {
                failed,
                lines: renumbered(breakpoints.take_hits()),
            }));
        }
    })?;
    let mut coverage = Err("the process that measured it died, or took too long".to_owned());
    for message in messages {
        match message {
            Message::Refusal(reason) => coverage = Err(reason),
            Message::FailingRun(first) => coverage = Ok(first),
            Message::OtherRun(run) => coverage.as_mut().map_err(|e| e.clone())?.others.push(run),
            Message::Done => coverage.as_mut().map_err(|e| e.clone())?.is_cut_short = false,
        }
    }
    coverage
}

fn follow(
    breakpoints: &'static Breakpoints,
    polls: &BTreeSet<PollId>,
    failing_run: impl FnOnce(fn(PollId)),
) -> Option<Progress> {
    *PROGRESS.lock() = Some(Progress {
        breakpoints,
        examined: polls.clone(),
        running: None,
        disarmed: Vec::new(),
        by_poll: BTreeMap::new(),
        executed: BTreeSet::new(),
    });
    failing_run(|poll| {
        PROGRESS.lock().iter_mut().for_each(|progress| progress.advance(Some(poll)))
    });
    let mut progress = PROGRESS.lock().take()?;
    progress.advance(None);
    Some(progress)
}
