//! The options of a search over crash points.

use std::num::NonZeroUsize;
use std::time::Duration;

use crashlab_disk::Profile;

use crate::Error;
use crate::search::all_cores;
use crate::trial::{Effort, Images};
use crate::variables::{start_variable, time_variable};

/// The explorer, `exec` and `sweep` each fill in those that they offer.
#[derive(Clone, Debug)]
pub struct CrashOptions {
    pub profile: Profile,
    pub tears_sectors: bool,
    pub fails_calls: bool,
    pub crashes_recovery: bool,
    /// The most images at one crash point, in place of the trial's own number.
    pub images: Option<usize>,
    /// Whether to go on past a finding. By default a search does if it has a `time`.
    pub keeps_going: Option<bool>,
    pub seed: u64,
    /// With a time, further samples are drawn until it is over or they bring no new image.
    pub time: Option<Duration>,
    pub jobs: NonZeroUsize,
    /// A finding is accepted if its message or its cause contains one of these.
    pub accepted: Vec<String>,
}

impl Default for CrashOptions {
    fn default() -> Self {
        Self {
            profile: Profile::default(),
            tears_sectors: false,
            fails_calls: false,
            crashes_recovery: true,
            images: None,
            keeps_going: None,
            seed: 0,
            time: None,
            jobs: all_cores(),
            accepted: Vec::new(),
        }
    }
}

impl CrashOptions {
    /// These options as `CRASHLAB_START` and `CRASHLAB_TIME` change them under `cargo test`.
    pub fn with_variables(&self) -> Result<Self, Error> {
        let seed = start_variable()?.unwrap_or(self.seed);
        let time = time_variable()?.or(self.time);
        Ok(Self { seed, time, ..self.clone() })
    }

    pub(super) fn keeps_going(&self) -> bool {
        self.keeps_going.unwrap_or(self.time.is_some())
    }

    /// Whether a search may meet more than one failure, or run out of time.
    pub fn may_meet_many_failures(&self) -> bool {
        self.keeps_going() || self.time.is_some() || !self.accepted.is_empty()
    }

    /// A trial's usual effort, as these options change it.
    pub fn effort(&self, usual: Effort) -> Effort {
        Effort {
            first: self.images.map_or(usual.first, Images::up_to),
            second_crashes: if self.crashes_recovery { usual.second_crashes } else { 0 },
            fails_calls: self.fails_calls,
            seed: self.seed,
            ..usual
        }
    }
}
