//! One incarnation of a capture, from its lease's grant to its end.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use crashlab_env::meta_store::{Compare, LeaseId, MetaError, MetaStore, Revision, Txn, Write};
use crashlab_env::{Bug, DynEnv, Probe};
use tokio::sync::{mpsc, oneshot, watch};

use super::keys::{Key, encode, prefix};
use super::mirror::{Snapshot, follow};
use super::owner::FeedOwner;
use super::processor::Processor;
use super::{CaptureError, CaptureOptions, Driver, FeedName, Request};
use crate::CaptureId;
use crate::scheduler::{FeedState, Patch, Phase};

const GRANT_RETRY_MIN: Duration = Duration::from_millis(50);

/// Planted where a capture checks that it is still alive, and where it commits.
pub const ZOMBIE_OWNER: Bug = Bug::new(
    "sched-zombie-owner",
    "An owner whose election key is gone keeps committing, without looking for the key or comparing it",
);

pub(super) const ELECTED: Probe = Probe::new("capture-elected");
pub(super) const LEASE_LOST: Probe = Probe::new("capture-lease-lost");
pub(super) const TICKED: Probe = Probe::new("capture-patches-uncommitted");
pub(super) const CONFLICT: Probe = Probe::new("capture-patches-conflicted");
pub(super) const OUTCOME_UNKNOWN: Probe = Probe::new("capture-commit-unknown");

/// A commit that has not settled within this many deadlines ends the incarnation.
const COMMIT_DEADLINES: u32 = 3;

pub(super) struct Context {
    pub(super) env: DynEnv,
    pub(super) store: Arc<dyn MetaStore>,
    pub(super) driver: Arc<dyn Driver>,
    pub(super) options: CaptureOptions,
}

impl Context {
    pub(super) async fn in_time<T>(
        &self,
        call: impl Future<Output = Result<T, MetaError>> + Send,
    ) -> Result<T, CaptureError> {
        Ok(self
            .env
            .timeout(self.options.lease_ttl, call)
            .await
            .map_err(|_| CaptureError::TimedOut)??)
    }

    /// Asks until it has a lease. A try that fails disturbs nobody, so it does not count as joining.
    async fn grant_lease(&self) -> LeaseId {
        let mut wait = GRANT_RETRY_MIN;
        loop {
            match self.in_time(self.store.grant(self.options.lease_ttl)).await {
                Ok(lease) => return lease,
                Err(error) => tracing::warn!(%error, "the capture cannot join"),
            }
            self.env.sleep(wait).await;
            wait = (wait * 2).min(self.options.rejoin_interval / 2).max(GRANT_RETRY_MIN);
        }
    }
}

pub(super) async fn serve(
    context: Context,
    mut inbox: mpsc::Receiver<Request>,
    mut stopping: oneshot::Receiver<()>,
) {
    let Context { env, store, options, .. } = &context;
    let mut earliest = [env.now(); 2];
    loop {
        let mut lease = None;
        let life = async {
            env.sleep_until(earliest[0]).await;
            let granted = context.grant_lease().await;
            earliest = [earliest[1], earliest[1].max(env.now()) + options.rejoin_interval];
            incarnation(&context, *lease.insert(granted), &mut inbox).await
        };
        let ended = tokio::select! {
            biased;
            _ = &mut stopping => None,
            Err(error) = life => Some(error),
        };
        // Its tables have been dropped by now, so nobody is told to take over while they run.
        if let Some(lease) = lease
            && let Err(error) = context.in_time(store.revoke(lease)).await
        {
            tracing::debug!(%error, "the lease is left to expire");
        }
        let Some(error) = ended else { return };
        if error == CaptureError::Meta(MetaError::LeaseEnded) {
            env.probe(LEASE_LOST);
        }
        tracing::warn!(%error, "the capture joins again");
    }
}

