//! A node's log and regions on any provider, and the services behind the shared ones.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crashlab_core::region::{Home, RegionError};
use crashlab_core::store::ObjectError;
use crashlab_core::wal::broker::{self, BrokerLog, BrokerOptions};
use crashlab_core::wal::local::{self, Acknowledge, LocalLog, LocalOptions};
use crashlab_core::wal::object::{self, ObjectLog, ObjectOptions};
use crashlab_core::wal::{LogStore, Provider, WalError};
use crashlab_env::shared_log::LogError;
use crashlab_env::{Probe, StoreError};
use crashlab_sim::{FaultKind, SimEnv, SimLog, SimStore, Target, World};
use serde::{Deserialize, Serialize};

use crate::swarm::patience;
use crate::tail_rot::LOG_DIR;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    #[default]
    Local,
    Object,
    Broker,
}

impl Kind {
    pub(crate) fn provider(self) -> Provider {
        match self {
            Self::Local => Provider::Local,
            Self::Object => Provider::Object,
            Self::Broker => Provider::Broker,
        }
    }

    pub(crate) fn probes(self) -> &'static [Probe] {
        match self {
            Self::Local => local::PROBES,
            Self::Object => object::PROBES,
            Self::Broker => broker::PROBES,
        }
    }
}

/// One set of limits, which each provider reads in its own way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub(crate) provider: Kind,
    pub(crate) early_ack: bool,
    /// A twentieth of it for an object's batch, up to 100 ms.
    pub(crate) sync_interval: Duration,
    /// Also the size of an object and of a fetch, and four times that of a part.
    pub(crate) segment_size: u64,
    /// Each 512 bytes stand for one object or record.
    pub(crate) size_limit: u64,
    pub(crate) spare_segments: usize,
    pub(crate) preallocate: u64,
    /// Also the uploads at a time.
    pub(crate) queue_depth: usize,
    pub(crate) retries: u8,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            provider: Kind::Local,
            early_ack: false,
            sync_interval: Duration::from_millis(100),
            segment_size: 1 << 20,
            size_limit: 1 << 20,
            spare_segments: 2,
            preallocate: 0,
            queue_depth: 64,
            retries: 2,
        }
    }
}

fn bucket_name(topic: &str) -> String {
    topic.replace("topic", "bucket")
}

/// The services that a provider uses.
pub(crate) fn targets(provider: Kind, topic: &str) -> Vec<Target> {
    let bucket = Target::new(bucket_name(topic), FaultKind::OBJECT_STORE);
    match provider {
        Kind::Local => vec![],
        Kind::Object => vec![bucket],
        Kind::Broker => vec![bucket, Target::new(topic, FaultKind::SHARED_LOG)],
    }
}

/// Whether a fault of a service explains an error.
pub(crate) fn is_outage(error: &RegionError) -> bool {
    match error {
        RegionError::Object(ObjectError { source, .. })
        | RegionError::Wal(WalError::Object(ObjectError { source, .. })) => {
            matches!(source, StoreError::Unavailable(_) | StoreError::TimedOut)
        }
        other => matches!(
            other,
            RegionError::Wal(WalError::Stalled | WalError::Topic(LogError::Unavailable(_)))
        ),
    }
}

/// Whether another opener explains an error. A dead one's call that lands late counts as one.
pub(crate) fn is_takeover(error: &RegionError) -> bool {
    matches!(
        error,
        RegionError::Replaced(_) | RegionError::Wal(WalError::Replaced | WalError::Fenced(_))
    )
}

/// A topic and a bucket, each of which exists once it has been used.
pub(crate) struct Storage {
    world: World,
    name: String,
    bucket: OnceLock<SimStore>,
    topic: OnceLock<SimLog>,
}

impl Storage {
    pub(crate) fn new(world: &World, topic: &str) -> Self {
        Self {
            world: world.clone(),
            name: topic.to_owned(),
            bucket: OnceLock::new(),
            topic: OnceLock::new(),
        }
    }

    fn bucket(&self) -> &SimStore {
        self.bucket.get_or_init(|| SimStore::new(&self.world, &bucket_name(&self.name)))
    }

    pub(crate) async fn open_log(
        &self,
        env: &SimEnv,
        tuning: &Tuning,
    ) -> Result<Arc<dyn LogStore>, WalError> {
        let Tuning { early_ack, sync_interval, segment_size, size_limit, queue_depth, .. } =
            *tuning;
        Ok(match tuning.provider {
            Kind::Local => {
                let mut options = LocalOptions::default();
                if early_ack {
                    options.acknowledge = Acknowledge::Early { sync_interval };
                }
                (options.segment_size, options.size_limit) = (segment_size, size_limit);
                (options.spare_segments, options.queue_depth) =
                    (tuning.spare_segments, queue_depth);
                options.preallocate = tuning.preallocate;
                Arc::new(LocalLog::open(env.clone(), LOG_DIR, options).await?)
            }
            Kind::Object => {
                let mut options = ObjectOptions::default();
                (options.acknowledge_enqueued, options.batch_size) =
                    (early_ack, segment_size as usize);
                options.batch_interval = options.batch_interval.min(sync_interval / 20);
                (options.uploads, options.objects_limit) =
                    (queue_depth.min(4), (size_limit / 512) as usize);
                (options.stall_limit, options.patience) =
                    (Duration::from_millis(500), patience(tuning.retries));
                Arc::new(
                    ObjectLog::open(env.clone(), self.bucket().client(env), LOG_DIR, options)
                        .await?,
                )
            }
            Kind::Broker => {
                let mut options = BrokerOptions::default();
                options.part_size = (segment_size as usize / 4).clamp(128, options.part_size);
                (options.fetch_size, options.records_limit) =
                    (2_048.max(segment_size as usize), size_limit / 512);
                (options.prune_records, options.patience) = (1, patience(tuning.retries));
                let topic =
                    self.topic.get_or_init(|| SimLog::new(&self.world, &self.name)).client(env);
                Arc::new(
                    BrokerLog::open(
                        env.clone(),
                        topic,
                        self.bucket().client(env),
                        "snapshot",
                        options,
                    )
                    .await?,
                )
            }
        })
    }

    pub(crate) fn home(&self, env: &SimEnv, tuning: &Tuning) -> Home {
        match tuning.provider {
            Kind::Local => "regions".into(),
            _ => Home::Objects(
                self.bucket().client(env),
                "regions".to_owned(),
                patience(tuning.retries),
            ),
        }
    }

    fn keys(&self, ending: &str) -> Vec<String> {
        let objects = self.bucket.get().map(SimStore::objects).unwrap_or_default();
        objects.0.keys().map(ToString::to_string).filter(|key| key.ends_with(ending)).collect()
    }

    pub(crate) fn data_files(&self) -> Vec<String> {
        self.keys(".data")
    }

    /// The objects or records of the log.
    pub(crate) fn log_length(&self) -> u64 {
        let records =
            self.topic.get().map(SimLog::bounds).map(|bounds| bounds.end.0 - bounds.start.0);
        records.unwrap_or(self.keys(".wal").len() as u64)
    }

    /// Deletes the log, and leaves the regions.
    pub(crate) fn wipe_log(&self) {
        self.topic.get().map_or_else(|| self.bucket().wipe(&format!("{LOG_DIR}/")), SimLog::wipe);
    }
}
