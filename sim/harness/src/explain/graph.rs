//! What led to what, among the polls of a run.
//!
//! A poll follows from its task's previous poll, from the poll that woke it, from the sender of a
//! message that it got, and from the writer of data that it read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crashlab_disk::Action;

use crate::record::{Entity, Event, EventId, Lane, Payload, PollId, Record, Request, TaskPoll};

/// How much of its relevance a poll passes along each kind of link.
const SAME_TASK: f32 = 0.88;
const SAME_TASK_WHEN_WOKEN: f32 = 0.75;
const WAKEUP: f32 = 0.92;
const DATA: f32 = 0.8;
/// A read is linked to at most this many of the writes that it saw. The latest are chosen.
const WRITES_PER_READ: usize = 3;
/// How far back among a file's writes those are looked for.
const WRITES_SEARCHED: usize = 200;

/// A number from 0 to 1 for each poll.
pub(super) type Relevance = Vec<f32>;

pub(super) struct Graph {
    /// For each poll, the earlier ones that led to it.
    causes: Vec<Vec<(PollId, f32)>>,
    /// The events between a promise and the recovery that broke it, which had no part in that.
    ignored: Range<EventId>,
    ignored_polls: Range<PollId>,
}

impl Graph {
    pub(super) fn of(record: &Record) -> Self {
        let links = |TaskPoll { previous, woken_by, .. }: &TaskPoll| {
            let waker = woken_by.as_ref().map(|by| by.poll).filter(|by| Some(*by) != *previous);
            let same_task = if waker.is_some() { SAME_TASK_WHEN_WOKEN } else { SAME_TASK };
            let previous = previous.map(|poll| (poll, same_task));
            previous.into_iter().chain(waker.map(|poll| (poll, WAKEUP))).collect()
        };
        let (ignored, ignored_polls) =
            after_the_promise(record).unwrap_or((EventId(0)..EventId(0), PollId(0)..PollId(0)));
        let mut graph =
            Self { causes: record.polls.iter().map(links).collect(), ignored, ignored_polls };
        let mut writes = Writes::default();
        for (id, event) in record.iter() {
            if graph.counts(id) {
                let sender = event.parent.map(|parent| &record[parent]);
                let sender = sender.filter(|parent| matches!(parent.payload, Payload::Message(..)));
                graph.link(sender.and_then(|sender| sender.poll), event.poll, WAKEUP);
                for write in writes.seen_by(record, id) {
                    graph.link(record[write].poll, event.poll, DATA);
                }
            }
        }
        graph
    }

    fn link(&mut self, cause: Option<PollId>, effect: Option<PollId>, strength: f32) {
        if let Some((cause, effect)) = cause.zip(effect).filter(|(cause, effect)| cause < effect) {
            self.causes[effect.0].push((cause, strength));
        }
    }

    /// Whether the event could have had a part in the failure.
    pub(super) fn counts(&self, event: EventId) -> bool {
        !self.ignored.contains(&event)
    }

    pub(super) fn seeded(&self, seeds: &[(PollId, f32)]) -> Relevance {
        let mut relevance = vec![0.0_f32; self.causes.len()];
        seeds.iter().for_each(|(poll, weight)| relevance[poll.0] = relevance[poll.0].max(*weight));
        relevance
    }

    /// How directly each poll led to one of `seeds`.
    pub(super) fn backward(&self, seeds: &[(PollId, f32)]) -> Relevance {
        let mut relevance = self.seeded(seeds);
        for (poll, causes) in self.causes.iter().enumerate().rev() {
            for (cause, strength) in causes.iter().filter(|c| !self.ignored_polls.contains(&c.0)) {
                relevance[cause.0] = relevance[cause.0].max(relevance[poll] * strength);
            }
        }
        relevance
    }

