//! A simulated object store: its contents, and the unreliable way to them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_disk::random::{Ratio, Rng, derive, hash_of};
use crashlab_env::{Condition, ETag, Object, ObjectKey, ObjectStore, Page, StoreError};
use crashlab_harness::Violation;
use crashlab_harness::plan::FaultKind;
use crashlab_harness::record::{Payload, Request};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::{Access, Caller, Service, ServiceError};
use crate::{SimEnv, World};

/// The store errors that show as S3's 409, if they meet a create-if-absent.
const CONFLICTS: Ratio = Ratio(1, 3);

/// A store's contents at one moment. As an [`ObjectStore`] it is read-only and answers at once, so
/// a checker can run real reading code over it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Objects(pub BTreeMap<ObjectKey, Bytes>);

fn top_level(key: &str) -> &str {
    key.split('/').next().unwrap_or(key)
}

fn etag(data: &[u8]) -> ETag {
    ETag(format!("{:016x}", xxh3_64(data)))
}

impl Objects {
    /// The objects whose keys start with `prefix`, in order.
    pub fn under<'a>(
        &'a self,
        prefix: &'a str,
    ) -> impl Iterator<Item = (&'a ObjectKey, &'a Bytes)> {
        let from = self.0.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from.take_while(move |(key, _)| key.as_str().starts_with(prefix))
    }

    fn object(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        let data = self.0.get(key).ok_or(StoreError::NotFound)?;
        Ok(Object { etag: etag(data), data: data.clone() })
    }
}

#[async_trait]
impl ObjectStore for Objects {
    async fn put(&self, _: &ObjectKey, _: Bytes, _: Condition) -> Result<ETag, StoreError> {
        Err(StoreError::Refused("a snapshot is read-only".to_owned()))
    }

    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        self.object(key)
    }

    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError> {
        self.put(key, Bytes::new(), Condition::Always).await.map(drop)
    }

    async fn list(&self, prefix: &str, _: Option<&str>) -> Result<Page, StoreError> {
        Ok(Page { keys: self.under(prefix).map(|(key, _)| key.clone()).collect(), next: None })
    }
}

/// One put or delete in a [`SimStore`], as it takes effect.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ObjectChange<'a> {
    /// The world that the store is in.
    pub world: &'a World,
    /// What the store holds now.
    pub objects: &'a Objects,
    /// The node that made the change.
    pub author: &'a str,
    /// The key that changed.
    pub key: &'a ObjectKey,
    /// What the key held before.
    pub before: Option<&'a Bytes>,
    /// What it holds now, or `None` after a delete.
    pub after: Option<&'a Bytes>,
}

impl<'a> ObjectChange<'a> {
    /// A change to some other store, for checks that are written for this one. `objects` shows it.
    pub fn new(
        world: &'a World,
        objects: &'a Objects,
        author: &'a str,
        key: &'a ObjectKey,
        before: Option<&'a Bytes>,
    ) -> Self {
        Self { world, objects, author, key, before, after: objects.0.get(key) }
    }
}

type Observer = Box<dyn Fn(ObjectChange<'_>) -> Result<(), Violation> + Send + Sync>;

struct Bucket {
    objects: Mutex<Arc<Objects>>,
    observers: Mutex<Vec<Observer>>,
    /// The top-level prefixes that it refuses for good, and whether it still lets each be read.
    refused: Mutex<BTreeMap<String, bool>>,
    page_size: usize,
    /// Listings come in the order of a hash with this seed, or else in that of the keys.
    shuffle: Option<u64>,
    /// Every key, in the order in which they are listed.
    order: Mutex<BTreeSet<(Option<u64>, ObjectKey)>>,
}

impl Bucket {
    fn place_of(&self, key: &ObjectKey) -> (Option<u64>, ObjectKey) {
        (self.shuffle.map(|seed| derive(seed, key.as_str())), key.clone())
    }
}

/// An object store in the simulated world. Faults whose target has its name strike it.
#[derive(Clone)]
pub struct SimStore {
    service: Service,
    bucket: Arc<Bucket>,
}

impl fmt::Debug for SimStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.objects().0.keys()).finish()
    }
}

