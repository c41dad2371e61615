//! The halves of a `TcpStream`, and the reading and writing that they have in common with it.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::TcpStream;

#[derive(Debug)]
pub struct ReadHalf<'a>(&'a TcpStream);

#[derive(Debug)]
pub struct WriteHalf<'a>(&'a TcpStream);

#[derive(Debug)]
pub struct OwnedReadHalf(Arc<TcpStream>);

/// Dropping it shuts the stream down for writing.
#[derive(Debug)]
pub struct OwnedWriteHalf(Arc<TcpStream>, Shuts);

/// Whether dropping the half shuts the stream down.
#[derive(Debug, PartialEq)]
enum Shuts {
    OnDrop,
    Never,
}

#[derive(Debug, thiserror::Error)]
#[error("tried to reunite halves that are not from the same socket")]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

impl TcpStream {
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        (ReadHalf(self), WriteHalf(self))
    }

    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        let stream = Arc::new(self);
        (OwnedReadHalf(stream.clone()), OwnedWriteHalf(stream, Shuts::OnDrop))
    }

    fn stream(&self) -> &Self {
        self
    }
}

impl OwnedReadHalf {
    pub fn reunite(self, other: OwnedWriteHalf) -> Result<TcpStream, ReuniteError> {
        if !Arc::ptr_eq(&self.0, &other.0) {
            return Err(ReuniteError(self, other));
        }
        other.forget();
        Arc::try_unwrap(self.0).map_err(|stream| {
            ReuniteError(Self(stream.clone()), OwnedWriteHalf(stream, Shuts::OnDrop))
        })
    }
}

impl OwnedWriteHalf {
    pub fn reunite(self, other: OwnedReadHalf) -> Result<TcpStream, ReuniteError> {
        other.reunite(self)
    }

    pub fn forget(mut self) {
        self.1 = Shuts::Never;
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if self.1 == Shuts::OnDrop {
            // tokio ignores this error too.
            _ = self.0.shut_down();
        }
    }
}

macro_rules! halves {
    ($($type:ty: $ready:ident, $try:ident($buffer:ty);)*) => {$(
        impl $type {
            fn stream(&self) -> &TcpStream {
                &self.0
            }

            pub fn local_addr(&self) -> io::Result<SocketAddr> {
                self.0.local_addr()
            }

            pub fn peer_addr(&self) -> io::Result<SocketAddr> {
                self.0.peer_addr()
            }

            pub async fn $ready(&self) -> io::Result<()> {
                self.0.$ready().await
            }

            pub fn $try(&self, buffer: $buffer) -> io::Result<usize> {
                self.0.$try(buffer)
            }
        }

        impl AsRef<TcpStream> for $type {
            fn as_ref(&self) -> &TcpStream {
                &self.0
            }
        }
    )*};
}

halves! {
    ReadHalf<'_>: readable, try_read(&mut [u8]);
    OwnedReadHalf: readable, try_read(&mut [u8]);
    WriteHalf<'_>: writable, try_write(&[u8]);
    OwnedWriteHalf: writable, try_write(&[u8]);
}

macro_rules! readers_and_writers {
    ($($reader:ty, $writer:ty;)*) => {$(
        impl AsyncRead for $reader {
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                self.stream().read_shared(cx, buffer)
            }
        }

        impl AsyncWrite for $writer {
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
                self.stream().write_shared(cx, data)
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(self.stream().shut_down())
            }
        }
    )*};
}

readers_and_writers! {
    TcpStream, TcpStream;
    ReadHalf<'_>, WriteHalf<'_>;
    OwnedReadHalf, OwnedWriteHalf;
}
