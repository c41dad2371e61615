//! Directories: the names that lookups see, the names on the disk, and the journal between them.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::sync::Arc;

use super::change::{Change, ChangeId, ChangeKind, Fate, Site};
use super::profile::{NameOrder, Rules};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ino(pub(crate) u64);

impl Ino {
    /// An inode has the number of the change that created it.
    pub(crate) fn creation(self) -> ChangeId {
        ChangeId(self.0)
    }
}

pub(crate) const ROOT: Ino = Ino(0);

pub(crate) type Name = Arc<OsStr>;
/// A name in a directory.
pub(crate) type Slot = (Ino, Name);
pub(crate) type Entries = Arc<BTreeMap<Name, Ino>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Dir {
    pub(crate) cache: Entries,
    pub(crate) durable: Entries,
    /// Its permissions, if they have been set.
    pub(crate) mode: Option<u16>,
    /// The operation that gave it its latest name.
    pub(crate) named_by: ChangeId,
    /// The latest operation on its entries or its own name.
    pub(crate) changed_by: ChangeId,
}

/// A directory operation. Each half is taken out as it reaches the disk.
#[derive(Clone, Debug)]
pub(crate) struct NameChange {
    pub(crate) site: Site,
    pub(crate) path: Arc<str>,
    pub(crate) kind: ChangeKind,
    pub(crate) link: Option<(Slot, Ino)>,
    /// The other name of an exchange. It reaches the disk together with `link`.
    pub(crate) relink: Option<(Slot, Ino)>,
    pub(crate) unlink: Option<Slot>,
}

impl NameChange {
    /// A change that has no halves yet.
    pub(crate) fn new(site: Site, path: Arc<str>, kind: ChangeKind) -> Self {
        Self { site, path, kind, link: None, relink: None, unlink: None }
    }

    pub(crate) fn links(&self) -> impl Iterator<Item = &(Slot, Ino)> {
        self.link.iter().chain(&self.relink)
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.links().map(|(slot, _)| slot).chain(&self.unlink)
    }