    /// How directly each poll follows from one of `seeds`.
    pub(super) fn forward(&self, seeds: &[(PollId, f32)]) -> Relevance {
        let mut relevance = self.seeded(seeds);
        for (poll, causes) in self.causes.iter().enumerate() {
            for (cause, strength) in
                causes.iter().filter(|_| !self.ignored_polls.contains(&PollId(poll)))
            {
                relevance[poll] = relevance[poll].max(relevance[cause.0] * strength);
            }
        }
        relevance
    }

    pub(super) fn both_ways(&self, seeds: &[(PollId, f32)]) -> Relevance {
        self.backward(seeds).iter().zip(self.forward(seeds)).map(|(a, b)| a.max(b)).collect()
    }
}

/// The event at which the request that `served` serves left its caller.
pub(super) fn sending_of(record: &Record, served: EventId) -> Option<EventId> {
    let Payload::Served(_, request, _) = &record[served].payload else { return None };
    let is_it = |event: &Event| matches!(&event.payload, Payload::Request(_, sent) if Arc::ptr_eq(sent, request));
    record.events[..served.0].iter().rposition(is_it).map(EventId)
}

/// The events and polls from a broken promise to the start of the oracle's last recovery.
fn after_the_promise(record: &Record) -> Option<(Range<EventId>, Range<PollId>)> {
    let promise = record.hypothetical_crash()?.event?;
    let (recovery, _) =
        record.iter().rfind(|(_, e)| matches!(e.payload, Payload::Hypothetical(..)))?;
    let polls = PollId(record[promise].poll?.0 + 1)..record[recovery].poll?;
    Some((EventId(promise.0 + 1)..recovery, polls))
}

/// The writes so far to each file or key of each lane. A shared log counts as one file.
#[derive(Default)]
struct Writes<'a>(BTreeMap<(Lane, &'a str), Vec<EventId>>);

impl<'a> Writes<'a> {
    /// Takes note of the next event, and gives the writes that it has read.
    fn seen_by(&mut self, record: &'a Record, id: EventId) -> Vec<EventId> {
        let event = &record[id];
        let lane = match record.hypothetical_crash() {
            // The oracle reads a copy of the disk on which the promise was made.
            Some(crash) if Some(id) > crash.event => crash.lane,
            _ => event.lane,
        };
        let mut names = Vec::from_iter(event.payload.entities().into_iter().map(Entity::name));
        if names.is_empty() {
            names.push("");
        }
        let is_listing = match &event.payload {
            Payload::Disk(call, _) if call.action.is_sync() => return Vec::new(),
            Payload::Disk(call, _) => call.action == Action::List,
            Payload::Served(_, request, _) => matches!(**request, Request::List(_)),
            _ => return Vec::new(),
        };
        if event.payload.changes_storage() {
            if let (Payload::Disk(..), [from, to]) = (&event.payload, &names[..]) {
                let moved = self.0.remove(&(lane, from)).unwrap_or_default();
                self.0.insert((lane, to), moved);
            }
            names.iter().for_each(|name| self.0.entry((lane, name)).or_default().push(id));
            return Vec::new();
        }
        let entries = self.0.range((lane, names[0])..).take_while(|((on, name), _)| {
            *on == lane && if is_listing { name.starts_with(names[0]) } else { *name == names[0] }
        });
        let searched = if is_listing { 1 } else { WRITES_SEARCHED };
        let writes = entries.flat_map(|(_, writes)| writes.iter().rev().take(searched).copied());
        let mut seen = Vec::from_iter(writes.filter(|write| overlaps(&record[*write], event)));
        seen.sort_unstable();
        seen.split_off(seen.len().saturating_sub(WRITES_PER_READ))
    }
}

fn overlaps(write: &Event, read: &Event) -> bool {
    match (&write.payload, &read.payload) {
        (Payload::Disk(write, _), Payload::Disk(read, _)) => match (&write.action, &read.action) {
            (Action::Write(a), Action::Read(b)) => a.start < b.end && b.start < a.end,
            _ => true,
        },
        _ => true,
    }
}
