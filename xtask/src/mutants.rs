//! A blind test of the checkers and explanations: a seeded sample of cargo-mutants' mutants,
//! against the scenarios alone.
//!
//! A build for each mutant would take hours. So a copy of the workspace gets all of them at once:
//! each function holds a copy of its body for each of its mutants, and a variable picks one at run
//! time. This is known as mutant schemata. The few functions that cannot hold two bodies are
//! mutated one build at a time.
//!
//! [`sample`] lists and draws the mutants, [`schemata`] rewrites one file, [`tree`] builds the
//! copy, [`trial`] runs the scenarios, [`suspects`] grades the explanation of each kill, [`record`]
//! saves the outcomes, and [`report`] gives the verdict, without the [`equivalents`]. [`deep`] uses the
//! same build to compare searches.

pub(crate) mod deep;
mod equivalents;
mod record;
mod report;
mod sample;
mod schemata;
mod suspects;
mod tree;
mod trial;

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use self::record::Record;
use self::sample::Mutant;
use self::tree::Tree;
use crate::workspace::Profile;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The seed that shuffles the list of mutants
    #[arg(required_unless_present_any = ["report", "survivors"])]
    seed: Option<u32>,
    /// How many viable mutants to test
    #[arg(default_value = "150")]
    count: NonZeroUsize,
    /// Do not shrink and explain the kills, and skip the target for suspects
    #[arg(long)]
    kills_only: bool,
    /// Print the verdict on the saved outcomes again, without building
    #[arg(long, conflicts_with_all = ["seed", "survivors"])]
    report: bool,
    /// Test the saved sample's survivors against the present tree, and any that it left untested
    #[arg(long, conflicts_with = "seed")]
    survivors: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let file = crate::root().join("target/mutants/outcomes.json");
    let equivalents = equivalents::load()?;
    if args.report {
        return report::verdict(&Record::load(&file)?, &equivalents, args.kills_only);
    }
    let mut tree = Tree::copy_workspace()?;
    let (mut record, mutants) = match args.seed {
        Some(seed) => {
            let sample = sample::draw(&mut tree, seed, args.count.get())?;
            report::sample(&sample, seed);
            let untested = sample.mutants.clone();
            (Record { seed, outcomes: Vec::new(), untested }, sample.mutants)
        }
        None => {
            let mut record = Record::load(&file)?;
            let alive = record.alive();
            let found = sample::find_again(&mut tree, &alive)?;
            for gone in alive.iter().filter(|old| found.iter().all(|new| new.key != old.key)) {
                println!("dropped  {}  [it no longer exists or compiles]", gone.key);
                record.remove(gone);
            }
            (record, found)
        }
    };
    if !mutants.is_empty() {
        test(&mut tree, &mutants, args.kills_only, &mut record, &file)?;
    }
    record.save(&file)?;
    report::verdict(&record, &equivalents, args.kills_only)
}

/// Tests the mutants, and saves each outcome in `file` as it arrives.
fn test(
    tree: &mut Tree,
    mutants: &[Mutant],
    kills_only: bool,
    record: &mut Record,
    file: &Path,
) -> Result<()> {
    let mut keep = |outcome| {
        report::outcome(&outcome);
        record.merge(outcome);
        record.save(file)
    };
    let (alone, together): (Vec<&Mutant>, Vec<&Mutant>) =
        mutants.iter().partition(|mutant| mutant.needs_own_build);
    println!("{} share a build, and {} need their own", together.len(), alone.len());
    let began = Instant::now();
    let build = tree.build(&together, None, Profile::Dev)?;
    println!("built after {} s", began.elapsed().as_secs());
    trial::control(&build, mutants)?;
    println!("the control passed after {} s", began.elapsed().as_secs());
    trial::run_all(&build, &together, kills_only, &mut keep)?;
    for mutant in alone {
        let build = tree.build(&together, Some(mutant), Profile::Dev)?;
        keep(trial::run(&build, mutant, kills_only)?)?;
    }
    Ok(())
}
