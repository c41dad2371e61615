//! What a scenario declares about itself: its invariants, faults, probes and time limits.

use std::panic::Location;
use std::time::Duration;

use crashlab_env::{Bug, Probe};

use super::FaultKind;
use crate::{Excuse, Invariant};

/// A node or service that faults can strike.
#[derive(Clone, Debug)]
pub struct Target {
    #[doc(hidden)]
    pub name: String,
    #[doc(hidden)]
    pub kinds: Vec<FaultKind>,
    #[doc(hidden)]
    pub probes: Vec<Probe>,
}

impl Target {
    /// The target of this name takes these kinds, as far as the scenario declares them.
    pub fn new(name: impl Into<String>, kinds: &[FaultKind]) -> Self {
        Self { name: name.into(), kinds: kinds.to_vec(), probes: Vec::new() }
    }

    /// Aims its faults at these probes, and not at all of the scenario's. A node's faults see only
    /// the probes that it hits itself.
    #[must_use]
    pub fn aim(mut self, probes: &[Probe]) -> Self {
        self.probes.extend(probes);
        self
    }
}

/// What a scenario declares, so that a fault never fired or a probe never reached can be reported.
#[derive(Clone, Debug)]
#[must_use]
pub struct About {
    #[doc(hidden)]
    pub name: &'static str,
    #[doc(hidden)]
    pub summary: &'static str,
    #[doc(hidden)]
    pub invariants: Vec<Invariant>,
    #[doc(hidden)]
    pub faults: Vec<FaultKind>,
    #[doc(hidden)]
    pub probes: Vec<Probe>,
    #[doc(hidden)]
    pub hit_rates: Vec<(Probe, &'static str)>,
    #[doc(hidden)]
    pub bugs: Vec<(Bug, Invariant)>,
    /// The bugs that can be planted here, although other scenarios are the ones to catch them.
    #[doc(hidden)]
    pub other_bugs: Vec<Bug>,
    #[doc(hidden)]
    pub excuses: Vec<Excuse>,
    pub(crate) long_outages: Option<u32>,
    #[doc(hidden)]
    pub failed_calls_max: Option<u32>,
    /// The file that declares the scenario.
    #[doc(hidden)]
    pub source_file: &'static str,
    #[doc(hidden)]
    pub tick: Duration,
    #[doc(hidden)]
    pub timeout: Option<Duration>,
    #[doc(hidden)]
    pub time_limit: Duration,
    #[doc(hidden)]
    pub converge_limit: Duration,
    #[doc(hidden)]
    pub test_seeds: u64,
    /// The profile of every seed. Without one, each seed draws its own.
    #[doc(hidden)]
    pub profile: Option<crashlab_disk::Profile>,
}

impl About {
    /// A scenario with a lower-case kebab-case name and a one-line summary.
    #[track_caller]
    pub fn new(name: &'static str, summary: &'static str) -> Self {
        Self {
            name,
            summary,
            invariants: Vec::new(),
            faults: Vec::new(),
            probes: Vec::new(),
            hit_rates: Vec::new(),
            bugs: Vec::new(),
            other_bugs: Vec::new(),
            excuses: Vec::new(),
            long_outages: None,
            failed_calls_max: None,
            source_file: Location::caller().file(),
            tick: Duration::from_millis(1),
            timeout: None,
            time_limit: Duration::from_secs(3600),
            converge_limit: Duration::from_secs(60),
            test_seeds: 500,
            profile: None,
        }
    }

    /// Adds invariants that its checkers test.
    pub fn invariants(mut self, invariants: &[Invariant]) -> Self {
        self.invariants.extend(invariants);
        self
    }

    /// Adds kinds of fault that it must survive.
    pub fn faults(mut self, kinds: &[FaultKind]) -> Self {
        self.faults.extend(kinds);
        self
    }

    /// Adds probes that it can reach. Faults are aimed at these.
    pub fn probes(mut self, probes: &[Probe]) -> Self {
        self.probes.extend(probes);
        self
    }

    /// Adds a probe that a run hits at most once. A search prints the share of seeds that did, as
    /// "in 95.0% of seeds `words`".
    pub fn report_hit_rate(mut self, probe: Probe, words: &'static str) -> Self {
        self.hit_rates.push((probe, words));
        self.probes(&[probe])
    }

    /// Adds a planted bug, with the invariant that it usually breaks.
    pub fn bug(mut self, bug: Bug, breaks: Invariant) -> Self {
        self.bugs.push((bug, breaks));
        self
    }

    /// Lets `--bug` plant these bugs of other scenarios here too. Tests do not expect it to catch them.
    pub fn other_bugs(mut self, bugs: impl IntoIterator<Item = Bug>) -> Self {
        self.other_bugs.extend(bugs);
        self
    }

    /// Adds the excuses that it may accept (`World::accept`).
    pub fn excuses(mut self, excuses: &[Excuse]) -> Self {
        self.excuses.extend(excuses);
        self
    }

    /// Gives one seed in `one_in` an outage, a partition or a full disk that lasts 1 to 20 minutes.
    pub fn long_outages(self, one_in: u32) -> Self {
        Self { long_outages: Some(one_in), ..self }
    }

    /// Breaks [`BOUNDED`](Invariant::BOUNDED) if a node keeps making more failed calls a second than
    /// this, as a retry without a wait does. Such a retry makes about 800.
    pub fn failed_calls_max(self, per_second: u32) -> Self {
        Self { failed_calls_max: Some(per_second), ..self }
    }

    /// Roughly how long an operation takes, which scales pauses and outages. 1 ms by default.
    pub fn tick(self, tick: Duration) -> Self {
        Self { tick, ..self }
    }

    /// The longest lease or deadline of the code under test. Some pauses and outages then outlast it.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The simulated time allowed before `World::heal` (an hour by default), and after it
    /// (a minute). With `World::track_progress` a run sets the second itself.
    pub fn time_limits(self, under_faults: Duration, to_converge: Duration) -> Self {
        Self { time_limit: under_faults, converge_limit: to_converge, ..self }
    }

    /// How many seeds `cargo test` runs. 500 by default.
    pub fn test_seeds(self, test_seeds: u64) -> Self {
        Self { test_seeds, ..self }
    }
}
