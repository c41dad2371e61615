//! One changefeed's sink and redo log, as the object store shows them.

use super::{KeyChange, Slot, SourceModel};
use crate::prelude::*;

#[derive(Default)]
pub struct FeedOutput {
    pub feed: String,
    pub id: String,
    pub start: Ts,
    pub has_redo: bool,
    /// Once the changefeed is removed, its redo log may be purged.
    pub removed: bool,
    /// The logs that it had then, and that have not been deleted since.
    pub doomed: BTreeSet<String>,
    /// The checkpoint in the meta store, and that in the sink's metadata.
    pub published: Ts,
    pub stored: Option<Ts>,
    /// The highest redo meta so far.
    pub meta: Option<Meta>,
    pub in_sink: BTreeSet<KeyChange>,
    pub metas: BTreeMap<String, Meta>,
    pub logs: BTreeMap<String, Vec<KeyChange>>,
}

impl FeedOutput {
    /// The first change after the start that the sink lacks.
    pub fn first_missing<'a>(&self, model: &'a SourceModel) -> Option<&'a KeyChange> {
        model
            .facts(self.start, Ts::MAX)
            .map(|(change, _)| change)
            .find(|c| !self.in_sink.contains(c))
    }

    pub fn slot<'a>(&self, model: &'a SourceModel) -> Option<&'a Slot> {
        model.slots.get(&format!("feed-{}", self.id))
    }
}
