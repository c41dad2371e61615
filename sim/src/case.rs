//! A case: a saved plan, which outlives changes to the strategies that drew it.

use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Error;
use crate::id::SeedId;
use crate::plan::{Narrowing, Plan};
use crate::suite::{Build, Subject, Suite};
use crate::world::Outcome;

const FORMAT: u64 = 1;
const SIZE_MAX: u64 = 32 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Case {
    format: u64,
    /// Gives the scenario and the bug. The number says only where the plan came from.
    pub(crate) id: SeedId,
    #[serde(default, rename = "options", skip_serializing_if = "Narrowing::is_empty")]
    pub(crate) narrowing: Narrowing,
    pub(crate) build: Build,
    /// What it broke when it was saved.
    pub(crate) invariant: Option<String>,
    pub(crate) message: Option<String>,
    pub(crate) digest: String,
    pub(crate) plan: Plan,
}

pub(crate) fn digest_text(digest: u64) -> String {
    format!("{digest:016x}")
}

impl Case {
    pub(crate) fn new(
        suite: &Suite,
        subject: &Subject,
        narrowing: &Narrowing,
        plan: Plan,
        outcome: &Outcome,
    ) -> Self {
        Self {
            format: FORMAT,
            id: subject.id(),
            narrowing: narrowing.clone(),
            build: suite.build.clone(),
            invariant: outcome.invariant().map(str::to_owned),
            message: outcome.violation.as_ref().map(|violation| violation.message.clone()),
            digest: digest_text(outcome.record.digest),
            plan,
        }
    }

    /// Reads a case, and checks that `suite` can run it.
    pub(crate) fn load(suite: &Suite, path: &Path) -> Result<(Self, Subject), Error> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(SIZE_MAX + 1).read_to_end(&mut bytes))
            .map_err(Error::io("read", path))?;
        let checked = Self::parse(&bytes).and_then(|case| {
            let subject = suite.subject(&case.id).map_err(|error| error.to_string())?;
            subject.scenario.describe(&case.plan).map_err(|error| error.to_string())?;
            Ok((case, subject))
        });
        checked.map_err(|reason| Error::Case { path: path.to_owned(), reason })
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() as u64 > SIZE_MAX {
            return Err(format!("a case may be at most {} MiB", SIZE_MAX >> 20));
        }
        let text = decode(bytes)?;
        let value: Value = serde_json::from_str(&text).map_err(|error| match error {
            _ if text.trim().is_empty() => "the case is empty".to_owned(),
            _ if error.is_eof() => format!("the case is cut short: {error}"),
            _ => format!("the case is not valid JSON: {error}"),
        })?;
        match value.get("format").and_then(Value::as_u64) {
            // From the text again, for errors with line numbers.
            Some(FORMAT) => {
                serde_json::from_str(&text).map_err(|e| format!("not a valid case: {e}"))
            }
            Some(later) if later > FORMAT => Err(format!(
                "the case has format {later}, from a later version; this one reads format {FORMAT}"
            )),
            _ => Err("not a case: it has no `format` version".to_owned()),
        }
    }

    pub(crate) fn save(&self, path: &Path) -> Result<(), Error> {
        let json = serde_json::to_string_pretty(self).map_err(|e| Error::Plan(e.to_string()))?;
        write_file(path, &(json + "\n"))
    }
}

/// UTF-8, or the UTF-16 that Windows shells write, with or without a BOM for the former.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| "the case is not UTF-8 text".to_owned())
}

/// Replaces a file whole, so that an interrupted write leaves the old one. Creates its directory.
pub(crate) fn write_file(path: &Path, text: &str) -> Result<(), Error> {
    if let Some(dir) = path.parent() {
        std::fs::create_dir_all(dir).map_err(Error::io("create", dir))?;
    }
    let staging = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let written = std::fs::write(&staging, text).and_then(|()| std::fs::rename(&staging, path));
    written.map_err(Error::io("write", path)).inspect_err(|_| _ = std::fs::remove_file(&staging))
}
