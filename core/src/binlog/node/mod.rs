//! A data node: one region for each of its tables, served over the network.

mod journal;
mod marks;
mod scan;
mod shard;
mod upkeep;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::meta_store::Txn;
use crashlab_env::{DynListener, FRAME_SIZE_MAX, Probe};
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tokio::sync::{Mutex as Turn, watch};

use super::membership::{Fence, Registration, key_of};
use super::oracle::Stamp;
use super::wire::{Call, Fetch, Reply, Request, reason};
use super::{Source, SourceError};
use crate::boxed;
use crate::region::{Home, RegionOptions, Regions};
use crate::wal::{Holds, LogStore, Wal};
use crate::{NodeId, RegionId, TableId, Ts, rpc};
use shard::Shard;

pub(super) const COMMIT_UNLOGGED: Probe = Probe::new("node-commit-stamped-unlogged");
pub(super) const COMMIT_UNANSWERED: Probe = Probe::new("node-commit-durable-unanswered");
pub(super) const MOVED: Probe = Probe::new("node-key-moved");
pub(super) const FETCH_CUT: Probe = Probe::new("node-fetch-cut-short");
pub(super) const FLOOR_RAISED: Probe = Probe::new("node-floor-raised");
pub(super) const LOG_SHRINKING: Probe = Probe::new("node-log-shrinking");
pub(super) const SLOT_EXPIRED: Probe = Probe::new("node-slot-expired");
pub(super) const REGION_DROPPED: Probe = Probe::new("node-region-dropped");

/// Each node has one empty region, whose id is its own with this bit set.
pub(crate) const IDENTITY: u64 = 1 << 63;
pub(super) const REGIONS_MISSING: &str = "has run before, and its regions are not here";
/// At this many, the connection that has been idle the longest is closed.
const CONNECTIONS_MAX: usize = 4096;

/// The settings of a [`DataNode`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeOptions {
    /// Where it listens. `127.0.0.1:0` by default.
    pub address: String,
    /// Where clients reach it. By default the address that it gets by listening.
    pub advertised: Option<String>,
    /// A region is flushed once it has taken this many bytes. 64 MiB by default.
    pub memtable_size: usize,
    /// How often it flushes, compacts, trims its log and expires slots. 1 s by default.
    pub upkeep_interval: Duration,
    /// Its upkeep advances the oracle once that has stood still for this long, by default every time.
    /// Each advance makes every changefeed store its watermarks.
    pub heartbeat_interval: Duration,
    /// It removes a slot that it has watched stand still for this long. A day by default.
    pub slot_ttl: Duration,
    /// Start from what is left, with a warning, if its files and its meta store
    /// [do not belong together](SourceError::is_mismatch). It deletes the tables that the catalog does
    /// not know, and those that its log can no longer bring up to date. Off by default.
    pub accept_loss: bool,
}

impl Default for NodeOptions {
    fn default() -> Self {
        Self {
            address: "127.0.0.1:0".to_owned(),
            advertised: None,
            memtable_size: RegionOptions::default().memtable_size,
            upkeep_interval: Duration::from_secs(1),
            heartbeat_interval: Duration::ZERO,
            slot_ttl: Duration::from_secs(86_400),
            accept_loss: false,
        }
    }
}

/// Hears of each error that a data node gets over.
pub type ErrorReport = Box<dyn Fn(&SourceError) + Send + Sync>;

struct Node {
    id: NodeId,
    source: Source,
    options: NodeOptions,
    wal: Wal,
    regions: Regions,
    holds: Arc<Holds>,
    /// Holding one is the turn of its region's writer.
    shards: Mutex<BTreeMap<TableId, Arc<Turn<Shard>>>>,
    /// For each table, a ts that none of its commits is above, whether settled or not.
    commit_bounds: Mutex<BTreeMap<TableId, Ts>>,
    /// Commits up to here need no commit mark.
    marked_since: Ts,
    /// Records up to here may be gone. It has been read from the meta store, where it never falls.
    floor: Mutex<Ts>,
    /// It is set once the node has registered.
    fence: OnceLock<Fence>,
    /// No other process of this node has a commit up to here that this one lacks.
    vouched: Mutex<Ts>,
    report: ErrorReport,
    /// Why it can serve no longer.
    down: watch::Sender<Option<SourceError>>,
}

