//! What an event says, as data, and the words for it.

use std::fmt::{self, Debug, Display};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crashlab_env::meta_store::{Compare, LeaseId, Txn, Write};
use crashlab_env::shared_log::Offset;
use crashlab_env::{Condition, ObjectKey, Probe};
use tracing::Level;

use super::{Entity, Lane, Record, Strike};
use crate::Violation;
use crate::disk::{Action, Call, Survival};
use crate::plan::StepId;
use crate::random::hash_of;
use crate::words::{count, time};

/// An operation of the plan.
pub(crate) struct Operation {
    pub(crate) step: StepId,
    pub(crate) op: Arc<dyn Display + Send + Sync>,
    /// What it is about. Filled in only for a recording.
    pub(crate) subjects: Vec<String>,
}

impl Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.op.fmt(f)
    }
}

/// How an operation ended, with a few words for the trace. One that never ends, because its
/// process crashed, is recorded as unknown.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reply {
    /// It took effect.
    Acknowledged(String),
    /// It certainly did not.
    Failed(String),
    /// It may or may not have.
    Unknown(String),
}

impl Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, detail) = match self {
            Self::Acknowledged(detail) => ("acknowledged", detail),
            Self::Failed(detail) => ("failed", detail),
            Self::Unknown(detail) => ("outcome unknown", detail),
        };
        if detail.is_empty() { f.write_str(word) } else { write!(f, "{word}, {detail}") }
    }
}

/// A call to a service.
#[derive(Debug)]
pub(crate) enum Request {
    Put(ObjectKey, Bytes, Condition),
    Get(ObjectKey),
    Delete(ObjectKey),
    List(String),
    Commit(Txn),
    Watch(String),
    Grant(Duration),
    KeepAlive(LeaseId),
    Revoke(LeaseId),
    Produce(Vec<Bytes>),
    Fetch(Offset),
    Bounds,
    DeleteBefore(Offset),
}

/// What a fault did, where its kind does not say it all.
#[derive(Clone, Debug, Hash)]
pub(crate) enum Effect {
    Plain,
    Lasts(Duration),
    ChangesLost {
        lost: usize,
        unsynced: usize,
    },
    /// It cut these links, each from the first lane to the second. A script's cut has no set end.
    Cut(Vec<(Lane, Lane)>, Option<Duration>),
    Damage(String, Range<u64>),
    ClockRate {
        percent: u32,
    },
    ClockJump {
        millis: i64,
    },
}

#[derive(Clone, Debug)]
pub(crate) enum Payload {
    Invoked(Arc<Operation>),
    Replied(Arc<Operation>, Reply),
    /// A disk call, and its error if it failed.
    Disk(Call, Option<String>),
    /// A request leaves its caller for a service.
    Request(Lane, Arc<Request>),
    /// A service acts on a caller's request, or refuses it with this error.
    Served(Lane, Arc<Request>, Option<String>),
    LeaseExpired(LeaseId),
    /// A service is emptied of everything under a prefix.
    Wiped(String),
    Message(Lane, Bytes),
    Fault(Strike, Effect),
    /// The oracle begins to recover from a power loss that it supposes on this lane.
    Supposed(Lane, Survival),
    Healed,
    Probe(Probe),
    ProcessStarted,
    ProcessExited,
    Note {
        subject: Option<String>,
        text: String,
    },
    Published {
        series: String,
        value: u64,
    },
    Assigned {
        subject: String,
        holder: Option<String>,
    },
    Violation(Violation),
    /// A `tracing` event of the code under test.
    Log(&'static tracing::Metadata<'static>, String),
}

/// The groups of events that a trace filter or a report tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Op,
    Disk,
    Remote,
    Fault,
    Probe,
    Node,
    Note,
    Violation,
    Log,
}

impl Kind {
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
}

impl Payload {
    pub(crate) fn kind(&self) -> Kind {
        match self {
            Self::Invoked(_) | Self::Replied(..) => Kind::Op,
            Self::Disk(..) => Kind::Disk,
            Self::Request(..) | Self::Served(..) | Self::Message(..) => Kind::Remote,
            Self::LeaseExpired(_) | Self::Wiped(_) => Kind::Remote,
            Self::Fault(..) | Self::Supposed(..) | Self::Healed => Kind::Fault,
            Self::Probe(_) => Kind::Probe,
            Self::ProcessStarted | Self::ProcessExited => Kind::Node,
            Self::Note { .. } | Self::Published { .. } | Self::Assigned { .. } => Kind::Note,
            Self::Violation(_) => Kind::Violation,
            Self::Log(..) => Kind::Log,
        }
    }

    /// The target and level that a trace filter sees.
    pub(crate) fn target(&self) -> (&'static str, Level) {
        match (self, self.kind()) {
            (Self::Log(from, _), _) => (from.target(), *from.level()),
            (_, kind @ (Kind::Disk | Kind::Remote | Kind::Probe)) => (kind.name(), Level::DEBUG),
            (_, kind) => (kind.name(), Level::INFO),
        }
    }

    pub(crate) fn entities(&self) -> Vec<Entity<'_>> {
        match self {
            Self::Invoked(operation) | Self::Replied(operation, _) => {
                operation.subjects.iter().map(|subject| Entity::Subject(subject)).collect()
            }
            Self::Disk(Call { path, action: Action::RenameTo(to) }, _) => {
                [Some(&**path), to.to_str()].into_iter().flatten().map(Entity::File).collect()
            }
            Self::Disk(Call { path, .. }, _) | Self::Fault(_, Effect::Damage(path, _)) => {
                vec![Entity::File(path)]
            }
            Self::Request(_, request) | Self::Served(_, request, _) => request.keys(),
            Self::Note { subject: Some(subject), .. }
            | Self::Published { series: subject, .. }
            | Self::Assigned { subject, .. } => vec![Entity::Subject(subject)],
            _ => Vec::new(),
        }
    }
}

