//! Seed IDs, `SCENARIO:NUMBER[+BUG]`, as they arrive from logs and chat.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::words::unwrap_pasted;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SeedId {
    pub scenario: String,
    pub seed: u64,
    pub bug: Option<String>,
}

/// What was tried: one seed of a scenario, or the explorer of this name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum TrialId {
    Seed(SeedId),
    Explorer(String),
}

impl fmt::Display for TrialId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Seed(id) => id.fmt(f),
            Self::Explorer(name) => f.write_str(name),
        }
    }
}

/// A u64 in decimal or `0x` hex, with optional `_` separators.
pub fn parse_number(text: &str) -> Result<u64, String> {
    let plain = text.trim().replace('_', "").to_ascii_lowercase();
    let (digits, radix) = plain.strip_prefix("0x").map_or((plain.as_str(), 10), |hex| (hex, 16));
    if digits.is_empty() || !digits.chars().all(|c| c.is_digit(radix)) {
        return Err("expected a whole number, in decimal or 0x hex".to_owned());
    }
    u64::from_str_radix(digits, radix).map_err(|_| format!("the number is above {}", u64::MAX))
}

impl FromStr for SeedId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |reason: String| Error::Id { text: text.chars().take(100).collect(), reason };
        let (scenario, rest) =
            unwrap_pasted(text).split_once(':').ok_or_else(|| bad("it has no `:`".to_owned()))?;
        let (number, bug) = rest.split_once('+').map_or((rest, None), |(n, bug)| (n, Some(bug)));
        let name = |name: &str, what: &str| match name.trim() {
            "" => Err(bad(format!("the {what} is missing"))),
            name => Ok(name.to_lowercase()),
        };
        Ok(Self {
            scenario: name(scenario, "scenario")?,
            seed: parse_number(number).map_err(bad)?,
            bug: bug.map(|bug| name(bug, "bug after `+`")).transpose()?,
        })
    }
}

impl fmt::Display for SeedId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.scenario, self.seed)?;
        self.bug.iter().try_for_each(|bug| write!(f, "+{bug}"))
    }
}

impl TryFrom<String> for SeedId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<SeedId> for String {
    fn from(id: SeedId) -> Self {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn pasted_forms_mean_the_same() {
        for text in [
            "wal:4217+a-b",
            "  WAL:4_217+A-B\r\n",
            "`wal:0x1079+a-b`,",
            "\u{feff}\"wal:0X1079+a-b.\"",
            "“wal: 4217 + a-b”.",
        ] {
            assert_eq!(text.parse::<SeedId>().unwrap().to_string(), "wal:4217+a-b", "{text:?}");
        }
    }

    #[test]
    fn a_bad_id_names_the_cause() {
        for (text, cause) in [
            ("wal", "no `:`"),
            (":1", "scenario is missing"),
            ("wal:", "whole number"),
            ("wal:-1", "whole number"),
            ("wal:1.5", "whole number"),
            ("wal:18446744073709551616", "above"),
            ("wal:1+", "bug after `+` is missing"),
        ] {
            let error = text.parse::<SeedId>().unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn any_text_is_refused_or_prints_as_itself(text in "[ a-c:+0-9x_`.é]{0,12}|[a-c]{1,3}:[0-9]{1,20}") {
            if let Ok(id) = text.parse::<SeedId>() {
                prop_assert_eq!(id.to_string().parse::<SeedId>().unwrap().seed, id.seed);
            }
        }
    }
}