async fn incarnation(
    context: &Context,
    lease: LeaseId,
    inbox: &mut mpsc::Receiver<Request>,
) -> Result<Infallible, CaptureError> {
    let (id, prefix) = (CaptureId(lease.0), prefix(&context.options.cluster));
    let info = serde_json::json!({ "address": context.options.address, "version": env!("CARGO_PKG_VERSION") });
    let join = Txn {
        compares: Vec::new(),
        writes: vec![Write::Put(Key::Capture(id).text(&prefix), encode(&info), Some(lease))],
    };
    let (sender, mirror) = watch::channel(Arc::new(Snapshot::default()));
    let work = async {
        let joined = context.in_time(context.store.commit(join)).await?;
        Session { context, id, prefix, mirror, owner: None, processors: BTreeMap::new() }
            .run(joined, inbox)
            .await
    };
    tokio::select! {
        biased;
        error = keep_alive(context, lease) => Err(error),
        error = follow(context, &sender) => Err(error),
        result = work => result,
    }
}

/// Returns once the lease has ended, or has not been renewed for as long as it lasts.
async fn keep_alive(Context { env, store, options, .. }: &Context, lease: LeaseId) -> CaptureError {
    let (period, mut renewed) = (options.lease_ttl / 4, env.now());
    loop {
        env.sleep(period).await;
        match env.timeout(period, store.keep_alive(lease)).await {
            Ok(Ok(())) => renewed = env.now(),
            Ok(Err(MetaError::LeaseEnded)) => return MetaError::LeaseEnded.into(),
            _ if env.now() - renewed >= options.lease_ttl => return CaptureError::TimedOut,
            _ => {}
        }
    }
}

/// A changefeed, and the revision that created it.
type Feed = (FeedName, Revision);

struct Session<'a> {
    context: &'a Context,
    id: CaptureId,
    prefix: String,
    mirror: watch::Receiver<Arc<Snapshot>>,
    /// `Some` once it has been elected.
    owner: Option<BTreeMap<Feed, FeedOwner>>,
    processors: BTreeMap<Feed, Processor>,
}

