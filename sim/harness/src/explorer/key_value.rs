//! A ready workload and check for key-value stores.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};

use crashlab_disk::Mount;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

use super::{Explorer, History, Ops, Verdict};
use crate::Invariant;

const ACKED_DURABLE: Invariant = Invariant::new(
    "acked-durable",
    "After any crash the store holds every acknowledged commit, and no part of another",
);

/// There are few, so that commits overwrite and delete each other's keys.
const KEYS: u8 = 8;
const COMMITS_MAX: usize = 6;
const WRITES_MAX: usize = 3;

/// Every key of a store, with its value.
pub type Contents = BTreeMap<Vec<u8>, Vec<u8>>;

type Error = Box<dyn std::error::Error + Send + Sync>;

/// A key-value store on the simulated disk. [`Explorer::key_value`] needs nothing more.
pub trait KeyValue: Sized {
    /// Opens the store, and recovers or creates it if need be.
    fn open(disk: &Mount) -> Result<Self, Error>;

    /// Applies all of the batch or none of it. It must be durable once this returns `Ok`.
    fn commit(&mut self, batch: &Batch) -> Verdict;

    /// Reads everything.
    fn contents(&mut self) -> Result<Contents, Error>;
}

/// The writes of one commit, each to another key.
#[derive(Clone, PartialEq, Eq)]
pub struct Batch(BTreeMap<u8, Option<Value>>);

/// A length and a tag that stand for a value's bytes, so that a batch reads well in a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Value {
    len: usize,
    tag: u8,
}

impl Value {
    /// No byte is zero and the pattern repeats at no power of two, so a lost or misplaced sector shows.
    fn bytes(self) -> Vec<u8> {
        (0..self.len).map(|index| ((index + usize::from(self.tag)) % 251) as u8 + 1).collect()
    }
}

fn key_name(key: u8) -> String {
    format!("key-{key}")
}

impl Batch {
    /// Each key with its new value, or with `None` if it is deleted.
    pub fn writes(&self) -> impl Iterator<Item = (Vec<u8>, Option<Vec<u8>>)> {
        self.0.iter().map(|(key, value)| (key_name(*key).into_bytes(), value.map(Value::bytes)))
    }

    fn applied_to(&self, mut contents: Contents) -> Contents {
        for (key, value) in self.writes() {
            match value {
                Some(value) => contents.insert(key, value),
                None => contents.remove(&key),
            };
        }
        contents
    }
}

impl Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let writes = self.0.iter().map(|(key, value)| match value {
            Some(Value { len, tag }) => {
                format!("put {} = {len} B of pattern {tag}", key_name(*key))
            }
            None => format!("delete {}", key_name(*key)),
        });
        write!(f, "commit: {}", writes.collect::<Vec<_>>().join(", "))
    }
}

/// Values run from nothing to many pages, so that files grow and shrink.
fn batches() -> impl Strategy<Value = Vec<Batch>> {
    let len = prop_oneof![4 => 0..100_usize, 3 => 100..10_000_usize, 1 => 10_000..400_000_usize];
    let value = (len, any::<u8>()).prop_map(|(len, tag)| Value { len, tag });
    vec(
        btree_map(0..KEYS, prop::option::weighted(0.8, value), 1..=WRITES_MAX).prop_map(Batch),
        1..=COMMITS_MAX,
    )
}

fn check<S: KeyValue>(disk: &Mount, history: &History<Batch>) -> Verdict {
    let found = S::open(disk)?.contents()?;
    let acknowledged = history
        .acknowledged
        .iter()
        .fold(Contents::new(), |contents, batch| batch.applied_to(contents));
    // The workload stops at its first error, so at most one commit has an unknown outcome.
    if found == acknowledged
        || history.unknown.iter().any(|batch| found == batch.applied_to(acknowledged.clone()))
    {
        return Ok(());
    }
    let describe = |value: Option<&Vec<u8>>| {
        value.map_or("absent".to_owned(), |value| format!("{} B", value.len()))
    };
    let key = acknowledged
        .keys()
        .chain(found.keys())
        .find(|key| found.get(*key) != acknowledged.get(*key))
        .cloned()
        .unwrap_or_default();
    let name = key.escape_ascii();
    let is = describe(found.get(&key));
    let was = describe(acknowledged.get(&key));
    let other = if is == was { ", with other bytes" } else { "" };
    let pending = if history.unknown.is_empty() {
        ""
    } else {
        " Nor does the store hold all of the commit that was under way."
    };
    Err(ACKED_DURABLE.broken(format!("the store differs from its acknowledged commits; they left {name} {was}, and it is {is}{other}.{pending}")).into())
}

impl Explorer<'_, Batch> {
    /// Explores a key-value store with drawn commits of puts and deletes. After each crash, the store must
    /// hold exactly the acknowledged commits, and all or none of the one that was under way.
    ///
    /// The store is created before the first crash. To crash its creation too, give an empty
    /// [`setup`](Self::setup).
    #[track_caller]
    pub fn key_value<S: KeyValue + 'static>(name: impl Into<String>) -> Self {
        let workload = |disk: &Mount, ops: &mut Ops<'_, Batch>| {
            let mut store = S::open(disk)?;
            ops.perform(|batch| store.commit(batch))
        };
        Self::drawn(name, batches(), workload, check::<S>).setup(|disk| S::open(disk).map(drop))
    }
}
