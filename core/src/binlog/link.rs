//! A client's way to the data nodes: their addresses, and the connections that are idle.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use crashlab_env::{Connection, Env, FRAME_SIZE_MAX, Instant, Net};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::wire::{Call, Reply, Request, reason};
use super::{Catalog, Source, SourceError};
use crate::{NodeId, TableId};

/// A client keeps an idle connection for this many deadlines, and a node for twice as long.
pub(super) const IDLE_DEADLINES: u32 = 5;

/// A connection, and when it was last used.
type Idle<E> = (<<E as Env>::Net as Net>::Connection, Instant);

pub(super) struct Links<E: Env>(Mutex<BTreeMap<NodeId, Vec<Idle<E>>>>);

impl<E: Env> Default for Links<E> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// What a data node publishes.
#[derive(Serialize, Deserialize)]
pub(super) struct Registration {
    pub(super) address: String,
}

pub(super) fn unexpected(node: NodeId) -> SourceError {
    let what = format!("the reply of data node {node}");
    SourceError::Malformed { what, reason: "it answers another request".to_owned() }
}

async fn exchange(connection: &impl Connection, request: Bytes) -> io::Result<Bytes> {
    connection.send(request).await?;
    connection.receive().await?.ok_or_else(|| io::Error::other("it closed the connection"))
}

impl<E: Env> Source<E> {
    /// Every data node that has ever started, in order.
    pub async fn nodes(&self) -> Result<Vec<NodeId>, SourceError> {
        let listed = self.0.keys.list::<Registration>("node/").await?;
        let mut nodes: Vec<_> = listed.iter().filter_map(|(id, ..)| id.parse().ok()).collect();
        nodes.sort_unstable();
        Ok(nodes.into_iter().map(NodeId).collect())
    }

    pub(super) async fn address(&self, node: NodeId) -> Result<String, SourceError> {
        match self.0.keys.get(&format!("node/{node}")).await?.0 {
            Some(Registration { address }) => Ok(address),
            None => Err(SourceError::Refused(format!("there is no data node {node}"))),
        }
    }

    /// Asks a node once. A reply that is an error is returned as one.
    pub(super) async fn call(
        &self,
        (node, table): (NodeId, TableId),
        catalog: &Catalog,
        call: Call,
    ) -> Result<Reply, SourceError> {
        let (env, deadline, idle) = (self.env(), self.0.keys.deadline, &self.0.links.0);
        let after = if let Call::Fetch(fetch) = &call { fetch.after } else { Default::default() };
        let request = Request { node, table, catalog: catalog.last_change(), call }.encode();
        if request.len() > FRAME_SIZE_MAX {
            return Err(SourceError::Refused(format!("a request is above {FRAME_SIZE_MAX} bytes")));
        }
        let unavailable = |reason: String| {
            // What broke one connection has probably broken the others.
            drop(idle.lock().remove(&node));
            SourceError::Unavailable { node, reason }
        };
        let attempt = async {
            let kept = idle.lock().get_mut(&node).and_then(|idle| {
                idle.retain(|(_, since)| {
                    env.now() - *since < deadline.saturating_mul(IDLE_DEADLINES)
                });
                idle.pop()
            });
            let connection = match kept {
                Some((connection, _)) => connection,
                None => {
                    let connected = env.net().connect(&self.address(node).await?).await;
                    connected.map_err(|error| unavailable(error.to_string()))?
                }
            };
            let reply = exchange(&connection, request).await;
            let reply = reply.map_err(|error| unavailable(error.to_string()))?;
            idle.lock().entry(node).or_default().push((connection, env.now()));
            Ok::<_, SourceError>(reply)
        };
        let reply =
            env.timeout(deadline, attempt).await.map_err(|e| unavailable(e.to_string()))??;
        match Reply::decode(reply) {
            Ok(Reply::Refused(why)) => Err(SourceError::Refused(why)),
            Ok(Reply::Moved) => Err(SourceError::Moved(table)),
            Ok(Reply::NotRetained(floor)) => Err(SourceError::NotRetained { after, floor }),
            Ok(Reply::Failed(why)) => Err(unavailable(why)),
            Ok(reply) => Ok(reply),
            Err(malformed) => {
                let what = format!("the reply of data node {node}");
                Err(SourceError::Malformed { what, reason: reason(malformed) })
            }
        }
    }
}
