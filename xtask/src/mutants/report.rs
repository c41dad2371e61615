//! Prints each mutant's outcome, and compares the share of kills with the target.

use std::path::Path;

use anyhow::{Result, ensure};

use super::sample::Sample;
use super::trial::{Failure, Outcome};

const KILLED_PERCENT_MIN: usize = 85;

pub(super) fn sample(Sample { mutants, listed }: &Sample, seed: u32) {
    let last = mutants.last().map_or(0, |mutant| mutant.number);
    println!(
        "{} viable among the first {last} of {listed}, shuffled by seed {seed}",
        mutants.len()
    );
}

pub(super) fn outcome(Outcome { mutant, kill }: &Outcome) {
    match kill {
        Some(Failure { id, invariant }) => println!("killed   {}  [{id} {invariant}]", mutant.name),
        None => println!("SURVIVED {}", mutant.name),
    }
}

/// Saves the outcomes as JSON in `file`, prints the total, and fails if it is below the target.
pub(super) fn verdict(outcomes: &[Outcome], file: &Path) -> Result<()> {
    crate::write(file, serde_json::to_vec_pretty(outcomes)?)?;
    let killed = outcomes.iter().filter(|outcome| outcome.kill.is_some()).count();
    let all = outcomes.len();
    println!("{killed} of {all} killed: {:.1}%", 100.0 * killed as f64 / all as f64);
    ensure!(100 * killed >= KILLED_PERCENT_MIN * all, "the target is {KILLED_PERCENT_MIN}%");
    Ok(())
}
