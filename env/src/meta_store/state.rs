//! The meta store's logic, with no clock and no I/O, for any implementation to build on.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;
use std::time::Duration;

use super::{
    Changes, Compare, LEASE_TTL_MIN, LeaseId, MetaError, Revision, Stored, TXN_OPS_MAX,
    TXN_SIZE_MAX, Txn, Write,
};
use crate::Instant;

/// Keys, leases and history. The caller supplies the time, and ends the leases that are due.
#[derive(Clone, Debug, Default)]
pub struct MetaState {
    /// How many revisions there have been after the first, which is empty.
    changes: u64,
    keys: BTreeMap<String, Stored>,
    /// Each lease's time to live, and when it is due to end.
    leases: BTreeMap<LeaseId, (Duration, Instant)>,
    leases_granted: u64,
    /// The newest revisions, without a gap.
    history: VecDeque<Changes>,
}

impl Write {
    fn key(&self) -> &str {
        let (Self::Put(key, ..) | Self::Delete(key)) = self;
        key
    }
}

impl MetaState {
    /// A store that has restarted with these keys, and with no history. Its leases have ended, in
    /// one more revision, and no later one gets a number up to `leases_granted`.
    pub fn restored(all: Changes, leases_granted: u64) -> Self {
        let keys = all.keys.into_iter().filter_map(|(key, stored)| Some((key, stored?)));
        let (changes, keys) = (all.revision.0.saturating_sub(1), keys.collect());
        let mut state = Self { changes, keys, leases_granted, ..Self::default() };
        let leased = state.keys.iter().filter(|(_, stored)| stored.lease.is_some());
        state.apply(leased.map(|(key, _)| Write::Delete(key.clone())).collect());
        state
    }

    /// How many leases there have ever been.
    pub fn leases_granted(&self) -> u64 {
        self.leases_granted
    }

    /// Ends the leases that are due.
    pub fn expire(&mut self, now: Instant) {
        let due = self.leases.iter().filter(|(_, (_, due))| *due <= now);
        for lease in due.map(|(lease, _)| *lease).collect::<Vec<_>>() {
            _ = self.revoke(lease);
        }
    }

    /// The newest revision.
    pub fn revision(&self) -> Revision {
        Revision(self.changes + 1)
    }

    /// One key.
    pub fn get(&self, key: &str) -> Option<&Stored> {
        self.keys.get(key)
    }

    /// The keys that start with `prefix`, in order.
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Stored)> {
        let from = self.keys.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(move |(key, _)| key.starts_with(prefix))
    }

    /// As [`MetaStore::list`](super::MetaStore::list).
    pub fn list(&self, prefix: &str) -> Changes {
        let keys = self.under(prefix).map(|(key, stored)| (key.clone(), Some(stored.clone())));
        Changes { revision: self.revision(), keys: keys.collect() }
    }

    /// As [`MetaStore::commit`](super::MetaStore::commit). It takes a revision only if it changes
    /// something, and putting the same value again does.
    pub fn commit(&mut self, Txn { compares, writes }: Txn) -> Result<Revision, MetaError> {
        let size = |write: &Write| {
            write.key().len() + if let Write::Put(_, value, _) = write { value.len() } else { 0 }
        };
        if compares.len().max(writes.len()) > TXN_OPS_MAX
            || writes.iter().map(size).sum::<usize>() > TXN_SIZE_MAX
        {
            return Err(MetaError::Refused(format!(
                "a transaction may have {TXN_OPS_MAX} operations and {TXN_SIZE_MAX} bytes"
            )));
        } else if writes.iter().map(Write::key).collect::<BTreeSet<_>>().len() < writes.len() {
            return Err(MetaError::Refused("a transaction writes one key twice".to_owned()));
        }
        let holds = |compare: &Compare| match compare {
            Compare::Modified(key, at) => {
                self.get(key).map_or(Revision(0), |stored| stored.modified) == *at
            }
            Compare::Exists(key) => self.keys.contains_key(key),
        };
        if !compares.iter().all(holds) {
            return Err(MetaError::CompareFailed);
        } else if writes.iter().any(|write| matches!(write, Write::Put(_, _, Some(lease)) if !self.leases.contains_key(lease))) {
            return Err(MetaError::LeaseEnded);
        }
        self.apply(writes);
        Ok(self.revision())
    }

    fn apply(&mut self, writes: Vec<Write>) {
        let (revision, mut keys) = (Revision(self.revision().0 + 1), Vec::new());
        for write in writes {
            match write {
                Write::Put(key, value, lease) => {
                    let created = self.get(&key).map_or(revision, |old| old.created);
                    let stored = Stored { value, created, modified: revision, lease };
                    self.keys.insert(key.clone(), stored.clone());
                    keys.push((key, Some(stored)));
                }
                Write::Delete(key) => keys.extend(self.keys.remove(&key).map(|_| (key, None))),
            }
        }
        if !keys.is_empty() {
            self.changes += 1;
            self.history.push_back(Changes { revision, keys });
        }
    }

    /// The revisions after `revision` that touch `prefix`.
    pub fn changes_after(
        &self,
        prefix: &str,
        revision: Revision,
    ) -> Result<Vec<Changes>, MetaError> {
        let count = self.revision().0.saturating_sub(revision.0.max(1));
        let first = (self.history.len() as u64).checked_sub(count).ok_or(MetaError::Compacted)?;
        let narrowed =
            self.history.range(first as usize..).map(|Changes { revision, keys }| Changes {
                revision: *revision,
                keys: keys.iter().filter(|(key, _)| key.starts_with(prefix)).cloned().collect(),
            });
        Ok(narrowed.filter(|changes| !changes.keys.is_empty()).collect())
    }

    /// Forgets all but the newest `kept` revisions.
    pub fn compact(&mut self, kept: usize) {
        self.history.drain(..self.history.len().saturating_sub(kept));
    }

    /// Starts a lease.
    pub fn grant(&mut self, ttl: Duration, now: Instant) -> LeaseId {
        self.leases_granted += 1;
        let (lease, ttl) = (LeaseId(self.leases_granted), ttl.max(LEASE_TTL_MIN));
        self.leases.insert(lease, (ttl, now + ttl));
        lease
    }

    /// Renews a lease.
    pub fn keep_alive(&mut self, lease: LeaseId, now: Instant) -> Result<(), MetaError> {
        let (ttl, due) = self.leases.get_mut(&lease).ok_or(MetaError::LeaseEnded)?;
        *due = now + *ttl;
        Ok(())
    }

    /// When a lease is due to end, if it has not.
    pub fn due(&self, lease: LeaseId) -> Option<Instant> {
        self.leases.get(&lease).map(|(_, due)| *due)
    }

    /// Ends a lease, and deletes its keys in one revision.
    pub fn revoke(&mut self, lease: LeaseId) -> Result<(), MetaError> {
        self.leases.remove(&lease).ok_or(MetaError::LeaseEnded)?;
        let attached = self.keys.iter().filter(|(_, stored)| stored.lease == Some(lease));
        self.apply(attached.map(|(key, _)| Write::Delete(key.clone())).collect());
        Ok(())
    }
}