/// A data node that is ready to [`serve`](Self::serve).
pub struct DataNode {
    node: Arc<Node>,
    listener: DynListener,
}

impl fmt::Debug for DataNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DataNode").field(&self.node.id).field(&self.listener.address()).finish()
    }
}

impl DataNode {
    /// Takes over the regions in `home`, compares them with what the meta store records, listens, and
    /// publishes its address. `report` hears of each error that the node gets over.
    #[boxed]
    pub async fn open(
        source: Source,
        id: NodeId,
        log: Arc<dyn LogStore>,
        home: Home,
        options: NodeOptions,
        report: ErrorReport,
    ) -> Result<Self, SourceError> {
        let (env, keys, holds) = (source.env(), &source.0.keys, Arc::<Holds>::default());
        if options.upkeep_interval.is_zero() {
            return Err(SourceError::Refused("upkeep_interval must be above 0".to_owned()));
        }
        let wal = Wal::held(log, holds.clone());
        let (memtable_size, accept_missing_history) = (options.memtable_size, options.accept_loss);
        let region_options = RegionOptions { memtable_size, accept_missing_history };
        let regions = Regions::open(env.clone(), home, wal.clone(), region_options).await?;
        let (key, mut txn) = (key_of(id), Txn::default());
        let (registered, seen) = keys.get::<Registration>(&key).await?;
        if registered.as_ref().is_some_and(|node| node.retired) {
            return Err(SourceError::Refused(format!("data node {id} is retired")));
        }
        // Without this, a node on the wrong disk would tell its readers that nothing had been written.
        let identity = RegionId(IDENTITY | id.0);
        if registered.is_none() || options.accept_loss {
            regions.open_or_create(identity, wal.provider()).await?;
        } else if regions.open_region(identity, wal.provider()).await?.is_none() {
            return Err(SourceError::Refused(format!("data node {id} {REGIONS_MISSING}")));
        }
        let marked_since = match registered.map(|node| node.marked_since) {
            None => Ts(0),
            Some(Some(since)) => since,
            Some(None) => source.read_oracle().await?.0.ts,
        };
        let tables = regions.list().await?.into_iter().filter(|region| region.0 < IDENTITY);
        let shards = Mutex::new(tables.map(|region| (TableId(region.0), Arc::default())).collect());
        let node = Node {
            id,
            source: source.clone(),
            options: options.clone(),
            wal,
            regions,
            holds,
            shards,
            commit_bounds: Mutex::default(),
            marked_since,
            floor: Mutex::new(source.floor().await?.0),
            fence: OnceLock::new(),
            vouched: Mutex::default(),
            report,
            down: watch::Sender::new(None),
        };
        node.check_tables().await?;

        let unusable =
            |reason: String| SourceError::Listen { address: options.address.clone(), reason };
        let listener = env
            .net()
            .listen(&options.address)
            .await
            .map_err(|error| unusable(error.to_string()))?;
        let address = options.advertised.clone().unwrap_or_else(|| listener.address().to_owned());
        if address
            .parse::<std::net::SocketAddr>()
            .is_ok_and(|address| address.ip().is_unspecified())
        {
            return Err(unusable(
                "it needs an advertised address that clients can reach".to_owned(),
            ));
        }
        let retention_s = Some(options.slot_ttl.as_secs());
        let marked_since = Some(marked_since);
        let registration = Registration { address, marked_since, retention_s, retired: false };
        // Conditional, or a former process's put could land late and hide this address.
        keys.swap(&mut txn, &key, seen, &registration);
        let Some(revision) = keys.commit(txn).await? else {
            let reason = "another process has just registered it".to_owned();
            return Err(SourceError::Unavailable { node: id, reason });
        };
        node.fence.get_or_init(|| Fence { node: id, revision });
        node.check_marks_again().await?;
        Ok(Self { node: Arc::new(node), listener })
    }

    /// Serves until its log has stopped or it is [fenced](SourceError::Fenced), and gives the reason. Reopen both then.
    #[boxed]
    pub async fn serve(mut self) -> SourceError {
        let (node, source) = (self.node.clone(), &self.node.source);
        let _upkeep = source.env().spawn(node.clone().keep_up());
        let (mut down, deadline) = (node.down.subscribe(), source.0.keys.deadline);
        let reply = move |request| node.clone().reply(request);
        tokio::select! {
            biased;
            Ok(Some(error)) = down.wait_for(Option::is_some).map_ok(|down| down.clone()) => error,
            never = rpc::serve(source.env(), &mut self.listener, deadline, CONNECTIONS_MAX, reply) => match never {},
        }
    }
}

