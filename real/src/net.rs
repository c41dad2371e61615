//! The network, on TCP. A frame is its length as a big-endian `u32`, and then its bytes.

use std::io;

use bytes::Bytes;
use crashlab_env::{Connection, FRAME_SIZE_MAX, Listener, Net};
use futures_util::{SinkExt, StreamExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

/// The kernel's TCP. Its futures must run on a tokio runtime with I/O enabled.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RealNet;

/// A bound TCP socket.
#[derive(Debug)]
pub struct RealListener {
    socket: TcpListener,
    address: String,
}

/// A TCP connection.
#[derive(Debug)]
pub struct RealConnection {
    input: Mutex<FramedRead<OwnedReadHalf, LengthDelimitedCodec>>,
    output: Mutex<FramedWrite<OwnedWriteHalf, LengthDelimitedCodec>>,
}

fn framed(stream: TcpStream) -> io::Result<RealConnection> {
    stream.set_nodelay(true)?;
    let codec = || LengthDelimitedCodec::builder().max_frame_length(FRAME_SIZE_MAX).new_codec();
    let (input, output) = stream.into_split();
    Ok(RealConnection {
        input: Mutex::new(FramedRead::new(input, codec())),
        output: Mutex::new(FramedWrite::new(output, codec())),
    })
}

impl Net for RealNet {
    type Listener = RealListener;
    type Connection = RealConnection;

    async fn listen(&self, address: &str) -> io::Result<RealListener> {
        let socket = TcpListener::bind(address).await?;
        Ok(RealListener { address: socket.local_addr()?.to_string(), socket })
    }

    async fn connect(&self, address: &str) -> io::Result<RealConnection> {
        framed(TcpStream::connect(address).await?)
    }
}

impl Listener for RealListener {
    type Connection = RealConnection;

    fn address(&self) -> &str {
        &self.address
    }

    async fn accept(&mut self) -> io::Result<RealConnection> {
        framed(self.socket.accept().await?.0)
    }
}

impl Connection for RealConnection {
    async fn send(&self, frame: Bytes) -> io::Result<()> {
        self.output.lock().await.send(frame).await
    }

    async fn receive(&self) -> io::Result<Option<Bytes>> {
        Ok(self.input.lock().await.next().await.transpose()?.map(Into::into))
    }
}
