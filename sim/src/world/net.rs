//! The simulated network: listeners, and connections that behave as TCP's do.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::{Connection, Env, FRAME_SIZE_MAX, Listener, Net, Probe};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use xxhash_rust::xxh3::xxh3_64;

use super::events::{EventKind, Lane};
use super::{SimEnv, State, World};
use crate::dice::derive;

const HALF_OPEN: Probe = Probe::new("net-half-open");
const BACK_PRESSURE: Probe = Probe::new("net-back-pressure");

/// Hit by every scenario that declares connection resets, and so uses the network.
pub(crate) const NET_PROBES: [Probe; 2] = [HALF_OPEN, BACK_PRESSURE];

/// What a frame takes in a buffer beside its bytes.
const HEAD: usize = 4;

/// A connection that waits to be accepted, and where it comes from.
type Arrival = (Arc<Link>, Lane);

#[derive(Default)]
pub(super) struct Network {
    /// An address stays here after its listener has gone, so that it still leads to its node.
    listeners: BTreeMap<String, (Lane, mpsc::UnboundedSender<Arrival>)>,
    links: Vec<([Lane; 2], Weak<Link>)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Open,
    Closed,
    /// Its machine went down without a word.
    Vanished,
    Reset,
}

#[derive(Default)]
struct End {
    presence: Presence,
    /// What was sent here, with when it arrives. `None` is the peer's close.
    inbox: VecDeque<(Duration, Option<Bytes>)>,
    unread: usize,
}

impl End {
    fn deliver(&mut self, at: Duration, frame: Option<Bytes>) {
        self.unread += frame.as_ref().map_or(0, |frame| HEAD + frame.len());
        let at = self.inbox.back().map_or(at, |(previous, _)| at.max(*previous));
        self.inbox.push_back((at, frame));
    }
}

#[derive(Default)]
struct Link {
    /// The client's, and the server's.
    ends: Mutex<[End; 2]>,
    news: [Notify; 2],
}

impl Link {
    fn reset(&self) {
        self.ends.lock().iter_mut().for_each(|end| end.presence = Presence::Reset);
        self.news.iter().for_each(Notify::notify_waiters);
    }
}

impl World {
    /// Resets a node's connections. False if it has none.
    pub(super) fn reset_connections(&self, state: &mut State, lane: Lane) -> bool {
        let links = state.network.links.extract_if(.., |(lanes, _)| lanes.contains(&lane));
        let reset = links.filter_map(|(_, link)| link.upgrade()).map(|link| link.reset()).count();
        if reset > 0 {
            self.record_text(state, lane, EventKind::Fault, format_args!("connections reset"));
        }
        reset > 0
    }

    fn is_up(&self, lane: Lane) -> bool {
        let state = self.0.state.lock();
        let node = &state.nodes[lane.0];
        node.process.is_some() || node.off_until <= self.now()
    }
}

/// A simulated process's network. Addresses are names in one table for the whole world.
#[derive(Clone, Debug)]
pub struct SimNet(pub(super) super::SimFs);

impl SimNet {
    /// The process, at the start of an I/O call. A dead one gets no further.
    async fn call(&self) -> SimEnv {
        let env = SimEnv::new(self.0.0.clone());
        if env.process().is_alive() {
            env.world().on_call(env.process().lane);
        }
        if !env.process().is_alive() {
            std::future::pending::<()>().await;
        }
        env
    }
}

impl Net for SimNet {
    type Listener = SimListener;
    type Connection = SimConnection;

    async fn listen(&self, address: &str) -> io::Result<SimListener> {
        let env = self.call().await;
        let listeners = &mut env.world().0.state.lock().network.listeners;
        let address = match address.strip_suffix(":0") {
            Some(host) => format!("{host}:{}", 49_152 + listeners.len()),
            None => address.to_owned(),
        };
        if listeners.get(&address).is_some_and(|(_, queue)| !queue.is_closed()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let (queue, arrivals) = mpsc::unbounded_channel();
        listeners.insert(address.clone(), (env.process().lane, queue));
        Ok(SimListener { env: env.clone(), address, arrivals })
    }

    async fn connect(&self, address: &str) -> io::Result<SimConnection> {
        let env = self.call().await;
        let (world, lane) = (env.world(), env.process().lane);
        let listener = || world.0.state.lock().network.listeners.get(address).cloned();
        let Some((peer, _)) = listener() else {
            world.sleep(world.transit(lane, lane)).await;
            return Err(ErrorKind::ConnectionRefused.into());
        };
        world.sleep(world.transit(lane, peer)).await;
        // A machine without power refuses nothing. The request is repeated until it is back.
        let off_until = world.0.state.lock().nodes[peer.0].off_until;
        world.sleep(off_until.saturating_sub(world.now())).await;
        let link = Arc::<Link>::default();
        let taken = listener().filter(|(_, queue)| queue.send((link.clone(), lane)).is_ok());
        let connection = taken.map(|(peer, _)| {
            let links = &mut world.0.state.lock().network.links;
            links.retain(|(_, link)| link.strong_count() > 0);
            links.push(([lane, peer], Arc::downgrade(&link)));
            SimConnection { env: env.clone(), peer, link, side: 0 }
        });
        world.sleep(world.transit(peer, lane)).await;
        connection.ok_or(ErrorKind::ConnectionRefused.into())
    }
}

/// A bound address in the simulated world.
pub struct SimListener {
    env: SimEnv,
    address: String,
    arrivals: mpsc::UnboundedReceiver<Arrival>,
}

impl fmt::Debug for SimListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimListener").field(&self.address).finish()
    }
}

