//! A capture: one server of a cluster that replicates changefeeds. Captures talk only through the
//! meta store. One is elected as the owner and schedules tables; each runs the tables given to it.
//!
//! Safety rests on no clock. Every change to the schedule is conditional on the writer's lease, so
//! a capture that wakes after its lease has gone changes nothing.

mod admin;
mod driver;
mod keys;
mod mirror;
mod owner;
mod processor;
mod session;

use std::sync::Arc;
use std::time::Duration;

use crashlab_env::meta_store::{LEASE_TTL_MIN, MetaError, MetaStore};
use crashlab_env::{DynEnv, Limit, Probe, Task};
use tokio::sync::{mpsc, oneshot};

pub use admin::{Admin, Status};
pub use driver::{Catalog, Driver, DriverError, OwnerTasks, Persisted, TablePipeline, Tables};
pub use keys::FeedName;
pub use owner::SINK_AHEAD_OF_META;
pub use processor::REMOVAL_CONFIRMED_BEFORE_DRAIN;
pub use session::ZOMBIE_OWNER;

use crate::boxed;
use crate::scheduler::TwoHolders;
use crate::{CaptureId, TableId};

/// The probes of a capture.
pub const PROBES: &[Probe] = &[
    mirror::RELOADED,
    owner::DDL_DURING_MOVE,
    owner::DDL_EXECUTED,
    owner::ERASED,
    owner::FAILOVER_DURING_MOVE,
    owner::FINISHED,
    owner::TABLE_DISPATCHED,
    processor::TABLE_STARTED,
    processor::TABLE_STOPPED,
    processor::TABLE_STOPPING,
    session::CONFLICT,
    session::ELECTED,
    session::LEASE_LOST,
    session::OUTCOME_UNKNOWN,
    session::TICKED,
];

const REQUESTS_MAX: Limit = Limit::new("capture-requests", 1024, 2);

/// The settings of a [`Capture`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CaptureOptions {
    /// Names the cluster, whose keys all start with `{cluster}/v1/`. `crashlab` by default.
    pub cluster: String,
    /// Where this capture can be reached. It is only published.
    pub address: String,
    /// How long a silent capture keeps its tables. It is also the deadline of a meta store call.
    /// At least 2 s, and 10 s by default.
    pub lease_ttl: Duration,
    /// The longest time between two ticks. 100 ms by default.
    pub tick_interval: Duration,
    /// After a burst of two, it joins at most once in this time. 20 s by default.
    pub rejoin_interval: Duration,
}

impl Default for CaptureOptions {
    fn default() -> Self {
        Self {
            cluster: "crashlab".to_owned(),
            address: String::new(),
            lease_ttl: Duration::from_secs(10),
            tick_interval: Duration::from_millis(100),
            rejoin_interval: Duration::from_secs(20),
        }
    }
}

/// Why a capture starts again, or an operator's call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message names its fields")]
pub enum CaptureError {
    #[error(transparent)]
    Meta(#[from] MetaError),
    #[error("the meta store did not answer in time")]
    TimedOut,
    #[error("the value of {key} cannot be read: {reason}")]
    Malformed { key: String, reason: String },
    #[error(transparent)]
    Schedule(#[from] TwoHolders),
    #[error("replication failed: {0}")]
    Driver(String),
    #[error("{0}")]
    Refused(String),
}

impl From<DriverError> for CaptureError {
    fn from(error: DriverError) -> Self {
        Self::Driver(error.to_string())
    }
}

/// What only the owner acts on. It lives in the owner's memory, so a failover loses it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Request {
    /// Move a changefeed's table to a capture.
    Move(FeedName, TableId, CaptureId),
    /// Even out a changefeed's tables.
    Rebalance(FeedName),
}

/// A running capture. Dropping it abandons its lease, which then has to expire.
#[derive(Debug)]
pub struct Capture {
    requests: mpsc::Sender<Request>,
    stop: oneshot::Sender<()>,
    task: Task<()>,
}

impl Capture {
    /// Joins the cluster, and joins again whenever it loses its lease or meets an error.
    pub fn start(
        env: DynEnv,
        store: Arc<dyn MetaStore>,
        driver: Arc<dyn Driver>,
        mut options: CaptureOptions,
    ) -> Self {
        options.tick_interval = options.tick_interval.max(Duration::from_millis(1));
        options.lease_ttl = options.lease_ttl.max(LEASE_TTL_MIN);
        let ((requests, inbox), (stop, stopping)) =
            (mpsc::channel(env.limit(REQUESTS_MAX)), oneshot::channel());
        let task = env.clone().spawn(session::serve(
            session::Context { env, store, driver, options },
            inbox,
            stopping,
        ));
        Self { requests, stop, task }
    }

    /// Queues a request, which is dropped unless this capture is the owner. False if 1,024 are
    /// waiting already.
    pub fn request(&self, request: Request) -> bool {
        self.requests.try_send(request).is_ok()
    }

    /// Drops its tables and revokes its lease, so that the others take over at once.
    #[boxed]
    pub async fn stop(self) {
        drop(self.stop);
        // It fails only if the task panicked.
        _ = self.task.await;
    }
}