    pub(crate) fn describe(&self, id: ChangeId, fate: Fate) -> Change {
        Change {
            id,
            path: self.path.to_string(),
            kind: self.kind.clone(),
            site: self.site,
            fate,
            shows_garbage: false,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Names {
    rules: Rules,
    pub(crate) dirs: BTreeMap<Ino, Dir>,
    pub(crate) journal: BTreeMap<ChangeId, Box<NameChange>>,
    /// The journal's entries by the name they touch. One name's changes persist in order.
    pub(crate) by_slot: BTreeMap<Slot, VecDeque<ChangeId>>,
}

impl Names {
    pub(crate) fn new(rules: Rules) -> Self {
        let dirs = BTreeMap::from([(ROOT, Dir::default())]);
        Self { rules, dirs, journal: BTreeMap::new(), by_slot: BTreeMap::new() }
    }

    pub(crate) fn lookup(&self, dir: Ino, name: &OsStr) -> Option<Ino> {
        self.dirs.get(&dir)?.cache.get(name).copied()
    }

    /// Applies `change` to the cache and queues it for the disk.
    pub(crate) fn record(&mut self, id: ChangeId, change: NameChange) {
        if let Some(slot) = &change.unlink {
            self.set(slot, None, |dir| &mut dir.cache);
        }
        for (slot, ino) in change.links() {
            self.set(slot, Some(*ino), |dir| &mut dir.cache);
            if let Some(moved) = self.dirs.get_mut(ino) {
                moved.named_by = id;
                moved.changed_by = id;
            }
        }
        for slot in change.slots() {
            self.dirs.entry(slot.0).and_modify(|dir| dir.changed_by = id);
            self.by_slot.entry(slot.clone()).or_default().push_back(id);
        }
        self.journal.insert(id, Box::new(change));
    }

    fn set(&mut self, (dir, name): &Slot, to: Option<Ino>, side: fn(&mut Dir) -> &mut Entries) {
        if let Some(dir) = self.dirs.get_mut(dir) {
            let entries = Arc::make_mut(side(dir));
            match to {
                Some(ino) => entries.insert(name.clone(), ino),
                None => entries.remove(name),
            };
        }
    }

    /// Persists one name's changes up to `last`, and whatever they depend on: a rename never
    /// drops its source without its target, and a directory never has two names.
    pub(crate) fn persist_slot(&mut self, slot: &Slot, last: ChangeId) {
        let mut work = vec![(slot.clone(), last)];
        while let Some((slot, last)) = work.pop() {
            let mut created = None;
            while let Some(id) = self.pop_due(&slot, last) {
                let Some(change) = self.journal.get_mut(&id) else { continue };
                let is_here = |(linked, _): &mut (Slot, Ino)| *linked == slot;
                let linked =
                    change.link.take_if(is_here).or_else(|| change.relink.take_if(is_here));
                let linked = linked.map(|(_, ino)| ino);
                let is_exchange = matches!(change.kind, ChangeKind::Exchange(_));
                if linked.is_none() {
                    change.unlink = None;
                }
                let other_half = change.slots().next().cloned();
                let moved = change.link.as_ref().map(|(_, ino)| *ino).filter(|_| linked.is_none());
                let is_passing = self.rules.skips_passing_files
                    && moved
                        .is_some_and(|ino| created == Some(ino) && !self.dirs.contains_key(&ino))
                    && self
                        .by_slot
                        .get(&slot)
                        .and_then(VecDeque::front)
                        .is_some_and(|next| *next <= last);
                created = linked.filter(|ino| ino.creation() == id);
                self.set(&slot, linked, |dir| &mut dir.durable);
                let is_related = self.rules.names == NameOrder::Related;
                if is_related && linked.is_some() {
                    work.extend(self.name_if_new(slot.0, id));
                }
                match other_half {
                    None => drop(self.journal.remove(&id)),
                    Some(_) if is_passing => {}
                    Some(other)
                        if is_exchange
                            || is_related && other.0 == slot.0
                            || linked.is_none_or(|ino| self.dirs.contains_key(&ino)) =>
                    {
                        work.push((other, id));
                    }
                    Some(_) => {}
                }
            }
        }
    }

    /// If the creation of `dir` has not persisted, the name that it had at the change `at`, and the change
    /// that gave it.
    fn name_if_new(&self, dir: Ino, at: ChangeId) -> Option<(Slot, ChangeId)> {
        self.journal.get(&dir.creation())?;
        let latest = self.dirs.get(&dir)?.named_by;
        let id = if latest <= at { latest } else { dir.creation() };
        let (slot, _) = self.journal.get(&id)?.links().find(|(_, ino)| *ino == dir)?;
        Some((slot.clone(), id))
    }

    fn pop_due(&mut self, slot: &Slot, last: ChangeId) -> Option<ChangeId> {
        let queue = self.by_slot.get_mut(slot)?;
        let id = queue.pop_front_if(|id| *id <= last)?;
        if queue.is_empty() {
            self.by_slot.remove(slot);
        }
        Some(id)
    }

    /// Persists both halves of one operation.
    pub(crate) fn persist_change(&mut self, id: ChangeId) {
        let slots = self.journal.get(&id).map(|change| change.slots().cloned().collect::<Vec<_>>());
        for slot in slots.unwrap_or_default() {
            self.persist_slot(&slot, id);
        }
    }

    /// Persists every operation up to `last`, in order.
    pub(crate) fn persist_through(&mut self, last: ChangeId) {
        while let Some(id) = self.journal.keys().next().copied().filter(|id| *id <= last) {
            self.persist_change(id);
        }
    }

    /// Persists one directory's own entries.
    pub(crate) fn persist_dir(&mut self, dir: Ino, last: ChangeId) {
        let first: Slot = (dir, Arc::from(OsStr::new("")));
        let slots = self.by_slot.range(first..).map(|(slot, _)| slot);
        for slot in slots.take_while(|slot| slot.0 == dir).cloned().collect::<Vec<_>>() {
            self.persist_slot(&slot, last);
        }
    }

    /// Every name reachable through `side`, with its path.
    pub(crate) fn walk(&self, side: fn(&Dir) -> &Entries) -> Vec<(String, Ino)> {
        let mut found = Vec::with_capacity(16);
        found.push((String::new(), ROOT));
        let mut next = 0;
        while let Some((path, ino)) = found.get(next) {
            next += 1;
            let Some(dir) = self.dirs.get(ino) else { continue };
            let prefix = if *ino == ROOT { String::new() } else { [path, "/"].concat() };
            for (name, child) in side(dir).iter() {
                found.push(([&prefix, &*name.to_string_lossy()].concat(), *child));
            }
        }
        found
    }
}
