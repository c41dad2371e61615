//! Prints each mutant's outcome, and compares the totals with their targets.

use anyhow::{Result, ensure};

use super::equivalents::{self, Equivalents};
use super::record::Record;
use super::sample::Sample;
use super::suspects::Ranks;
use super::trial::{Failure, Outcome};

/// This share of the mutants that change behaviour must be killed.
const KILLED_PERCENT_MIN: usize = 88;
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

pub(super) fn outcome(Outcome { mutant, kill, ranks, wall_seconds }: &Outcome) {
    let file = match ranks {
        Some(Ranks { file: Some(rank), .. }) => format!("; its file is number {rank}"),
        Some(_) => "; its file is not named".to_owned(),
        None => String::new(),
    };
    match kill {
        Some(Failure { id, invariant }) => {
            println!("killed   {}  [{id} {invariant}{file}; {wall_seconds:.1} s]", mutant.name)
        }
        None => println!("SURVIVED {}  [{wall_seconds:.1} s]", mutant.name),
    }
}

/// Prints the survivors and the totals, and fails if a total is below its target.
pub(super) fn verdict(record: &Record, equivalents: &Equivalents, kills_only: bool) -> Result<()> {
    let (mut killed, mut all, mut misjudged) = (0, 0, Vec::new());
    println!("\nThe sample of seed {}:", record.seed);
    for Outcome { mutant, kill, .. } in &record.outcomes {
        match (kill, equivalents.get(&mutant.key)) {
            (None, Some(reason)) => println!("equivalent: {}\n    {reason}", mutant.key),
            (None, None) => {
                println!("survivor at line {}: {}", mutant.line, mutant.key);
                all += 1;
            }
            (Some(Failure { id, invariant }), reason) => {
                misjudged.extend(reason.map(|_| format!("{}  [{id} {invariant}]", mutant.key)));
                (killed, all) = (killed + 1, all + 1);
            }
        }
    }
    println!(
        "{killed} of {all} killed: {:.1}%, leaving out {} equivalent",
        100.0 * killed as f64 / all.max(1) as f64,
        record.outcomes.len() - all
    );
    let is_located = kills_only || suspects(&record.outcomes);
    ensure!(
        misjudged.is_empty(),
        "{} lists mutants that were killed:\n{}",
        equivalents::FILE,
        misjudged.join("\n")
    );
    ensure!(
        record.untested.is_empty(),
        "{} of the sample are untested; `--survivors` goes on with them",
        record.untested.len()
    );
    ensure!(
        all > 0 && 100 * killed >= KILLED_PERCENT_MIN * all,
        "the target for kills is {KILLED_PERCENT_MIN}%"
    );
    ensure!(is_located, "the target for files is {LOCATED_PERCENT_MIN}%");
    Ok(())
}

/// Prints how well the kills were explained, if any was, and says whether that meets the target.
fn suspects(outcomes: &[Outcome]) -> bool {
    let ranks = Vec::from_iter(outcomes.iter().filter_map(|outcome| outcome.ranks.as_ref()));
    let within = |rank: fn(&Ranks) -> Option<usize>, limit| {
        ranks.iter().filter_map(|ranks| rank(ranks)).filter(|rank| *rank <= limit).count()
    };
    let (located, explained) = (within(|ranks| ranks.file, FIRST_FILES), ranks.len());
    let in_function = within(|ranks| ranks.function, FIRST_FUNCTIONS);
    if explained > 0 {
        println!(
            "{located} of {explained} explained kills have the file among the first {FIRST_FILES} files of the suspects"
        );
        println!("{in_function} have the function among the first {FIRST_FUNCTIONS} suspects");
    }
    100 * located >= LOCATED_PERCENT_MIN * explained
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mutants 1 to 9 are killed, and 10 and 11 survive.
    fn record() -> Record {
        let outcomes = (1..=11).map(|number| Outcome::example(number, number <= 9)).collect();
        Record { seed: 7, outcomes, untested: Vec::new() }
    }

    fn listing(number: usize) -> Equivalents {
        [(Outcome::example(number, false).mutant.key, "It is dead code.".to_owned())].into()
    }

    fn error(record: &Record, equivalents: &Equivalents) -> String {
        verdict(record, equivalents, false).unwrap_err().to_string()
    }

    #[test]
    fn equivalent_mutants_leave_the_count_and_must_survive() {
        assert_eq!(error(&record(), &Equivalents::new()), "the target for kills is 88%");
        verdict(&record(), &listing(11), false).unwrap();
        assert!(error(&record(), &listing(1)).contains("lists mutants that were killed"));
    }

    #[test]
    fn an_unfinished_sample_does_not_pass() {
        let record = Record { untested: vec![Outcome::example(12, false).mutant], ..record() };
        assert!(error(&record, &listing(11)).contains("untested"));
    }

    #[test]
    fn the_target_for_suspects_can_be_skipped() {
        let mut record = record();
        record.outcomes[0].ranks = Some(Ranks::default());
        assert_eq!(error(&record, &listing(11)), "the target for files is 60%");
        verdict(&record, &listing(11), true).unwrap();
    }
}
