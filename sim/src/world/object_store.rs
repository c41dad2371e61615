//! A simulated object store: its contents, and the unreliable way to them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::{Condition, ETag, Object, ObjectKey, ObjectStore, Page, StoreError};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use xxhash_rust::xxh3::xxh3_64;

use super::events::{EventKind, Lane};
use super::{SimEnv, World};
use crate::dice::derive;
use crate::plan::FaultKind;

/// A store's contents at one moment. As an [`ObjectStore`] it is read-only and answers at once, so
/// a checker can run real reading code over it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Objects(pub BTreeMap<ObjectKey, Bytes>);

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

type Observer = Box<dyn Fn(&Objects, &ObjectKey, Option<&Bytes>) + Send + Sync>;

struct Bucket {
    lane: Lane,
    objects: Mutex<Arc<Objects>>,
    observers: Mutex<Vec<Observer>>,
    page_size: usize,
    /// Listings come in the order of a hash with this seed, or else in that of the keys.
    shuffle: Option<u64>,
}

/// An object store in the simulated world. Faults whose target has its name strike it.
#[derive(Clone)]
pub struct SimStore {
    world: World,
    bucket: Arc<Bucket>,
}

impl fmt::Debug for SimStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.objects().0.keys()).finish()
    }
}

/// What happens to one call.
#[derive(Default)]
struct Course {
    /// From the call to its effect, which it has only if this is `Some`.
    effect_after: Option<Duration>,
    /// The error that the caller gets at once instead of the result.
    error: Option<&'static str>,
    hangs: bool,
}

impl SimStore {
    /// An empty store. Its page size, and whether its listings are in order, vary with the seed.
    pub fn new(world: &World, name: &str) -> Self {
        let word = derive(world.0.setup.world.schedule.into(), name);
        let bucket = Bucket {
            lane: world.lane(name),
            objects: Mutex::default(),
            observers: Mutex::default(),
            page_size: [3, 10, 1000, 1000][word as usize % 4],
            shuffle: (word & 4 == 0).then_some(word),
        };
        Self { world: world.clone(), bucket: Arc::new(bucket) }
    }

    /// The store as the process of `env` reaches it.
    pub fn client(&self, env: &SimEnv) -> Arc<dyn ObjectStore> {
        Arc::new(Client { store: self.clone(), env: env.clone() })
    }

    /// What it holds now.
    pub fn objects(&self) -> Arc<Objects> {
        self.bucket.objects.lock().clone()
    }

    /// Calls `observer` as each put or delete takes effect, with the new contents, the key and the
    /// key's former data. It must not hold a clone of this store, which would never be freed.
    pub fn observe(
        &self,
        observer: impl Fn(&Objects, &ObjectKey, Option<&Bytes>) + Send + Sync + 'static,
    ) {
        self.bucket.observers.lock().push(Box::new(observer));
    }

    /// Decides a call's course from the faults in force.
    fn course(&self, writes: bool) -> Course {
        let (world, lane) = (&self.world, self.bucket.lane);
        world.on_call(lane);
        let now = world.now();
        let state = &mut *world.0.state.lock();
        let node = &mut state.nodes[lane.0];
        let spread = if node.dice.chance(1, 20) { 8_000 } else { 800 };
        let latency = Duration::from_micros(200 + node.dice.below(spread));
        let mut course = Course { effect_after: Some(latency), ..Course::default() };

        let spell = |kind| {
            matches!(kind, FaultKind::StoreOutage | FaultKind::StoreThrottle | FaultKind::StoreSlow)
        };
        node.trouble.retain(|(fault, end)| !spell(fault.kind) || now < *end);
        let strikes = node.trouble.iter().position(|(fault, _)| match fault.kind {
            FaultKind::StoreThrottle => node.dice.chance(1, 2),
            FaultKind::StoreLostReply | FaultKind::StoreLateWrite => writes,
            _ => true,
        });
        let Some(index) = strikes else { return course };
        let (fault, end) = node.trouble[index].clone();
        if !spell(fault.kind) {
            node.trouble.remove(index);
        }
        match fault.kind {
            FaultKind::StoreSlow => course.effect_after = Some(latency + (end - now)),
            FaultKind::StoreHang => {
                course.hangs = true;
                course.effect_after.take_if(|_| fault.seed.is_multiple_of(2));
            }
            FaultKind::StoreLostReply => course.error = Some("the connection was reset"),
            FaultKind::StoreLateWrite => {
                course.error = Some("the request timed out");
                course.effect_after = Some(latency + 4 * Duration::from(fault.lasts));
            }
            FaultKind::StoreThrottle => {
                course = Course { error: Some("503 slow down"), ..Course::default() }
            }
            _ => course = Course { error: Some("500 internal error"), ..Course::default() },
        }
        state.injector.count(fault.kind);
        world.record_text(state, lane, EventKind::Fault, format_args!("{}", fault.kind));
        course
    }

