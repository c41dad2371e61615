//! Crash-tests code that uses the real file system, such as `std::fs` or `tokio::fs`, with no change to
//! it or to its dependencies. It needs Linux on x86-64, and no compiler flag.
//!
//! The workload runs once in a scratch folder, while its system calls are recorded. The check then runs
//! in each folder that a crash could have left. `crashlab exec` does the same for any command.
//!
//! ```
//! use std::fs::{self, File};
//!
//! use crashlab_sim::exec::Exec;
//!
//! let exec = Exec::new(
//!     "marker",
//!     |dir, acks| {
//!         File::create(dir.join("done"))?;
//!         File::open(dir)?.sync_all()?;
//!         Ok(acks.send("done")?)
//!     },
//!     |dir, acks| acks.iter().try_for_each(|name| Ok(fs::metadata(dir.join(name)).map(drop)?)),
//! );
//! # if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
//! exec.run().unwrap();
//! # }
//! ```

mod search;

use std::fmt::{self, Debug, Display};
use std::fs::File;
use std::io::{self, Write};
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(super) use search::{Searched, Settings, search};

use super::explorer::{ExploreError, Explored, Verdict, chosen_case, conclude, test_reporter};
use super::test::{start_variable, time_variable};
use crate::Error;
use crate::disk::Profile;
use crate::report::{Case, Failure, Reporter};
use crate::search::{all_cores, interrupted};
use crate::trial::TrialId;
use crate::trial::recorded::{Ignored, Image, Program, Surroundings, Task};
use crate::world::run::install_panic_hook;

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
    settings: Settings,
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
            timeout: None,
            test_file: Location::caller().file(),
        };
        let settings = Settings {
            profile: Profile::Posix,
            tears_sectors: false,
            fails_calls: false,
            crashes_recovery: true,
            seed: 0,
            time: None,
            jobs: all_cores(),
            accepted: Vec::new(),
        };
        Self { program, ignored: Vec::new(), settings, out: None }
    }

    /// Prepares the empty folder. No crash strikes this, and all that it writes is durable.
    pub fn setup(mut self, setup: impl Fn(&Path) -> Verdict + Sync + 'a) -> Self {
        self.program.setup = Some(Task::Function(Box::new(move |given| setup(given.dir))));
        self
    }

    /// What the file system promises. By default only what POSIX does, which covers the others.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.settings.profile = profile;
        self
    }

    /// Whether a power loss can cut a write inside a sector. Off by default.
    pub fn tear_sectors(mut self, tears_sectors: bool) -> Self {
        self.settings.tears_sectors = tears_sectors;
        self
    }

    /// Whether to run the workload again for each of its calls, with that call failing. Off by default.
    pub fn fail_calls(mut self, fails_calls: bool) -> Self {
        self.settings.fails_calls = fails_calls;
        self
    }

    /// Whether the check is crashed too. On by default.
    pub fn crash_recovery(mut self, crashes_recovery: bool) -> Self {
        self.settings.crashes_recovery = crashes_recovery;
        self
    }

    /// Changes to the files that match this glob make no new images.
    pub fn ignore(mut self, glob: impl Into<String>) -> Self {
        self.ignored.push(glob.into());
        self
    }

    /// Accepts a known finding, whose message or cause contains this text.
    pub fn accept(mut self, text: impl Into<String>) -> Self {
        self.settings.accepted.push(text.into());
        self
    }

    /// Decides the samples. It is 0 by default, and `CRASHLAB_START` overrides it.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Goes on drawing samples for this long. By default there is one, which ends within 30 s.
    /// `CRASHLAB_TIME` overrides it.
    pub fn time(mut self, time: Duration) -> Self {
        self.settings.time = Some(time);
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

    fn explore(mut self) -> Result<(Explored, Vec<Failure>), Error> {
        let reporter = test_reporter(self.out);
        if let Some((path, case @ Case { image: Some(image), .. })) = &chosen_case()?
            && image.name == self.program.name
        {
            let failure = replay(case, image, path, self.program.check.as_ref(), &reporter)?;
            return Ok((Explored { images: 1, ..Explored::default() }, Vec::from_iter(failure)));
        }
        self.program.ignored = Ignored::new(&self.ignored)?;
        self.settings.seed = start_variable()?.unwrap_or(self.settings.seed);
        self.settings.time = time_variable()?.or(self.settings.time);
        let Searched { calls, images, coverage, failures, accepted, remarks, .. } =
            search(&self.program, &self.settings, &reporter)?;
        remarks.iter().for_each(|remark| eprintln!("note: {remark}"));
        Ok((Explored { calls, images, accepted, ..Explored::of_campaign(&coverage) }, failures))
    }
}

/// Runs the check on the image of the case at `path`. `function` is the check of a test.
pub(super) fn replay(
    case: &Case,
    image: &Image,
    path: &Path,
    function: Option<&Task<'_>>,
    reporter: &Reporter,
) -> Result<Option<Failure>, Error> {
    Ok(image.judge(function, interrupted)?.map(|violation| {
        let (id, invariant) = (TrialId::Explorer(image.name.clone()), violation.invariant.name());
        let failure = reporter.failure(id, invariant, &violation.message, case.steps.len());
        let (replay, shrunk_steps) =
            (reporter.invocation.replay_file(path), Some(case.steps.clone()));
        Failure {
            replay,
            shrunk_steps,
            case: Some(path.to_owned()),
            violation: Some(violation),
            ..failure
        }
    }))
}
