//! Which tasks are stuck when a run's time is up, where, and on what.
//!
//! Most live tasks are merely idle: they wait for work, or tick. Those that wait for something in
//! particular, or that repeat a call without getting anywhere, come first, and of those the ones that deal
//! with what the violation names. From there the explanation follows who waits for whom.

use std::collections::{BTreeMap, BTreeSet};

use super::source::{Place, Sources};
use super::subject::{has_miscarried, mentions};
use crate::record::{Entity, Event, Lane, Payload, PollId, Record, Stack, TaskId, Wait};
use crate::run::Outcome;
use crate::words::count;

const TASKS_MAX: usize = 4;
const TASKS_SHOWN: usize = 2;
const FRAMES_SHOWN: usize = 6;
/// How many of a task's latest events are searched for the subject.
const EVENTS_READ: usize = 30;
const INNER_AWAITS: usize = 7;
/// A future that is still at work must not crowd out the one beside it that has long been stuck.
const INNER_AWAITS_OF_FILE: usize = 2;
const INNER_POLLS: usize = 32;
/// A call that is made this often in the last part of the run is being repeated.
const REPEATS_MIN: usize = 3;
/// A task that was polled in this last part of the run is still active.
const RECENT: (u64, u64) = (3, 4);

/// What a task waits for, from the least telling to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Awaited {
    Timer,
    Work,
    Network,
    Unknown,
    Task,
    Signal,
    Room,
    Reply,
    Futures,
    Disk,
    Service,
}

impl Awaited {
    /// Pieces of the paths and names of the library frames that each kind of wait goes through.
    const FRAMES: [(&str, Self); 12] = [
        ("world/services", Self::Service),
        ("world/fs.rs", Self::Disk),
        ("world/net.rs", Self::Network),
        ("world/engine", Self::Timer),
        ("futures_unordered", Self::Futures),
        ("env/task.rs", Self::Task),
        ("semaphore", Self::Room),
        ("mutex.rs", Self::Room),
        ("mpsc", Self::Work),
        ("oneshot", Self::Reply),
        ("watch", Self::Signal),
        ("notify", Self::Signal),
    ];

    fn at(stack: &Stack, sources: &Sources) -> Self {
        let frames = sources.frames_in_libraries(stack);
        let found = Self::FRAMES.iter().find(|(piece, _)| frames.iter().any(|f| f.contains(piece)));
        found.map_or(Self::Unknown, |(_, awaited)| *awaited)
    }

    fn words(self) -> &'static str {
        match self {
            Self::Timer => "a timer",
            Self::Work => "a message on a channel",
            Self::Network => "the network",
            Self::Unknown => "a future",
            Self::Task => "another task to end",
            Self::Signal => "a notification, or a change of a watched value",
            Self::Room => "a lock, a permit or room in a channel",
            Self::Reply => "a reply from another task",
            Self::Futures => "one of several futures",
            Self::Disk => "the disk",
            Self::Service => "a service's answer",
        }
    }
}

/// How a task fares, from the least suspect to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    /// The task ticks, or waits for work.
    Idle,
    /// The task makes the same call again and again.
    Repeating,
    /// The task waits for another task.
    Blocked,
    /// The task waits for the disk or a service.
    Unanswered,
    /// The task keeps meeting errors.
    Failing,
}

pub(super) struct StuckTask {
    pub(super) last_poll: PollId,
    /// The poll of its last event. A later one may have done nothing but go back to waiting.
    last_busy_poll: Option<PollId>,
    /// The task's async stack, with the innermost frame first.
    pub(super) places: Vec<Place>,
    /// If it waits for a set of futures, the last lines at which any of them waited.
    pub(super) inner_waits: Vec<Place>,
    awaited: Awaited,
    /// Whether it still wakes up, without getting anywhere.
    is_active: bool,
    /// The errors that it has met in the last part of the run.
    recent_errors: usize,
    /// Whether any call on its node has failed.
    node_has_failed: bool,
    /// Whether the violation names its node, and something that it has dealt with.
    is_on_named_node: bool,
    has_subject: bool,
    /// The call that it has made most often in the last part of the run, with that number.
    repeated: Option<(String, usize)>,
    /// The task that has last woken it, and so the one that it is likely to wait for.
    supplier: Option<TaskId>,
}

