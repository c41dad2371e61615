//! The data files of the `sink` scenario, and who wrote each.

use crate::prelude::*;

pub struct FileRow {
    pub table: TableId,
    pub commit_ts: Ts,
    pub key: i64,
    /// The text column, or `None` for a delete.
    pub text: Option<String>,
    pub is_update: bool,
    pub fields: Vec<serde_json::Value>,
}

pub struct DataFile {
    pub key: ObjectKey,
    pub author: String,
    pub written: Duration,
    /// What the author's calendar read then.
    pub clock: std::time::SystemTime,
    pub rows: Vec<FileRow>,
}

impl fmt::Display for DataFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, author, written, .. } = self;
        let clock = humantime::format_rfc3339_millis(self.clock);
        write!(f, "{key} (written by {author} at {written:.1?}, when its clock read {clock})")
    }
}
