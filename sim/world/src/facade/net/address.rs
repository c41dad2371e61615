//! Addresses and names. tokio's own trait for them is sealed.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use crate::World;

pub enum Target {
    Addresses(Vec<SocketAddr>),
    /// A host's name and a port.
    Host(String, u16),
    Invalid,
}

pub trait ToSocketAddrs {
    #[doc(hidden)]
    fn target(&self) -> Target;
}

macro_rules! addresses {
    ($($type:ty),*) => {$(
        impl ToSocketAddrs for $type {
            fn target(&self) -> Target {
                Target::Addresses(vec![(*self).into()])
            }
        }
    )*};
}

addresses!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl ToSocketAddrs for &[SocketAddr] {
    fn target(&self) -> Target {
        Target::Addresses(self.to_vec())
    }
}

impl ToSocketAddrs for (&str, u16) {
    fn target(&self) -> Target {
        let (host, port) = *self;
        host.parse::<IpAddr>()
            .map_or_else(|_| Target::Host(host.to_owned(), port), |ip| (ip, port).target())
    }
}

impl ToSocketAddrs for (String, u16) {
    fn target(&self) -> Target {
        (self.0.as_str(), self.1).target()
    }
}

impl ToSocketAddrs for str {
    fn target(&self) -> Target {
        let named = || {
            self.rsplit_once(':')
                .and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?).target()))
        };
        self.parse::<SocketAddr>()
            .ok()
            .map(|address| address.target())
            .or_else(named)
            .unwrap_or(Target::Invalid)
    }
}

impl ToSocketAddrs for String {
    fn target(&self) -> Target {
        self.as_str().target()
    }
}

impl<T: ToSocketAddrs + ?Sized> ToSocketAddrs for &T {
    fn target(&self) -> Target {
        T::target(self)
    }
}

pub(super) async fn resolve(target: Target) -> io::Result<Vec<SocketAddr>> {
    match (target, World::current()) {
        (Target::Addresses(addresses), _) => Ok(addresses),
        (Target::Host(host, port), Some(world)) => Ok(vec![(world.resolve(&host)?, port).into()]),
        (Target::Host(host, port), None) => {
            tokio::net::lookup_host((host, port)).await.map(Iterator::collect)
        }
        (Target::Invalid, _) => {
            Err(io::Error::new(ErrorKind::InvalidInput, "invalid socket address"))
        }
    }
}

pub async fn lookup_host<T: ToSocketAddrs>(
    host: T,
) -> io::Result<impl Iterator<Item = SocketAddr>> {
    resolve(host.target()).await.map(Vec::into_iter)
}

/// Tries each address in turn, and gives the last error if none works.
pub(super) async fn first_that_works<T, F: Future<Output = io::Result<T>>>(
    addresses: Vec<SocketAddr>,
    attempt: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let mut last = io::Error::new(ErrorKind::InvalidInput, "could not resolve to any address");
    for address in addresses {
        match attempt(address).await {
            Ok(done) => return Ok(done),
            Err(error) => last = error,
        }
    }
    Err(last)
}
