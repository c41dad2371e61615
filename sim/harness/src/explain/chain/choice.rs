//! Which events a chain shows.

use std::collections::{BTreeMap, BTreeSet};

use crashlab_disk::{Action, Call};

use crate::explain::graph::{Graph, sending_of};
use crate::explain::leads::{Lead, Leads};
use crate::explain::source::Sources;
use crate::explain::subject::{history, mentions};
use crate::record::{Effect, Event, EventId, Kind, Lane, Payload, Record, Request};
use crate::run::Outcome;

/// A chain is filled up to this length with the most relevant events.
const LENGTH: usize = 9;
/// How many events of each lead it has in any case.
const REQUIRED: [(Lead, usize); 10] = [
    (Lead::Early, 1),
    (Lead::Origin, 1),
    (Lead::Answer, 2),
    (Lead::Violation, 1),
    (Lead::Loss, 2),
    (Lead::Promise, 1),
    (Lead::Fault, 4),
    (Lead::Error, 1),
    (Lead::Subject, 3),
    (Lead::Write, 1),
];
/// One holder takes a thing and gives it up, and another takes it.
const HANDOVER_STEPS: usize = 3;
/// A key that is put more often than this is meant to be replaced.
const RARE_PUTS_MAX: usize = 2;
/// The filling takes no event with less than this share of the best score.
const FILLING_SCORE_MIN: f32 = 0.35;
/// How many events the filling takes from one line.
const PER_LINE: usize = 2;

pub(super) fn choose(
    outcome: &Outcome,
    graph: &Graph,
    leads: &Leads,
    sources: &Sources,
) -> BTreeSet<EventId> {
    let record = &outcome.record;
    let required = REQUIRED.iter().flat_map(|(lead, most)| leads.events(*lead).iter().take(*most));
    let mut chosen: BTreeSet<EventId> = required.copied().collect();
    chosen.extend(rare_replacement(record, graph));
    chosen.extend(handover(outcome, graph));
    chosen.extend(history(outcome, graph, sources));
    let promise = leads.events(Lead::Promise).first();
    chosen.extend(promise.into_iter().flat_map(|promise| last_words_before(record, *promise)));
    chosen.extend(
        leads.events(Lead::Fault).iter().filter_map(|fault| struck_request(record, *fault)),
    );
    chosen.extend(
        leads.events(Lead::Fault).iter().filter_map(|fault| read_of_damage(record, *fault)),
    );
    // The request that broke the invariant is shown as it leaves too, since much can happen on its way.
    let last_write = leads.events(Lead::Write).first();
    chosen.extend(last_write.and_then(|write| sending_of(record, *write)));

    // The routine of the oracle's recovery tells nothing.
    let promise = record.hypothetical_crash().and_then(|crash| crash.event);
    let is_routine =
        |id, e: &Event| promise.is_some_and(|at| id > at) && e.payload.kind() == Kind::Disk;
    let candidates = record.iter().filter(|(id, e)| graph.counts(*id) && !is_routine(*id, e));
    let scored = candidates.filter_map(|(id, e)| Some((interest(e) * leads.total(e.poll?), id)));
    let mut scored = Vec::from_iter(scored.filter(|(score, _)| *score > 0.0));
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
    let least = scored.first().map_or(0.0, |(best, _)| best * FILLING_SCORE_MIN);
    for (score, id) in scored {
        if chosen.len() >= LENGTH || score < least {
            break;
        }
        let likeness =
            |event: &Event| (event.origin.site(), std::mem::discriminant(&event.payload));
        let alike =
            chosen.iter().filter(|other| likeness(&record[**other]) == likeness(&record[id]));
        let is_repeat =
            chosen.iter().any(|other| record.text(&record[*other]) == record.text(&record[id]));
        if alike.count() < PER_LINE && !is_repeat {
            chosen.insert(id);
        }
    }
    chosen
}

