//! The options that shape what a seed draws.

use clap::{Args, ValueEnum};
use crashlab_harness::Error;
use crashlab_harness::plan::{DrawOptions, FaultKind, Tactic};
use crashlab_harness::trial::{AnyScenario, Suite, parse_number};
use crashlab_harness::words::{listing, lookup};
use serde_json::Value;

/// The best of the rates that the scoreboard tries.
const UNIFORM_RATE: u8 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Method {
    Swarm,
    Uniform,
}

#[derive(Clone, Debug, Args)]
pub(super) struct DrawArgs {
    /// Use only these kinds of fault, or `none`
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    faults: Option<Vec<String>>,
    /// Pin a setting; `show` prints them all
    #[arg(long, value_name = "KEY=VALUE")]
    pub(super) set: Vec<String>,
    /// Make each run this many times as long
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=20))]
    length: Option<u8>,
    /// How to search: `uniform` is the baseline
    #[arg(long, value_name = "HOW", default_value = "swarm", ignore_case = true)]
    search: Method,
    /// Faults in 100 operations, for --search uniform
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=100))]
    rate: Option<u8>,
    /// Leave tactics out of the search, to measure them: swarm, probes, unsynced, bursts, stalls, oracle, cues, focus, compounds or kinds
    #[arg(long, value_name = "TACTIC,...", value_delimiter = ',', value_parser = tactic)]
    without: Vec<Tactic>,
}

fn tactic(text: &str) -> Result<Tactic, Error> {
    lookup("tactic", text, Tactic::ALL, |tactic| tactic.name())
}

impl DrawArgs {
    pub(super) fn is_given(&self) -> bool {
        let lists = self.faults.is_some() || !self.set.is_empty() || !self.without.is_empty();
        lists || self.search != Method::Swarm || self.rate.is_some() || self.length.is_some()
    }

    /// Checks every name against `scenarios`, and gives the part that applies to each.
    pub(super) fn for_each(
        &self,
        suite: &Suite,
        scenarios: &[&dyn AnyScenario],
    ) -> Result<Vec<DrawOptions>, Error> {
        let uniform = match (self.search, self.rate) {
            (Method::Uniform, rate) => Some(rate.unwrap_or(UNIFORM_RATE)),
            (_, None) => None,
            _ => return Err(Error::Usage("--rate needs --search uniform".to_owned())),
        };
        let fault_kind = |name: &str| {
            let kind = *lookup("fault kind", name, FaultKind::ALL, |kind| kind.name())?;
            let is_taken = scenarios.iter().any(|scenario| scenario.about().faults.contains(&kind));
            is_taken.then_some(kind).ok_or_else(|| not_among("fault", kind.name(), scenarios))
        };
        let kinds = self.faults.as_ref().map(|names| {
            let names = names
                .iter()
                .map(|name| name.trim())
                .filter(|name| !name.eq_ignore_ascii_case("none"));
            names.map(fault_kind).collect()
        });
        let kinds: Option<Vec<FaultKind>> = kinds.transpose()?;
        let mut pins = Vec::new();
        for pair in &self.set {
            let missing = || Error::Usage(format!("--set takes KEY=VALUE, not {pair:?}"));
            let (key, text) = pair.split_once('=').ok_or_else(missing)?;
            let names = suite.scenarios.iter().flat_map(|scenario| scenario.setting_names());
            let key = lookup("setting", key, names, |name| name)?;
            if !scenarios.iter().any(|scenario| scenario.setting_names().contains(&key)) {
                return Err(not_among("setting", &key, scenarios));
            }
            let value = serde_json::from_str(text).unwrap_or_else(|_| loose_value(text));
            pins.push((key, value));
        }
        let options = |scenario: &&dyn AnyScenario| {
            let names = scenario.setting_names();
            let own = |kinds: &Vec<FaultKind>| {
                scenario
                    .about()
                    .faults
                    .iter()
                    .copied()
                    .filter(|kind| kinds.contains(kind))
                    .collect()
            };
            let set = pins.iter().filter(|(key, _)| names.contains(key)).cloned().collect();
            DrawOptions {
                faults: kinds.as_ref().map(own),
                set,
                uniform,
                without: self.without.clone(),
                length: self.length.filter(|length| *length > 1),
            }
        };
        Ok(scenarios.iter().map(options).collect())
    }
}

/// The error for a name that exists, but not in the chosen scenarios.
fn not_among(what: &str, name: &str, scenarios: &[&dyn AnyScenario]) -> Error {
    let names: Vec<_> = scenarios.iter().map(|scenario| scenario.about().name).collect();
    Error::Usage(format!("the {what} `{name}` does not apply to {}", listing("scenario", &names)))
}

/// A value that is not JSON: a number with separators, or a word.
fn loose_value(text: &str) -> Value {
    match (parse_number(text), text.trim().to_lowercase()) {
        (Ok(number), _) => number.into(),
        (_, word) => word.parse::<bool>().map_or_else(|_| word.into(), Value::from),
    }
}