    /// Puts, or with no `data` deletes.
    fn write(
        &self,
        from: &str,
        key: &ObjectKey,
        data: Option<Bytes>,
        condition: &Condition,
    ) -> Result<(), StoreError> {
        let mut objects = self.bucket.objects.lock();
        let before = objects.0.get(key).cloned();
        let holds = match condition {
            Condition::Always => true,
            Condition::Absent => before.is_none(),
            Condition::Matches(expected) => {
                before.as_ref().is_some_and(|old| etag(old) == *expected)
            }
        };
        let refusal = if holds { "" } else { ": the condition does not hold" };
        match &data {
            Some(data) => self.log(format_args!(
                "{from}: put {key}, {} B, hash {:08x}{refusal}",
                data.len(),
                xxh3_64(data) >> 32
            )),
            None => self.log(format_args!("{from}: delete {key}")),
        }
        if !holds {
            return Err(StoreError::ConditionFailed);
        }
        match data {
            Some(data) => Arc::make_mut(&mut objects).0.insert(key.clone(), data),
            None => Arc::make_mut(&mut objects).0.remove(key),
        };
        let now = objects.clone();
        drop(objects);
        self.bucket
            .observers
            .lock()
            .iter()
            .for_each(|observer| observer(&now, key, before.as_ref()));
        Ok(())
    }

    fn page(&self, prefix: &str, after: Option<&str>) -> Page {
        let rank = |key: &str| self.bucket.shuffle.map(|seed| derive(seed, key));
        let (objects, after) = (self.objects(), after.map(|key| (rank(key), key)));
        let keys = objects.under(prefix).map(|(key, _)| (rank(key.as_str()), key));
        let mut keys: Vec<_> =
            keys.filter(|(rank, key)| Some((*rank, key.as_str())) > after).collect();
        keys.sort_unstable();
        let more = keys.len() > self.bucket.page_size;
        let keys: Vec<ObjectKey> =
            keys.into_iter().take(self.bucket.page_size).map(|(_, key)| key.clone()).collect();
        Page { next: keys.last().filter(|_| more).map(ObjectKey::to_string), keys }
    }

    fn log(&self, text: fmt::Arguments<'_>) {
        self.world.event(self.bucket.lane, EventKind::Remote, text);
    }
}

struct Client {
    store: SimStore,
    env: SimEnv,
}

impl Client {
    /// `effect` gets the store and the caller's name.
    async fn call<T: Send + 'static>(
        &self,
        writes: bool,
        effect: impl FnOnce(&SimStore, &str) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (process, world) = (self.env.process(), &self.store.world);
        if !process.is_alive() {
            return std::future::pending().await;
        }
        let Course { effect_after, error, hangs } = self.store.course(writes);
        let (reply, result) = oneshot::channel();
        if let Some(delay) = effect_after {
            // The request is on its way, and the sender's death no longer stops it.
            let (store, from) =
                (self.store.clone(), world.0.state.lock().nodes[process.lane.0].name.clone());
            world.later(delay, move |_| _ = reply.send(effect(&store, &from)));
        }
        if hangs {
            return std::future::pending().await;
        }
        let result = match error {
            Some(error) => {
                world.sleep(Duration::from_micros(1_000)).await;
                Err(StoreError::Unavailable(error.to_owned()))
            }
            None => result.await.unwrap_or(Err(StoreError::TimedOut)),
        };
        world.sleep(Duration::from_micros(200)).await;
        result
    }
}

#[async_trait]
impl ObjectStore for Client {
    async fn put(
        &self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<ETag, StoreError> {
        let (key, tag) = (key.clone(), etag(&data));
        self.call(true, move |store, from| store.write(from, &key, Some(data), &condition))
            .await
            .map(|()| tag)
    }

    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        let key = key.clone();
        self.call(false, move |store, from| {
            store.log(format_args!("{from}: get {key}"));
            store.objects().object(&key)
        })
        .await
    }

    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError> {
        let key = key.clone();
        self.call(true, move |store, from| store.write(from, &key, None, &Condition::Always)).await
    }

    async fn list(&self, prefix: &str, page: Option<&str>) -> Result<Page, StoreError> {
        let (prefix, page) = (prefix.to_owned(), page.map(str::to_owned));
        self.call(false, move |store, from| {
            store.log(format_args!("{from}: list {prefix:?}"));
            Ok(store.page(&prefix, page.as_deref()))
        })
        .await
    }
}
