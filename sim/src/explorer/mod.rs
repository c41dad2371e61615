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

mod finding;
mod history;
mod life;
mod search;
mod story;

use std::fmt::{self, Debug};
use std::panic::Location;
use std::path::PathBuf;

pub use finding::{ExploreError, Finding};
pub use history::{History, Ops};
pub use search::Explored;

use crate::Invariant;
use crate::disk::{Mount, Profile};

/// What a workload or a check returns. An error that is a [`Violation`](crate::Violation) keeps
/// its invariant.
pub type Verdict = Result<(), Box<dyn std::error::Error + Send + Sync>>;

const RECOVERABLE: Invariant = Invariant::new("recoverable", "After any crash, the check passes");
const WORKS: Invariant = Invariant::new("works", "The workload succeeds while nothing fails");

type Setup<'a> = Box<dyn Fn(&Mount) -> Verdict + 'a>;
type Work<'a, Op> = Box<dyn Fn(&Mount, &mut Ops<'_, Op>) -> Verdict + 'a>;
type Check<'a, Op> = Box<dyn Fn(&Mount, &History<Op>) -> Verdict + 'a>;

/// A workload, a check, and how hard to look. All calls run on the caller's thread, one at a time.
#[must_use = "nothing happens until `run`"]
pub struct Explorer<'a, Op> {
    name: String,
    operations: Vec<Op>,
    setup: Setup<'a>,
    workload: Work<'a, Op>,
    check: Check<'a, Op>,
    /// A panic in this file is the check's own verdict, and not the engine's.
    home: &'static str,
    profile: Profile,
    tears_sectors: bool,
    fails_calls: bool,
    images: usize,
    out: Option<PathBuf>,
}

impl<Op> Debug for Explorer<'_, Op> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Explorer").field(&self.name).finish()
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
        Self {
            name: name.into(),
            operations: operations.into_iter().take(search::POINTS_MAX + 1).collect(),
            setup: Box::new(|_| Ok(())),
            workload: Box::new(workload),
            check: Box::new(check),
            home: Location::caller().file(),
            profile: Profile::Posix,
            tears_sectors: false,
            fails_calls: false,
            images: 24,
            out: None,
        }
    }

    /// Prepares the empty disk. No crash strikes this, and all that it writes is durable.
    pub fn setup(self, setup: impl Fn(&Mount) -> Verdict + 'a) -> Self {
        Self { setup: Box::new(setup), ..self }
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
        crate::world::install_panic_hook();
        let _named = crate::run::abort::name_this_run(&self.name);
        if let Some(case) = self.chosen_case()? {
            return self.replay(case);
        }
        let mut search = search::Search::new(self);
        match search.run((0..self.operations.len()).collect(), None)? {
            None => Ok(search.tally),
            Some(found) => Err(self.report(found.story.steps(), search.shrink(found))),
        }
    }
}
