//! The builder for a test of Rust code that uses the real file system.

use std::fmt::{self, Debug, Display};
use std::fs::File;
use std::io::{self, Write};
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crashlab_disk::Profile;
use crashlab_harness::Error;
use crashlab_harness::crashes::{CrashOptions, ExploreError, Explored, Searched, conclude};
use crashlab_harness::explorer::Verdict;
use crashlab_harness::run::install_panic_hook;
use crashlab_harness::variables::{chosen_case, test_reporter};

use crate::recorded::{Ignored, Program, Surroundings, Task};
use crate::search::{ProgramCase, search};

/// Where a workload says what it has been promised. Any of its threads may use it.
#[derive(Debug)]
pub struct Acks<'a>(&'a File);

impl Acks<'_> {
    /// The check gets each line that was sent before the crash.
    pub fn send(&self, line: impl Display) -> io::Result<()> {
        { self.0 }.write_all(format!("{line}\n").as_bytes())
    }
}

/// A workload, a check, and how hard to look.
///
/// Each runs in a forked copy of the test's process, which has only the thread that runs it. So it must
/// start its own threads or runtime, and what it changes in memory is not seen afterwards.
#[must_use = "nothing happens until `run`"]
pub struct Exec<'a> {
    program: Program<'a>,
    ignored: Vec<String>,
    options: CrashOptions,
    out: Option<PathBuf>,
}

impl Debug for Exec<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exec").field(&self.program.name).finish()
    }
}

impl<'a> Exec<'a> {
    /// `workload` keeps its files in the folder that it is given.
    ///
    /// `check` recovers in the folder that it is given, and compares what is there with the
    /// acknowledgements. It may fail by an error or a panic. It is crashed too, so whatever it writes must
    /// leave it passing.
    #[track_caller]
    pub fn new(
        name: impl Into<String>,
        workload: impl Fn(&Path, &Acks<'_>) -> Verdict + Sync + 'a,
        check: impl Fn(&Path, &[String]) -> Verdict + Sync + 'a,
    ) -> Self {
        let workload = move |given: Surroundings<'_>| {
            workload(given.dir, &Acks(given.terminal.ok_or("there is no terminal")?))
        };
        let check = move |given: Surroundings<'_>| {
            let acks = std::fs::read_to_string(given.acks.ok_or("there are no acknowledgements")?)?;
            check(given.dir, &Vec::from_iter(acks.lines().map(str::to_owned)))
        };
        let program = Program {
            name: name.into(),
            from: None,
            setup: None,
            workload: Task::Function(Box::new(workload)),
            check: Some(Task::Function(Box::new(check))),
            ignored: Ignored::default(),
            allowed: Vec::new(),
            fails_calls: false,
            timeout: None,
            test_file: Location::caller().file(),
        };
        Self { program, ignored: Vec::new(), options: CrashOptions::default(), out: None }
    }

    /// Prepares the empty folder. No crash strikes this, and all that it writes is durable.
    pub fn setup(mut self, setup: impl Fn(&Path) -> Verdict + Sync + 'a) -> Self {
        self.program.setup = Some(Task::Function(Box::new(move |given| setup(given.dir))));
        self
    }

    /// What the file system promises. By default it is [`Profile::Linux`].
    pub fn profile(mut self, profile: Profile) -> Self {
        self.options.profile = profile;
        self
    }

    /// Whether a power loss can cut a write inside a sector. Off by default.
    pub fn tear_sectors(mut self, tears_sectors: bool) -> Self {
        self.options.tears_sectors = tears_sectors;
        self
    }

    /// Whether to run the workload again for each of its calls, with that call failing. Off by default.
    pub fn fail_calls(mut self, fails_calls: bool) -> Self {
        self.options.fails_calls = fails_calls;
        self.program.fails_calls = fails_calls;
        self
    }

    /// Whether the check is crashed too. On by default.
    pub fn crash_recovery(mut self, crashes_recovery: bool) -> Self {
        self.options.crashes_recovery = crashes_recovery;
        self
    }

    /// Changes to the files that match this glob make no new images.
    pub fn ignore(mut self, glob: impl Into<String>) -> Self {
        self.ignored.push(glob.into());
        self
    }

    /// Lets the setup, the workload and the check change this file or directory, outside their folder. No crash
    /// strikes it.
    pub fn allow(mut self, path: impl Into<PathBuf>) -> Self {
        self.program.allowed.push(path.into());
        self
    }

    /// Accepts a known finding, whose message or cause contains this text.
    pub fn accept(mut self, text: impl Into<String>) -> Self {
        self.options.accepted.push(text.into());
        self
    }

    /// Decides the samples. It is 0 by default, and `CRASHLAB_START` overrides it.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = seed;
        self
    }

    /// Goes on drawing samples for this long. By default there is one, however long it takes. If the time is
    /// too short for one, the result is [`CannotTell`](ExploreError::CannotTell). `CRASHLAB_TIME` overrides it.
    pub fn time(mut self, time: Duration) -> Self {
        self.options.time = Some(time);
        self
    }

    /// Where the cases and reports go. By default `reports/` at the workspace's root.
    pub fn out(mut self, dir: impl Into<PathBuf>) -> Self {
        self.out = Some(dir.into());
        self
    }

    /// Records and searches, and reports each cause that it finds. If `CRASHLAB_CASE` names a case of this
    /// test, it only runs the check on that.
    pub fn run(self) -> Result<Explored, ExploreError> {
        install_panic_hook();
        conclude(self.explore())
    }

    fn explore(mut self) -> Result<Searched, Error> {
        let reporter = test_reporter(self.out);
        if let Some((path, case)) = chosen_case()?
            && let Some(case) = ProgramCase::new(path, case)?
            && case.image.name == self.program.name
        {
            return case.replay(self.program.check.as_ref(), &reporter).map(Searched::of_case);
        }
        self.program.ignored = Ignored::new(&self.ignored)?;
        search(&self.program, &self.options.with_variables()?, &reporter)
    }
}
