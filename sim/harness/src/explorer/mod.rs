//! Crash-tests blocking code at every disk call. It needs no compiler flag and no executor.
//!
//! You give an [`Explorer`] a workload, and a check that recovers and looks at what is there. It
//! runs the workload once, and then runs the check on the images that a crash at each call could
//! have left. A failure is shrunk, explained, and written out as a case and a report.
//!
//! ```
//! # mod crashlab_sim { pub use crashlab_disk as disk; pub use crashlab_harness::explorer; }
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

mod key_value;
mod operations;
mod search;

use std::fmt::{self, Debug};
use std::panic::Location;
use std::path::PathBuf;
use std::time::Duration;

use crashlab_disk::{Mount, Profile};
use proptest::strategy::Strategy;

use crate::Error;
use crate::crashes::{CrashOptions, conclude};
use crate::plan::draw_from;
use crate::trial::blocking::{Code, POINTS_MAX};
use operations::Bound;
use search::Settings;

pub use key_value::{Batch, Contents, KeyValue};
pub use operations::{History, Ops};

pub use crate::crashes::{ExploreError, Explored, Finding};
pub use crate::trial::blocking::Verdict;

type Setup<'a> = Box<dyn Fn(&Mount) -> Verdict + 'a>;
type Workload<'a, Op> = Box<dyn Fn(&Mount, &mut Ops<'_, Op>) -> Verdict + 'a>;
type Check<'a, Op> = Box<dyn Fn(&Mount, &History<Op>) -> Verdict + 'a>;

enum Operations<'a, Op> {
    Fixed(Vec<Op>),
    /// A function that gives the operations for a seed.
    Drawn(Box<dyn Fn(u32) -> Result<Vec<Op>, Error> + 'a>),
}

/// A workload, a check, and how hard to look. All calls run on the caller's thread, one at a time.
#[must_use = "nothing happens until `run`"]
pub struct Explorer<'a, Op> {
    setup: Setup<'a>,
    workload: Workload<'a, Op>,
    check: Check<'a, Op>,
    operations: Operations<'a, Op>,
    settings: Settings,
}

impl<Op> Debug for Explorer<'_, Op> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Explorer").field(&self.settings.name).finish()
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
        let test_file = Location::caller().file();
        Self {
            setup: Box::new(|_| Ok(())),
            workload: Box::new(workload),
            check: Box::new(check),
            operations: Operations::Fixed(operations.into_iter().take(POINTS_MAX + 1).collect()),
            settings: Settings {
                name: name.into(),
                test_file,
                options: CrashOptions::default(),
                out: None,
            },
        }
    }

    /// Like `new`, with the operations drawn from a proptest strategy. The explorer tries eight such
    /// workloads, or as many as its [`time`](Self::time) allows.
    #[track_caller]
    pub fn drawn(
        name: impl Into<String>,
        operations: impl Strategy<Value = Vec<Op>> + 'a,
        workload: impl Fn(&Mount, &mut Ops<'_, Op>) -> Verdict + 'a,
        check: impl Fn(&Mount, &History<Op>) -> Verdict + 'a,
    ) -> Self {
        let operations =
            Operations::Drawn(Box::new(move |seed| draw_from(&operations, seed.into())));
        Self { operations, ..Self::new(name, [], workload, check) }
    }

    /// Prepares the empty disk. No crash strikes this, and all that it writes is durable.
    pub fn setup(self, setup: impl Fn(&Mount) -> Verdict + 'a) -> Self {
        Self { setup: Box::new(setup), ..self }
    }

    /// What the file system promises. By default it is [`Profile::Linux`].
    pub fn profile(mut self, profile: Profile) -> Self {
        self.settings.options.profile = profile;
        self
    }

    /// Whether a power loss can cut a write inside a sector. Off by default.
    pub fn tear_sectors(mut self, tears_sectors: bool) -> Self {
        self.settings.options.tears_sectors = tears_sectors;
        self
    }

    /// Whether to run the workload again for each of its calls, with that call failing, and crash
    /// it after that. It may then return an error, but not panic. Off by default.
    pub fn fail_calls(mut self, fails_calls: bool) -> Self {
        self.settings.options.fails_calls = fails_calls;
        self
    }

    /// The most images tried at one crash point: all if there are no more, and else a seeded
    /// sample. 24 by default, and from 4 to 100,000.
    pub fn images(mut self, images: usize) -> Self {
        self.settings.options.images = Some(images.clamp(4, 100_000));
        self
    }

    /// Where a failure's case and report go. By default `reports/` at the workspace's root.
    pub fn out(mut self, dir: impl Into<PathBuf>) -> Self {
        self.settings.out = Some(dir.into());
        self
    }

    /// Whether to go on past a finding, and report one for each cause. By default it does only if it
    /// has a [`time`](Self::time).
    pub fn keep_going(mut self, keeps_going: bool) -> Self {
        self.settings.options.keeps_going = Some(keeps_going);
        self
    }

    /// Decides the samples of images, and the workloads that are [drawn](Self::drawn). It is 0 by
    /// default, and `CRASHLAB_START` overrides it.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.options.seed = seed;
        self
    }

    /// Goes on with further seeds for this long, or until they bring nothing new. `CRASHLAB_TIME`
    /// overrides it. If the time is too short for one whole workload, the result is
    /// [`CannotTell`](ExploreError::CannotTell).
    pub fn time(mut self, time: Duration) -> Self {
        self.settings.options.time = Some(time);
        self
    }

    /// Accepts a known finding, whose message or cause contains this text. The search goes on past it.
    pub fn accept(mut self, text: impl Into<String>) -> Self {
        self.settings.options.accepted.push(text.into());
        self
    }

    /// Explores. If `CRASHLAB_CASE` names a case of this explorer, it runs only that.
    pub fn run(&self) -> Result<Explored, ExploreError> {
        let bind = |seed| {
            let operations = match &self.operations {
                Operations::Fixed(operations) => operations.clone(),
                Operations::Drawn(draw) => draw(seed)?,
            };
            let count = operations.len();
            Ok((Box::new(Bound { explorer: self, operations }) as Box<dyn Code>, count))
        };
        conclude(self.settings.explore(matches!(self.operations, Operations::Drawn(_)), &bind))
    }
}
