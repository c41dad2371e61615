//! Follows the phase of each changefeed, so that an operator's calls can be judged.

use crate::checkers::no_phantom;
use crate::models::{capture_key, json_at};
use crate::prelude::*;

/// Every change to a changefeed's definition, in order, with the phase that it has left.
#[derive(Default)]
pub struct PhaseLog(Vec<(String, Option<String>)>);

impl PhaseLog {
    pub fn observe(&mut self, change: MetaChange<'_>) -> Verdict {
        for key in change.changes.keys.iter().filter_map(|(key, _)| capture_key(key)) {
            let Some(feed) = key.strip_prefix("changefeed/info/") else { continue };
            let phase = json_at(change.state, key)["phase"].as_str().map(str::to_owned);
            no_phantom::check_phase(feed, self.now(feed), phase.as_deref())?;
            self.0.push((feed.to_owned(), phase));
        }
        Ok(())
    }

    /// `None` if there is no such changefeed.
    pub fn now(&self, feed: &str) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| name == feed)?.1.as_deref()
    }

    /// Marks the present moment, for [`since`](Self::since).
    pub fn mark(&self) -> usize {
        self.0.len()
    }

    /// The phases that a changefeed has been given since a mark.
    pub fn since(&self, mark: usize, feed: &str) -> impl Iterator<Item = Option<&str>> {
        self.0[mark..]
            .iter()
            .filter(move |(name, _)| name == feed)
            .map(|(_, phase)| phase.as_deref())
    }
}
