//! Crash-tests blocking code at every disk call. It needs no compiler flag and no executor.
//!
//! You give an [`Explorer`] a workload, and a check that recovers and looks at what is there. It
//! runs the workload once, and then runs the check on the images that a crash at each call could
//! have left. A failure is shrunk, explained, and written out as a case and a report.
//!
//! ```
//! use crashlab_sim::disk::OpenMode;
//! use crashlab_sim::explorer::Explorer;
//!
//! let explorer = Explorer::new(
//!     "markers",
//!     ["a", "b"],
//!     |disk, ops| {
//!         ops.perform(|name| {
//!             disk.open(name, OpenMode::Create)?;
//!             Ok(disk.sync_dir("/")?)
//!         })
//!     },
//!     |disk, history| {
//!         for name in &history.acknowledged {
//!             disk.open(name, OpenMode::Read)?;
//!         }
//!         Ok(())
//!     },
//! );
//! explorer.run().unwrap();
//! ```

use std::fmt::{self, Debug, Display};
use std::panic::Location;
use std::path::{Path, PathBuf};

pub use crate::trial::blocking::{History, Ops, Verdict};

use super::test::variable;
use crate::disk::{Mount, Profile};
use crate::plan::DrawOptions;
use crate::report::corpus::workspace_root;
use crate::report::{Case, Failure, Invocation, Reference, Reporter, Reproducer, Source};
use crate::search::Sweep;
use crate::trial::blocking::{self, BlockingTrial, POINTS_MAX, Program};
use crate::trial::{Build, Effort, Images, Trial};
use crate::world::run::{abort, install_panic_hook};
use crate::{Error, Invariant, Violation};

const CASE_VARIABLE: &str = "CRASHLAB_CASE";

/// A workload, a check, and how hard to look. All calls run on the caller's thread, one at a time.
#[must_use = "nothing happens until `run`"]
pub struct Explorer<'a, Op> {
    program: Program<'a, Op>,
    profile: Profile,
    tears_sectors: bool,
    fails_calls: bool,
    images: usize,
    out: Option<PathBuf>,
}

impl<Op> Debug for Explorer<'_, Op> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Explorer").field(&self.program.name).finish()
    }
}

