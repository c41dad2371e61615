//! A client's way to the data nodes: their addresses, and the calls to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crashlab_env::FRAME_SIZE_MAX;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::wire::{Call, Reply, Request, reason};
use super::{Catalog, Source, SourceError};
use crate::boxed;
use crate::rpc::Peer;
use crate::{NodeId, TableId, Ts};

#[derive(Default)]
pub(super) struct Links(Mutex<BTreeMap<NodeId, Arc<Peer>>>);

/// What a data node publishes.
#[derive(Serialize, Deserialize)]
pub(super) struct Registration {
    pub(super) address: String,
    /// Commits up to here were made by a release that kept no commit marks.
    #[serde(rename = "marked-since")]
    pub(super) marked_since: Option<Ts>,
}

/// A data node's answer to the question of which tables have changed.
pub(crate) struct Changed {
    /// None of a table's commits is above its ts here. A table that is absent has not changed.
    pub(crate) tables: BTreeMap<TableId, Ts>,
    /// The answer says nothing of the time up to here.
    pub(crate) floor: Ts,
}

pub(super) fn unexpected(node: NodeId) -> SourceError {
    let what = format!("the reply of data node {node}");
    SourceError::Malformed { what, reason: "it answers another request".to_owned() }
}

impl Source {
    /// Every data node that has ever started, in order.
    #[boxed]
    pub async fn nodes(&self) -> Result<Vec<NodeId>, SourceError> {
        let listed = self.0.keys.list::<Registration>("node/").await?;
        let mut nodes: Vec<_> = listed.iter().filter_map(|(id, ..)| id.parse().ok()).collect();
        nodes.sort_unstable();
        Ok(nodes.into_iter().map(NodeId).collect())
    }

    pub(super) async fn address(&self, node: NodeId) -> Result<String, SourceError> {
        match self.0.keys.get(&format!("node/{node}")).await?.0 {
            Some(Registration { address, .. }) => Ok(address),
            None => Err(SourceError::Refused(format!("there is no data node {node}"))),
        }
    }

    /// The tables that may have a commit on a node in `(after, catalog.resolved()]`.
    pub(crate) async fn changed_tables(
        &self,
        node: NodeId,
        after: Ts,
        catalog: &Catalog,
    ) -> Result<Changed, SourceError> {
        match self.call((node, TableId(0)), catalog, Call::Changed(after)).await? {
            Reply::Changed(tables, floor) => {
                Ok(Changed { tables: tables.into_iter().collect(), floor })
            }
            _ => Err(unexpected(node)),
        }
    }

    /// Asks a node once. A reply that is an error is returned as one.
    pub(super) async fn call(
        &self,
        (node, table): (NodeId, TableId),
        catalog: &Catalog,
        call: Call,
    ) -> Result<Reply, SourceError> {
        let after = if let Call::Fetch(fetch) = &call { fetch.after } else { Default::default() };
        let request = Request { node, table, catalog: catalog.last_change(), call }.encode();
        if request.len() > FRAME_SIZE_MAX {
            return Err(SourceError::Refused(format!("a request is above {FRAME_SIZE_MAX} bytes")));
        }
        let new = || Arc::new(Peer::new(self.env().clone(), self.0.keys.deadline));
        let peer = self.0.links.0.lock().entry(node).or_insert_with(new).clone();
        let unavailable = |reason| SourceError::Unavailable { node, reason };
        let reply = peer.call(self.address(node), request, unavailable).await?;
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
