//! Real captures on up to five nodes, and what an operator does to them. The `scheduler` and
//! `pipeline` scenarios give them their drivers.

pub(crate) mod meta;
mod rest;
mod watcher;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crashlab_core::capture::{
    Admin, Capture, CaptureError, CaptureOptions, Driver, FeedName, Request,
};
use crashlab_core::{CaptureId, TableId};
use crashlab_env::meta_store::MetaError;
use crashlab_env::{Probe, Task};
use crashlab_sim::{Reply, SimEnv, SimMeta, Violation, World};

pub(crate) use rest::Rest;
pub(crate) use watcher::{Publication, Watcher};

use crate::board::Board;
use crate::invariants::unexplained;

pub(crate) const NODES: u8 = 5;
pub(crate) const LEASE: Duration = Duration::from_secs(2);
pub(crate) const FORMER_WRITER: Probe = Probe::new("former-capture-writes-after-successor");

/// Who should be running, and the requests that wait for each node's capture.
#[derive(Default)]
struct Roster {
    members: BTreeSet<u8>,
    requests: BTreeMap<String, Vec<Request>>,
}

#[derive(Clone)]
pub(crate) struct Cluster {
    world: World,
    meta: SimMeta,
    roster: Board<Roster>,
}

pub(crate) fn node_name(node: u8) -> String {
    format!("node-{node}")
}

pub(crate) fn feed_name(feed: u8) -> Result<FeedName, Violation> {
    FeedName::new(&format!("feed-{feed}")).map_err(unexplained)
}

fn options(address: String) -> CaptureOptions {
    let mut options = CaptureOptions::default();
    (options.lease_ttl, options.rejoin_interval) = (LEASE, Duration::from_secs(1));
    (options.address, options.tick_interval) = (address, Duration::from_millis(200));
    options
}

/// How an operator's call ended.
pub(crate) fn reply(result: Result<(), CaptureError>) -> Result<Reply, Violation> {
    match result {
        Ok(()) => Ok(Reply::Acknowledged(String::new())),
        Err(CaptureError::Refused(why)) => Ok(Reply::Failed(why)),
        Err(error @ (CaptureError::TimedOut | CaptureError::Meta(MetaError::Unavailable(_)))) => {
            Ok(Reply::Unknown(error.to_string()))
        }
        Err(error) => Err(unexplained(error)),
    }
}

impl Cluster {
    /// Runs a capture on each of the first `captures` nodes, for as long as the tasks are kept.
    pub(crate) fn start(
        world: &World,
        meta: &SimMeta,
        captures: u8,
        driver: impl Fn(&SimEnv, u8) -> Arc<dyn Driver> + Clone + Send + Sync + 'static,
    ) -> (Self, Vec<Task<()>>) {
        let roster = Board::new(Roster { members: (1..=captures).collect(), ..Roster::default() });
        let cluster = Self { world: world.clone(), meta: meta.clone(), roster };
        let supervise = |node| {
            let (cluster, driver) = (cluster.clone(), driver.clone());
            world.spawn(async move {
                loop {
                    cluster
                        .roster
                        .until(|roster| roster.members.contains(&node).then_some(()))
                        .await;
                    let live = |env: SimEnv| cluster.clone().live(driver(&env, node), env, node);
                    _ = cluster.world.node(&node_name(node)).run(live).await;
                }
            })
        };
        let tasks = (1..=NODES).map(supervise).collect();
        (cluster, tasks)
    }

    async fn live(self, driver: Arc<dyn Driver>, env: SimEnv, node: u8) {
        let name = node_name(node);
        let capture =
            Capture::start(env.clone(), self.meta.client(&env), driver, options(name.clone()));
        let news = |roster: &Roster| {
            let member = roster.members.contains(&node);
            (!member || roster.requests.contains_key(&name)).then_some(member)
        };
        while self.roster.until(news).await {
            let requests = self.roster.lock().requests.remove(&name);
            requests.into_iter().flatten().for_each(|request| _ = capture.request(request));
        }
        capture.stop().await;
    }

    pub(crate) fn admin(&self) -> Admin<SimEnv> {
        let env = self.world.env();
        Admin::new(env.clone(), self.meta.client(&env), &options(String::new()))
    }

    fn ask_owner(&self, request: Request) -> Reply {
        match self.meta.inspect(meta::captures).into_iter().next() {
            Some((_, node)) => {
                self.roster.update(|roster| {
                    roster.requests.entry(node.clone()).or_default().push(request)
                });
                Reply::Unknown(format!("sent to {node}"))
            }
            None => Reply::Failed("there is no owner".to_owned()),
        }
    }

    /// To a capture that does not exist, if the node has none.
    pub(crate) fn move_table(
        &self,
        feed: u8,
        table: TableId,
        node: u8,
    ) -> Result<Reply, Violation> {
        let mut live = self.meta.inspect(meta::captures).into_iter();
        let target = live.find(|(_, name)| *name == node_name(node)).map_or(0, |(id, _)| id);
        Ok(self.ask_owner(Request::Move(feed_name(feed)?, table, CaptureId(target))))
    }

    pub(crate) fn rebalance(&self, feed: u8) -> Result<Reply, Violation> {
        Ok(self.ask_owner(Request::Rebalance(feed_name(feed)?)))
    }

    pub(crate) fn leave_or_join(&self, node: u8) -> Reply {
        let left = self
            .roster
            .update(|roster| !roster.members.insert(node) && roster.members.remove(&node));
        Reply::Acknowledged(if left { "it leaves" } else { "it joins" }.to_owned())
    }

    /// What keeps the cluster from being at rest, with a capture on each of its nodes.
    pub(crate) fn unsettled(&self, rest: &Rest<'_>) -> Option<String> {
        let nodes = self.roster.lock().members.len();
        self.meta.inspect(|meta| rest.unsettled(meta, nodes))
    }
}
