//! A simulated meta store: [`MetaState`] behind a [`Service`], with leases that expire.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use crashlab_disk::random::{Ratio, hash_of, mix};
use crashlab_env::Instant;
use crashlab_env::meta_store::{
    Changes, LeaseId, MetaError, MetaState, MetaStore, Revision, TXN_OPS_MAX, Txn, Watch,
};
use crashlab_harness::Violation;
use crashlab_harness::plan::FaultKind;
use crashlab_harness::record::{Payload, Request, written};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Access, ON_ONE_MEMBER, Outgoing, Service, ServiceError};
use crate::{SimEnv, World};

/// The revisions kept for watches when no fault compacts them.
const HISTORY: usize = 1_000;

/// One revision of a [`SimMeta`], as it takes effect.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MetaChange<'a> {
    /// The world that the store is in.
    pub world: &'a World,
    /// What the store holds now.
    pub state: &'a MetaState,
    /// The node that made the change, or `None` if a lease expired.
    pub author: Option<&'a str>,
    /// The keys that changed.
    pub changes: &'a Changes,
}

type Observer = Box<dyn Fn(MetaChange<'_>) -> Result<(), Violation> + Send + Sync>;

#[derive(Default)]
struct Inner {
    state: Mutex<MetaState>,
    observers: Mutex<Vec<Observer>>,
    changed: Notify,
}

/// A meta store in the simulated world. Faults whose target has its name strike it.
#[derive(Clone)]
pub struct SimMeta {
    service: Service,
    inner: Arc<Inner>,
    txn_ops_max: usize,
}

impl<'a> MetaChange<'a> {
    /// A revision of some other meta store, for checks that are written for this one.
    pub fn new(
        world: &'a World,
        state: &'a MetaState,
        author: Option<&'a str>,
        changes: &'a Changes,
    ) -> Self {
        Self { world, state, author, changes }
    }
}

impl fmt::Debug for SimMeta {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimMeta").field(&self.inspect(MetaState::revision)).finish()
    }
}

impl SimMeta {
    /// An empty store.
    pub fn new(world: &World, name: &str) -> Self {
        let inner = Arc::<Inner>::default();
        let shared = inner.clone();
        let contents = move || {
            let keys = shared.state.lock().list("").keys.into_iter();
            keys.filter_map(|(key, stored)| Some((Some(key), stored?.value))).collect()
        };
        Self {
            service: Service::new(world, name, Box::new(contents)),
            inner,
            txn_ops_max: TXN_OPS_MAX,
        }
    }

    /// Lowers the most compares, and the most writes, in one transaction.
    #[must_use]
    pub fn with_txn_ops_max(self, most: usize) -> Self {
        Self { txn_ops_max: most.min(TXN_OPS_MAX), ..self }
    }

    /// The store as the process of `env` reaches it.
    pub fn client(&self, env: &SimEnv) -> Arc<dyn MetaStore> {
        Arc::new(Client { meta: self.clone(), env: env.clone() })
    }

    /// Looks at what it holds now.
    pub fn inspect<T>(&self, look: impl FnOnce(&MetaState) -> T) -> T {
        look(&self.inner.state.lock())
    }

    /// Calls `check` after each revision. A violation ends the run. It must not use or hold this
    /// store.
    pub fn check(
        &self,
        check: impl Fn(MetaChange<'_>) -> Result<(), Violation> + Send + Sync + 'static,
    ) {
        self.inner.observers.lock().push(Box::new(check));
    }

    fn now(&self) -> Instant {
        Instant::from_origin(self.service.world.now())
    }

    fn change<T>(&self, author: Option<&str>, change: impl FnOnce(&mut MetaState) -> T) -> T {
        let mut state = self.inner.state.lock();
        let before = state.revision();
        let result = change(&mut state);
        for changes in state.changes_after("", before).unwrap_or_default() {
            let world = &self.service.world;
            let change = MetaChange { world, state: &state, author, changes: &changes };
            let verdict = self.inner.observers.lock().iter().try_for_each(|check| check(change));
            verdict.unwrap_or_else(|violation| world.fail(violation));
            let compacts = self
                .service
                .take_fault(None, |kind, _| kind == FaultKind::MetaCompaction)
                .is_some();
            state.compact(if compacts { 0 } else { HISTORY });
            self.inner.changed.notify_waiters();
        }
        result
    }

    async fn expire(self, lease: LeaseId) {
        while let Some(due) = self.inspect(|state| state.due(lease)) {
            match due - self.now() {
                Duration::ZERO => {
                    let Service { world, lane, .. } = &self.service;
                    world.event(*lane, lease.0, || Payload::LeaseExpired(lease));
                    _ = self.change(None, |state| state.revoke(lease));
                }
                left => self.service.world.sleep(left).await,
            }
        }
    }
}

#[derive(Clone)]
struct Client {
    meta: SimMeta,
    env: SimEnv,
}

impl ServiceError for MetaError {
    fn unavailable(why: String) -> Self {
        Self::Unavailable(why)
    }
}

type Answer<'a, T> = BoxFuture<'a, Result<T, MetaError>>;

impl Client {
    fn call<T: Send + 'static>(
        &self,
        call: Outgoing,
        effect: impl FnOnce(&SimMeta, &str) -> Result<T, MetaError> + Send + 'static,
    ) -> Answer<'_, T> {
        let meta = self.meta.clone();
        self.meta.service.call(&self.env, call, move |from| effect(&meta, from.name)).boxed()
    }
}

