//! The options that change what a seed draws.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::FaultKind;
use crate::Error;
use crate::words::quoted;

/// One of the ways in which the search aims its faults. Each can be left out, to measure it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tactic {
    /// Each seed has only some kinds of fault, at a rate of its own
    Swarm,
    /// Faults are aimed at probes
    Probes,
    /// Faults of a disk wait for unsynced data
    Unsynced,
    /// Faults come in bursts
    Bursts,
    /// Some seeds stall many tasks, to open races
    Stalls,
    /// Promises are tested against hypothetical power losses
    Oracle,
    /// Some operations wait for a probe or for a write
    Cues,
    /// Some seeds have only one to three kinds of fault, at a high rate
    Focus,
    /// Some faults come in pairs that work together
    Compounds,
    /// Some seeds aim at each kind of operation alike, however rare it is
    Kinds,
}

impl Tactic {
    pub const ALL: [Self; 10] = {
        use Tactic::*;
        [Swarm, Probes, Unsynced, Bursts, Stalls, Oracle, Cues, Focus, Compounds, Kinds]
    };

    /// The name that `--without` takes.
    pub fn name(self) -> &'static str {
        [
            "swarm",
            "probes",
            "unsynced",
            "bursts",
            "stalls",
            "oracle",
            "cues",
            "focus",
            "compounds",
            "kinds",
        ][self as usize]
    }
}

/// What the user has fixed with `--faults`, `--set` and the like. The same seed draws another plan
/// under other options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DrawOptions {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub faults: Option<Vec<FaultKind>>,
    #[serde(skip_serializing_if = "serde_json::Map::is_empty")]
    pub set: serde_json::Map<String, Value>,
    /// The baseline's faults in 100 operations, if it is the baseline that draws them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uniform: Option<u8>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub without: Vec<Tactic>,
    /// How many workloads a run joins end to end, if more than one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length: Option<u8>,
}

impl DrawOptions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The oracle is a check as much as a tactic, so the baseline has it too.
    pub(super) fn uses(&self, tactic: Tactic) -> bool {
        (self.uniform.is_none() || tactic == Tactic::Oracle) && !self.without.contains(&tactic)
    }

    /// The command-line options that give this, each with a space before it.
    pub fn arguments(&self) -> String {
        let mut text = String::new();
        if let Some(kinds) = &self.faults {
            let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
            let names = if names.is_empty() { "none".to_owned() } else { names.join(",") };
            text += &format!(" --faults {names}");
        }
        for (key, value) in &self.set {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            text += &format!(" --set {}={}", quoted(key), quoted(&value));
        }
        if let Some(rate) = self.uniform {
            text += &format!(" --search uniform --rate {rate}");
        }
        if let Some(length) = self.length {
            text += &format!(" --length {length}");
        }
        for tactic in &self.without {
            text += &format!(" --without {}", tactic.name());
        }
        text
    }

    /// Overwrites those fields of `settings` that are pinned.
    pub(super) fn pin<T: Serialize + DeserializeOwned>(&self, mut settings: T) -> Result<T, Error> {
        for (key, value) in &self.set {
            let bad = |error| Error::Usage(format!("bad value for --set {key}: {error}"));
            let mut fields = serde_json::to_value(&settings).map_err(bad)?;
            if let Some(field) = fields.get_mut(key) {
                *field = value.clone();
                settings = T::deserialize(&fields).map_err(bad)?;
            }
        }
        Ok(settings)
    }
}