impl Session<'_> {
    async fn run(
        mut self,
        joined: Revision,
        inbox: &mut mpsc::Receiver<Request>,
    ) -> Result<Infallible, CaptureError> {
        let Context { env, driver, options, .. } = self.context;
        self.reach(joined).await;
        loop {
            let snapshot = self.mirror.borrow_and_update().clone();
            let feeds: Vec<Feed> = snapshot.feeds().collect();
            if self.owner.is_none() && snapshot.owner() == Some(self.id) {
                env.probe(ELECTED);
                self.owner = Some(BTreeMap::new());
            }
            drop(snapshot);
            self.processors.retain(|feed, _| feeds.contains(feed));
            self.owner.iter_mut().for_each(|owners| owners.retain(|feed, _| feeds.contains(feed)));
            self.snapshot()?;
            let requests: Vec<Request> = std::iter::from_fn(|| inbox.try_recv().ok()).collect();

            for feed in feeds {
                let Some(mut state) = self.current(&feed)?.map(|snapshot| snapshot.feed(&feed.0))
                else {
                    continue;
                };
                if let Some(owners) = &mut self.owner {
                    let patches = owners.entry(feed.clone()).or_default().tick(
                        env,
                        &**driver,
                        (self.id, &feed.0),
                        &state,
                        &requests,
                    )?;
                    self.apply(&feed, &patches).await?;
                    let Some(snapshot) = self.current(&feed)? else { continue };
                    state = snapshot.feed(&feed.0);
                }
                let patches = self.processors.entry(feed.clone()).or_default().tick(
                    env,
                    &**driver,
                    (self.id, &feed.0),
                    &state,
                )?;
                self.apply(&feed, &patches).await?;
                self.publish_error(&feed, &state).await?;
            }
            // Either is the cue for the next tick.
            _ = env.timeout(options.tick_interval, self.mirror.changed()).await;
        }
    }

    /// The mirror, unless it shows that this incarnation is over.
    fn snapshot(&self) -> Result<Arc<Snapshot>, CaptureError> {
        let snapshot = self.mirror.borrow().clone();
        if snapshot.is_alive(self.id) || self.is_zombie() {
            Ok(snapshot)
        } else {
            Err(MetaError::LeaseEnded.into())
        }
    }

    /// The mirror, unless `feed` has been removed from it.
    fn current(&self, feed: &Feed) -> Result<Option<Arc<Snapshot>>, CaptureError> {
        Ok(Some(self.snapshot()?).filter(|snapshot| snapshot.feeds().any(|known| known == *feed)))
    }

    fn is_zombie(&self) -> bool {
        self.owner.is_some() && self.context.env.planted(ZOMBIE_OWNER)
    }

    /// Waits for the mirror to reach a revision. The sender outlives the session.
    async fn reach(&mut self, revision: Revision) {
        _ = self.mirror.clone().wait_for(|snapshot| snapshot.revision >= revision).await;
    }

    /// Commits one tick's patches.
    async fn apply(&mut self, feed: &Feed, patches: &[Patch]) -> Result<(), CaptureError> {
        let env = &self.context.env;
        if patches.is_empty() {
            return Ok(());
        }
        env.probe(TICKED);
        let planted = |bug| env.planted(bug);
        self.commit(feed, |next| patches.iter().for_each(|patch| next.apply(*patch, &planted)))
            .await
    }

    fn error(&self, feed: &Feed) -> Option<String> {
        let duties = self.owner.as_ref().and_then(|feeds| feeds.get(feed)?.duties());
        let of_tables = || self.processors.get(feed).and_then(Processor::error);
        let refusal = duties.and_then(|duties| duties.refusal());
        refusal.or_else(of_tables).or_else(|| duties?.error())
    }

    /// Tells operators what keeps this capture from writing for a changefeed, or that nothing does.
    async fn publish_error(&mut self, feed: &Feed, state: &FeedState) -> Result<(), CaptureError> {
        let id = self.id;
        let error = self.error(feed);
        let is_removed = state.info.as_ref().is_none_or(|info| info.phase == Phase::Removed);
        if is_removed || state.errors.get(&id) == error.as_ref() {
            return Ok(());
        }
        let publish = |next: &mut FeedState| match &error {
            Some(error) => _ = next.errors.insert(id, error.clone()),
            None => _ = next.errors.remove(&id),
        };
        self.commit(feed, publish).await
    }

    /// Commits a change, in one transaction if the store takes it, and waits until the mirror shows
    /// it. Making the change twice must be the same as making it once.
    ///
    /// A try of unknown outcome cannot land after this returns: by then one of the keys that it
    /// compares has changed, or else the lease is about to be revoked.
    async fn commit(
        &mut self,
        feed: &Feed,
        change: impl Fn(&mut FeedState) + Send + Sync,
    ) -> Result<(), CaptureError> {
        let Context { env, store, options, .. } = self.context;
        // One compare is kept for this capture's own key.
        let keys_max = store.txn_ops_max().saturating_sub(1);
        let this = &mut *self;
        let tries = async move {
            while let Some(snapshot) = this.current(feed)? {
                let mut next = snapshot.feed(&feed.0);
                change(&mut next);
                let (mut txn, is_all) = snapshot.diff(&this.prefix, (&feed.0, &next), keys_max);
                if txn.writes.is_empty() {
                    break;
                }
                let seen = snapshot.revision;
                drop(snapshot);
                txn.compares.extend(
                    (!this.is_zombie())
                        .then(|| Compare::Exists(Key::Capture(this.id).text(&this.prefix))),
                );
                let (revision, done) = match this.context.in_time(store.commit(txn)).await {
                    Ok(revision) => (revision, is_all),
                    // Either way a key has changed, which the mirror will show.
                    Err(CaptureError::Meta(MetaError::CompareFailed | MetaError::LeaseEnded)) => {
                        env.probe(CONFLICT);
                        (Revision(seen.0 + 1), false)
                    }
                    Err(CaptureError::Meta(MetaError::Unavailable(_)) | CaptureError::TimedOut) => {
                        env.probe(OUTCOME_UNKNOWN);
                        env.sleep(options.tick_interval).await;
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                this.reach(revision).await;
                if done {
                    break;
                }
            }
            Ok(())
        };
        env.timeout(options.lease_ttl.saturating_mul(COMMIT_DEADLINES), tries)
            .await
            .map_err(|_| CaptureError::TimedOut)?
    }
}
