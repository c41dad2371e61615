//! The polls of tasks. Tasks also act on each other through channels, which makes no event, so an
//! explanation follows cause and effect from poll to poll.

use serde::{Deserialize, Serialize};

use super::{EventId, Lane, Moment, Stack, TaskId};

/// A poll's index in its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PollId(pub(crate) usize);

/// One poll of one task. An event outside every task counts as a poll of its own.
#[derive(Clone, Debug)]
pub struct TaskPoll {
    pub at: Moment,
    pub lane: Lane,
    pub task: Option<TaskId>,
    /// The task's poll before this one.
    pub previous: Option<PollId>,
    /// The poll that woke or spawned the task. A timer leaves none.
    pub woken_by: Option<Wakeup>,
}

#[derive(Clone, Debug)]
pub struct Wakeup {
    pub poll: PollId,
    /// Where that poll did it, if its stacks were asked for.
    pub stack: Option<Stack>,
    /// The write to a TCP stream by which it did, if that is how.
    pub write: Option<EventId>,
}

/// A task that was still waiting when the run's time was up.
#[derive(Clone, Debug)]
pub struct Wait {
    pub last_poll: PollId,
    /// A stack for each thing that it waits for. A `select!` has several.
    pub stacks: Vec<Stack>,
}
