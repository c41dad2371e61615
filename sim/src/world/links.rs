//! The way from one lane to another: its latency, and the faults that hold it up.

use std::time::Duration;

use super::events::{EventKind, Lane};
use super::{State, World};
use crate::dice::{Dice, mix};
use crate::plan::Fault;

/// A one-way link that holds back everything sent in a span of time, until that ends.
pub(super) struct Cut {
    from: Lane,
    to: Lane,
    since: Duration,
    until: Duration,
}

impl World {
    /// Cuts a node off from some of the others, one way or both.
    pub(super) fn partition(&self, state: &mut State, lane: Lane, fault: &Fault) {
        let (mut dice, since) = (Dice::new(fault.seed.into()), self.now());
        let (from_all, direction) = (dice.chance(1, 2), dice.below(4));
        let until = since + fault.lasts.into();
        state.cuts.retain(|cut| cut.until > since);
        let mut peers = Vec::new();
        for peer in (1..state.nodes.len())
            .map(Lane)
            .filter(|peer| *peer != lane && (from_all || dice.chance(1, 2)))
        {
            let links = [(lane, peer, direction != 0), (peer, lane, direction != 1)]
                .into_iter()
                .filter(|link| link.2);
            state.cuts.extend(links.map(|(from, to, _)| Cut { from, to, since, until }));
            peers.push(state.nodes[peer.0].name.as_str());
        }
        let way = ["cannot hear", "cannot reach", "is cut off from"][direction.min(2) as usize];
        let text = format!("{way} [{}] for {:?}", peers.join(", "), Duration::from(fault.lasts));
        self.record_text(state, lane, EventKind::Fault, format_args!("{text}"));
    }

    /// Clogs a node's links one after another, and clears them in another order.
    pub(super) fn clog(&self, state: &mut State, lane: Lane, fault: &Fault) {
        let (mut dice, now) = (Dice::new(fault.seed.into()), self.now());
        let lasts = Duration::from(fault.lasts);
        let mut part = || Duration::from_micros(dice.below(u64::from(fault.lasts.0 / 2)));
        for peer in (1..state.nodes.len()).map(Lane).filter(|peer| *peer != lane) {
            for (from, to) in [(lane, peer), (peer, lane)] {
                state.cuts.push(Cut { from, to, since: now + part(), until: now + lasts - part() });
            }
        }
        let text = format_args!("its links clog and clear, one by one, over {lasts:?}");
        self.record_text(state, lane, EventKind::Fault, text);
    }

    /// How long a partition holds back what `from` sends to `to` now.
    pub(super) fn held_back(&self, from: Lane, to: Lane) -> Duration {
        let (state, now) = (self.0.state.lock(), self.now());
        let cuts = state.cuts.iter().filter(|cut| (cut.from, cut.to) == (from, to));
        let begun = cuts.filter(|cut| cut.since <= now);
        begun.map(|cut| cut.until.saturating_sub(now)).max().unwrap_or_default()
    }

    /// How long a frame sent now takes. Each link has its own usual time, from 50 to 800 us. One
    /// frame in 16 takes up to 10 times that, and one in 256 up to 100 times.
    pub(super) fn transit(&self, from: Lane, to: Lane) -> Duration {
        let link = mix(self.0.setup.world.schedule.into(), (from.0 << 16 | to.0) as u64);
        let usual = 50 << (link % 5);
        let micros = {
            let dice = &mut self.0.state.lock().nodes[from.0].dice;
            let tail = match dice.below(256) {
                0 => 100,
                1..16 => 10,
                _ => 1,
            };
            usual / 2 + dice.below(usual * tail)
        };
        Duration::from_micros(micros) + self.held_back(from, to)
    }
}
