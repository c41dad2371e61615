//! Keeps recordings, which are costly to make and may come out differently the next time.

use std::collections::{BTreeMap, VecDeque};

use crashlab_harness::Error;
use parking_lot::Mutex;

const RECENT_MAX: usize = 32;

pub(super) struct Cache<T> {
    recent: Mutex<VecDeque<(u64, T)>>,
    pinned: Mutex<BTreeMap<u64, T>>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { recent: Mutex::default(), pinned: Mutex::default() }
    }
}

impl<T: Clone> Cache<T> {
    fn get(&self, key: u64) -> Option<T> {
        let pinned = self.pinned.lock().get(&key).cloned();
        pinned.or_else(|| {
            let mut recent = self.recent.lock();
            let index = recent.iter().position(|(known, _)| *known == key)?;
            let used = recent.remove(index)?;
            recent.push_back(used.clone());
            Some(used.1)
        })
    }

    /// If two threads make one at once, both get the first.
    pub(super) fn get_or(
        &self,
        key: u64,
        make: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        if let Some(known) = self.get(key) {
            return Ok(known);
        }
        let made = make()?;
        Ok(self.get(key).unwrap_or_else(|| {
            let mut recent = self.recent.lock();
            recent.push_back((key, made.clone()));
            if recent.len() > RECENT_MAX {
                recent.pop_front();
            }
            made
        }))
    }

    /// Keeps it for good.
    pub(super) fn pin(&self, key: u64, value: T) {
        self.pinned.lock().entry(key).or_insert(value);
    }
}
