//! What a violation is about: the history of its file or key, and where its wrong value came from.

use super::graph::{Graph, sending_of};
use super::source::Sources;
use crate::record::{Entity, Event, EventId, Kind, Lane, Payload, Request, written};
use crate::run::Outcome;
use crashlab_disk::Action;

/// A shorter name of a file or a key, or a shorter value, could be in a message by chance.
pub(super) const NAME_LEN_MIN: usize = 6;
const LATEST_CHANGES: usize = 2;

/// Whether `name` is in the text, and not as a part of a longer word or number.
pub(super) fn mentions(text: &str, name: &str) -> bool {
    last_mention(text, name).is_some()
}

/// Where in the text the last such mention ends.
fn last_mention(text: &str, name: &str) -> Option<usize> {
    let last = text.rmatch_indices(name).find(|&(at, _)| {
        !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + name.len()..].starts_with(char::is_alphanumeric)
    });
    last.map(|(at, _)| at + name.len())
}

/// Whether the call was refused, has failed, or was given up by its caller.
pub(super) fn has_miscarried(event: &Event) -> bool {
    match &event.payload {
        Payload::Served(_, request, Some(_)) | Payload::CallFailed(_, request, _) => {
            request.writes()
        }
        Payload::Disk(call, Some(_)) => event.payload.is_error() && !call.action.only_reads(),
        _ => false,
    }
}

fn deletes(event: &Event, name: &str) -> bool {
    match &event.payload {
        Payload::Disk(call, None) => {
            call.path == name && matches!(call.action, Action::RemoveFile | Action::RenameTo(_))
        }
        Payload::Served(_, request, None) => match &**request {
            Request::Commit(txn) => txn.writes.iter().any(|it| written(it) == Some((name, None))),
            other => matches!(other, Request::Delete(_)),
        },
        _ => false,
    }
}

/// The file or key that the violation names, or else the one whose change has broken the invariant.
fn stored_object<'a>(
    Outcome { record, violation, .. }: &'a Outcome,
    graph: &Graph,
) -> Option<Entity<'a>> {
    let violation = violation.as_ref()?;
    let last_poll = record.events.iter().rfind(|e| e.payload.kind() == Kind::Violation)?.poll;
    let changes =
        record.iter().rev().filter(|(id, e)| graph.counts(*id) && e.payload.changes_storage());
    let is_named = |entity: &Entity<'_>| {
        let name = entity.name();
        violation.subject.as_deref() == Some(name)
            || name.len() >= NAME_LEN_MIN && mentions(&violation.message, name)
    };
    let named = changes.clone().flat_map(|(_, event)| event.payload.entities()).find(is_named);
    let mut breaking = changes.take(1).filter(|(_, event)| event.poll == last_poll);
    named.or_else(|| breaking.next()?.1.payload.entities().into_iter().next())
}

/// The file that a program's output names last, and the node that has it. Programs often leave out the folder,
/// and each node has a file of that name, so one on the node that has failed comes first.
fn file_of_program(Outcome { record, violation, .. }: &Outcome) -> Option<(Entity<'_>, Lane)> {
    let message = &violation.as_ref()?.message;
    let headline = message.lines().next()?;
    // Only the first word of the details counts, since "a" is both an article and a usual name of a node.
    let failed_node = headline.split_once("; ").and_then(|(_, details)| details.split(' ').next());
    let changes = record.events.iter().filter(|event| event.payload.changes_storage());
    let files = changes.flat_map(|e| e.payload.entities().into_iter().map(|file| (file, e.lane)));
    let named = files.filter_map(|(file, node)| {
        let name = file.name().rsplit('/').next().filter(|name| name.len() >= NAME_LEN_MIN)?;
        let rank = (failed_node == Some(record.name(node)), last_mention(message, name)?);
        Some((rank, mentions(message, file.name()), (file, node)))
    });
    named.max_by_key(|(rank, is_whole_path, _)| (*rank, *is_whole_path)).map(|(.., found)| found)
}

/// The decisive events of that object: its last changes, its last deletion, and the last call on it that miscarried.
pub(super) fn history(outcome: &Outcome, graph: &Graph, sources: &Sources) -> Vec<EventId> {
    let file = sources.is_recorded().then(|| file_of_program(outcome)).flatten();
    let object = file.map(|(file, _)| file).or_else(|| stored_object(outcome, graph));
    let Some(object) = object else { return Vec::new() };
    let events = outcome.record.iter().rev();
    let events = events.filter(|(_, event)| file.is_none_or(|(_, node)| event.lane == node));
    let own = events.filter(|(id, e)| graph.counts(*id) && e.payload.entities().contains(&object));
    let changes = own.clone().filter(|(_, event)| event.payload.changes_storage());
    let deletion = changes.clone().find(|(_, event)| deletes(event, object.name()));
    let miscarriage = own.clone().find(|(_, event)| has_miscarried(event));
    changes.take(LATEST_CHANGES).chain(deletion).chain(miscarriage).map(|(id, _)| id).collect()
}

/// The long numbers and names of a text, which are too particular to be there by chance.
fn values(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| word.len() >= NAME_LEN_MIN && word.contains(|c: char| c.is_ascii_digit()))
}

/// The event in which a value of the violation's message first left the code that computed it. Of several
/// values it takes the newest, since an older one has been right for longer.
pub(super) fn origin_of_value(Outcome { record, violation, .. }: &Outcome) -> Option<EventId> {
    // The numbers in a program's quoted output are mostly process ids and times.
    let lines = violation.as_ref()?.message.lines();
    let own_lines = lines.filter(|line| !line.trim_start().starts_with('|'));
    let mut unseen = Vec::from_iter(own_lines.flat_map(values));
    let mut origin = None;
    for (id, event) in record.iter() {
        if unseen.is_empty() {
            break;
        } else if matches!(event.payload.kind(), Kind::Disk | Kind::Remote) {
            let text = record.text(event);
            let before = unseen.len();
            unseen.retain(|value| !mentions(&text, value));
            if unseen.len() < before {
                origin = Some(sending_of(record, id).unwrap_or(id));
            }
        }
    }
    origin
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_counts_only_as_a_whole() {
        assert!(mentions("node-1 and node-2 hold table 2, since 1 s", "table 2"));
        assert!(!mentions("node-1 holds table 21", "table 2"));
        assert!(!mentions("it is unstable 2", "table 2"));
    }

    #[test]
    fn only_long_words_with_a_digit_are_values() {
        let found = values("node-1 has stored 4711002 in CDC0003.json, instead of 17");
        assert_eq!(Vec::from_iter(found), ["4711002", "CDC0003"]);
    }
}
