//! TCP as byte streams, between nodes that have names and IP addresses. It shares its links, and so its
//! latencies and faults, with the network of `Env`.

mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use crashlab_harness::record::Lane;
use parking_lot::Mutex;

use super::World;
use super::env::Process;
use stream::{Link, Side};

pub(super) use stream::Stream;

/// A node's address is this one, plus the number of its lane.
const SUBNET: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
const EPHEMERAL_PORTS: std::ops::Range<u16> = 32_768..61_000;

#[derive(Default)]
pub(super) struct Network {
    listeners: BTreeMap<(Lane, u16), Weak<Backlog>>,
    /// The ends of connections, with the oldest first.
    streams: Vec<Weak<Stream>>,
    ports_taken: u64,
}

impl Network {
    /// Resets a node's connections, and says whether it had any.
    pub(super) fn reset(&self, lane: Lane, now: Duration) -> bool {
        self.streams
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|stream| stream.reset_if_on(lane, now))
            .count()
            > 0
    }

    fn listener(&self, lane: Lane, port: u16) -> Option<Arc<Backlog>> {
        self.listeners.get(&(lane, port))?.upgrade()
    }

    fn free_port(&mut self, lane: Lane) -> io::Result<u16> {
        for _ in EPHEMERAL_PORTS {
            let port =
                EPHEMERAL_PORTS.start + (self.ports_taken % EPHEMERAL_PORTS.len() as u64) as u16;
            self.ports_taken += 1;
            if self.listener(lane, port).is_none() {
                return Ok(port);
            }
        }
        Err(os_error(libc::EADDRINUSE))
    }
}

/// Closes the streams of a process that has ended, in the order in which they were opened. tokio would drop
/// their tasks in an order that depends on how many tasks the whole program has spawned.
pub(super) fn close_streams(process: &Process) {
    let streams =
        Vec::from_iter(process.world.0.tcp.lock().streams.iter().filter_map(Weak::upgrade));
    streams.iter().filter(|stream| stream.belongs_to(process)).for_each(|stream| stream.close());
}

fn os_error(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

fn address_of(lane: Lane) -> IpAddr {
    Ipv4Addr::from_bits(SUBNET.to_bits() + lane.0 as u32).into()
}

impl World {
    /// The address of the node of this name.
    pub(super) fn resolve(&self, host: &str) -> io::Result<IpAddr> {
        if host.eq_ignore_ascii_case("localhost") {
            return Ok(Ipv4Addr::LOCALHOST.into());
        }
        let names = &self.0.state.lock().record.lanes;
        let lane = names.iter().position(|name| name.eq_ignore_ascii_case(host));
        lane.map(|lane| address_of(Lane(lane))).ok_or_else(|| {
            let known = names[1..].join(", ");
            io::Error::other(format!(
                "failed to lookup address information: no host is named {host:?}, only {known}"
            ))
        })
    }

    /// The node that `from` reaches at this address.
    fn lane_at(&self, from: Lane, ip: IpAddr) -> Option<Lane> {
        if ip.is_loopback() || ip.is_unspecified() {
            return Some(from);
        }
        (0..self.0.state.lock().nodes.len()).map(Lane).find(|lane| address_of(*lane) == ip)
    }
}

/// What a listener shares with those who connect to it.
struct Backlog {
    process: Arc<Process>,
    address: SocketAddr,
    waiting: Mutex<(VecDeque<Arc<Stream>>, Vec<Waker>)>,
}

impl Backlog {
    /// A listener on the loopback address cannot be reached from another node.
    fn answers(&self, ip: IpAddr) -> bool {
        let bound = self.address.ip();
        let family_fits = bound.is_ipv6() || ip.is_ipv4();
        self.process.is_alive() && (bound == ip || bound.is_unspecified() && family_fits)
    }
}

pub(super) struct Listener(Arc<Backlog>);

impl Listener {
    pub(super) fn bind(process: &Arc<Process>, mut address: SocketAddr) -> io::Result<Self> {
        let Process { world, lane, .. } = &**process;
        if world.lane_at(*lane, address.ip()) != Some(*lane) {
            return Err(os_error(libc::EADDRNOTAVAIL));
        }
        // The old listener's process must not be dropped while the world is locked.
        let taken = world.0.tcp.lock().listener(*lane, address.port());
        if taken.is_some_and(|other| other.process.is_alive()) {
            return Err(os_error(libc::EADDRINUSE));
        }
        let network = &mut *world.0.tcp.lock();
        if address.port() == 0 {
            address.set_port(network.free_port(*lane)?);
        }
        let backlog =
            Arc::new(Backlog { process: process.clone(), address, waiting: Mutex::default() });
        if process.is_alive() {
            network.listeners.insert((*lane, address.port()), Arc::downgrade(&backlog));
        }
        Ok(Self(backlog))
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.0.address
    }

    pub(super) fn poll_accept(&self, waker: &Waker) -> Poll<Arc<Stream>> {
        let (streams, acceptors) = &mut *self.0.waiting.lock();
        streams.pop_front().map(Poll::Ready).unwrap_or_else(|| wait_in(acceptors, waker))
    }
}

fn wait_in<T>(waiting: &mut Vec<Waker>, waker: &Waker) -> Poll<T> {
    if !waiting.iter().any(|other| other.will_wake(waker)) {
        waiting.push(waker.clone());
    }
    Poll::Pending
}

pub(super) async fn connect(process: &Arc<Process>, mut to: SocketAddr) -> io::Result<Arc<Stream>> {
    let world = &process.world;
    let lane = process.lane;
    if !process.begin_call() {
        return std::future::pending().await;
    }
    let peer = world.lane_at(lane, to.ip()).ok_or(ErrorKind::HostUnreachable)?;
    if to.ip().is_unspecified() {
        to.set_ip(if to.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    world.travel(lane, peer, world.transit(lane, peer)).await;
    // A machine without power refuses nothing. The request is repeated until it is back.
    let off_until = world.0.state.lock().nodes[peer.0].off_until;
    world.sleep(off_until.saturating_sub(world.now())).await;

    let backlog = world.0.tcp.lock().listener(peer, to.port());
    let stream = backlog.filter(|backlog| backlog.answers(to.ip())).map(|backlog| {
        let link = Arc::<Link>::default();
        let port = world.0.tcp.lock().free_port(lane)?;
        let from =
            SocketAddr::new(if to.ip().is_loopback() { to.ip() } else { address_of(lane) }, port);
        let (streams, acceptors) = &mut *backlog.waiting.lock();
        streams.push_back(Stream::new(&backlog.process, lane, &link, Side::Server, [to, from]));
        acceptors.drain(..).for_each(Waker::wake);
        Ok(Stream::new(process, peer, &link, Side::Client, [from, to]))
    });
    world.travel(peer, lane, world.transit(peer, lane)).await;
    stream.unwrap_or_else(|| {
        world.count_failed_call(lane);
        let name = world.0.state.lock().record.name(peer).to_owned();
        world.note(format_args!("{name} refuses a connection to port {}", to.port()));
        Err(os_error(libc::ECONNREFUSED))
    })
}
