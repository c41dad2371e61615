//! Follows the phase of each changefeed, so that an operator's calls can be judged.

use crate::checkers::no_phantom;
use crate::models::{capture_key, json_at};
use crate::prelude::*;

/// Every change to a changefeed's definition, in order, with the phase that it has left.
#[derive(Default)]
pub struct PhaseLog {
    changes: Vec<(String, Option<String>)>,
    /// How often it has been told that it has missed revisions.
    gaps: usize,
}

/// A moment in a [`PhaseLog`].
#[derive(Clone, Copy)]
pub struct Mark {
    pub changes: usize,
    gaps: usize,
}

impl PhaseLog {
    pub fn observe(&mut self, change: MetaChange<'_>) -> Verdict {
        for key in change.changes.keys.iter().filter_map(|(key, _)| capture_key(key)) {
            let Some(feed) = key.strip_prefix("changefeed/info/") else { continue };
            let phase = json_at(change.state, key)["phase"].as_str().map(str::to_owned);
            no_phantom::check_phase(feed, self.now(feed), phase.as_deref())?;
            self.changes.push((feed.to_owned(), phase));
        }
        Ok(())
    }

    /// `None` if there is no such changefeed.
    pub fn now(&self, feed: &str) -> Option<&str> {
        self.changes.iter().rfind(|(name, _)| name == feed)?.1.as_deref()
    }

    pub fn note_gap(&mut self) {
        self.gaps += 1;
    }

    /// Marks the present moment, for [`may_have_become`](Self::may_have_become).
    pub fn mark(&self) -> Mark {
        Mark { changes: self.changes.len(), gaps: self.gaps }
    }

    /// Whether a changefeed has been given such a phase since a mark, or may have been in a missed revision.
    pub fn may_have_become(
        &self,
        mark: Mark,
        feed: &str,
        is_such: impl Fn(Option<&str>) -> bool,
    ) -> bool {
        let mut given = self.changes[mark.changes..].iter().filter(|(name, _)| name == feed);
        self.gaps > mark.gaps || given.any(|(_, phase)| is_such(phase.as_deref()))
    }
}
