//! One connection. Its errors are those of Linux: a write to a peer that has closed succeeds, the peer
//! answers it with a reset, and only a later call fails.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use crashlab_disk::random::{Ratio, derive, hash_of};
use crashlab_env::Env;
use crashlab_harness::record::{EventId, Lane, Origin, Payload, lineage};
use parking_lot::Mutex;
use tokio::io::ReadBuf;

use super::{os_error, wait_in};
use crate::env::Process;
use crate::net::{BACK_PRESSURE, HALF_OPEN};
use crate::{SimEnv, World};

/// A writer waits while its peer has this much unread. Each run has one of the two. Linux buffers no less,
/// so two programs that both write before they read are stuck here only if they could be there.
const WINDOWS: [usize; 2] = [64 << 10, 1 << 20];
/// The writes that arrive in two parts. Each run has one of these shares.
const SPLITS: [Ratio; 3] = [Ratio(1, 64), Ratio(1, 16), Ratio(1, 3)];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Client,
    Server,
}

enum Content {
    Data(Bytes),
    /// The peer will write no more.
    End,
    Reset,
}

struct Segment {
    arrives: Duration,
    content: Content,
    sent: Option<EventId>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Open,
    Closed,
    /// The machine at this end went down without a word.
    Vanished,
}

#[derive(Default)]
struct End {
    presence: Presence,
    inbox: VecDeque<Segment>,
    unread: usize,
    has_shut_down: bool,
    /// When a reset arrives, if one has been sent.
    reset_at: Option<Duration>,
    /// A reset fails one call. After that, reads find the end of the stream and writes a broken pipe.
    has_reported_reset: bool,
    /// The tasks that found the inbox empty, and those that found the peer's full.
    readers: Vec<Waker>,
    writers: Vec<Waker>,
}

impl End {
    /// Segments arrive in order, so one that is slow holds up those behind it.
    fn deliver(&mut self, process: &Process, arrives: Duration, content: Content) {
        if self.reset_at.is_some() || self.presence != Presence::Open {
            return;
        }
        let arrives = self.inbox.back().map_or(arrives, |last| arrives.max(last.arrives));
        let wake = |waker: Waker| process.world.0.engine.wake_at(arrives, &waker);
        match &content {
            Content::Data(data) => self.unread += data.len(),
            Content::End => {}
            Content::Reset => {
                self.reset_at = Some(arrives);
                self.writers.drain(..).for_each(wake);
            }
        }
        self.readers.drain(..).for_each(wake);
        self.inbox.push_back(Segment { arrives, content, sent: lineage::latest() });
    }

    /// Loses the segments that are still on their way.
    fn lose_in_flight(&mut self, now: Duration) {
        self.inbox.retain(|segment| segment.arrives <= now);
        self.reset_at.take_if(|at| *at > now);
        let sizes = self.inbox.iter().map(|segment| match &segment.content {
            Content::Data(data) => data.len(),
            Content::End | Content::Reset => 0,
        });
        self.unread = sizes.sum();
    }

    /// Copies what has arrived, from any number of the peer's writes. Gives how much that was.
    fn copy_to(&self, buffer: &mut ReadBuf<'_>, world: &World) -> usize {
        let now = world.now();
        let before = buffer.remaining();
        for segment in self.inbox.iter().take_while(|segment| segment.arrives <= now) {
            match &segment.content {
                Content::Data(data) if buffer.remaining() > 0 => {
                    buffer.put_slice(&data[..data.len().min(buffer.remaining())]);
                    if segment.sent.is_some() {
                        world.0.state.lock().record.note_read(segment.sent);
                    }
                }
                _ => break,
            }
        }
        before - buffer.remaining()
    }

    fn consume(&mut self, mut count: usize) {
        self.unread -= count;
        while let Some(Segment { content: Content::Data(data), .. }) = self.inbox.front_mut() {
            if count < data.len() {
                return data.advance(count);
            }
            count -= data.len();
            self.inbox.pop_front();
        }
    }
}

/// The client's end, and the server's.
#[derive(Default)]
pub(super) struct Link(Mutex<[End; 2]>);

