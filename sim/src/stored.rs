//! Versioned JSON files, as people and their tools save them.

use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Error;

const SIZE_MAX: u64 = 32 << 20;

/// Reads a file whose `format` field must be `format`. Errors call it `what`.
pub(crate) fn load<T: DeserializeOwned>(path: &Path, what: &str, format: u64) -> Result<T, Error> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(SIZE_MAX + 1).read_to_end(&mut bytes))
        .map_err(Error::io("read", path))?;
    parse(&bytes, what, format).map_err(|reason| Error::File { path: path.to_owned(), reason })
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str, format: u64) -> Result<T, String> {
    if bytes.len() as u64 > SIZE_MAX {
        return Err(format!("a {what} may be at most {} MiB", SIZE_MAX >> 20));
    }
    let text = decode(bytes, what)?;
    let value: Value = serde_json::from_str(&text).map_err(|error| match error {
        _ if text.trim().is_empty() => format!("the {what} is empty"),
        _ if error.is_eof() => format!("the {what} is cut short: {error}"),
        _ => format!("the {what} is not valid JSON: {error}"),
    })?;
    match value.get("format").and_then(Value::as_u64) {
        // From the text again, for errors with line numbers.
        Some(found) if found == format => {
            serde_json::from_str(&text).map_err(|error| format!("not a valid {what}: {error}"))
        }
        Some(later) if later > format => Err(format!(
            "the {what} has format {later}, from a later version; this one reads format {format}"
        )),
        _ => Err(format!("not a {what}: it has no `format` version")),
    }
}

pub(crate) fn save(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    let json = serde_json::to_string_pretty(value).map_err(|e| Error::Plan(e.to_string()))?;
    write_file(path, &(json + "\n"))
}

/// UTF-8, or the UTF-16 that Windows shells write, with or without a BOM for the former.
fn decode(bytes: &[u8], what: &str) -> Result<String, String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    text.ok_or_else(|| format!("the {what} is not UTF-8 text"))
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
