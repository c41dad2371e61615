//! The record of a run: what happened, in order, and what led to what.
//!
//! Every event goes into the digest. The event itself is built only if the run is being recorded,
//! so a search pays little for it, and the digest is the same either way.

mod event;
pub(super) mod lineage;
mod payload;

use std::collections::BTreeMap;
use std::fmt;

pub(crate) use event::{Entity, Event, EventId, Lane, Moment, Origin, TaskId};
pub use payload::Reply;
pub(crate) use payload::{Effect, Kind, Operation, Payload, Request, written};

use crate::disk::{CrashReport, Site};
use crate::plan::{FaultKind, StepId};
use crate::random::{hash_of, mix};

/// The most events that a recording keeps. The digest covers those past it too.
const RECORDED_MAX: usize = 1_000_000;

/// A fault that took effect.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strike {
    pub(crate) at: Moment,
    pub(crate) lane: Lane,
    pub(crate) kind: FaultKind,
    /// Its entry in the plan. A fault that a script or a scenario made has none.
    pub(crate) step: Option<StepId>,
}

/// A moment at which a disk could lose changes.
#[derive(Clone, Debug)]
pub(crate) struct Incident {
    pub(crate) at: Moment,
    pub(crate) lane: Lane,
    pub(crate) kind: IncidentKind,
    pub(crate) report: CrashReport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IncidentKind {
    PowerLoss,
    /// A power loss that did not happen, but that the durability oracle tried on a copy.
    Supposed,
    FailedSync(Option<Site>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Record {
    /// Whether `events` is kept. All the other fields always are.
    pub(crate) recording: bool,
    pub(crate) events: Vec<Event>,
    pub(crate) digest: u64,
    /// How many events there have been, without log lines.
    pub(crate) count: u64,
    /// The name of each lane.
    pub(crate) lanes: Vec<String>,
    pub(crate) strikes: Vec<Strike>,
    pub(crate) incidents: Vec<Incident>,
}

impl Record {
    /// Adds an event. `detail` is a hash of whatever sets it apart from others.
    pub(crate) fn push<P: Into<Option<Payload>>>(
        &mut self,
        at: Moment,
        lane: Lane,
        origin: Origin,
        detail: u64,
        payload: impl FnOnce() -> P,
    ) {
        self.digest = mix(mix(self.digest, at.ticks() ^ (lane.0 as u64) << 52), detail);
        self.count += 1;
        if self.recording
            && let Some(payload) = payload().into()
        {
            self.keep(Some(self.count), at, lane, origin, payload);
        }
    }

    pub(crate) fn push_fault(&mut self, strike: Strike, effect: Effect) {
        self.strikes.push(strike);
        let detail = hash_of((strike.kind, &effect));
        self.push(strike.at, strike.lane, Origin::Unknown, detail, || {
            Payload::Fault(strike, effect)
        });
    }

    /// Keeps an event without adding it to the digest.
    pub(super) fn keep(
        &mut self,
        number: Option<u64>,
        at: Moment,
        lane: Lane,
        origin: Origin,
        payload: Payload,
    ) {
        if self.events.len() < RECORDED_MAX {
            let (task, parent) = lineage::advance(EventId(self.events.len()));
            let digest = self.digest;
            self.events.push(Event { number, at, lane, task, parent, origin, payload, digest });
        }
    }

    /// How often each kind of fault in the plan has taken effect.
    pub(crate) fn faults(&self) -> BTreeMap<FaultKind, u64> {
        let mut counts = BTreeMap::new();
        for strike in self.strikes.iter().filter(|strike| strike.step.is_some()) {
            *counts.entry(strike.kind).or_default() += 1;
        }
        counts
    }

    /// The power loss that the oracle was supposing when the run ended, if it was.
    pub(crate) fn supposed_crash(&self) -> Option<&Incident> {
        self.incidents.last().filter(|last| last.kind == IncidentKind::Supposed)
    }

    pub(crate) fn name(&self, lane: Lane) -> &str {
        self.lanes.get(lane.0).map_or("", String::as_str)
    }

    /// One line of a trace.
    pub(crate) fn line(&self, event: &Event) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let number = event.number.map(|number| format!("#{number}")).unwrap_or_default();
            let (millis, lane) = (event.at.ticks() as f64 / 1e6, self.name(event.lane));
            let (kind, text) = (event.payload.kind().name(), self.text(&event.payload));
            write!(f, "{number:>7} {millis:>11.3} ms  {lane:<9} {kind:<6} {text}")?;
            let parent = event.parent.map(|parent| &self.events[parent.0]);
            if let Some(number) = parent.filter(|p| p.task != event.task).and_then(|p| p.number) {
                write!(f, "  [after #{number}]")?;
            }
            event.origin.line().iter().try_for_each(|line| write!(f, "  ({line})"))
        })
    }
}
