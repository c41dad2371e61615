//! The data files of the `sink` scenario, and who wrote each.

use crate::prelude::*;

pub struct FileRow {
    pub table: TableId,
    pub commit_ts: Ts,
    pub key: i64,
    /// The text column, or `None` for a delete.
    pub text: Option<String>,
}

pub struct DataFile {
    pub key: ObjectKey,
    pub author: String,
    pub written: Duration,
    pub rows: Vec<FileRow>,
}

impl fmt::Display for DataFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (written by {} at {:.1?})", self.key, self.author, self.written)
    }
}
