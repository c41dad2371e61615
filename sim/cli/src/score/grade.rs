//! Grades the explanation of each planted bug by whether its suspects name the faulty file.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::time::Instant;

use crashlab_harness::Error;
use crashlab_harness::explain::{Place, explain, shrink};
use crashlab_harness::report::ScenarioRun;
use crashlab_harness::search::{Attempt, Batch, in_order};
use crashlab_harness::terminal::Progress;
use crashlab_harness::trial::{Suite, Trial};
use serde::Serialize;

use super::search::Score;

/// A bug counts as located if its file is among this many of the suspects' files.
pub(super) const FIRST_FILES: usize = 3;

/// The fields of a grade are the JSON interface.
#[derive(Serialize)]
pub(super) struct Grade {
    id: String,
    steps: usize,
    cause: String,
    suspects: Vec<Place>,
    /// The faulty file's place among the suspects' files, from 1.
    pub(super) faulty_file_rank: Option<usize>,
    /// Whether that is one of the first three. It is null if the suite does not say where the bug is.
    pub(super) located: Option<bool>,
    /// How long shrinking and explaining took.
    pub(super) wall_seconds: f64,
}

/// Shrinks and explains the first catch of each bug that was caught.
pub(super) fn grade_all(
    suite: &Suite,
    bugs: &[Batch],
    scores: &[Score],
    jobs: NonZeroUsize,
) -> Result<Vec<Option<Grade>>, Error> {
    let progress = Progress::new("explanations", Some(bugs.len() as u64));
    let worker = |job: u64| {
        let bug = &bugs[job as usize];
        let catch = scores[job as usize].first_catch.as_ref();
        Some(ControlFlow::Continue(catch.map(|catch| grade(suite, bug, catch)).transpose()))
    };
    let mut grades = Vec::new();
    in_order(bugs.len() as u64, std::iter::repeat_n(worker, jobs.get()), |grade| {
        progress.advance(1);
        grades.push(grade);
    });
    grades.into_iter().collect()
}

fn grade(suite: &Suite, bug: &Batch, catch: &Attempt) -> Result<Grade, Error> {
    let started = Instant::now();
    let ScenarioRun { trial, plan, .. } = ScenarioRun::of_seed(suite, &catch.id, &bug.options)?;
    let plan = shrink(&trial, &plan, &Progress::hidden())?;
    let explanation = explain(&trial, &plan, &trial.describe(&plan)?)?;
    let answers = suite
        .faulty_files
        .iter()
        .filter(|(planted, _)| Some(planted.name()) == catch.id.bug.as_deref());
    let faulty = Vec::from_iter(answers.map(|(_, file)| *file));
    let faulty_file_rank = rank_of_file(&explanation.suspects, &faulty);
    Ok(Grade {
        id: catch.id.to_string(),
        steps: plan.steps(),
        cause: explanation.cause,
        suspects: explanation.suspects,
        faulty_file_rank,
        located: (!faulty.is_empty())
            .then(|| faulty_file_rank.is_some_and(|rank| rank <= FIRST_FILES)),
        wall_seconds: started.elapsed().as_secs_f64(),
    })
}

fn rank_of_file(suspects: &[Place], faulty: &[&str]) -> Option<usize> {
    let first = suspects.iter().position(|place| faulty.contains(&place.file.as_str()))?;
    let files = suspects[..=first].iter().map(|place| &place.file);
    Some(std::collections::BTreeSet::from_iter(files).len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_with_several_suspects_takes_one_place() {
        let place = |file: &str| Place { file: file.into(), line: 1, function: String::new() };
        let suspects = ["a.rs", "b.rs", "a.rs", "c.rs"].map(place);
        let ranks = [&["a.rs"][..], &["c.rs"], &["c.rs", "b.rs"], &["d.rs"]]
            .map(|faulty| rank_of_file(&suspects, faulty));
        assert_eq!(ranks, [Some(1), Some(3), Some(2), None]);
    }
}
