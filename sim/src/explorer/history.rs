//! The operations that a workload performs, and what had become of them at a crash.

use std::fmt::{self, Debug};

use super::Verdict;
use super::life::Witness;

/// The operations that the workload has yet to perform.
pub struct Ops<'a, Op> {
    pub(super) rest: std::slice::Iter<'a, Op>,
    pub(super) witness: &'a Witness,
}

impl<Op: Debug> Debug for Ops<'_, Op> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.rest.clone()).finish()
    }
}

impl<Op: Debug> Ops<'_, Op> {
    /// Passes each operation to `perform`. One that returns `Ok` is acknowledged from then on.
    ///
    /// It stops at an error, which leaves that operation's outcome unknown. Call it again to go on
    /// with the next.
    pub fn perform(&mut self, mut perform: impl FnMut(&Op) -> Verdict) -> Verdict {
        for op in &mut self.rest {
            let text = describe(op);
            self.witness.begin(&text);
            let result = perform(op);
            self.witness.end(&text, result.is_ok());
            result?;
        }
        Ok(())
    }
}

fn describe(op: &impl Debug) -> String {
    const SHOWN: usize = 200;
    let text = format!("{op:?}");
    text.char_indices().nth(SHOWN).map(|(cut, _)| format!("{}…", &text[..cut])).unwrap_or(text)
}

/// What the workload had been told when it crashed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct History<Op> {
    /// The operations that had succeeded, in order. They must have survived.
    pub acknowledged: Vec<Op>,
    /// Those that were running or had failed, in order. Each may have taken effect or not.
    pub unknown: Vec<Op>,
}

/// How far a workload has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Standing {
    pub(super) started: usize,
    pub(super) unknown: Vec<usize>,
}

impl Standing {
    pub(super) fn history<Op: Clone>(&self, ops: &[Op]) -> History<Op> {
        let select = |unknown: bool| {
            let chosen = (0..self.started).filter(|index| self.unknown.contains(index) == unknown);
            chosen.map(|index| ops[index].clone()).collect()
        };
        History { acknowledged: select(false), unknown: select(true) }
    }
}
