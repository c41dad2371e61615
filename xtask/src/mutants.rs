//! A blind test of the checkers and explanations: a seeded sample of cargo-mutants' mutants,
//! against the scenarios alone.
//!
//! A build for each mutant would take hours. So a copy of the workspace gets all of them at once:
//! each function holds a copy of its body for each of its mutants, and a variable picks one at run
//! time. This is known as mutant schemata. The few functions that cannot hold two bodies are
//! mutated one build at a time.
//!
//! [`sample`] lists and draws the mutants, [`schemata`] rewrites one file, [`tree`] builds the
//! copy, [`trial`] runs the scenarios, [`suspects`] grades the explanation of each kill, and
//! [`report`] gives the verdict.

mod report;
mod sample;
mod schemata;
mod suspects;
mod tree;
mod trial;

use std::num::NonZeroUsize;

use anyhow::Result;

use self::sample::Mutant;
use self::schemata::Layout;
use self::tree::Tree;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The seed that shuffles the list of mutants
    seed: u32,
    /// How many viable mutants to test
    #[arg(default_value = "150")]
    count: NonZeroUsize,
}

pub(crate) fn run(&Args { seed, count }: &Args) -> Result<()> {
    let work = crate::root().join("target/mutants");
    let mut tree = Tree::copy_workspace(&work)?;
    let sample = sample::draw(&mut tree, seed, count.get())?;
    report::sample(&sample, seed);

    let (alone, together): (Vec<&Mutant>, Vec<&Mutant>) =
        sample.mutants.iter().partition(|mutant| mutant.needs_own_build);
    let build = tree.build(&together, Layout::Switched)?;
    let mut outcomes = trial::run_with_control(&build, &together, report::outcome)?;
    for mutant in alone {
        let outcome = trial::run(&tree.build(&[mutant], Layout::Alone)?, mutant)?;
        report::outcome(&outcome);
        outcomes.push(outcome);
    }
    report::verdict(&outcomes, &work.join("outcomes.json"))
}
