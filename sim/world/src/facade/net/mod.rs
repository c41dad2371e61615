//! `tokio::net`'s TCP on the simulated network. A host's name is that of its node.

mod adapters;
mod address;
mod halves;
mod stream;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::{fmt, io};

use super::running;
use crate::tcp::Listener;
use address::{first_that_works, resolve};

pub use address::{ToSocketAddrs, lookup_host};
pub use stream::TcpStream;

pub mod tcp {
    pub use super::halves::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, ReuniteError, WriteHalf};
}

pub struct TcpListener(Kind);

enum Kind {
    Real(tokio::net::TcpListener),
    Simulated(Listener),
}

impl TcpListener {
    pub async fn bind<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        let addresses = resolve(address.target()).await?;
        Ok(Self(match running() {
            Some(process) => {
                let bind = |address| std::future::ready(Listener::bind(&process, address));
                Kind::Simulated(first_that_works(addresses, bind).await?)
            }
            None => Kind::Real(tokio::net::TcpListener::bind(&*addresses).await?),
        }))
    }

    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        tokio::net::TcpListener::from_std(listener).map(Kind::Real).map(Self)
    }

    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }

    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        match &self.0 {
            Kind::Real(listener) => {
                listener.poll_accept(cx).map_ok(|(stream, from)| (stream.into(), from))
            }
            Kind::Simulated(listener) => listener.poll_accept(cx.waker()).map(|stream| {
                let from = stream.peer_address;
                Ok((TcpStream::simulated(stream), from))
            }),
        }
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Kind::Real(listener) => listener.local_addr(),
            Kind::Simulated(listener) => Ok(listener.address()),
        }
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpListener").field("addr", &self.local_addr().ok()).finish()
    }
}
