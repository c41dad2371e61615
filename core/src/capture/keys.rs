//! The meta store's keys and values. `docs/formats.md` has the layout.

use std::fmt;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::CaptureError;
use crate::CaptureId;

/// A changefeed's name: 1 to 56 ASCII letters, digits and hyphens.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FeedName(pub(crate) String);

impl FeedName {
    /// Checks a name.
    pub fn new(name: &str) -> Result<Self, CaptureError> {
        if (1..=56).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            return Ok(Self(name.to_owned()));
        }
        let shown: String = name.chars().take(100).collect();
        Err(CaptureError::Refused(format!(
            "a changefeed's name is 1 to 56 letters, digits and hyphens, not {shown:?}"
        )))
    }
}

impl fmt::Display for FeedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    /// Under the capture's lease. The oldest is the owner's.
    Capture(CaptureId),
    Info(FeedName),
    Job(FeedName),
    /// Under the capture's lease, as are the position, the workloads and the error.
    Status(CaptureId, FeedName),
    Position(CaptureId, FeedName),
    Workload(CaptureId, FeedName),
    Error(CaptureId, FeedName),
}

/// The value of a [`Key::Error`].
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) message: String,
}

pub(super) fn prefix(cluster: &str) -> String {
    format!("{cluster}/v1/")
}

impl Key {
    pub(super) fn text(&self, prefix: &str) -> String {
        match self {
            Self::Capture(capture) => format!("{prefix}capture/{capture}"),
            Self::Info(feed) => format!("{prefix}changefeed/info/{feed}"),
            Self::Job(feed) => format!("{prefix}job/{feed}"),
            Self::Status(capture, feed) => format!("{prefix}task/status/{capture}/{feed}"),
            Self::Position(capture, feed) => format!("{prefix}task/position/{capture}/{feed}"),
            Self::Workload(capture, feed) => format!("{prefix}task/workload/{capture}/{feed}"),
            Self::Error(capture, feed) => format!("{prefix}task/error/{capture}/{feed}"),
        }
    }

    /// `None` for a key that is not the scheduler's.
    pub(super) fn parse(text: &str, prefix: &str) -> Option<Self> {
        let (capture, feed) =
            (|text: &str| text.parse().ok().map(CaptureId), |text| FeedName::new(text).ok());
        let key = match *text.strip_prefix(prefix)?.splitn(5, '/').collect::<Vec<_>>() {
            ["capture", id] => Self::Capture(capture(id)?),
            ["changefeed", "info", name] => Self::Info(feed(name)?),
            ["job", name] => Self::Job(feed(name)?),
            ["task", "status", id, name] => Self::Status(capture(id)?, feed(name)?),
            ["task", "position", id, name] => Self::Position(capture(id)?, feed(name)?),
            ["task", "workload", id, name] => Self::Workload(capture(id)?, feed(name)?),
            ["task", "error", id, name] => Self::Error(capture(id)?, feed(name)?),
            _ => return None,
        };
        Some(key)
    }
}

pub(super) fn encode(value: &impl Serialize) -> Bytes {
    // Our values are plain structs, and maps keyed by numbers, which always serialise.
    serde_json::to_vec(value).unwrap_or_default().into()
}

pub(super) fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, CaptureError> {
    serde_json::from_slice(value)
        .map_err(|error| CaptureError::Malformed { key: key.to_owned(), reason: error.to_string() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_key_that_parses_prints_as_itself(
            text in "c/v1/(capture|job|changefeed/info|task/status|task/(position|workload|error))(/([1-9]{1,21}|a-b|é|)){0,3}",
        ) {
            if let Some(key) = Key::parse(&text, &prefix("c")) {
                prop_assert_eq!(key.text(&prefix("c")), text);
            }
        }
    }
}