/// How much an event of this kind tells a reader.
fn interest(event: &Event) -> f32 {
    match &event.payload {
        payload if payload.is_error() => 1.0,
        Payload::Served(_, request, Some(_)) if request.writes() => 1.0,
        Payload::Invoked(_) | Payload::Fault(..) | Payload::Hypothetical(..) => 1.0,
        Payload::LeaseExpired(_) | Payload::Assigned { .. } => 1.0,
        payload if payload.changes_storage() => 0.8,
        Payload::Replied(..) | Payload::Note { .. } | Payload::Published { .. } => 0.6,
        Payload::Probe(_) | Payload::ProcessStarted | Payload::ProcessExited => 0.5,
        Payload::Disk(..) | Payload::Served(..) | Payload::Message(..) => 0.3,
        _ => 0.0,
    }
}

/// The last probe and the last published value that came at the very moment of a promise.
fn last_words_before(record: &Record, promise: EventId) -> Vec<EventId> {
    let earlier = record.iter().rev().skip_while(|(id, _)| *id >= promise);
    let at_once = earlier.take_while(|(_, event)| {
        !matches!(event.payload.kind(), Kind::Disk | Kind::Remote | Kind::Op)
    });
    let last = |wanted: fn(&Payload) -> bool| {
        at_once.clone().find(|(_, e)| wanted(&e.payload)).map(|(id, _)| id)
    };
    let probe = last(|said| matches!(said, Payload::Probe(_)));
    probe.into_iter().chain(last(|said| matches!(said, Payload::Published { .. }))).collect()
}

/// The request that this fault of a service struck.
fn struck_request(record: &Record, fault: EventId) -> Option<EventId> {
    let Event { lane, poll, .. } = &record[fault];
    let earlier = record.iter().rev().skip_while(|(id, _)| *id >= fault);
    let mut same_poll = earlier.take_while(|(_, event)| event.poll == *poll);
    same_poll
        .find(|(_, e)| matches!(e.payload, Payload::Request(to, _) if to == *lane))
        .map(|(id, _)| id)
}

/// The first read of the bytes that this event damaged, if it did.
fn read_of_damage(record: &Record, fault: EventId) -> Option<EventId> {
    let Payload::Fault(_, Effect::Damage(file, damaged)) = &record[fault].payload else {
        return None;
    };
    let reads_it = |event: &Event| match &event.payload {
        Payload::Disk(Call { path, action: Action::Read(read) }, None) => {
            **path == **file && read.start < damaged.end && damaged.start < read.end
        }
        _ => false,
    };
    record.iter().skip(fault.0).find(|(_, event)| reads_it(event)).map(|(id, _)| id)
}

/// The last changes of hands of something that the violation names, and the write that made the last.
fn handover(Outcome { record, violation, .. }: &Outcome, graph: &Graph) -> Vec<EventId> {
    let Some(violation) = violation else { return Vec::new() };
    let taken = record.iter().rev().filter(|(id, _)| graph.counts(*id)).filter_map(|(id, e)| {
        match &e.payload {
            Payload::Assigned { subject, .. } if mentions(&violation.message, subject) => Some(id),
            _ => None,
        }
    });
    let mut events = Vec::from_iter(taken.take(HANDOVER_STEPS));
    let change = events.first().and_then(|last| {
        let same_poll = record
            .iter()
            .rev()
            .skip_while(|(id, _)| id >= last)
            .take_while(|(_, e)| e.poll == record[*last].poll);
        same_poll.filter(|(_, e)| e.payload.changes_storage()).map(|(id, _)| id).next()
    });
    events.extend(change);
    events
}

/// The two puts of the latest key that was put twice with different data, and no more often.
fn rare_replacement(record: &Record, graph: &Graph) -> Vec<EventId> {
    let mut puts: BTreeMap<(Lane, &str), Vec<_>> = BTreeMap::new();
    for (id, event) in record.iter().filter(|(id, _)| graph.counts(*id)) {
        if let Some((key, data)) = put_of(event) {
            puts.entry((event.lane, key)).or_default().push((id, data));
        }
    }
    let rare = puts.values().filter(|puts| puts.len() == RARE_PUTS_MAX && puts[0].1 != puts[1].1);
    let latest = rare.max_by_key(|puts| puts[1].0);
    latest.into_iter().flatten().map(|(id, _)| *id).collect()
}

/// The key and data of a put that has taken effect.
pub(super) fn put_of(event: &Event) -> Option<(&str, &[u8])> {
    let Payload::Served(_, request, None) = &event.payload else { return None };
    let Request::Put(key, data, _) = &**request else { return None };
    Some((key.as_str(), data))
}