impl Listener for SimListener {
    type Connection = SimConnection;

    fn address(&self) -> &str {
        &self.address
    }

    async fn accept(&mut self) -> io::Result<SimConnection> {
        let (link, peer) = self.arrivals.recv().await.ok_or(ErrorKind::NotConnected)?;
        Ok(SimConnection { env: self.env.clone(), peer, link, side: 1 })
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        while let Ok((link, peer)) = self.arrivals.try_recv() {
            drop(SimConnection { env: self.env.clone(), peer, link, side: 1 });
        }
    }
}

/// One end of a simulated connection.
pub struct SimConnection {
    env: SimEnv,
    peer: Lane,
    link: Arc<Link>,
    side: usize,
}

impl fmt::Debug for SimConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimConnection").field("accepted", &(self.side == 1)).finish()
    }
}

impl SimConnection {
    /// How many bytes the peer has yet to read, unless it never will.
    fn backlog(&self) -> io::Result<usize> {
        let peer = &self.link.ends.lock()[1 - self.side];
        match peer.presence {
            Presence::Open | Presence::Vanished => Ok(peer.unread),
            Presence::Closed => Err(ErrorKind::BrokenPipe.into()),
            Presence::Reset => Err(ErrorKind::ConnectionReset.into()),
        }
    }

    fn deliver(&self, frame: Option<Bytes>) {
        let (world, other) = (self.env.world(), 1 - self.side);
        let at = world.now() + world.transit(self.env.process().lane, self.peer);
        self.link.ends.lock()[other].deliver(at, frame);
        self.link.news[other].notify_waiters();
    }
}

impl Connection for SimConnection {
    async fn send(&self, frame: Bytes) -> io::Result<()> {
        if frame.len() > FRAME_SIZE_MAX {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the frame is too large"));
        }
        let env = self.env.net().call().await;
        let (world, lane) = (env.world(), env.process().lane);
        if self.link.ends.lock()[1 - self.side].presence == Presence::Vanished {
            env.probe(HALF_OPEN);
            if world.is_up(self.peer) {
                self.link.reset();
            }
        }
        self.backlog()?;
        {
            let state = &mut *world.0.state.lock();
            let peer = state.recorder.recording.then(|| state.nodes[self.peer.0].name.clone());
            world.record(state, lane, EventKind::Remote, xxh3_64(&frame), None, || {
                format!("send {} B to {}", frame.len(), peer.unwrap_or_default())
            });
        }
        self.deliver(Some(frame));

        let roomy = derive(world.0.setup.world.schedule.into(), "window").is_multiple_of(2);
        loop {
            let news = self.link.news[self.side].notified();
            match self.backlog() {
                Ok(unread) if unread > if roomy { 64 << 10 } else { 256 } => {}
                Ok(_) => return Ok(()),
                // The peer may have read this frame before it went.
                Err(_) if self.link.ends.lock()[1 - self.side].unread == 0 => return Ok(()),
                Err(error) => return Err(error),
            }
            env.probe(BACK_PRESSURE);
            news.await;
        }
    }

    async fn receive(&self) -> io::Result<Option<Bytes>> {
        let world = self.env.world();
        loop {
            let news = self.link.news[self.side].notified();
            let due = {
                let end = &mut self.link.ends.lock()[self.side];
                match end.inbox.front().cloned() {
                    _ if end.presence == Presence::Reset => {
                        return Err(ErrorKind::ConnectionReset.into());
                    }
                    Some((at, frame)) if at <= world.now() => {
                        if let Some(frame) = &frame {
                            end.inbox.pop_front();
                            end.unread -= HEAD + frame.len();
                            self.link.news[1 - self.side].notify_waiters();
                        }
                        return Ok(frame);
                    }
                    next => next.map(|(at, _)| at),
                }
            };
            match due {
                Some(at) => world.0.engine.sleep_until(at).await,
                None => news.await,
            }
        }
    }
}

impl Drop for SimConnection {
    fn drop(&mut self) {
        let vanished = self.env.process().has_vanished();
        {
            let presence = &mut self.link.ends.lock()[self.side].presence;
            if *presence == Presence::Open {
                *presence = if vanished { Presence::Vanished } else { Presence::Closed };
            }
        }
        if !vanished && !self.env.world().is_over() {
            self.deliver(None);
        }
    }
}
