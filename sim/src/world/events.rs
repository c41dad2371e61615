//! What happened, in order. Every event goes into the digest; its text is built only for a
//! recording, so the digest is the same with or without one.

use std::fmt;
use std::time::Duration;

use tracing::Level;

use crate::dice::mix;
use crate::disk::{CrashReport, Site, site_text};

/// The most events that a recording keeps. The digest covers those past it too.
const RECORDED_MAX: usize = 1_000_000;

/// A row of the timeline: the scenario itself, a node or a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane(pub(crate) usize);

impl Lane {
    pub(crate) const SCENARIO: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventKind {
    Op,
    Disk,
    /// A call that a service handles, or a frame that is sent.
    Remote,
    Fault,
    Probe,
    Node,
    Note,
    Violation,
    /// A `tracing` event of the code under test. Not numbered, and not in the digest.
    Log,
}

impl EventKind {
    /// Its name, which is also its target in a trace filter.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Op => "op",
            Self::Disk => "disk",
            Self::Remote => "remote",
            Self::Fault => "fault",
            Self::Probe => "probe",
            Self::Node => "node",
            Self::Note => "note",
            Self::Violation => "violation",
            Self::Log => "log",
        }
    }

    fn level(self) -> Level {
        if matches!(self, Self::Disk | Self::Remote | Self::Probe) {
            Level::DEBUG
        } else {
            Level::INFO
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Event {
    /// Counts from 1; a log line has none.
    pub(crate) number: Option<u64>,
    pub(crate) at: Duration,
    pub(crate) lane: Lane,
    pub(crate) kind: EventKind,
    pub(crate) target: &'static str,
    pub(crate) level: Level,
    pub(crate) text: String,
    pub(crate) site: Option<Site>,
    /// The digest up to and including this event.
    pub(crate) digest: u64,
}

impl Event {
    /// One line of a trace.
    pub(crate) fn line<'a>(&'a self, lanes: &'a [String]) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let number = self.number.map(|number| format!("#{number}")).unwrap_or_default();
            let lane = lanes.get(self.lane.0).map_or("", String::as_str);
            let (millis, kind) = (self.at.as_secs_f64() * 1e3, self.kind.name());
            write!(f, "{number:>7} {millis:>11.3} ms  {lane:<9} {kind:<6} {}", self.text)?;
            self.site.iter().try_for_each(|site| write!(f, "  ({})", site_text(site)))
        })
    }
}

/// A moment at which a disk could lose changes.
#[derive(Clone, Debug)]
pub(crate) struct Incident {
    pub(crate) at: Duration,
    pub(crate) lane: Lane,
    pub(crate) kind: IncidentKind,
    pub(crate) report: CrashReport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IncidentKind {
    PowerLoss,
    /// The power loss that the durability oracle supposed.
    Supposed,
    FailedSync(Option<Site>),
}

/// One value of a named series.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub(crate) at: Duration,
    pub(crate) series: String,
    pub(crate) value: u64,
}

/// A change of who holds something.
#[derive(Clone, Debug)]
pub(crate) struct Holding {
    pub(crate) at: Duration,
    pub(crate) subject: String,
    pub(crate) holder: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Recorder {
    pub(crate) recording: bool,
    pub(crate) digest: u64,
    pub(crate) count: u64,
    pub(crate) events: Vec<Event>,
    pub(crate) samples: Vec<Sample>,
    pub(crate) holdings: Vec<Holding>,
    pub(crate) incidents: Vec<Incident>,
}

impl Recorder {
    /// `detail` is a hash of whatever distinguishes the event.
    pub(crate) fn record(
        &mut self,
        (at, lane, kind): (Duration, Lane, EventKind),
        detail: u64,
        site: Option<Site>,
        text: impl FnOnce() -> String,
    ) {
        let stamp = (at.as_nanos() as u64) ^ ((lane.0 as u64) << 52) ^ ((kind as u64) << 60);
        self.digest = mix(mix(self.digest, stamp), detail);
        self.count += 1;
        if self.has_room() {
            let (target, level, digest) = (kind.name(), kind.level(), self.digest);
            let (number, text) = (Some(self.count), text());
            self.events.push(Event { number, at, lane, kind, target, level, text, site, digest });
        }
    }

    pub(super) fn log(
        &mut self,
        at: Duration,
        lane: Lane,
        from: &tracing::Metadata<'static>,
        text: String,
    ) {
        if self.has_room() {
            let (target, level, digest) = (from.target(), *from.level(), self.digest);
            let (number, kind, site) = (None, EventKind::Log, None);
            self.events.push(Event { number, at, lane, kind, target, level, text, site, digest });
        }
    }

    fn has_room(&self) -> bool {
        self.recording && self.events.len() < RECORDED_MAX
    }
}
