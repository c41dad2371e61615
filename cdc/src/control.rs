//! A capture's own port: requests for the owner, and with `local` the way to its meta store.
//! Each request and reply is one frame of JSON.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_core::capture::{Capture, FeedName, Request};
use crashlab_core::{CaptureId, TableId};
use crashlab_env::meta_store::{
    Changes, Compare, LeaseId, MetaError, MetaStore, Revision, Stored, Txn, Watch, Write,
};
use crashlab_env::{Connection, Env, Listener, Net};
use crashlab_real::{RealConnection, RealEnv, RealListener};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;

const DEADLINE: Duration = Duration::from_secs(10);
/// A server drops a connection that has been silent for this long, and a client after half of it.
const IDLE: Duration = Duration::from_secs(60);
const CONNECTIONS_MAX: usize = 256;

/// Clients of the meta store neither lease nor watch.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Call {
    Move(String, TableId, CaptureId),
    Rebalance(String),
    List(String),
    /// A compare with no revision asks whether the key exists, and a write with no value deletes.
    Commit(Vec<(String, Option<u64>)>, Vec<(String, Option<Bytes>)>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Reply {
    /// A revision, and keys with their value, creation, last change and lease.
    Done(u64, Vec<(String, Bytes, u64, u64, Option<u64>)>),
    CompareFailed,
    Refused(String),
    Unavailable(String),
}

fn frame(message: &impl Serialize) -> Bytes {
    // These are plain enums, which always serialise.
    serde_json::to_vec(message).unwrap_or_default().into()
}

/// Serves for ever. `meta` is given only if it has no server of its own.
pub(crate) async fn serve(
    env: &RealEnv,
    mut listener: RealListener,
    capture: &Capture,
    meta: Option<Arc<dyn MetaStore>>,
) -> std::convert::Infallible {
    let (mut connections, (sender, mut requests)) = (JoinSet::new(), mpsc::channel(16));
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            Some(request) = requests.recv() => {
                if !capture.request(request) {
                    tracing::warn!("too many requests are waiting, so one is dropped");
                }
            }
            accepted = listener.accept(), if connections.len() < CONNECTIONS_MAX => match accepted {
                Ok(connection) => _ = connections.spawn(converse(env.clone(), connection, sender.clone(), meta.clone())),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    env.sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

async fn converse(
    env: RealEnv,
    connection: RealConnection,
    owner: mpsc::Sender<Request>,
    meta: Option<Arc<dyn MetaStore>>,
) {
    while let Ok(Ok(Some(request))) = env.timeout(IDLE, connection.receive()).await {
        let reply = match answer(&request, &owner, meta.as_deref()).await {
            Ok(Changes { revision, keys }) => {
                let row = |(key, stored): (String, Option<Stored>)| {
                    stored.map(|s| {
                        (key, s.value, s.created.0, s.modified.0, s.lease.map(|lease| lease.0))
                    })
                };
                Reply::Done(revision.0, keys.into_iter().filter_map(row).collect())
            }
            Err(MetaError::CompareFailed) => Reply::CompareFailed,
            Err(MetaError::Refused(why)) => Reply::Refused(why),
            Err(error) => Reply::Unavailable(error.to_string()),
        };
        if !matches!(env.timeout(DEADLINE, connection.send(frame(&reply))).await, Ok(Ok(()))) {
            break;
        }
    }
}

async fn answer(
    request: &[u8],
    owner: &mpsc::Sender<Request>,
    meta: Option<&dyn MetaStore>,
) -> Result<Changes, MetaError> {
    let call = serde_json::from_slice(request)
        .map_err(|error| MetaError::Refused(format!("the request cannot be read: {error}")))?;
    let feed =
        |name: String| FeedName::new(&name).map_err(|error| MetaError::Refused(error.to_string()));
    let meta = meta.ok_or_else(|| MetaError::Refused("this capture has no meta store".to_owned()));
    let request = match call {
        Call::List(prefix) => return meta?.list(&prefix).await,
        Call::Commit(compares, writes) => {
            let compare = |(key, at): (String, Option<u64>)| match at {
                Some(at) => Compare::Modified(key, Revision(at)),
                None => Compare::Exists(key),
            };
            let write = |(key, value)| match value {
                Some(value) => Write::Put(key, value, None),
                None => Write::Delete(key),
            };
            let (compares, writes) =
                (compares.into_iter().map(compare), writes.into_iter().map(write));
            let revision = meta?
                .commit(Txn { compares: compares.collect(), writes: writes.collect() })
                .await?;
            return Ok(Changes { revision, keys: Vec::new() });
        }
        Call::Move(name, table, to) => Request::Move(feed(name)?, table, to),
        Call::Rebalance(name) => Request::Rebalance(feed(name)?),
    };
    owner.send(request).await.map_err(|_| MetaError::Unavailable("it is stopping".to_owned()))?;
    Ok(Changes::default())
}

/// A client of one such port.
pub(crate) struct Remote {
    env: RealEnv,
    address: String,
    idle: Mutex<Option<(RealConnection, crashlab_env::Instant)>>,
}

impl Remote {
    pub(crate) fn new(env: RealEnv, address: String) -> Self {
        Self { env, address, idle: Mutex::default() }
    }

    pub(crate) async fn call(&self, call: &Call) -> Result<Changes, MetaError> {
        let exchange = async {
            let kept = self
                .idle
                .lock()
                .await
                .take()
                .filter(|(_, since)| self.env.now() - *since < IDLE / 2);
            let connection = match kept {
                Some((connection, _)) => connection,
                None => self.env.net().connect(&self.address).await?,
            };
            connection.send(frame(call)).await?;
            let reply = connection.receive().await?.ok_or(std::io::ErrorKind::ConnectionReset)?;
            *self.idle.lock().await = Some((connection, self.env.now()));
            Ok::<Reply, std::io::Error>(serde_json::from_slice(&reply)?)
        };
        let reply =
            self.env.timeout(DEADLINE, exchange).await.map_err(std::io::Error::other).flatten();
        match reply.map_err(|error| MetaError::Unavailable(format!("{}: {error}", self.address)))? {
            Reply::Done(revision, keys) => {
                let entry = |(key, value, created, modified, lease): (_, _, _, _, Option<u64>)| {
                    let (created, modified) = (Revision(created), Revision(modified));
                    (key, Some(Stored { value, created, modified, lease: lease.map(LeaseId) }))
                };
                Ok(Changes {
                    revision: Revision(revision),
                    keys: keys.into_iter().map(entry).collect(),
                })
            }
            Reply::CompareFailed => Err(MetaError::CompareFailed),
            Reply::Refused(why) => Err(MetaError::Refused(why)),
            Reply::Unavailable(why) => Err(MetaError::Unavailable(why)),
        }
    }
}

fn unsupported() -> MetaError {
    MetaError::Refused("only `local` itself leases and watches its keys".to_owned())
}

#[async_trait]
impl MetaStore for Remote {
    async fn list(&self, prefix: &str) -> Result<Changes, MetaError> {
        self.call(&Call::List(prefix.to_owned())).await
    }

    async fn commit(&self, Txn { compares, writes }: Txn) -> Result<Revision, MetaError> {
        let compares = compares.into_iter().map(|compare| match compare {
            Compare::Modified(key, at) => Some((key, Some(at.0))),
            Compare::Exists(key) => Some((key, None)),
            _ => None,
        });
        let writes = writes.into_iter().map(|write| match write {
            Write::Put(key, value, None) => Some((key, Some(value))),
            Write::Delete(key) => Some((key, None)),
            _ => None,
        });
        let both = compares.collect::<Option<_>>().zip(writes.collect::<Option<_>>());
        let (compares, writes) = both.ok_or_else(unsupported)?;
        Ok(self.call(&Call::Commit(compares, writes)).await?.revision)
    }

    async fn watch(&self, _: &str, _: Revision) -> Result<Box<dyn Watch>, MetaError> {
        Err(unsupported())
    }

    async fn grant(&self, _: Duration) -> Result<LeaseId, MetaError> {
        Err(unsupported())
    }

    async fn keep_alive(&self, _: LeaseId) -> Result<(), MetaError> {
        Err(unsupported())
    }

    async fn revoke(&self, _: LeaseId) -> Result<(), MetaError> {
        Err(unsupported())
    }
}