/// The violation's message, and the subjects of the run that it names.
struct Named<'a> {
    message: &'a str,
    subjects: BTreeSet<&'a str>,
}

impl<'a> Named<'a> {
    fn of(Outcome { record, violation, .. }: &'a Outcome) -> Self {
        let message = violation.as_ref().map_or("", |violation| &violation.message);
        let entities = record.events.iter().flat_map(|event| event.payload.entities());
        let mut subjects = BTreeSet::from_iter(
            entities.filter(|entity| matches!(entity, Entity::Subject(_))).map(Entity::name),
        );
        subjects.retain(|subject| mentions(message, subject));
        subjects.extend(violation.iter().filter_map(|violation| violation.subject.as_deref()));
        Self { message, subjects }
    }

    fn is_in(&self, text: &str) -> bool {
        self.subjects.iter().any(|subject| mentions(text, subject))
    }
}

/// The call that a task repeats most, of those that a healthy task would not: a write that miscarries, the
/// very same write, or a call about a subject that is stuck.
fn repeated_call<'a>(
    events: impl Iterator<Item = &'a Event>,
    record: &Record,
    named: &Named<'_>,
) -> Option<(String, usize)> {
    let mut counts = BTreeMap::<String, usize>::new();
    for event in events {
        let writes = match &event.payload {
            Payload::Request(_, request) => request.writes(),
            Payload::Message(..) => false,
            Payload::Disk(call, _) => !call.action.is_sync() && event.payload.changes_storage(),
            _ => continue,
        };
        let text = record.brief_text(event);
        if writes || has_miscarried(event) || named.is_in(&text) {
            *counts.entry(text).or_default() += 1;
        }
    }
    counts.into_iter().filter(|(_, count)| *count >= REPEATS_MIN).max_by_key(|(_, count)| *count)
}

fn supplier_of(last_poll: PollId, record: &Record) -> Option<TaskId> {
    let polls = std::iter::successors(Some(last_poll), |poll| record[*poll].previous);
    let mut wakers = polls.filter_map(|poll| record[record[poll].woken_by.as_ref()?.poll].task);
    wakers.find(|waker| Some(*waker) != record[last_poll].task)
}

impl StuckTask {
    fn new(wait: &Wait, record: &Record, named: &Named<'_>, sources: &Sources) -> Option<Self> {
        let waits = wait
            .stacks
            .iter()
            .map(|stack| (Awaited::at(stack, sources), sources.own_frames(stack)));
        let (awaited, places) = waits.max_by_key(|(awaited, places)| (*awaited, places.len()))?;
        let end = record.events.last()?.at.ticks();
        let recently = end / RECENT.1 * RECENT.0;
        let poll = &record[wait.last_poll];
        let recent = record.events.iter().rev().take_while(|event| event.at.ticks() >= recently);
        let recent = recent.filter(|event| event.task == poll.task);
        let recent_errors = recent.clone().filter(|event| event.payload.is_error()).count();
        let mut latest =
            record.events.iter().rev().filter(|event| event.task == poll.task).take(EVENTS_READ);
        let is_active = poll.at.ticks() >= recently;
        let node_has_failed =
            record.events.iter().any(|e| e.lane == poll.lane && e.payload.is_error());
        (!places.is_empty()).then_some(Self {
            last_poll: wait.last_poll,
            last_busy_poll: record
                .events
                .iter()
                .rfind(|e| e.task == poll.task)
                .and_then(|e| e.poll),
            places,
            inner_waits: Vec::new(),
            awaited,
            is_active,
            recent_errors,
            node_has_failed,
            is_on_named_node: mentions(named.message, record.name(poll.lane)),
            has_subject: latest.any(|event| named.is_in(&record.brief_text(event))),
            repeated: repeated_call(recent, record, named),
            supplier: supplier_of(wait.last_poll, record),
        })
    }

