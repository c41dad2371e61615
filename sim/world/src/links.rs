//! The way from one lane to another: its latency, and the faults that hold it up.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use crashlab_disk::random::{Ratio, Rng, mix};
use crashlab_harness::plan::{Fault, FaultKind};
use crashlab_harness::record::{Effect, Lane};

use super::{State, World};

/// A one-way link that holds back everything sent in a span of time, until that ends.
struct Cut {
    link: (Lane, Lane),
    since: Duration,
    until: Duration,
}

#[derive(Default)]
pub(crate) struct Links {
    cuts: Vec<Cut>,
    /// The pairs that a script has partitioned, which stay so until it heals them.
    severed: Vec<[Lane; 2]>,
    /// The tasks that wait for one of those to heal.
    waiting: Vec<Waker>,
}

impl Links {
    pub(crate) fn heal(&mut self) {
        self.cuts.clear();
        self.severed.clear();
        self.waiting.drain(..).for_each(Waker::wake);
    }
}

impl World {
    /// Holds back everything between two nodes or services, in both directions, until
    /// [`heal_partition`](Self::heal_partition) or [`heal`](Self::heal).
    pub fn partition(&self, one: &str, other: &str) {
        let Some((one, other)) = self.known_lane(one).zip(self.known_lane(other)) else { return };
        let state = &mut *self.0.state.lock();
        state.links.severed.extend([[one, other], [other, one]]);
        let effect = Effect::Cut(vec![(one, other), (other, one)], None);
        self.struck(state, one, FaultKind::Partition, None, effect);
    }

    /// Ends a [`partition`](Self::partition), and delivers what it has held back.
    pub fn heal_partition(&self, one: &str, other: &str) {
        let Some((a, b)) = self.known_lane(one).zip(self.known_lane(other)) else { return };
        self.note(format_args!("the partition between {one} and {other} heals"));
        let links = &mut self.0.state.lock().links;
        links.severed.retain(|link| *link != [a, b] && *link != [b, a]);
        links.waiting.drain(..).for_each(Waker::wake);
    }

    /// Ready unless a script has partitioned the two.
    pub(crate) fn poll_link(&self, from: Lane, to: Lane, waker: &Waker) -> Poll<()> {
        let links = &mut self.0.state.lock().links;
        if !links.severed.contains(&[from, to]) {
            return Poll::Ready(());
        }
        links.waiting.push(waker.clone());
        Poll::Pending
    }

    /// Waits while a message takes `time` to get from one lane to the other.
    pub(crate) async fn travel(&self, from: Lane, to: Lane, time: Duration) {
        self.sleep(time).await;
        poll_fn(|cx| self.poll_link(from, to, cx.waker())).await;
    }

    /// Cuts a node off from all or some of the others. Half of these cuts go only one way.
    pub(crate) fn cut_off(&self, state: &mut State, lane: Lane, fault: &Fault) -> Effect {
        let mut rng = Rng::new(fault.seed.into());
        let since = self.now();
        let from_all = rng.chance(Ratio::HALF);
        let direction = rng.below(4);
        let peers = (1..state.nodes.len()).map(Lane);
        let mut links = Vec::new();
        for peer in peers.filter(|peer| *peer != lane && (from_all || rng.chance(Ratio::HALF))) {
            links.extend((direction != 0).then_some((lane, peer)));
            links.extend((direction != 1).then_some((peer, lane)));
        }
        let until = since + fault.lasts.into();
        state.links.cuts.retain(|cut| cut.until > since);
        state.links.cuts.extend(links.iter().map(|link| Cut { link: *link, since, until }));
        Effect::Cut(links, Some(fault.lasts.into()))
    }

    /// Clogs a node's links one after another, and clears them in another order.
    pub(crate) fn clog(&self, state: &mut State, lane: Lane, fault: &Fault) -> Effect {
        let mut rng = Rng::new(fault.seed.into());
        let now = self.now();
        let lasts = Duration::from(fault.lasts);
        let mut part = || Duration::from_micros(rng.below(u64::from(fault.lasts.0 / 2)));
        for peer in (1..state.nodes.len()).map(Lane).filter(|peer| *peer != lane) {
            for link in [(lane, peer), (peer, lane)] {
                state.links.cuts.push(Cut {
                    link,
                    since: now + part(),
                    until: now + lasts - part(),
                });
            }
        }
        Effect::Lasts(lasts)
    }

    /// How long a planned fault holds back what `from` sends to `to` now.
    pub(crate) fn held_back(&self, from: Lane, to: Lane) -> Duration {
        let state = self.0.state.lock();
        let now = self.now();
        let cuts = state.links.cuts.iter().filter(|cut| cut.link == (from, to) && cut.since <= now);
        cuts.map(|cut| cut.until.saturating_sub(now)).max().unwrap_or_default()
    }

    /// How long a frame that is sent now takes. Each link has its own usual time, from 50
    /// to 800 us. One frame in 16 takes up to 10 times that, and one in 256 up to 100 times.
    pub(crate) fn transit(&self, from: Lane, to: Lane) -> Duration {
        let link = mix(self.0.setup.world.schedule.into(), (from.0 << 16 | to.0) as u64);
        let usual = 50 << (link % 5);
        let held_back = self.held_back(from, to);
        let rng = &mut self.0.state.lock().nodes[from.0].rng;
        let tail = match rng.below(256) {
            0 => 100,
            1..16 => 10,
            _ => 1,
        };
        Duration::from_micros(usual / 2 + rng.below(usual * tail)) + held_back
    }
}