impl<'a, Op: Clone + Debug> Explorer<'a, Op> {
    /// `workload` opens the engine and [performs](Ops::perform) the operations. Each must make
    /// sense whichever others are left out.
    ///
    /// `check` opens the engine after a crash and compares it with the [`History`]. It may fail by
    /// an error or a panic. It is crashed too, so whatever it writes must leave it passing.
    #[track_caller]
    pub fn new(
        name: impl Into<String>,
        operations: impl IntoIterator<Item = Op>,
        workload: impl Fn(&Mount, &mut Ops<'_, Op>) -> Verdict + 'a,
        check: impl Fn(&Mount, &History<Op>) -> Verdict + 'a,
    ) -> Self {
        let program = Program {
            name: name.into(),
            operations: operations.into_iter().take(POINTS_MAX + 1).collect(),
            setup: Box::new(|_| Ok(())),
            workload: Box::new(workload),
            check: Box::new(check),
            test_file: Location::caller().file(),
        };
        Self {
            program,
            profile: Profile::Posix,
            tears_sectors: false,
            fails_calls: false,
            images: 24,
            out: None,
        }
    }

    /// Prepares the empty disk. No crash strikes this, and all that it writes is durable.
    pub fn setup(self, setup: impl Fn(&Mount) -> Verdict + 'a) -> Self {
        Self { program: Program { setup: Box::new(setup), ..self.program }, ..self }
    }

    /// What the file system promises. By default only what POSIX does, which covers the others.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// Whether a power loss can cut a write inside a sector. Off by default.
    pub fn tear_sectors(self, tears_sectors: bool) -> Self {
        Self { tears_sectors, ..self }
    }

    /// Whether to run the workload again for each of its calls, with that call failing, and crash
    /// it after that. It may then return an error, but not panic. Off by default.
    pub fn fail_calls(self, fails_calls: bool) -> Self {
        Self { fails_calls, ..self }
    }

    /// The most images tried at one crash point: all if there are no more, and else a seeded
    /// sample. 24 by default, and from 4 to 100,000.
    pub fn images(self, images: usize) -> Self {
        Self { images: images.clamp(4, 100_000), ..self }
    }

    /// Where a failure's case and report go. By default `reports/` at the workspace's root.
    pub fn out(self, dir: impl Into<PathBuf>) -> Self {
        Self { out: Some(dir.into()), ..self }
    }

    /// Explores, and stops at the first failure. If `CRASHLAB_CASE` names a case of this explorer,
    /// it runs only that.
    pub fn run(&self) -> Result<Explored, ExploreError> {
        install_panic_hook();
        let _named = abort::name_this_run(&self.program.name);
        match self.explore().map_err(|error| ExploreError::Usage(error.to_string()))? {
            (explored, None) => Ok(explored),
            (_, Some(failure)) => Err(ExploreError::Failed(Box::new(Finding::new(failure)))),
        }
    }

    fn explore(&self) -> Result<(Explored, Option<Failure>), Error> {
        let (first, fails_calls) = (Images::up_to(self.images), self.fails_calls);
        let effort = Effort { first, again: Images::FEW, second_crashes: usize::MAX, fails_calls };
        let operations = 1..=self.program.operations.len() as u32;
        let whole = Reproducer {
            trial: BlockingTrial::new(&self.program, effort),
            options: DrawOptions::default(),
            plan: blocking::plan(self.profile, self.tears_sectors, operations),
            source: Source::Derived("sweep"),
        };
        let reporter = Reporter {
            build: Build::new(""),
            invocation: Invocation::of_test(CASE_VARIABLE),
            out: self.out.clone().unwrap_or_else(|| workspace_root().join("reports")),
            shrink: true,
        };
        match self.chosen_case()? {
            Some(case) => replay(whole, case, &reporter),
            None => sweep(whole, &reporter),
        }
    }

    /// The case that the user has asked for, if that is one of this explorer's.
    fn chosen_case(&self) -> Result<Option<Case>, Error> {
        let case = variable(CASE_VARIABLE, |text| {
            let found = Reference::existing(text.as_ref(), &[Path::new(""), &workspace_root()]);
            Case::load(&found.unwrap_or(text.into()))
        })?;
        match case {
            Some(Case { explorer: None, .. }) => Err(Error::Usage(format!(
                "{CASE_VARIABLE}: that is a scenario's case; use CRASHLAB_SEED"
            ))),
            case => Ok(case.filter(|case| case.explorer.as_ref() == Some(&self.program.name))),
        }
    }
}

fn sweep<Op: Clone + Debug>(
    whole: Reproducer<BlockingTrial<'_, Op>>,
    reporter: &Reporter,
) -> Result<(Explored, Option<Failure>), Error> {
    let Reproducer { trial, plan, .. } = &whole;
    trial.refuse_if_untestable(plan)?;
    let calls = trial.calls(plan);
    let (coverage, failing) = Sweep::new(trial, plan, trial.effort())?.run()?;
    let explored = Explored {
        calls,
        crash_points: coverage.crash_points,
        sampled_points: coverage.sampled_points,
        images: coverage.checks,
        recovery_points: coverage.recovery_points,
        failed_calls: coverage.failed_calls,
    };
    let failure = failing.map(|plan| reporter.investigate_failing(&Reproducer { plan, ..whole }));
    Ok((explored, failure.transpose()?))
}

/// Runs a case as it is, with no search and no shrinking.
fn replay<Op: Clone + Debug>(
    whole: Reproducer<BlockingTrial<'_, Op>>,
    Case { plan, steps, .. }: Case,
    reporter: &Reporter,
) -> Result<(Explored, Option<Failure>), Error> {
    let has_same_settings = plan.world == whole.plan.world && plan.settings == whole.plan.settings;
    if !has_same_settings || whole.trial.describe(&plan)?.lines() != steps {
        return Err(Error::Usage(format!(
            "the operations, disk calls or settings have changed since the case was saved; explore without {CASE_VARIABLE}"
        )));
    }
    let explored = Explored { calls: whole.trial.calls(&plan), images: 1, ..Explored::default() };
    let Some(violation) = whole.trial.record(&plan)?.violation else { return Ok((explored, None)) };
    let case = Reproducer { plan: plan.clone(), ..whole };
    let mut failure = reporter.failure_of_run(&case, &violation);
    reporter.explain_and_save(&mut failure, &case, plan)?;
    Ok((explored, Some(failure)))
}

/// How much an exploration covered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explored {
    /// The disk calls of the workload.
    pub calls: u64,
    /// The states between those calls at which it was crashed. Reads add none.
    pub crash_points: u64,
    /// The crash points that have too many images to try them all.
    pub sampled_points: u64,
    /// The distinct images that were checked, in all.
    pub images: u64,
    /// The points inside recovery at which a second crash struck.
    pub recovery_points: u64,
    /// The runs in which a call failed.
    pub failed_calls: u64,
}

/// Why an exploration did not pass. `Debug` prints it for people, so `unwrap` reads well.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ExploreError {
    /// An invariant was broken.
    #[error("{0}")]
    Failed(Box<Finding>),
    /// The workload cannot be explored, or `CRASHLAB_CASE` is no case of it.
    #[error("{0}")]
    Usage(String),
}

impl Debug for ExploreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}\n")
    }
}

/// A broken invariant, shrunk and explained.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was broken.
    pub violation: Violation,
    /// The operations and faults that it takes, in words.
    pub steps: Vec<String>,
    /// The lost changes that it needs, each with its source line.
    pub cause: String,
    /// The saved case, unless it could not be written.
    pub case: Option<PathBuf>,
    /// The report, unless it could not be written.
    pub report: Option<PathBuf>,
    text: String,
}

impl Finding {
    fn new(failure: Failure) -> Self {
        let text = failure.text(false).to_string();
        let Failure { violation, message, shrunk_steps, cause, case, report, .. } = failure;
        let violation = violation.unwrap_or_else(|| Invariant::SIMULATED.broken(message));
        let (steps, cause) = (shrunk_steps.unwrap_or_default(), cause.unwrap_or_default());
        Self { violation, steps, cause, case, report, text }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
