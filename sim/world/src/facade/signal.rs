//! Signals, which a simulated process waits for and never gets.

use std::future::{pending, poll_fn};
use std::io;
use std::task::{Context, Poll};

use tokio::signal::unix::{self, SignalKind};

use super::running;

pub async fn ctrl_c() -> io::Result<()> {
    if running().is_some() { pending().await } else { tokio::signal::ctrl_c().await }
}

#[derive(Debug)]
pub struct Signal(Option<unix::Signal>);

pub fn signal(kind: SignalKind) -> io::Result<Signal> {
    running().is_none().then(|| unix::signal(kind)).transpose().map(Signal)
}

impl Signal {
    pub async fn recv(&mut self) -> Option<()> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Option<()>> {
        self.0.as_mut().map_or(Poll::Pending, |real| real.poll_recv(cx))
    }
}
