//! One event: when and where it happened, and what led to it.

use std::fmt;
use std::time::Duration;

use crashlab_disk::{Site, site_text};

use super::{Caller, Payload, PollId, Stack};
use crate::words::time;

/// A row of the timeline: the scenario itself, a node or a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane(pub usize);

impl Lane {
    pub const SCENARIO: Self = Self(0);
}

/// An event's index in its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EventId(pub(crate) usize);

/// Numbers the tasks of a run in the order in which they were spawned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId(pub u64);

/// A point in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    /// The simulated time since the start.
    Time(Duration),
    /// Blocking code has no clock, so its runs are measured in disk calls.
    Call(u32),
}

impl Moment {
    /// The moment's distance from the start, in nanoseconds or in calls.
    pub(crate) fn ticks(self) -> u64 {
        match self {
            Self::Time(time) => time.as_nanos() as u64,
            Self::Call(call) => call.into(),
        }
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(at) => f.pad(&time(*at)),
            Self::Call(call) => f.pad(&format!("call {call}")),
        }
    }
}

/// Where in the source an event happened.
#[derive(Clone, Debug)]
pub enum Origin {
    Unknown,
    Line(Site),
    /// The whole stack, and the line if that is known too.
    Stack(Stack, Option<Site>),
}

impl Origin {
    pub fn site(&self) -> Option<Site> {
        match self {
            Self::Line(site) => Some(site),
            Self::Stack(_, site) => *site,
            Self::Unknown => None,
        }
    }

    pub fn stack(&self) -> Option<&Stack> {
        match self {
            Self::Stack(stack, _) => Some(stack),
            Self::Line(_) | Self::Unknown => None,
        }
    }

    /// Who made the call, if it was a recorded program.
    pub fn caller(&self) -> Option<&Caller> {
        if let Self::Stack(Stack::Recorded(caller), _) = self { Some(caller) } else { None }
    }

    /// Adds `stack`, unless it has one already.
    pub fn with(self, stack: Option<Stack>) -> Self {
        match stack.filter(|_| self.stack().is_none()) {
            Some(stack) => Self::Stack(stack, self.site()),
            None => self,
        }
    }

    /// The origin's site as `file:line`.
    pub fn line(&self) -> Option<String> {
        self.site().map(site_text)
    }
}

/// Something that an event touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entity<'a> {
    /// A file or a directory.
    File(&'a str),
    /// A key, or a prefix of keys, in an object store or a meta store.
    Key(&'a str),
    /// Something that the scenario names, such as `region 2`.
    Subject(&'a str),
}

impl<'a> Entity<'a> {
    pub fn name(self) -> &'a str {
        let (Self::File(name) | Self::Key(name) | Self::Subject(name)) = self;
        name
    }

    /// Whether it has this name, or lies in the directory that does.
    pub(crate) fn is_named(self, name: &str) -> bool {
        match self {
            Self::Subject(subject) => subject == name,
            Self::File(path) | Self::Key(path) => std::path::Path::new(path).starts_with(name),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    /// Counts from 1. What only a recording has, such as a log line, has no number.
    pub number: Option<u64>,
    pub at: Moment,
    pub lane: Lane,
    pub task: Option<TaskId>,
    /// The poll in which it happened, if the run follows polls.
    pub poll: Option<PollId>,
    /// The event that led to this one: the task's previous event, or a later one of the task that
    /// spawned it, woke it or sent it a message.
    pub parent: Option<EventId>,
    pub origin: Origin,
    pub payload: Payload,
    /// The digest up to and including this event.
    pub digest: u64,
}
