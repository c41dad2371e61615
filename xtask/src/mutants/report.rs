//! Prints each mutant's outcome, and compares the totals with their targets.

use std::path::Path;

use anyhow::{Result, ensure};

use super::sample::Sample;
use super::suspects::Ranks;
use super::trial::{Failure, Outcome};

const KILLED_PERCENT_MIN: usize = 85;
/// This share of the kills must have the mutant's file among the first files of their suspects.
const LOCATED_PERCENT_MIN: usize = 60;
const FIRST_FILES: usize = 3;
const FIRST_FUNCTIONS: usize = 5;

pub(super) fn sample(Sample { mutants, listed }: &Sample, seed: u32) {
    let last = mutants.last().map_or(0, |mutant| mutant.number);
    println!(
        "{} viable among the first {last} of {listed}, shuffled by seed {seed}",
        mutants.len()
    );
}

pub(super) fn outcome(Outcome { mutant, kill, ranks }: &Outcome) {
    let rank = ranks.as_ref().and_then(|ranks| ranks.file);
    let file = rank.map_or("not named".to_owned(), |rank| format!("number {rank}"));
    match kill {
        Some(Failure { id, invariant }) => {
            println!("killed   {}  [{id} {invariant}; its file is {file}]", mutant.name)
        }
        None => println!("SURVIVED {}", mutant.name),
    }
}

/// Saves the outcomes as JSON in `file`, prints the totals, and fails if one is below its target.
pub(super) fn verdict(outcomes: &[Outcome], file: &Path) -> Result<()> {
    crate::write(file, serde_json::to_vec_pretty(outcomes)?)?;
    let killed = outcomes.iter().filter(|outcome| outcome.kill.is_some()).count();
    let all = outcomes.len();
    println!("{killed} of {all} killed: {:.1}%", 100.0 * killed as f64 / all as f64);
    let within = |rank: fn(&Ranks) -> Option<usize>, limit| {
        let ranks = outcomes.iter().filter_map(|outcome| rank(outcome.ranks.as_ref()?));
        ranks.filter(|rank| *rank <= limit).count()
    };
    let located = within(|ranks| ranks.file, FIRST_FILES);
    let in_function = within(|ranks| ranks.function, FIRST_FUNCTIONS);
    println!(
        "{located} of the kills have the file among the first {FIRST_FILES} files of the suspects"
    );
    println!("{in_function} have the function among the first {FIRST_FUNCTIONS} suspects");
    ensure!(
        100 * located >= LOCATED_PERCENT_MIN * killed,
        "the target for files is {LOCATED_PERCENT_MIN}%"
    );
    ensure!(
        100 * killed >= KILLED_PERCENT_MIN * all,
        "the target for kills is {KILLED_PERCENT_MIN}%"
    );
    Ok(())
}
