//! What a crash of a recorded program left, and how to check it. A case holds this.

use std::path::Path;
use std::time::Duration;

use crashlab_disk::Tree;
use crashlab_harness::{Error, Violation};
use serde::{Deserialize, Serialize};

use super::check::{Checker, Rule, Versions};
use super::program::{Ignored, Task};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum SavedCheck {
    Shell(String),
    /// The check is a function of the test that found the failure.
    Function,
    OldOrNew(Versions),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Image {
    pub name: String,
    pub check: SavedCheck,
    pub(super) timeout_ms: u64,
    pub(super) ignored: Vec<String>,
    /// What the workload had printed.
    #[serde(with = "escaped_bytes")]
    pub(super) acks: Vec<u8>,
    pub(super) files: Tree,
}

impl Image {
    /// Runs the check on it. `function` is the check of a test.
    pub(crate) fn judge(
        &self,
        function: Option<&Task<'_>>,
        is_interrupted: fn() -> bool,
    ) -> Result<Option<Violation>, Error> {
        let shell;
        let rule = match (&self.check, function) {
            (SavedCheck::OldOrNew(versions), _) => Rule::OldOrNew(versions),
            (SavedCheck::Shell(command), _) => {
                shell = Task::Shell(command.clone());
                Rule::Check(&shell)
            }
            (SavedCheck::Function, Some(function)) => Rule::Check(function),
            (SavedCheck::Function, None) => {
                let reason = format!(
                    "the check is a function of the test {:?}; give the case to that test in CRASHLAB_CASE",
                    self.name
                );
                return Err(Error::Usage(reason));
            }
        };
        let ignored = Ignored::new(&self.ignored)?;
        let timeout = Duration::from_millis(self.timeout_ms);
        Checker::new(ignored, timeout, is_interrupted)?.judge(rule, &self.files, &self.acks)
    }

    /// Writes its files into a folder that is new or empty.
    pub fn keep_in(&self, dir: &Path) -> Result<(), Error> {
        std::fs::create_dir_all(dir)
            .and_then(|()| self.files.write(dir))
            .map_err(Error::io("leave the image in", dir))
    }
}

/// Bytes as text, with `%XX` for each that is not printable ASCII or a line's end.
mod escaped_bytes {
    use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
    use serde::{Deserialize, Deserializer, Serializer};

    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').remove(b'\n');

    pub(super) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&percent_encode(bytes, ESCAPED))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<u8>, D::Error> {
        Ok(percent_decode_str(&String::deserialize(deserializer)?).collect())
    }
}
