//! The way by which a wrong answer came over the network, from the client's request to its verdict.

use crate::record::{EventId, PollId, Record};

/// A request that passes through more polls than this is not followed.
const POLLS_MAX: usize = 400;

#[derive(Default)]
pub(super) struct Answer {
    /// The polls on the way, with the latest first.
    pub(super) polls: Vec<PollId>,
    /// The write that gave the answer, and the one that asked for it.
    pub(super) writes: Vec<EventId>,
}

impl Answer {
    /// The result is empty unless the violation was raised on an answer that came over a TCP stream.
    pub(super) fn behind(violation: Option<PollId>, record: &Record) -> Self {
        let mut answer = Self::default();
        let mut client = None;
        let cause = |poll: &PollId| {
            record[*poll].woken_by.as_ref().map(|by| by.poll).or(record[*poll].previous)
        };
        for poll in std::iter::successors(violation, cause).take(POLLS_MAX) {
            answer.polls.push(poll);
            let Some(write) = record[poll].woken_by.as_ref().and_then(|by| by.write) else {
                continue;
            };
            let is_request = record[write].lane == *client.get_or_insert(record[poll].lane);
            if answer.writes.is_empty() || is_request {
                answer.writes.push(write);
            }
            if is_request {
                return answer;
            }
        }
        Self::default()
    }
}