pub(crate) struct Stream {
    process: Arc<Process>,
    peer: Lane,
    link: Arc<Link>,
    side: Side,
    window: usize,
    splits: Ratio,
    pub(crate) local_address: SocketAddr,
    pub(crate) peer_address: SocketAddr,
}

impl Stream {
    pub(super) fn new(
        process: &Arc<Process>,
        peer: Lane,
        link: &Arc<Link>,
        side: Side,
        [local_address, peer_address]: [SocketAddr; 2],
    ) -> Arc<Self> {
        let choice = derive(process.world.0.setup.world.schedule.into(), "tcp") as usize;
        let window = WINDOWS[choice % WINDOWS.len()];
        let splits = SPLITS[choice % SPLITS.len()];
        let stream = Arc::new(Self {
            process: process.clone(),
            peer,
            link: link.clone(),
            side,
            window,
            splits,
            local_address,
            peer_address,
        });
        let streams = &mut process.world.0.tcp.lock().streams;
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        stream
    }

    /// Calls `act` with this end and the peer's.
    fn ends<T>(&self, act: impl FnOnce(&mut End, &mut End) -> T) -> T {
        let [client, server] = &mut *self.link.0.lock();
        if self.side == Side::Client { act(client, server) } else { act(server, client) }
    }

    /// When something that is sent now reaches the peer.
    fn arrival(&self) -> Duration {
        let Process { world, lane, .. } = &*self.process;
        world.now() + world.transit(*lane, self.peer)
    }

    /// Ready once a read would not have to wait.
    pub(crate) fn poll_readable(&self, waker: &Waker) -> Poll<()> {
        let Process { world, lane, .. } = &*self.process;
        let next = self.ends(|own, _| match own.inbox.front().map(|segment| segment.arrives) {
            Some(arrives) if arrives <= world.now() => Poll::Ready(()),
            next => {
                // The waker also joins the readers, in case the segment is lost on its way.
                next.into_iter().for_each(|arrives| world.0.engine.wake_at(arrives, waker));
                wait_in(&mut own.readers, waker)
            }
        });
        ready!(next);
        world.poll_link(self.peer, *lane, waker)
    }