// `async_trait` would lose the caller's line, so these are written as what it expands to.
impl MetaStore for Client {
    fn list<'s: 'f, 'p: 'f, 'f>(&'s self, prefix: &'p str) -> Answer<'f, Changes> {
        let prefix = prefix.to_owned();
        let call = self
            .meta
            .service
            .request(Access::Reads(hash_of(&prefix)), || Request::List(prefix.clone()));
        self.call(call, move |meta, _| Ok(meta.inspect(|state| state.list(&prefix))))
    }

    fn commit<'s: 'f, 'f>(&'s self, txn: Txn) -> Answer<'f, Revision> {
        let hash = txn.writes.iter().fold(0, |hash, write| mix(hash, hash_of(written(write))));
        let call = self.meta.service.request(Access::Writes(hash), || Request::Commit(txn.clone()));
        self.call(call, |meta, from| {
            match (txn.compares.len().max(txn.writes.len()), meta.txn_ops_max) {
                (found, most) if found > most => Err(MetaError::Refused(format!(
                    "a transaction may have {most} operations, and this one has {found}"
                ))),
                _ => meta.change(Some(from), |state| state.commit(txn)),
            }
        })
    }

    fn txn_ops_max(&self) -> usize {
        self.meta.txn_ops_max
    }

    fn watch<'s: 'f, 'p: 'f, 'f>(
        &'s self,
        prefix: &'p str,
        seen: Revision,
    ) -> Answer<'f, Box<dyn Watch>> {
        let call = self
            .meta
            .service
            .request(Access::Reads(hash_of(prefix)), || Request::Watch(prefix.to_owned()));
        let watcher = Watcher { client: self.clone(), prefix: prefix.to_owned(), seen };
        self.call(call, |_, _| Ok(Box::new(watcher) as _))
    }

    fn grant<'s: 'f, 'f>(&'s self, ttl: Duration) -> Answer<'f, LeaseId> {
        self.call(
            self.meta.service.request(Access::Writes(0), || Request::Grant(ttl)),
            move |meta, _| {
                let lease = meta.inner.state.lock().grant(ttl, meta.now());
                meta.service.world.spawn(meta.clone().expire(lease)).detach();
                Ok(lease)
            },
        )
    }

    fn keep_alive<'s: 'f, 'f>(&'s self, lease: LeaseId) -> Answer<'f, ()> {
        let call = self.meta.service.request(Access::Reads(lease.0), || Request::KeepAlive(lease));
        self.call(call, move |meta, _| meta.inner.state.lock().keep_alive(lease, meta.now()))
    }

    fn revoke<'s: 'f, 'f>(&'s self, lease: LeaseId) -> Answer<'f, ()> {
        let call = self.meta.service.request(Access::Writes(lease.0), || Request::Revoke(lease));
        self.call(call, move |meta, from| meta.change(Some(from), |state| state.revoke(lease)))
    }
}

struct Watcher {
    client: Client,
    prefix: String,
    seen: Revision,
}

#[async_trait]
impl Watch for Watcher {
    async fn next(&mut self) -> Result<Vec<Changes>, MetaError> {
        let Client { meta, env } = &self.client;
        loop {
            let changed = meta.inner.changed.notified();
            let (changes, now) = meta
                .inspect(|state| (state.changes_after(&self.prefix, self.seen), state.revision()));
            self.seen = self.seen.max(now);
            if changes.as_ref().is_ok_and(Vec::is_empty) {
                changed.await;
                continue;
            }
            // A fault strikes some watchers and not others, so that their views differ.
            let fault = meta.service.take_fault(Some(env.process().lane), |kind, rng| match kind {
                FaultKind::WatchLag => rng.chance(Ratio::HALF),
                FaultKind::MetaMemberDown => rng.chance(ON_ONE_MEMBER),
                _ => false,
            });
            let changes = match fault {
                Some((fault, end)) if fault.kind == FaultKind::WatchLag => {
                    meta.service.world.sleep(end - meta.service.world.now()).await;
                    changes
                }
                Some(_) => Err(MetaError::Unavailable("the connection was reset".to_owned())),
                None => changes,
            };
            meta.service.reply_to(env).await;
            return changes;
        }
    }
}
