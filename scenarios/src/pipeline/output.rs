//! One changefeed's sink and redo log, as the object store shows them. It checks each object as it
//! lands, and that every watermark covers what it claims.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use crashlab_core::Ts;
use crashlab_core::redo::{Event, FileName, Meta, decode_file};
use crashlab_core::sink::SinkOptions;
use crashlab_sim::{Invariant, Violation, World};

use crate::damage::number;
use crate::invariants::{
    CHECKPOINT_COVERED, FILES_IMMUTABLE, NO_PHANTOM, REDO_COVERS_WATERMARK, SLOT_SAFE,
    WATERMARK_MONOTONIC, WATERMARK_ORDER,
};
use crate::shards::{Change, Model, key_and_text};
use crate::sink::records::{self, Parsed};

#[derive(Default)]
pub(super) struct Output {
    pub(super) feed: String,
    pub(super) id: String,
    pub(super) start: Ts,
    pub(super) has_redo: bool,
    /// From then on its redo log may be purged.
    pub(super) removed: bool,
    /// The logs that it had then, and that have not been deleted since.
    pub(super) doomed: BTreeSet<String>,
    /// The checkpoint in the meta store, and that in the sink's metadata.
    pub(super) published: Ts,
    pub(super) stored: Option<Ts>,
    /// The highest that there has been.
    pub(super) meta: Option<Meta>,
    in_sink: BTreeSet<Change>,
    metas: BTreeMap<String, Meta>,
    pub(super) logs: BTreeMap<String, Vec<Change>>,
}

fn unreadable(key: &str) -> Violation {
    NO_PHANTOM.broken(format!("{key} is not what the pipeline should write there"))
}

fn lacks(invariant: Invariant, message: String, change: &Change) -> Violation {
    invariant.broken(message).about(format_args!("table {}", change.1))
}