impl SimStore {
    /// An empty store. Its page size, and whether its listings are in order, vary with the seed.
    pub fn new(world: &World, name: &str) -> Self {
        let word = derive(world.0.setup.world.schedule.into(), name);
        let bucket = Arc::new(Bucket {
            objects: Mutex::default(),
            observers: Mutex::default(),
            refused: Mutex::default(),
            page_size: [3, 10, 1000, 1000][word as usize % 4],
            shuffle: (word & 4 == 0).then_some(word),
            order: Mutex::default(),
        });
        let shared = bucket.clone();
        let contents = move || {
            let objects = shared.objects.lock();
            objects.0.iter().map(|(key, data)| (Some(key.to_string()), data.clone())).collect()
        };
        Self { service: Service::new(world, name, Box::new(contents)), bucket }
    }

    /// Makes each call take from `least` to twice that, where it would take about a millisecond. S3
    /// takes 100 to 200 ms.
    #[must_use]
    pub fn with_latency(mut self, least: Duration) -> Self {
        self.service.latency = least;
        self
    }

    /// Whether a [`StoreRefusal`](FaultKind::StoreRefusal) has struck the top-level prefix of this key.
    pub fn refuses(&self, key: &str) -> bool {
        self.bucket.refused.lock().contains_key(top_level(key))
    }

    /// The store as the process of `env` reaches it.
    pub fn client(&self, env: &SimEnv) -> Arc<dyn ObjectStore> {
        Arc::new(Client { store: self.clone(), env: env.clone() })
    }

    /// What it holds now.
    pub fn objects(&self) -> Arc<Objects> {
        self.bucket.objects.lock().clone()
    }

