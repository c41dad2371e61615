//! Versioned JSON files, as people and their tools save them.

use std::fs::{File, TryLockError};
use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;

const SIZE_MAX: u64 = 32 << 20;

/// A JSON file with a `format` version, in UTF-8 or in the UTF-16 that Windows shells write.
pub(super) struct JsonFile<'a> {
    path: &'a Path,
    /// What errors call it.
    what: &'static str,
    text: String,
    pub(super) value: Value,
}

impl<'a> JsonFile<'a> {
    pub(super) fn read(path: &'a Path, what: &'static str) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(SIZE_MAX + 1).read_to_end(&mut bytes))
            .map_err(Error::io("read", path))?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        let reason = match serde_json::from_str(&text) {
            _ if bytes.len() as u64 > SIZE_MAX => {
                format!("a {what} may be at most {} MiB", SIZE_MAX >> 20)
            }
            _ if is_malformed => format!("the {what} is not UTF-8 text"),
            Ok(value) => return Ok(Self { path, what, text: text.into_owned(), value }),
            Err(_) if text.trim().is_empty() => format!("the {what} is empty"),
            Err(error) if error.is_eof() => format!("the {what} is cut short: {error}"),
            Err(error) => format!("the {what} is not valid JSON: {error}"),
        };
        Err(Error::File { path: path.to_owned(), reason })
    }

    /// Parses it, if it has this version.
    pub(super) fn parse<T: DeserializeOwned>(&self, format: u64) -> Result<T, Error> {
        let what = self.what;
        let parsed = match self.value.get("format").and_then(Value::as_u64) {
            // The text is parsed again, so that an error has a line number.
            Some(found) if found == format => serde_json::from_str(&self.text)
                .map_err(|error| format!("not a valid {what}: {error}")),
            Some(later) if later > format => Err(format!(
                "the {what} has format {later}, from a later version; this one reads format {format}"
            )),
            _ => Err(format!("not a {what}: it has no `format` version")),
        };
        parsed.map_err(|reason| Error::File { path: self.path.to_owned(), reason })
    }
}

pub(super) fn save(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    write_file(path, &(serde_json::to_string_pretty(value)? + "\n"))
}

/// The same, unless the file would be too large to read again.
pub(super) fn save_readable(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    let text = serde_json::to_string_pretty(value)? + "\n";
    if text.len() as u64 > SIZE_MAX {
        let reason =
            format!("it was not written, since it would take more than {} MiB", SIZE_MAX >> 20);
        return Err(Error::File { path: path.to_owned(), reason });
    }
    write_file(path, &text)
}

/// Creates a directory, and keeps other runs out of it for as long as the result is held.
pub(crate) fn lock_directory(dir: &Path) -> Result<File, Error> {
    std::fs::create_dir_all(dir).map_err(Error::io("create", dir))?;
    let handle = File::open(dir.join(".")).map_err(Error::io("open", dir))?;
    match handle.try_lock() {
        Err(TryLockError::WouldBlock) => {
            let reason = "another run is writing its result there; choose another with --out";
            Err(Error::File { path: dir.to_owned(), reason: reason.to_owned() })
        }
        // Some network file systems cannot lock, which is no reason to refuse them.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(handle),
    }
}

/// Replaces a file whole, so that an interrupted write leaves the old one. Creates its directory.
pub(super) fn write_file(path: &Path, text: &str) -> Result<(), Error> {
    if let Some(dir) = path.parent() {
        std::fs::create_dir_all(dir).map_err(Error::io("create", dir))?;
    }
    let staging = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let written = std::fs::write(&staging, text).and_then(|()| std::fs::rename(&staging, path));
    written.map_err(Error::io("write", path)).inspect_err(|_| _ = std::fs::remove_file(&staging))
}
