//! A capture's own port: requests for the owner, and with `local` the way to its meta store.
//! Each request and reply is one frame of JSON.

use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::meta_store::{
    Changes, Compare, LeaseId, MetaError, MetaStore, Revision, Stored, Txn, Watch, Write,
};
use crashlab_env::{DynEnv, DynListener};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::boxed;
use crate::capture::{Capture, FeedName, Request};
use crate::rpc::{self, Peer};
use crate::{CaptureId, TableId};

const DEADLINE: Duration = Duration::from_secs(10);
const CONNECTIONS_MAX: usize = 256;

/// Clients of the meta store neither lease nor watch.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Call {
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

/// Serves a capture's control port for ever. `meta` is given only if it has no server of its own.
#[boxed]
pub async fn serve_control(
    env: &DynEnv,
    mut listener: DynListener,
    capture: &Capture,
    meta: Option<Arc<dyn MetaStore>>,
) -> Infallible {
    let (owner, mut requests) = mpsc::channel(16);
    let answer = move |request| reply(request, owner.clone(), meta.clone());
    let mut serving =
        std::pin::pin!(rpc::serve(env, &mut listener, DEADLINE, CONNECTIONS_MAX, answer));
    loop {
        tokio::select! {
            biased;
            never = &mut serving => return never,
            Some(request) = requests.recv() => {
                if !capture.request(request) {
                    tracing::warn!("too many requests are waiting, so one is dropped");
                }
            }
        }
    }
}

async fn reply(
    request: Bytes,
    owner: mpsc::Sender<Request>,
    meta: Option<Arc<dyn MetaStore>>,
) -> Bytes {
    frame(&match answer(&request, &owner, meta.as_deref()).await {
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
    })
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

/// A client of a capture's control port. With [`Local`](super::Local) it is also a meta store, which
/// can neither lease nor watch.
pub struct Remote {
    peer: Peer,
    address: String,
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.address).finish()
    }
}

impl Remote {
    /// It connects when it first needs to.
    pub fn new(env: DynEnv, address: String) -> Self {
        Self { peer: Peer::new(env, DEADLINE), address }
    }

    /// Hands a request to the capture, which acts on it only if it is the owner.
    #[boxed]
    pub async fn request(&self, request: Request) -> Result<(), MetaError> {
        let call = match request {
            Request::Move(feed, table, to) => Call::Move(feed.to_string(), table, to),
            Request::Rebalance(feed) => Call::Rebalance(feed.to_string()),
        };
        self.call(&call).await.map(drop)
    }

    async fn call(&self, call: &Call) -> Result<Changes, MetaError> {
        let unavailable = |reason| MetaError::Unavailable(format!("{}: {reason}", self.address));
        let address = async { Ok(self.address.clone()) };
        let reply = self.peer.call(address, frame(call), unavailable).await?;
        match serde_json::from_slice(&reply).map_err(|error| unavailable(error.to_string()))? {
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