    fn state(&self) -> State {
        match self.awaited {
            _ if self.recent_errors > 0 => State::Failing,
            _ if self.repeated.is_some() => State::Repeating,
            _ if self.is_active => State::Idle,
            Awaited::Disk | Awaited::Service => State::Unanswered,
            Awaited::Timer | Awaited::Work | Awaited::Network => State::Idle,
            _ => State::Blocked,
        }
    }

    /// Higher for a task that is more likely to hold the others up. Of the blocked ones that is
    /// one on a node that has met an error, and then the latest, since those that wait all the time
    /// began early.
    fn rank(&self, sources: &Sources) -> impl Ord + use<> {
        let under_test = self.places.iter().any(|place| sources.is_under_test(&place.file));
        // The test's own waits only follow from those of the code under test.
        let is_hidden = self.awaited == Awaited::Futures && !self.is_active;
        let is_near = (
            self.state() > State::Idle,
            self.is_on_named_node,
            self.state() > State::Blocked,
            self.has_subject,
        );
        (under_test || is_hidden, is_near, self.state(), self.node_has_failed, self.last_poll)
    }

    fn waits_for(&self, other: &Self, record: &Record) -> bool {
        self.state() == State::Blocked
            && self.supplier.is_some()
            && self.supplier == record[other.last_poll].task
    }

    /// The polls that tell where it waits, in order. A set of futures polls only those that were
    /// woken, so its last poll may say nothing of the one that is stuck.
    pub(super) fn telling_polls(&self) -> impl Iterator<Item = PollId> + use<> {
        let last = self.last_poll;
        let busy =
            self.last_busy_poll.filter(|busy| *busy < last && self.awaited == Awaited::Futures);
        busy.into_iter().chain([last])
    }

    /// Those and its other latest polls, in order.
    pub(super) fn latest_polls(&self, record: &Record) -> BTreeSet<PollId> {
        let latest = std::iter::successors(Some(self.last_poll), |poll| record[*poll].previous);
        latest.take(INNER_POLLS).chain(self.telling_polls()).collect()
    }

    /// A set of futures hides their stacks, so this notes the last lines of `executed` that await.
    /// Lines of the code under test come first, and each function comes once.
    pub(super) fn look_inside(&mut self, executed: &[Place], sources: &Sources) {
        if self.awaited == Awaited::Futures {
            let awaits = |place: &&Place| sources.line(place).is_some_and(|l| l.contains(".await"));
            let mut awaits = Vec::from_iter(executed.iter().rev().filter(awaits));
            awaits.sort_by_key(|place| !sources.is_under_test(&place.file));
            let mut functions = BTreeSet::new();
            awaits.retain(|place| functions.insert(&place.function));
            let mut files = BTreeMap::<&str, usize>::new();
            awaits.retain(|place| {
                let count = files.entry(&place.file).or_default();
                *count += 1;
                *count <= INNER_AWAITS_OF_FILE
            });
            self.inner_waits.extend(awaits.into_iter().take(INNER_AWAITS).cloned());
        }
    }

    /// `who` is the start of the first sentence, such as "A task".
    fn sentences(&self, who: &str, record: &Record) -> Vec<String> {
        let poll = &record[self.last_poll];
        let node = record.name(poll.lane);
        let since = poll.at;
        let is_request =
            |e: &&Event| e.task == poll.task && matches!(e.payload, Payload::Request(..));
        let awaited = match record.events.iter().rfind(is_request) {
            Some(request) if self.awaited == Awaited::Service => {
                let text = record.brief_text(request);
                format!("the answer to its request of {} {text}", request.at)
            }
            _ => self.awaited.words().to_owned(),
        };
        let mut lines = vec![match (self.recent_errors, &self.repeated) {
            (0, None) => format!("{who} on {node} has waited since {since} for {awaited}:"),
            (0, Some((call, times))) => format!(
                "{who} on {node} has made the same call {times} times in the last quarter of the run ({call}), \
                 and now waits for {awaited}:"
            ),
            (errors, _) => format!(
                "{who} on {node} has met {} in the last quarter of the run, and now waits for {awaited}:",
                count(errors, "error")
            ),
        }];
        lines.extend(self.places.iter().take(FRAMES_SHOWN).map(|place| format!("  {place}")));
        if !self.inner_waits.is_empty() {
            lines.push("In its last steps, some of those futures reached these waits:".to_owned());
            lines.extend(self.inner_waits.iter().map(|place| format!("  {place}")));
        }
        lines
    }
}