    /// Calls `check` as each put or delete takes effect. A violation ends the run. It must not
    /// hold a clone of this store, which would never be freed.
    pub fn check(
        &self,
        check: impl Fn(ObjectChange<'_>) -> Result<(), Violation> + Send + Sync + 'static,
    ) {
        self.bucket.observers.lock().push(Box::new(check));
    }

    /// Deletes every object under a prefix at once, as an operator might. Observers are not told.
    pub fn wipe(&self, prefix: &str) {
        self.service.world.event(self.service.lane, 0, || Payload::Wiped(prefix.to_owned()));
        Arc::make_mut(&mut self.bucket.objects.lock())
            .0
            .retain(|key, _| !key.as_str().starts_with(prefix));
        self.bucket.order.lock().retain(|(_, key)| !key.as_str().starts_with(prefix));
    }

    fn check_access(&self, from: Caller<'_>, key: &str, writes: bool) -> Result<(), StoreError> {
        let refused = &self.bucket.refused;
        let prefix = top_level(key);
        let refusal = |kind, _: &mut Rng| kind == FaultKind::StoreRefusal;
        if let Some((fault, _)) = self.service.take_fault(Some(from.lane), refusal) {
            refused.lock().insert(prefix.to_owned(), fault.seed.is_multiple_of(2));
        }
        if refused.lock().get(prefix).is_none_or(|readable| *readable && !writes) {
            return Ok(());
        }
        self.service.world.count_failed_call(from.lane);
        Err(StoreError::Refused("403 access denied".to_owned()))
    }

    /// Puts, or with no `data` deletes.
    fn write(
        &self,
        from: Caller<'_>,
        key: &ObjectKey,
        data: Option<Bytes>,
        condition: &Condition,
    ) -> Result<(), StoreError> {
        self.check_access(from, key.as_str(), true)?;
        let conflicts = |kind, _: &mut Rng| kind == FaultKind::StoreConflict;
        if *condition != Condition::Always
            && self.service.take_fault(Some(from.lane), conflicts).is_some()
        {
            return Err(StoreError::ConditionFailed);
        }
        let mut objects = self.bucket.objects.lock();
        let before = objects.0.get(key).cloned();
        let holds = match condition {
            Condition::Always => true,
            Condition::Absent => before.is_none(),
            Condition::Matches(expected) => {
                before.as_ref().is_some_and(|old| etag(old) == *expected)
            }
        };
        if !holds {
            return Err(StoreError::ConditionFailed);
        }
        match (&before, &data) {
            (None, Some(_)) => _ = self.bucket.order.lock().insert(self.bucket.place_of(key)),
            (Some(_), None) => _ = self.bucket.order.lock().remove(&self.bucket.place_of(key)),
            _ => {}
        }
        match data {
            Some(data) => Arc::make_mut(&mut objects).0.insert(key.clone(), data),
            None => Arc::make_mut(&mut objects).0.remove(key),
        };
        let now = objects.clone();
        drop(objects);
        let world = &self.service.world;
        let before = before.as_ref();
        let after = now.0.get(key);
        let change = ObjectChange { world, objects: &now, author: from.name, key, before, after };
        let verdict = self.bucket.observers.lock().iter().try_for_each(|check| check(change));
        verdict.unwrap_or_else(|violation| world.fail(violation));
        Ok(())
    }

    fn page(&self, prefix: &str, after: Option<&str>) -> Page {
        let order = self.bucket.order.lock();
        let size = self.bucket.page_size;
        let start =
            after.and_then(|key| ObjectKey::new(key).ok()).map(|key| self.bucket.place_of(&key));
        let later =
            order.range((start.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let mut listed = later.map(|(_, key)| key).filter(|key| key.as_str().starts_with(prefix));
        let keys = Vec::from_iter(listed.by_ref().take(size).cloned());
        let more = listed.next().is_some();
        Page { next: keys.last().filter(|_| more).map(ObjectKey::to_string), keys }
    }
}

struct Client {
    store: SimStore,
    env: SimEnv,
}

impl ServiceError for StoreError {
    fn unavailable(why: String) -> Self {
        Self::Unavailable(why)
    }
}

type Answer<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

// `async_trait` would lose the caller's line, so these are written as what it expands to.
impl ObjectStore for Client {
    fn put<'s: 'f, 'k: 'f, 'f>(
        &'s self,
        key: &'k ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Answer<'f, ETag> {
        let service = &self.store.service;
        let store = self.store.clone();
        let key = key.clone();
        let tag = etag(&data);
        let request = || Request::Put(key.clone(), data.clone(), condition.clone());
        let call = service.request(Access::Writes(hash_of((&key, &tag.0))), request);
        Box::pin(async move {
            let caller = Some(self.env.process().lane);
            let races =
                |kind, rng: &mut Rng| kind == FaultKind::StoreError && rng.chance(CONFLICTS);
            if condition == Condition::Absent && service.take_fault(caller, races).is_some() {
                // The create met another put, and neither need have taken effect.
                service.reply_to(&self.env).await;
                return Err(StoreError::ConditionFailed);
            }
            let put = move |from: Caller<'_>| store.write(from, &key, Some(data), &condition);
            service.call(&self.env, call, put).await.map(|()| tag)
        })
    }

    fn get<'s: 'f, 'k: 'f, 'f>(&'s self, key: &'k ObjectKey) -> Answer<'f, Object> {
        let service = &self.store.service;
        let store = self.store.clone();
        let key = key.clone();
        let call = service.request(Access::Reads(hash_of(&key)), || Request::Get(key.clone()));
        let get = move |from: Caller<'_>| {
            store
                .check_access(from, key.as_str(), false)
                .and_then(|()| store.objects().object(&key))
        };
        service.call(&self.env, call, get).boxed()
    }

    fn delete<'s: 'f, 'k: 'f, 'f>(&'s self, key: &'k ObjectKey) -> Answer<'f, ()> {
        let service = &self.store.service;
        let store = self.store.clone();
        let key = key.clone();
        let call = service.request(Access::Writes(hash_of(&key)), || Request::Delete(key.clone()));
        let delete = move |from: Caller<'_>| store.write(from, &key, None, &Condition::Always);
        service.call(&self.env, call, delete).boxed()
    }

    fn list<'s: 'f, 'p: 'f, 'q: 'f, 'f>(
        &'s self,
        prefix: &'p str,
        page: Option<&'q str>,
    ) -> Answer<'f, Page> {
        let service = &self.store.service;
        let store = self.store.clone();
        let prefix = prefix.to_owned();
        let page = page.map(str::to_owned);
        let call =
            service.request(Access::Reads(hash_of(&prefix)), || Request::List(prefix.clone()));
        let list = move |from: Caller<'_>| {
            store.check_access(from, &prefix, false).map(|()| store.page(&prefix, page.as_deref()))
        };
        service.call(&self.env, call, list).boxed()
    }
}
