//! The options that shape what a seed draws.

use clap::{Args, ValueEnum};
use serde_json::Value;

use crate::Error;
use crate::id::parse_number;
use crate::plan::{FaultKind, Narrowing, Tactic};
use crate::suite::Runnable;
use crate::words::lookup;

/// The best of the rates that the scoreboard tries.
const UNIFORM_RATE: u8 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Method {
    Swarm,
    Uniform,
    Guided,
}

#[derive(Debug, Args)]
pub(super) struct Narrow {
    /// Use only these kinds of fault, or `none`
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    faults: Option<Vec<String>>,
    /// Pin a setting; `show` prints them all
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Make each run this many times as long
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=20))]
    length: Option<u8>,
    /// How to search: `uniform` is the baseline, and `guided` also mutates promising plans
    #[arg(long, value_name = "HOW", default_value = "swarm", ignore_case = true)]
    search: Method,
    /// Faults in 100 operations, for --search uniform
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=100))]
    rate: Option<u8>,
    /// Leave tactics out of the search, to measure them
    #[arg(long, value_name = "TACTIC,...", value_delimiter = ',', ignore_case = true)]
    without: Vec<Tactic>,
}

impl Narrow {
    pub(super) fn is_guided(&self) -> bool {
        self.search == Method::Guided
    }

    pub(super) fn is_given(&self) -> bool {
        let lists = self.faults.is_some() || !self.set.is_empty() || !self.without.is_empty();
        lists || self.search != Method::Swarm || self.rate.is_some() || self.length.is_some()
    }

    /// Checks every name against `scenarios`, and gives the part that applies to each.
    pub(super) fn for_each(&self, scenarios: &[&dyn Runnable]) -> Result<Vec<Narrowing>, Error> {
        let uniform = match (self.search, self.rate) {
            (Method::Uniform, rate) => Some(rate.unwrap_or(UNIFORM_RATE)),
            (_, None) => None,
            _ => return Err(Error::Usage("--rate needs --search uniform".to_owned())),
        };
        let declared = || scenarios.iter().flat_map(|scenario| &scenario.about().faults).copied();
        let kinds = self.faults.as_ref().map(|names| {
            let names = names
                .iter()
                .map(|name| name.trim())
                .filter(|name| !name.eq_ignore_ascii_case("none"));
            names.map(|name| lookup("fault kind", name, declared(), |kind| kind.name())).collect()
        });
        let kinds: Option<Vec<FaultKind>> = kinds.transpose()?;
        let mut pins = Vec::new();
        for pair in &self.set {
            let missing = || Error::Usage(format!("--set takes KEY=VALUE, not {pair:?}"));
            let (key, text) = pair.split_once('=').ok_or_else(missing)?;
            let names = scenarios.iter().flat_map(|scenario| scenario.setting_names());
            let value = serde_json::from_str(text).unwrap_or_else(|_| loose_value(text));
            pins.push((lookup("setting", key, names, |name| name)?, value));
        }
        let narrowing = |scenario: &&dyn Runnable| {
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
            Narrowing {
                faults: kinds.as_ref().map(own),
                set,
                uniform,
                without: self.without.clone(),
                length: self.length.filter(|length| *length > 1),
            }
        };
        Ok(scenarios.iter().map(narrowing).collect())
    }
}

/// A value that is not JSON: a number with separators, or a word.
fn loose_value(text: &str) -> Value {
    match (parse_number(text), text.trim().to_lowercase()) {
        (Ok(number), _) => number.into(),
        (_, word) => word.parse::<bool>().map_or_else(|_| word.into(), Value::from),
    }
}
