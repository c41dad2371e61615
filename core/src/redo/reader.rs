//! Reads the logs of one kind in order, in bounded memory and with no scratch files.
//!
//! Each pass reads the files that can still matter, one at a time, and keeps only the earliest
//! events that fit its budget. The first pass learns where each file begins, so later ones touch
//! only the few that overlap their range.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use crashlab_env::{ObjectKey, ObjectStore};

use super::event::Identity;
use super::frame::for_each_event;
use super::record::Entry;
use super::{Changefeed, Event, FileName, LogKind, RedoError};
use crate::Ts;
use crate::boxed;
use crate::store::Objects;

/// The bytes that a [`Reader`] holds in memory, unless it is given another budget.
pub const BUDGET: usize = 32 << 20;
/// A decoded event takes about this many times its encoded size.
const EXPANSION: usize = 4;

struct Log {
    key: ObjectKey,
    /// Its size, if it is recorded.
    size: Option<usize>,
    /// No event in it that is still to be given is earlier.
    earliest: Identity,
}

/// The events of a window, by commit ts, then table, then order in the transaction, each once.
pub struct Reader<'a> {
    store: Objects<'a>,
    window: RangeInclusive<Ts>,
    logs: Vec<Log>,
    budget: usize,
    ready: BTreeMap<Identity, (Event, usize)>,
    last: Option<Identity>,
}

impl fmt::Debug for Reader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("window", &self.window).finish_non_exhaustive()
    }
}

impl<'a> Reader<'a> {
    /// Lists the logs that may reach into `window`. Nothing may write or collect them meanwhile.
    /// It fails if an uploaded log of either kind is missing there.
    #[boxed]
    pub async fn open(
        store: &'a dyn ObjectStore,
        changefeed: &Changefeed,
        kind: LogKind,
        window: RangeInclusive<Ts>,
    ) -> Result<Self, RedoError> {
        let (store, mut logs) = (Objects(store), Vec::new());
        let keys = store.list("").await?;
        let entries = keys.iter().filter_map(|key| Entry::parse(key, changefeed));
        let needed = entries.filter(|entry| entry.ts >= *window.start());
        let mut unseen = BTreeMap::from_iter(needed.map(|entry| (entry.uuid.clone(), entry)));
        for key in keys {
            let Some(name) = FileName::parse(key.as_str())? else { continue };
            let size = unseen.remove(&name.uuid).map(|entry| entry.size);
            if name.changefeed == *changefeed
                && name.kind == kind
                && (!name.sealed || name.ts >= *window.start())
            {
                logs.push((name.ts, Log { key, size, earliest: Identity::default() }));
            }
        }
        if let Some(entry) = unseen.values().next() {
            return Err(entry.lost(store).await);
        }
        logs.sort_by_key(|(ts, _)| *ts);
        let logs = logs.into_iter().map(|(_, log)| log).collect();
        Ok(Self { store, window, logs, budget: BUDGET, ready: BTreeMap::new(), last: None })
    }

    /// Holds about this many bytes of events, beside one file. 32 MiB by default.
    #[must_use]
    pub fn with_budget(self, budget: usize) -> Self {
        Self { budget, ..self }
    }

    /// The next event, or `None` at the end of the window.
    #[boxed]
    pub async fn next(&mut self) -> Result<Option<Event>, RedoError> {
        if self.ready.is_empty() {
            self.refill().await?;
        }
        let next = self.ready.pop_first();
        assert!(next.as_ref().is_none_or(|(next, _)| Some(*next) > self.last), "events ascend");
        self.last = next.as_ref().map(|(identity, _)| *identity).or(self.last);
        Ok(next.map(|(_, (event, _))| event))
    }

    async fn refill(&mut self) -> Result<(), RedoError> {
        // Once an event has been left for a later pass, so must every one after it.
        let (mut held, mut ceiling) = (0, None::<Identity>);
        // Kept aside until the pass is complete, or after an error the rest would be skipped.
        let (mut ready, mut finished, mut conflict) = (BTreeMap::new(), Vec::new(), None);
        for (index, log) in self.logs.iter_mut().enumerate() {
            if ceiling.is_some_and(|ceiling| log.earliest >= ceiling) {
                continue;
            }
            let Some(name) = FileName::parse(log.key.as_str())? else { continue };
            let mut earliest = None::<Identity>;
            let file = self.store.read(&log.key).await?;
            if log.size.is_some_and(|size| file.len() < size) {
                return Err(RedoError::Lost(name.to_string()));
            }
            for_each_event(&name, &file, |event, size| {
                let identity = event.identity();
                if !self.window.contains(&identity.0) || Some(identity) <= self.last {
                    return;
                }
                earliest = Some(earliest.map_or(identity, |earliest| earliest.min(identity)));
                match ready.get(&identity) {
                    Some((twin, _)) if *twin != event => conflict = Some(identity.0),
                    None if ceiling.is_none_or(|ceiling| identity < ceiling) => {
                        ready.insert(identity, (event, size));
                        held += EXPANSION * size;
                    }
                    _ => {}
                }
                while held > self.budget
                    && ready.len() > 1
                    && let Some((latest, (_, size))) = ready.pop_last()
                {
                    (held, ceiling) = (held.saturating_sub(EXPANSION * size), Some(latest));
                }
            })?;
            match earliest {
                Some(earliest) => log.earliest = earliest,
                None => finished.push(index),
            }
        }
        if let Some(ts) = conflict {
            return Err(RedoError::Conflicting(ts));
        }
        self.ready = ready;
        match ceiling {
            None => self.logs.clear(),
            Some(_) => finished.into_iter().rev().for_each(|index| _ = self.logs.remove(index)),
        }
        Ok(())
    }
}
