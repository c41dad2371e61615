//! The network, on TCP. A frame is its length as a big-endian `u32`, and then its bytes. A client's
//! first frame is a greeting with the shared token.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use crashlab_env::{Connection, FRAME_SIZE_MAX, Listener, Net};
use futures_util::{SinkExt, StreamExt};
use subtle::ConstantTimeEq;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

const GREETING: &str = "crashlab 1 ";
const REFUSAL: &str = "crashlab refuses the connection: ";
const FOREIGN: &str = "it does not speak version 1 of crashlab's protocol";
/// The most bytes in a token.
pub const TOKEN_SIZE_MAX: usize = 1024;

/// The kernel's TCP. Its futures must run on a tokio runtime with I/O enabled.
#[derive(Clone, Default)]
pub struct RealNet {
    pub(crate) token: Arc<str>,
}

impl fmt::Debug for RealNet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RealNet").finish_non_exhaustive()
    }
}

/// A bound TCP socket.
#[derive(Debug)]
pub struct RealListener {
    net: RealNet,
    socket: TcpListener,
    address: String,
}

/// A TCP connection.
#[derive(Debug)]
pub struct RealConnection {
    input: Mutex<(FramedRead<OwnedReadHalf, LengthDelimitedCodec>, Awaiting)>,
    output: Mutex<FramedWrite<OwnedWriteHalf, LengthDelimitedCodec>>,
}

/// What the next frame that is received may be.
#[derive(Debug)]
enum Awaiting {
    Greeting(RealNet, SocketAddr),
    /// Or a refusal.
    FirstReply,
    Data,
    Nothing,
}

fn framed(stream: TcpStream, awaiting: Awaiting) -> io::Result<RealConnection> {
    stream.set_nodelay(true)?;
    let codec = |limit| LengthDelimitedCodec::builder().max_frame_length(limit).new_codec();
    let limit = match awaiting {
        Awaiting::Greeting(..) => GREETING.len() + TOKEN_SIZE_MAX,
        _ => FRAME_SIZE_MAX,
    };
    let (input, output) = stream.into_split();
    Ok(RealConnection {
        input: Mutex::new((FramedRead::new(input, codec(limit)), awaiting)),
        output: Mutex::new(FramedWrite::new(output, codec(FRAME_SIZE_MAX))),
    })
}

impl RealNet {
    /// Binds a socket for another protocol, by the same rule as [`Net::listen`]: any address but a
    /// loopback one needs a token.
    pub async fn bind(&self, address: &str) -> io::Result<TcpListener> {
        let addresses: Vec<SocketAddr> = tokio::net::lookup_host(address).await?.collect();
        if self.token.is_empty() && addresses.iter().any(|address| !address.ip().is_loopback()) {
            let reason = "an address other than loopback needs a shared token";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, reason));
        }
        TcpListener::bind(&*addresses).await
    }

    /// Whether this is the shared token, or empty if there is none.
    pub fn admits(&self, token: &[u8]) -> bool {
        self.token.as_bytes().ct_eq(token).into()
    }
}

impl Net for RealNet {
    type Listener = RealListener;
    type Connection = RealConnection;

    async fn listen(&self, address: &str) -> io::Result<RealListener> {
        let socket = self.bind(address).await?;
        Ok(RealListener { net: self.clone(), address: socket.local_addr()?.to_string(), socket })
    }

    async fn connect(&self, address: &str) -> io::Result<RealConnection> {
        let connection = framed(TcpStream::connect(address).await?, Awaiting::FirstReply)?;
        connection.send([GREETING, &self.token].concat().into()).await?;
        Ok(connection)
    }
}

impl Listener for RealListener {
    type Connection = RealConnection;

    fn address(&self) -> &str {
        &self.address
    }

    async fn accept(&mut self) -> io::Result<RealConnection> {
        let (stream, peer) = self.socket.accept().await?;
        framed(stream, Awaiting::Greeting(self.net.clone(), peer))
    }
}

impl RealConnection {
    async fn refuse(&self, peer: SocketAddr, reason: &str) -> io::Error {
        tracing::warn!("refusing the connection from {peer}: {reason}");
        // The peer may be gone, or may not understand.
        _ = self.send([REFUSAL, reason].concat().into()).await;
        io::Error::new(io::ErrorKind::InvalidData, reason)
    }
}

impl Connection for RealConnection {
    async fn send(&self, frame: Bytes) -> io::Result<()> {
        self.output.lock().await.send(frame).await
    }

    async fn receive(&self) -> io::Result<Option<Bytes>> {
        let (input, awaiting) = &mut *self.input.lock().await;
        loop {
            if let Awaiting::Nothing = awaiting {
                return Ok(None);
            }
            let frame = input.next().await.transpose();
            let is_garbled = frame.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::InvalidData);
            let (peer, reason) = match (std::mem::replace(awaiting, Awaiting::Data), frame) {
                (Awaiting::Greeting(net, peer), Ok(Some(frame))) => {
                    match frame.strip_prefix(GREETING.as_bytes()) {
                        Some(token) if net.admits(token) => {
                            input.decoder_mut().set_max_frame_length(FRAME_SIZE_MAX);
                            continue;
                        }
                        Some(_) => (Ok(peer), "its token is not this server's".to_owned()),
                        None => (Ok(peer), FOREIGN.to_owned()),
                    }
                }
                (Awaiting::Greeting(_, peer), _) if is_garbled => (Ok(peer), FOREIGN.to_owned()),
                (Awaiting::Greeting(..), ended) => {
                    *awaiting = Awaiting::Nothing;
                    return ended.map(|_| None);
                }
                (Awaiting::FirstReply, Ok(Some(frame)))
                    if frame.starts_with(REFUSAL.as_bytes()) =>
                {
                    let text = String::from_utf8_lossy(&frame).into_owned();
                    return Err(io::Error::new(io::ErrorKind::PermissionDenied, text));
                }
                _ if is_garbled => (
                    input.get_ref().peer_addr(),
                    format!("a frame is above {FRAME_SIZE_MAX} bytes"),
                ),
                (_, frame) => return Ok(frame?.map(Into::into)),
            };
            *awaiting = Awaiting::Nothing;
            return Err(self.refuse(peer?, &reason).await);
        }
    }
}
