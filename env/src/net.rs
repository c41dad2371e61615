//! Connections that carry whole frames, in order.

use std::io;

use bytes::Bytes;

/// The largest frame. A larger one is refused by its sender, and ends the connection at its
/// receiver.
pub const FRAME_SIZE_MAX: usize = 64 << 20;

/// A machine's network. Any call may wait for ever, so give each a deadline.
pub trait Net: Send + Sync + 'static {
    /// Accepts connections.
    type Listener: Listener<Connection = Self::Connection>;
    /// One end of a connection.
    type Connection: Connection;

    /// Listens on `host:port`. Port 0 picks a free one.
    fn listen(&self, address: &str) -> impl Future<Output = io::Result<Self::Listener>> + Send;

    /// Connects to a listener's [`address`](Listener::address).
    fn connect(&self, address: &str) -> impl Future<Output = io::Result<Self::Connection>> + Send;
}

/// A bound address. Dropping it frees the address.
pub trait Listener: Send + Sync + 'static {
    /// One end of a connection.
    type Connection;

    /// Where it can be reached.
    fn address(&self) -> &str;

    /// The next connection. None is lost if this is cancelled.
    fn accept(&mut self) -> impl Future<Output = io::Result<Self::Connection>> + Send;
}

/// One end of a connection. Dropping it closes both directions. A peer that loses power says
/// nothing, so its connections look open.
pub trait Connection: Send + Sync + 'static {
    /// Sends a frame, waiting while the peer is behind. Success does not mean that it arrived. If
    /// this is cancelled, the frame is sent whole or not at all.
    #[track_caller]
    fn send(&self, frame: Bytes) -> impl Future<Output = io::Result<()>> + Send;

    /// The next frame, or `None` once the peer has closed. None is lost if this is cancelled.
    fn receive(&self) -> impl Future<Output = io::Result<Option<Bytes>>> + Send;
}