impl Node {
    async fn reply(self: Arc<Self>, request: Bytes) -> Bytes {
        match self.answer(request).await.unwrap_or_else(|error| self.failure(error)).encode() {
            reply if reply.len() <= FRAME_SIZE_MAX => reply,
            _ => Reply::Refused(format!("the reply is above {FRAME_SIZE_MAX} bytes")).encode(),
        }
    }

    async fn answer(&self, frame: Bytes) -> Result<Reply, SourceError> {
        let Request { node, table, catalog, call } = Request::decode(frame).map_err(|bad| {
            SourceError::Refused(format!("the request cannot be read: {}", reason(bad)))
        })?;
        if node != self.id {
            return Ok(Reply::Failed(format!("its address now belongs to data node {}", self.id)));
        }
        let known = catalog;
        let stamp = Stamp { ts: known, catalog: known, ..Stamp::default() };
        let catalog = self.source.catalog_at(stamp).await?;
        if let Some(after) = call.needs_after().filter(|_| catalog.has_forgotten(table)) {
            catalog.check_retained(after)?;
            // The reader has passed the table's drop, so it has missed nothing.
            if let Call::Fetch(Fetch { through, .. }) = call {
                return Ok(Reply::Records(Vec::new(), through));
            }
        }
        match &call {
            // A commit is fenced by its own writes to the meta store.
            Call::Commit(_) => {}
            Call::Fetch(Fetch { through: ts, .. }) | Call::Scan(ts, _) => {
                self.vouch_for(*ts).await?
            }
            Call::Get(_) | Call::Changed(_) => self.check_fence().await?,
        }
        let unknown = || SourceError::Refused(format!("there is no table {table}"));
        let state = || catalog.table(table, Ts::MAX).ok_or_else(unknown);
        match call {
            Call::Get(keys) => self.get(state()?, &keys).await,
            Call::Commit(edits) => self.commit(state()?.id, edits, known).await,
            Call::Fetch(fetch) => self.fetch(state()?, fetch).await,
            Call::Changed(after) => Ok(self.changed(after)),
            Call::Scan(ts, from) => self.scan(state()?.id, ts, from).await,
        }
    }

    async fn check_fence(&self) -> Result<(), SourceError> {
        let Some(fence) = self.fence.get() else { return Ok(()) };
        self.source.check_fence(*fence).await
    }

    /// Makes sure that no successor has committed anything up to `ts`, which the oracle has reached.
    async fn vouch_for(&self, ts: Ts) -> Result<(), SourceError> {
        if ts > *self.vouched.lock() {
            self.check_fence().await?;
            self.raise_vouched(ts);
        }
        Ok(())
    }

    fn raise_vouched(&self, ts: Ts) {
        let mut vouched = self.vouched.lock();
        *vouched = ts.max(*vouched);
    }

    fn changed(&self, after: Ts) -> Reply {
        let bounds = self.commit_bounds.lock();
        let tables = bounds.iter().filter(|(_, ts)| **ts > after).map(|(table, ts)| (*table, *ts));
        // The floor is read last, since a dropped table is forgotten once the floor has passed it.
        Reply::Changed(tables.collect(), *self.floor.lock())
    }

    fn failure(&self, error: SourceError) -> Reply {
        match error {
            SourceError::Refused(why) => Reply::Refused(why),
            SourceError::Moved(_) => Reply::Moved,
            SourceError::NotRetained { floor, .. } => Reply::NotRetained(floor),
            error => {
                self.note(&error);
                Reply::Failed(error.to_string())
            }
        }
    }

    fn note(&self, error: &SourceError) {
        (self.report)(error);
        if matches!(error, SourceError::Fenced(_)) {
            self.down.send_replace(Some(error.clone()));
        } else if let Some(stopped) = self.wal.store(self.wal.provider()).stopped() {
            self.down.send_replace(Some(SourceError::Region(stopped.into())));
        }
    }
}
