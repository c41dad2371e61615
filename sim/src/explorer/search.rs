//! Tries every crash point, then crashes inside recovery, then failed calls; and shrinks a find.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::rc::Rc;

use super::history::Standing;
use super::life::{Life, Moment};
use super::story::{BadCall, Crash, Story};
use super::{ExploreError, Explorer};
use crate::Violation;
use crate::dice::mix;
use crate::disk::Survival;

/// The most operations, and the most crash points, of one workload. Each point holds a copy of the
/// disk's maps.
pub(super) const POINTS_MAX: usize = 10_000;
/// The images of a crash inside recovery, or after a failed call.
const FEW_IMAGES: usize = 4;
/// After a failed call, crashes strike this many of the next points, and the last.
const AFTERMATH: usize = 6;
/// Shrinking stops after this many runs of the check.
const SHRINK_CHECKS_MAX: u64 = 20_000;

/// How much an exploration covered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explored {
    /// The disk calls of the workload.
    pub calls: u64,
    /// The states between those calls at which it was crashed. Reads add none.
    pub crash_points: u64,
    /// The crash points that have too many images to try them all.
    pub sampled_points: u64,
    /// The distinct images that were checked, in all.
    pub images: u64,
    /// The points inside recovery at which a second crash struck.
    pub recovery_points: u64,
    /// The runs in which a call failed.
    pub failed_calls: u64,
}

pub(super) struct Found {
    pub(super) story: Story,
    /// The life of the workload that it was found in, which another run may not repeat.
    pub(super) life: Rc<Life>,
    pub(super) violation: Violation,
}

/// The crashes that broke something, and what they broke.
type Hit = (Vec<Crash>, Violation);

pub(super) struct Search<'e, 'a, Op> {
    explorer: &'e Explorer<'a, Op>,
    ops: Vec<Op>,
    /// The images that have passed, each with the standing that it was checked against.
    passed: BTreeSet<(u64, Standing)>,
    pub(super) tally: Explored,
}

impl<'e, 'a, Op: Clone + Debug> Search<'e, 'a, Op> {
    pub(super) fn new(explorer: &'e Explorer<'a, Op>) -> Self {
        Self { explorer, ops: Vec::new(), passed: BTreeSet::new(), tally: Explored::default() }
    }

    /// With `like`, it looks only for stories of no more faults than that one.
    pub(super) fn run(
        &mut self,
        operations: Vec<usize>,
        like: Option<&Story>,
    ) -> Result<Option<Found>, ExploreError> {
        let story = Story { operations, ..Story::default() };
        (self.ops, self.passed) = (self.explorer.ops_of(&story), BTreeSet::new());
        let life = Rc::new(self.explorer.work(&self.ops, None, &[]));
        if life.moments.len().max(self.ops.len()) > POINTS_MAX {
            return Err(ExploreError::Usage(format!(
                "the workload has more than {POINTS_MAX} operations or crash points; make it shorter"
            )));
        } else if let Some(flaw) = like.is_none().then(|| self.flaw(&life)).flatten() {
            return Err(ExploreError::Usage(flaw.to_owned()));
        }
        self.tally.calls += life.calls.len() as u64;
        self.tally.crash_points += life.moments.len() as u64;
        let found = |life: &Rc<Life>, bad_call, (crashes, violation): Hit| {
            let story = Story { bad_call, crashes, ..story.clone() };
            Ok(Some(Found { story, life: life.clone(), violation }))
        };

        let (twice, images) =
            (like.is_none_or(|like| like.crashes.len() > 1), self.explorer.images);
        let hit = (life.violation.clone().map(|violation| (Vec::new(), violation)))
            .or_else(|| life.moments.iter().find_map(|at| self.crash(at, &at.standing, images)))
            .or_else(|| life.moments.iter().filter(|_| twice).find_map(|at| self.crash_twice(at)));
        if let Some(hit) = hit {
            return found(&life, None, hit);
        }
        if self.explorer.fails_calls && like.is_none_or(|like| like.bad_call.is_some()) {
            for (call, kind) in (1..).zip(&life.calls) {
                for bad in (0..BadCall::variants(*kind)).map(|variant| BadCall { call, variant }) {
                    let life = Rc::new(self.explorer.work(&self.ops, Some(bad), &[]));
                    if let Some(hit) = self.aftermath(&life, call) {
                        return found(&life, Some(bad), hit);
                    }
                }
            }
        }
        Ok(None)
    }