/// The tasks that are most likely to be stuck, with the likeliest first and one for each line.
pub(super) fn tasks(outcome: &Outcome, sources: &Sources) -> Vec<StuckTask> {
    let record = &outcome.record;
    if record.waits.is_empty() {
        return Vec::new();
    }
    let named = Named::of(outcome);
    let waits =
        record.waits.iter().filter_map(|wait| StuckTask::new(wait, record, &named, sources));
    let mut all = Vec::from_iter(waits);
    all.sort_by_cached_key(|task| std::cmp::Reverse(task.rank(sources)));
    let supplier =
        all.first().and_then(|first| all.iter().position(|task| first.waits_for(task, record)));
    if let Some(index) = supplier {
        all[1..=index].rotate_right(1);
    }
    let mut chosen: Vec<StuckTask> = Vec::new();
    for task in all {
        if chosen.len() < TASKS_MAX && chosen.iter().all(|other| other.places[0] != task.places[0])
        {
            chosen.push(task);
        }
    }
    chosen
}

/// Says nothing unless the run's time was up.
pub(super) fn sentences(tasks: &[StuckTask], record: &Record, sources: &Sources) -> Vec<String> {
    if record.waits.is_empty() {
        return Vec::new();
    }
    let lane_of = |task: &StuckTask| record[task.last_poll].lane;
    let Some(first) = tasks.first().filter(|task| task.state() > State::Idle) else {
        let last_write = record.events.iter().rfind(|event| event.payload.changes_storage());
        let last_write = last_write.map(|event| format!("The last write came at {}.", event.at));
        let idle =
            tasks.first().map(|_| "No task is blocked: each ticks or waits for work.".to_owned());
        return idle
            .into_iter()
            .chain(last_write)
            .chain([last_error(None, record, sources)])
            .collect();
    };
    // Tasks that wait for each other are on one node. Those of other nodes may well be healthy.
    let is_shown = |task: &&StuckTask| {
        task.state() == first.state()
            && (task.state() > State::Blocked || lane_of(task) == lane_of(first))
    };
    let shown = tasks.iter().filter(|task| is_shown(task) || first.waits_for(task, record));
    let shown = shown.take(TASKS_SHOWN).flat_map(|task| {
        let who =
            if first.waits_for(task, record) { "The task that last woke it" } else { "A task" };
        task.sentences(who, record)
    });
    shown.chain([last_error(Some(lane_of(first)), record, sources)]).collect()
}

/// The last error on this lane, or else on any.
pub(super) fn last_error(lane: Option<Lane>, record: &Record, sources: &Sources) -> String {
    let is_error =
        |event: &&Event| lane.is_none_or(|lane| lane == event.lane) && event.payload.is_error();
    let Some(error) = record.events.iter().rfind(is_error) else {
        return format!(
            "No call on {} has failed.",
            lane.map_or("any node", |lane| record.name(lane))
        );
    };
    let place =
        error.origin.stack().and_then(|stack| sources.users_first(stack).into_iter().next());
    let line = place.map(|place| format!("{}:{}", place.file, place.line)).or(error.origin.line());
    let line = line.map(|line| format!(" ({line})")).unwrap_or_default();
    let node = record.name(error.lane);
    let text = record.brief_text(error);
    format!("The last error on {node} came at {}{line}: {text}", error.at)
}
