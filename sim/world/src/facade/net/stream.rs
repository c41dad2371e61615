//! `TcpStream`. Every call needs only a shared reference, which is what lets its halves share it.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};

use bytes::BufMut;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop::poll_proceed;

use super::address::{ToSocketAddrs, first_that_works, resolve};
use super::running;
use crate::tcp::{self, Stream};

/// The most that `try_read_buf` takes at once.
const CHUNK: usize = 16 << 10;

pub struct TcpStream(Kind);

enum Kind {
    Real(Mutex<tokio::net::TcpStream>),
    /// The flag is `TCP_NODELAY`, which changes nothing here.
    Simulated(Arc<Stream>, AtomicBool),
}

/// Spends some of the task's budget on a call that is ready, so that a busy loop still yields.
fn cooperate<T>(cx: &mut Context<'_>, call: impl FnOnce(&Waker) -> Poll<T>) -> Poll<T> {
    let budget = ready!(poll_proceed(cx));
    call(cx.waker()).map(|result| {
        budget.made_progress();
        result
    })
}

fn without_waiting<T>(polled: Poll<io::Result<T>>) -> io::Result<T> {
    if let Poll::Ready(result) = polled { result } else { Err(ErrorKind::WouldBlock.into()) }
}

impl TcpStream {
    pub(super) fn simulated(stream: Arc<Stream>) -> Self {
        Self(Kind::Simulated(stream, false.into()))
    }

    pub async fn connect<A: ToSocketAddrs>(address: A) -> io::Result<Self> {
        let addresses = resolve(address.target()).await?;
        match running() {
            Some(process) => first_that_works(addresses, |to| tcp::connect(&process, to))
                .await
                .map(Self::simulated),
            None => tokio::net::TcpStream::connect(&*addresses).await.map(Self::from),
        }
    }

    pub fn from_std(stream: std::net::TcpStream) -> io::Result<Self> {
        tokio::net::TcpStream::from_std(stream).map(Self::from)
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().local_addr(),
            Kind::Simulated(stream, _) => Ok(stream.local_address),
        }
    }

    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().peer_addr(),
            Kind::Simulated(stream, _) => Ok(stream.peer_address),
        }
    }

    pub fn nodelay(&self) -> io::Result<bool> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().nodelay(),
            Kind::Simulated(_, nodelay) => Ok(nodelay.load(Ordering::Relaxed)),
        }
    }

    pub fn set_nodelay(&self, on: bool) -> io::Result<()> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().set_nodelay(on)?,
            Kind::Simulated(_, nodelay) => nodelay.store(on, Ordering::Relaxed),
        }
        Ok(())
    }

    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().poll_read_ready(cx),
            Kind::Simulated(stream, _) => {
                cooperate(cx, |waker| stream.poll_readable(waker)).map(Ok)
            }
        }
    }

    pub fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().poll_write_ready(cx),
            Kind::Simulated(stream, _) => {
                cooperate(cx, |waker| stream.poll_room(waker)).map(|_| Ok(()))
            }
        }
    }

    pub async fn readable(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_read_ready(cx)).await
    }

    pub async fn writable(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_write_ready(cx)).await
    }

    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().try_read(buffer),
            Kind::Simulated(stream, _) => {
                let mut buffer = ReadBuf::new(buffer);
                without_waiting(stream.poll_read(Waker::noop(), &mut buffer, true))
                    .map(|()| buffer.filled().len())
            }
        }
    }

    pub fn try_read_buf<B: BufMut>(&self, buffer: &mut B) -> io::Result<usize> {
        let mut chunk = vec![0; buffer.chunk_mut().len().min(CHUNK)];
        self.try_read(&mut chunk).inspect(|count| buffer.put_slice(&chunk[..*count]))
    }

    pub fn try_write(&self, data: &[u8]) -> io::Result<usize> {
        match &self.0 {
            Kind::Real(stream) => stream.lock().try_write(data),
            Kind::Simulated(stream, _) => without_waiting(stream.poll_write(Waker::noop(), data)),
        }
    }

    pub fn poll_peek(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        let before = buffer.remaining();
        match &self.0 {
            Kind::Real(stream) => stream.lock().poll_peek(cx, buffer),
            Kind::Simulated(stream, _) => {
                cooperate(cx, |waker| stream.poll_read(waker, buffer, false))
                    .map_ok(|()| before - buffer.remaining())
            }
        }
    }

    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_peek(cx, &mut ReadBuf::new(buffer))).await
    }

    pub(super) fn read_shared(
        &self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &self.0 {
            Kind::Real(stream) => Pin::new(&mut *stream.lock()).poll_read(cx, buffer),
            Kind::Simulated(stream, _) => {
                cooperate(cx, |waker| stream.poll_read(waker, buffer, true))
            }
        }
    }

    pub(super) fn write_shared(
        &self,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        match &self.0 {
            Kind::Real(stream) => Pin::new(&mut *stream.lock()).poll_write(cx, data),
            Kind::Simulated(stream, _) => cooperate(cx, |waker| stream.poll_write(waker, data)),
        }
    }

    /// It never has to wait.
    pub(super) fn shut_down(&self) -> io::Result<()> {
        match &self.0 {
            Kind::Real(stream) => {
                without_waiting(
                    Pin::new(&mut *stream.lock())
                        .poll_shutdown(&mut Context::from_waker(Waker::noop())),
                )?;
            }
            Kind::Simulated(stream, _) => stream.shut_down(),
        }
        Ok(())
    }
}

impl From<tokio::net::TcpStream> for TcpStream {
    fn from(stream: tokio::net::TcpStream) -> Self {
        Self(Kind::Real(stream.into()))
    }
}

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpStream")
            .field("addr", &self.local_addr().ok())
            .field("peer", &self.peer_addr().ok())
            .finish()
    }
}
