//! The kinds of evidence against a function, and how much each counts.
//!
//! The weights come from a logistic regression over failures whose faulty function was known.
//! `CONTRIBUTING.md` says which failures those were, and `docs/figures.md` how the ranking does on others.

use std::collections::BTreeMap;

/// Unless it says otherwise, a clue's strength is from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Clue {
    /// One of the function's lines runs more often in failing runs than in passing ones.
    Contrast,
    /// The logarithm of how many times fewer lines than all stand out as much as its best one.
    Rarity,
    /// Every failing run executes the function.
    InEveryFailure,
    /// The function first ran late in the run, and so shortly before things went wrong.
    RanLate,
    /// The function ran close to a write that was lost.
    NearLoss,
    /// The function is on the stack of the violation, as that of a panic is.
    RaisedViolation,
    /// The function is on the stack of an event of the chain.
    OnChain,
    /// The function made the call that a needed fault struck.
    MetFault,
    /// The function ran in the poll that made the violation, the lost write or the broken promise.
    InDecisivePoll,
    /// The function ran on the way from a request to its wrong answer.
    Answered,
    /// The function is on the stack of the event that comes too early.
    Hasty,
    /// The function ran where the wrong value or the early event came from, and in few other polls.
    Computed,
    /// The function is on the stack of a task that is stuck.
    Stuck,
    /// The function's source has the words of the violation.
    SharesWords,
    /// The function holds the text of the violation or of an error.
    WroteMessage,
    /// The logarithm of the number of its decisions and sums, each of which can be wrong. This clue and
    /// the next count only where executed lines are not known.
    Decisions,
    /// The source of the function's file has the words of the violation.
    FileSharesWords,
    /// The logarithm of the number of its comparisons by order. This and the next five count only where
    /// executed lines are known.
    Comparisons,
    /// An `async fn` is on many stacks for its waits alone, and the function that decides is on none.
    IsAsync,
    /// The logarithm of the number of functions that have called it.
    Callers,
    /// The comment at the top of its file has the words of the violation.
    HeaderSharesWords,
    /// Its path has the name of the scenario.
    ScenarioNamed,
    /// Every failing run executes it, and it ran in a poll that is closely tied to all the leads.
    Central,
    /// The function ran close to the latest writes.
    NearWrite,
    /// The function ran close to the latest errors.
    NearError,
    /// The function ran close to where the nearest pass takes another course.
    NearParting,
    /// Its source calls a function that ran in a decisive poll.
    CallsDecisive,
    /// The source of a function on the chain calls it. Such a helper has returned, and so is on no stack.
    CalledFromChain,
    /// The source of the function's file has the words of the chain's events.
    FileSharesEventWords,
    /// The violation names its file or one of that file's folders.
    PathNamed,
    /// The logarithm of the number of functions with which it shares its file's clues.
    FileSize,
    /// The function belongs to the test, and not to the code under test.
    InTest,
}

impl Clue {
    /// What it adds to the logarithm of the odds: of its own function, and of every function of
    /// that file.
    fn weights(self) -> (f32, f32) {
        match self {
            Self::Contrast => (0.0, 0.45),
            Self::Rarity => (0.35, 0.0),
            Self::InEveryFailure => (1.5, 0.0),
            Self::RanLate => (1.35, 0.0),
            Self::NearLoss => (2.0, 0.0),
            Self::RaisedViolation => (2.9, 0.0),
            Self::OnChain => (0.0, 0.4),
            Self::MetFault => (0.0, 0.9),
            Self::InDecisivePoll => (0.3, 0.6),
            // No failure of the regression had this clue. It counts about as much as raising a violation.
            Self::Answered => (2.9, 0.0),
            // Nor had any these two, whose weights are estimates.
            Self::Hasty => (1.0, 0.4),
            Self::Computed => (0.4, 0.0),
            Self::Stuck => (0.0, 0.3),
            Self::SharesWords => (0.8, 0.0),
            Self::WroteMessage => (0.0, 0.5),
            Self::Decisions => (0.45, 0.0),
            Self::FileSharesWords => (0.55, 0.0),
            Self::FileSharesEventWords => (0.9, 0.0),
            Self::PathNamed => (1.15, 0.0),
            Self::Comparisons => (0.95, 0.0),
            Self::IsAsync => (-0.55, 0.0),
            Self::Callers => (0.4, -0.3),
            Self::HeaderSharesWords => (1.2, 0.0),
            Self::ScenarioNamed => (1.0, 0.0),
            Self::Central => (1.0, 0.0),
            Self::NearWrite => (0.0, 0.55),
            Self::NearError => (0.0, 0.9),
            Self::NearParting => (0.0, 0.6),
            Self::CallsDecisive => (1.4, 0.0),
            Self::CalledFromChain => (0.0, 0.7),
            Self::FileSize => (-0.65, 0.0),
            Self::InTest => (-6.0, 0.0),
        }
    }
}

#[derive(Default)]
pub(super) struct Clues {
    own: BTreeMap<Clue, f32>,
    /// The strongest of each among the functions of its file.
    of_file: BTreeMap<Clue, f32>,
}

impl Clues {
    /// Only the strongest of each kind counts.
    pub(super) fn add(&mut self, clue: Clue, strength: f32) {
        let known = self.own.entry(clue).or_default();
        *known = known.max(strength);
    }

    pub(super) fn strength(&self, clue: Clue) -> f32 {
        self.own.get(&clue).copied().unwrap_or_default()
    }

    /// Shares the clues among the functions of one file.
    pub(super) fn share(file: &mut [&mut Self]) {
        let mut strongest = Self::default();
        let all = file.iter().flat_map(|function| &function.own);
        all.for_each(|(clue, strength)| strongest.add(*clue, *strength));
        file.iter_mut().for_each(|function| function.of_file.clone_from(&strongest.own));
    }

    pub(super) fn odds(&self) -> f32 {
        let own = self.own.iter().map(|(clue, strength)| clue.weights().0 * strength);
        let shared = self.of_file.iter().map(|(clue, strength)| clue.weights().1 * strength);
        own.chain(shared).sum::<f32>().exp()
    }
}
