//! Everything outside the capture in the `redo` scenario: its source, and what it has promised.

use crashlab_core::redo::Changefeed;

use super::MockSource;
use crate::prelude::*;

pub const REDO_DIR: &str = "redo";

#[derive(Default)]
pub struct RedoModel {
    pub source: MockSource,
    /// The downstream has every row up to here.
    pub checkpoint: Ts,
    /// The newest meta that the capture has been told is stored.
    pub published: Meta,
    /// The meta that this life of the capture could publish, by the marks that it has been given.
    pub vouched: Option<Meta>,
    /// The newest meta that any check has seen in the store.
    pub seen: Meta,
    /// Raised to make a table, or the whole capture, start again.
    pub rewinds: BTreeMap<TableId, u64>,
    pub restarts: u64,
    /// How many transactions of a large backlog the log has taken.
    pub backlog_taken: u64,
    /// The transactions and DDLs that rot has cut from open files.
    pub rotten: BTreeSet<Ts>,
    /// Whether the owner has recovered, has collected what it could, and has nothing to publish.
    pub is_owner_idle: bool,
    /// Damage keeps the capture from starting.
    pub given_up: bool,
}

pub fn changefeed() -> Result<Changefeed, RedoError> {
    Changefeed::new("default", "feed")
}

pub fn redo_files(disk: &Disk) -> impl Iterator<Item = ObjectKey> {
    disk.files().into_iter().filter_map(|(path, _)| {
        ObjectKey::new(path.strip_prefix(REDO_DIR)?.strip_prefix('/')?).ok()
    })
}