impl Request {
    fn keys(&self) -> Vec<Entity<'_>> {
        match self {
            Self::Put(key, ..) | Self::Get(key) | Self::Delete(key) => {
                vec![Entity::Key(key.as_str())]
            }
            Self::List(prefix) | Self::Watch(prefix) => vec![Entity::Key(prefix)],
            Self::Commit(txn) => {
                txn.writes.iter().filter_map(written).map(|w| Entity::Key(w.0)).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The key of a write, and its value unless it is a delete.
pub(crate) fn written(write: &Write) -> Option<(&str, Option<&Bytes>)> {
    match write {
        Write::Put(key, value, _) => Some((key, Some(value))),
        Write::Delete(key) => Some((key, None)),
        _ => None,
    }
}

impl Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Put(key, data, condition) => {
                write!(f, "put {key}, {} B, hash {:08x}", data.len(), hash_of(data) >> 32)?;
                match condition {
                    Condition::Always => Ok(()),
                    Condition::Absent => f.write_str(", if it is absent"),
                    Condition::Matches(_) => f.write_str(", if it is unchanged"),
                }
            }
            Self::Get(key) => write!(f, "get {key}"),
            Self::Delete(key) => write!(f, "delete {key}"),
            Self::List(prefix) => write!(f, "list {prefix:?}"),
            Self::Commit(Txn { compares, writes }) => {
                f.write_str("commit")?;
                writes.iter().filter_map(written).try_for_each(|(key, value)| match value {
                    Some(value) => write!(f, " {key} = {};", String::from_utf8_lossy(value)),
                    None => write!(f, " {key} deleted;"),
                })?;
                compares.iter().try_for_each(|compare| match compare {
                    Compare::Exists(key) => write!(f, " if {key} exists;"),
                    Compare::Modified(key, at) if at.0 == 0 => write!(f, " if {key} is absent;"),
                    Compare::Modified(key, at) => write!(f, " if {key} is at revision {};", at.0),
                    other => write!(f, " if {other:?};"),
                })
            }
            Self::Watch(prefix) => write!(f, "watch {prefix:?}"),
            Self::Grant(ttl) => write!(f, "grant a lease of {}", time(*ttl)),
            Self::KeepAlive(lease) => write!(f, "renew lease {}", lease.0),
            Self::Revoke(lease) => write!(f, "revoke lease {}", lease.0),
            Self::Produce(records) => {
                let size: usize = records.iter().map(Bytes::len).sum();
                write!(f, "produce {}, {size} B", count(records.len(), "record"))
            }
            Self::Fetch(from) => write!(f, "fetch from offset {}", from.0),
            Self::Bounds => f.write_str("get the first and last offsets"),
            Self::DeleteBefore(offset) => write!(f, "delete before offset {}", offset.0),
        }
    }
}

impl Record {
    /// What an event says, in words.
    pub(crate) fn text(&self, payload: &Payload) -> String {
        let name = |lane: &Lane| self.name(*lane);
        match payload {
            Payload::Invoked(operation) => operation.op.to_string(),
            Payload::Replied(operation, reply) => format!("{}: {reply}", operation.op),
            Payload::Disk(call, None) => call.to_string(),
            Payload::Disk(call, Some(error)) => format!("{call} failed: {error}"),
            Payload::Request(to, request) => format!("to {}: {request}", name(to)),
            Payload::Served(from, request, None) => format!("from {}: {request}", name(from)),
            Payload::Served(from, request, Some(error)) => {
                format!("from {}: {request}: {error}", name(from))
            }
            Payload::LeaseExpired(lease) => format!("lease {} expires", lease.0),
            Payload::Wiped(prefix) => format!("everything under {prefix:?} is deleted"),
            Payload::Message(to, frame) => format!("send {} B to {}", frame.len(), name(to)),
            Payload::Fault(strike, effect) => format!("{}{}", strike.kind, self.effect(effect)),
            Payload::Supposed(lane, survival) => {
                format!("if {} loses power, {survival}", name(lane))
            }
            Payload::Healed => "faults stop".to_owned(),
            Payload::Probe(probe) => probe.name().to_owned(),
            Payload::ProcessStarted => "process starts".to_owned(),
            Payload::ProcessExited => "process exits".to_owned(),
            Payload::Note { text, .. } => text.clone(),
            Payload::Published { series, value } => format!("{series} = {value}"),
            Payload::Assigned { subject, holder } => {
                format!("{subject} is held by {}", holder.as_deref().unwrap_or("nobody"))
            }
            Payload::Violation(violation) => violation.to_string(),
            Payload::Log(from, fields) => format!("{} {}:{fields}", from.level(), from.target()),
        }
    }

    fn effect(&self, effect: &Effect) -> String {
        match effect {
            Effect::Plain => String::new(),
            Effect::Lasts(lasts) => format!(" for {}", time(*lasts)),
            Effect::ChangesLost { lost, unsynced } => {
                format!(": {lost} of {unsynced} unsynced changes lost or torn")
            }
            Effect::Cut(links, lasts) => {
                let link = |(from, to): &(Lane, Lane)| {
                    format!("{} to {}", self.name(*from), self.name(*to))
                };
                let lasts =
                    lasts.map(|lasts| self.effect(&Effect::Lasts(lasts))).unwrap_or_default();
                format!("{lasts}, from {}", links.iter().map(link).collect::<Vec<_>>().join(", "))
            }
            Effect::Damage(path, range) => format!(" in {path} at {range:?}"),
            Effect::ClockRate { percent } => format!(" to {percent}% of the true rate"),
            Effect::ClockJump { millis } => format!(" by {millis} ms"),
        }
    }
}