    /// Why an exploration of this life could not fail.
    fn flaw(&self, life: &Life) -> Option<&'static str> {
        let end = life.moments.last().filter(|_| life.violation.is_none())?;
        if life.calls.is_empty() {
            return Some("the workload made no call to the disk that it was given");
        } else if end.standing.started == 0 && !self.ops.is_empty() {
            return Some("the workload performed none of its operations");
        }
        let check = self.explorer.recover(end.disk.fork(), &end.standing, &self.ops);
        (check.calls.is_empty() && check.violation.is_none())
            .then_some("the check made no call to the disk that it was given")
    }

    /// A kill, and up to `limit` power losses.
    fn crashes(&mut self, at: &Moment, limit: usize) -> Vec<Crash> {
        let survivals = at.disk.survivals(limit).unwrap_or_else(|| {
            self.tally.sampled_points += u64::from(limit > FEW_IMAGES);
            let random = (0..).map(|n| Survival::Random(mix(at.call.into(), n)));
            [Survival::Nothing, Survival::NamesOnly].into_iter().chain(random).take(limit).collect()
        });
        let all = [None].into_iter().chain(survivals.into_iter().map(Some));
        all.map(|survival| Crash { call: at.call, survival }).collect()
    }

    fn crash(&mut self, at: &Moment, standing: &Standing, limit: usize) -> Option<Hit> {
        self.crashes(at, limit).into_iter().find_map(|crash| {
            let (image, _) = crash.strike(&at.disk);
            self.passed.insert((image.fingerprint(), standing.clone())).then_some(())?;
            self.tally.images += 1;
            Some((vec![crash], self.explorer.check(&image, standing, &self.ops)?))
        })
    }

    /// Crashes each point of the recoveries from a kill and from a few power losses.
    fn crash_twice(&mut self, at: &Moment) -> Option<Hit> {
        self.crashes(at, FEW_IMAGES).into_iter().find_map(|first| {
            let recovery = self.explorer.recover(first.strike(&at.disk).0, &at.standing, &self.ops);
            if let Some(violation) = recovery.violation {
                return Some((vec![first], violation));
            }
            let (second, violation) = recovery.moments.iter().skip(1).find_map(|inside| {
                self.tally.recovery_points += 1;
                self.crash(inside, &at.standing, FEW_IMAGES)
            })?;
            Some(([vec![first], second].concat(), violation))
        })
    }

    fn aftermath(&mut self, life: &Life, bad_call: u32) -> Option<Hit> {
        self.tally.failed_calls += 1;
        let later = life.moments.iter().filter(|moment| moment.call > bad_call);
        let mut chosen = later.take(AFTERMATH).chain(life.moments.last());
        (life.violation.clone().map(|violation| (Vec::new(), violation)))
            .or_else(|| chosen.find_map(|at| self.crash(at, &at.standing, FEW_IMAGES)))
    }

    /// Deletes operations for as long as some story still breaks the same invariant.
    pub(super) fn shrink(&mut self, mut best: Found) -> Found {
        let budget = self.tally.images + self.tally.failed_calls + SHRINK_CHECKS_MAX;
        let mut attempt = |best: &mut Found, gone: &[usize]| {
            let mut rest = best.story.operations.clone();
            rest.retain(|index| !gone.contains(index));
            if rest != best.story.operations
                && self.tally.images + self.tally.failed_calls < budget
                && let Ok(Some(found)) = self.run(rest, Some(&best.story))
                && found.violation.invariant == best.violation.invariant
                && found.story.crashes.is_empty() == best.story.crashes.is_empty()
            {
                *best = found;
            }
        };
        let unstarted = best.unstarted();
        attempt(&mut best, &unstarted);
        let mut size = best.story.operations.len();
        while size > 0 {
            best.story.operations.clone().rchunks(size).for_each(|chunk| attempt(&mut best, chunk));
            size = if size == 1 { 0 } else { size.div_ceil(2) };
        }
        (0..best.story.crashes.len()).for_each(|index| self.simplify(&mut best, index));
        best
    }

    /// Prefers a power loss that has a name, or whose choices stay put when a change is spared.
    fn simplify(&self, found: &mut Found, index: usize) {
        let random = match found.story.crashes[index].survival {
            None => return,
            Some(Survival::Chosen(_)) => 0..200,
            Some(_) => 0..0,
        };
        for survival in
            [Survival::Nothing, Survival::NamesOnly].into_iter().chain(random.map(Survival::Random))
        {
            let mut story = found.story.clone();
            story.crashes[index].survival = Some(survival);
            let violation = self.explorer.tell(&story, &found.life, &[]).outcome.violation;
            if let Some(violation) = violation.filter(|v| v.invariant == found.violation.invariant)
            {
                (found.story, found.violation) = (story, violation);
                return;
            }
        }
    }
}

impl Found {
    fn unstarted(&self) -> Vec<usize> {
        let moment = self.story.crashes.first().and_then(|crash| self.life.moment(crash.call));
        let started = moment.map_or(usize::MAX, |moment| moment.standing.started);
        self.story.operations.iter().copied().skip(started).collect()
    }
}