impl Output {
    /// The first change after the start that the sink lacks.
    pub(super) fn first_missing<'a>(&self, model: &'a Model) -> Option<&'a Change> {
        model
            .facts(self.start, Ts::MAX)
            .map(|(change, _)| change)
            .find(|c| !self.in_sink.contains(c))
    }

    pub(super) fn covered(&self, model: &Model) -> Result<(), Violation> {
        let feed = &self.feed;
        if let Some(change) = self.first_missing(model) {
            let slot = model.slots.get(&format!("feed-{}", self.id)).map(|slot| slot.checkpoint);
            let claims = [
                (CHECKPOINT_COVERED, "its checkpoint", Some(self.published)),
                (CHECKPOINT_COVERED, "the checkpoint in its sink", self.stored),
                (
                    CHECKPOINT_COVERED,
                    "the checkpoint in its redo meta",
                    self.meta.map(|m| m.checkpoint),
                ),
                (SLOT_SAFE, "its slot", slot),
            ];
            if let Some((invariant, what, Some(ts))) =
                claims.into_iter().find(|claim| claim.2 >= Some(change.0))
            {
                let message = format!(
                    "{feed} has {what} at {}, and {} is not in the sink",
                    model.at(ts),
                    model.describe(*change)
                );
                return Err(lacks(invariant, message, change));
            }
        }
        let Some(Meta { checkpoint, resolved }) = self.meta.filter(|_| !self.removed) else {
            return Ok(());
        };
        let mut owed = model.facts(checkpoint, resolved).map(|(change, _)| change);
        owed.find(|change| self.logs.values().all(|log| !log.contains(change))).map_or(
            Ok(()),
            |change| {
                let message = format!(
                    "the redo meta of {feed} promises {}, and {} is in no log",
                    model.at(resolved),
                    model.describe(*change)
                );
                Err(lacks(REDO_COVERS_WATERMARK, message, change))
            },
        )
    }

    pub(super) fn observe_sink(
        &mut self,
        (world, model, options): (&World, &mut Model, &SinkOptions),
        key: &str,
        (before, data): (Option<&Bytes>, Option<&Bytes>),
    ) -> Result<(), Violation> {
        let (feed, name) = (&self.feed, key.rsplit('/').next().unwrap_or(key));
        let data = data.ok_or_else(|| FILES_IMMUTABLE.broken(format!("{key} was deleted")))?;
        if key == "metadata" {
            let checkpoint = records::checkpoint(data).ok_or_else(|| unreadable(key))?;
            world.publish(format_args!("{feed} sink metadata"), model.ordinal(checkpoint));
            if self.stored.replace(checkpoint) > Some(checkpoint) {
                return Err(WATERMARK_MONOTONIC
                    .broken(format!("the checkpoint in the sink of {feed} went back")));
            }
            return Ok(());
        } else if name == "CDC.index" {
            return Ok(());
        } else if before.is_some_and(|before| before != data) {
            return Err(FILES_IMMUTABLE.broken(format!("{key} was replaced")));
        } else if name.starts_with("schema_") {
            return Ok(());
        }
        for Parsed { name, commit_ts, key: id, text } in
            records::parse(options, data).ok_or_else(|| unreadable(key))?
        {
            let change =
                (commit_ts, model.named(&name, commit_ts).ok_or_else(|| unreadable(key))?, id);
            model.witness(change, text.as_deref(), None)?;
            let resolved = self.meta.map_or(self.start, |meta| meta.resolved);
            if self.has_redo && commit_ts > resolved {
                let message = format!(
                    "the sink of {feed} has {}, and its redo meta reaches only {}",
                    model.describe(change),
                    model.at(resolved)
                );
                return Err(lacks(REDO_COVERS_WATERMARK, message, &change));
            }
            self.in_sink.insert(change);
        }
        Ok(())
    }

    pub(super) fn observe_redo(
        &mut self,
        (world, model): (&World, &mut Model),
        key: &str,
        data: Option<&Bytes>,
    ) -> Result<(), Violation> {
        if key.ends_with(".meta") {
            return self.observe_meta(world, model, key, data);
        }
        self.logs.remove(key);
        if data.is_none() {
            self.doomed.remove(key);
        }
        let (Ok(Some(name)), Some(data)) = (FileName::parse(key), data) else { return Ok(()) };
        let mut changes = Vec::new();
        // A file whose staged copy rotted counts for nothing.
        for event in decode_file(&name, data).unwrap_or_default() {
            let Event::Row(row) = event else { continue };
            let (old, new) = row.change.images();
            let (id, text) =
                new.or(old).and_then(|row| key_and_text(row)).ok_or_else(|| unreadable(key))?;
            let change = (row.commit_ts, row.table, id);
            model.witness(change, new.map(|_| &*text), None)?;
            changes.push(change);
        }
        self.logs.insert(key.to_owned(), changes);
        Ok(())
    }

    fn observe_meta(
        &mut self,
        world: &World,
        model: &Model,
        key: &str,
        data: Option<&Bytes>,
    ) -> Result<(), Violation> {
        let feed = &self.feed;
        match data {
            Some(data) => {
                let field = |at| number(data, at, 8).map(Ts).ok_or_else(|| unreadable(key));
                self.metas
                    .insert(key.to_owned(), Meta { checkpoint: field(16)?, resolved: field(24)? })
            }
            None => self.metas.remove(key),
        };
        let merged = self.metas.values().copied().reduce(Meta::merge);
        let highest = self.meta.into_iter().chain(merged).reduce(Meta::merge);
        if merged != highest && !self.removed {
            return Err(WATERMARK_MONOTONIC.broken(format!("the redo meta of {feed} went back")));
        }
        if let Some(Meta { checkpoint, resolved }) = highest.filter(|_| highest != self.meta) {
            world.publish(format_args!("{feed} redo meta"), model.ordinal(resolved));
            if checkpoint > resolved || resolved > model.now() {
                let (checkpoint, resolved) = (model.at(checkpoint), model.at(resolved));
                return Err(WATERMARK_ORDER
                    .broken(format!("the redo meta of {feed} is ({checkpoint}, {resolved}]")));
            }
        }
        self.meta = highest;
        Ok(())
    }
}