    /// Reads, or with `consumes` off only peeks.
    pub(crate) fn poll_read(
        &self,
        waker: &Waker,
        buffer: &mut ReadBuf<'_>,
        consumes: bool,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_readable(waker));
        Poll::Ready(self.ends(|own, peer| {
            if let Some(Segment { content: Content::Reset, .. }) = own.inbox.front()
                && !std::mem::replace(&mut own.has_reported_reset, true)
            {
                return Err(os_error(libc::ECONNRESET));
            }
            let count = own.copy_to(buffer, &self.process.world);
            if consumes {
                own.consume(count);
                peer.writers.drain(..).for_each(Waker::wake);
            }
            Ok(())
        }))
    }

    /// Ready once a write would not have to wait. Gives how much it could take, or `None` if it would fail.
    pub(crate) fn poll_room(&self, waker: &Waker) -> Poll<Option<usize>> {
        let Process { world, lane, .. } = &*self.process;
        let (has_shut_down, reset_at, unread) =
            self.ends(|own, peer| (own.has_shut_down, own.reset_at, peer.unread));
        let is_reset =
            |at| at <= world.now() && world.poll_link(self.peer, *lane, waker).is_ready();
        if has_shut_down || reset_at.is_some_and(is_reset) {
            return Poll::Ready(None);
        } else if unread < self.window {
            return Poll::Ready(Some(self.window - unread));
        }
        reset_at
            .filter(|at| *at > world.now())
            .into_iter()
            .for_each(|at| world.0.engine.wake_at(at, waker));
        SimEnv::new(self.process.clone()).probe(BACK_PRESSURE);
        self.ends(|own, _| wait_in(&mut own.writers, waker))
    }

    pub(crate) fn poll_write(&self, waker: &Waker, data: &[u8]) -> Poll<io::Result<usize>> {
        let room = ready!(self.poll_room(waker));
        if !self.process.begin_call() {
            return Poll::Pending;
        }
        let Some(room) = room else {
            return Poll::Ready(Err(self.ends(|own, _| {
                let has_ended = own.has_shut_down
                    || own.inbox.iter().any(|s| matches!(s.content, Content::End));
                let is_news = !has_ended && !std::mem::replace(&mut own.has_reported_reset, true);
                os_error(if is_news { libc::ECONNRESET } else { libc::EPIPE })
            })));
        };
        let data = Bytes::copy_from_slice(&data[..data.len().min(room)]);
        let count = data.len();
        if count > 0 {
            self.send(data);
        }
        Poll::Ready(Ok(count))
    }

    fn send(&self, mut data: Bytes) {
        let process @ Process { world, lane, .. } = &*self.process;
        let message = || Payload::Message(self.peer, data.clone());
        world.record(&mut world.0.state.lock(), *lane, Origin::Unknown, hash_of(&data), message);
        match self.ends(|_, peer| peer.presence) {
            Presence::Open => {}
            gone => {
                if gone == Presence::Vanished {
                    SimEnv::new(self.process.clone()).probe(HALF_OPEN);
                }
                let answered = self.reset_arrival(self.peer, *lane, self.arrival());
                return self.ends(|own, peer| {
                    peer.unread += data.len();
                    own.deliver(process, answered, Content::Reset);
                });
            }
        }
        let cut = {
            let rng = &mut *process.rng.lock();
            if rng.chance(self.splits) { rng.below(data.len() as u64) as usize } else { 0 }
        };
        for part in [data.split_to(cut), data].into_iter().filter(|part| !part.is_empty()) {
            let arrives = self.arrival();
            self.ends(|_, peer| peer.deliver(process, arrives, Content::Data(part)));
        }
    }

    /// When `to` hears that `from` no longer knows the connection. `from` is first asked at the time
    /// `asked`, and again until its machine is back.
    fn reset_arrival(&self, from: Lane, to: Lane, asked: Duration) -> Duration {
        let world = &self.process.world;
        let off_until = world.0.state.lock().nodes[from.0].off_until;
        asked.max(off_until) + world.transit(from, to)
    }

    /// Closes the direction away from this end.
    pub(crate) fn shut_down(&self) {
        if self.process.is_alive()
            && !self.ends(|own, _| std::mem::replace(&mut own.has_shut_down, true))
        {
            let arrives = self.arrival();
            self.ends(|_, peer| peer.deliver(&self.process, arrives, Content::End));
        }
    }

    /// Resets both ends, if this one is on the lane. Says whether it did.
    pub(super) fn reset_if_on(&self, lane: Lane, now: Duration) -> bool {
        let is_on_lane = self.process.lane == lane;
        for end in self.link.0.lock().iter_mut().filter(|_| is_on_lane) {
            end.lose_in_flight(now);
            end.reset_at = Some(now);
            end.inbox.push_back(Segment { arrives: now, content: Content::Reset, sent: None });
            end.readers.drain(..).chain(end.writers.drain(..)).for_each(Waker::wake);
        }
        is_on_lane
    }

    pub(super) fn belongs_to(&self, process: &Process) -> bool {
        std::ptr::eq(&*self.process, process)
    }

    pub(super) fn close(&self) {
        let process @ Process { world, lane, .. } = &*self.process;
        if world.is_over() || self.ends(|own, _| own.presence != Presence::Open) {
            return;
        }
        let has_vanished = process.has_vanished();
        let now = world.now();
        let arrives = self.arrival();
        let reset_arrives = self.reset_arrival(*lane, self.peer, now);
        self.ends(|own, peer| {
            let is_data = |segment: &Segment| matches!(segment.content, Content::Data(_));
            let has_unread =
                own.inbox.iter().any(|segment| is_data(segment) && segment.arrives <= now);
            own.presence = if has_vanished { Presence::Vanished } else { Presence::Closed };
            if has_vanished {
                peer.lose_in_flight(now);
            } else if !has_unread && !own.has_shut_down {
                peer.deliver(process, arrives, Content::End);
            }
            if own.unread > 0 {
                peer.deliver(process, reset_arrives, Content::Reset);
            }
            own.inbox.clear();
        });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}
