//! The command line's grammar.

use std::hash::{BuildHasher, RandomState};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use serde_json::Value;

use crate::id::{SeedId, parse_number, unwrap_pasted};
use crate::plan::{FaultKind, Narrowing};
use crate::search::{all_cores, worker};
use crate::specimen::{Reference, Specimen};
use crate::suite::Runnable;
use crate::trace::TraceFilter;
use crate::words::lookup;
use crate::{Error, Suite};

const JOBS_MAX: u64 = 1024;

/// Finds durability bugs by seeded simulation, and explains them.
#[derive(Debug, Parser)]
#[command(after_help = "\
Exit status: 0 everything held; 1 an invariant was broken; 2 bad usage or input;
3 the run cannot be trusted (it diverged, hung or aborted).")]
pub(super) struct Cli {
    #[command(subcommand)]
    pub(super) command: Command,
    /// Print one JSON object on stdout
    #[arg(long, global = true)]
    pub(super) json: bool,
}

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// List the scenarios, invariants, faults and planted bugs
    List,
    /// Search seeds for a broken invariant
    Run(RunArgs),
    /// Print a plan without running it
    Show(One),
    /// Run one seed or case again
    Replay(Box<ReplayArgs>),
    /// Write the smallest case that breaks the same invariant, with its cause and report
    Shrink {
        #[command(flatten)]
        one: One,
        #[command(flatten)]
        out: Out,
    },
    /// Run a workload with a crash at every I/O boundary in turn
    Sweep {
        #[command(flatten)]
        one: One,
        #[command(flatten)]
        follow_up: FollowUp,
    },
    /// Keep the saved cases under seeds/
    Corpus {
        #[command(subcommand)]
        action: CorpusAction,
        /// The corpus [default: seeds/ at the workspace root]
        #[arg(long, global = true, value_name = "DIR")]
        corpus: Option<PathBuf>,
    },
    #[command(hide = true, name = worker::SUBCOMMAND)]
    Worker,
}

#[derive(Debug, Subcommand)]
pub(super) enum CorpusAction {
    /// Fail if a case has stopped biting, fails without its bug, or is missing
    Check,
    /// Shrink a failing seed or case and save it
    Add {
        #[command(flatten)]
        one: One,
        /// The file's name [default: the bug's, or seed-NUMBER]
        #[arg(long)]
        name: Option<String>,
    },
    /// Find a new case for each planted bug that lacks one that bites
    Refresh,
}

#[derive(Debug, Args)]
pub(super) struct RunArgs {
    /// The scenarios to search [default: all]
    #[arg(value_name = "SCENARIO")]
    pub(super) scenarios: Vec<String>,
    /// How many seeds of each scenario [default: 10000, within 25 s in all]
    #[arg(long, value_name = "N", value_parser = positive)]
    pub(super) seeds: Option<NonZeroU64>,
    /// How long to search, such as 90s or 10m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub(super) time: Option<Duration>,
    /// The first seed
    #[arg(long, value_name = "N|random", default_value = "0", value_parser = start)]
    pub(super) start: u64,
    /// Plant a bug
    #[arg(long, value_name = "NAME")]
    pub(super) bug: Option<String>,
    /// Go on after a failure, instead of stopping at the lowest failing seed
    #[arg(long)]
    pub(super) keep_going: bool,
    /// Run every seed twice, and show the first event that differs
    #[arg(long)]
    pub(super) check_determinism: bool,
    #[command(flatten)]
    pub(super) narrow: Narrow,
    #[command(flatten)]
    pub(super) follow_up: FollowUp,
}

#[derive(Debug, Args)]
pub(super) struct ReplayArgs {
    #[command(flatten)]
    pub(super) one: One,
    /// Print the log: a level, or targets as in RUST_LOG (info,disk=debug)
    #[arg(long, value_name = "FILTER", num_args = 0..=1, default_missing_value = "debug")]
    pub(super) trace: Option<TraceFilter>,
    /// Stop at the event with this number in the trace, and print the state of the world
    #[arg(long, value_name = "EVENT", value_parser = |text: &str| positive(text.trim_start_matches('#')))]
    pub(super) until: Option<NonZeroU64>,
    /// Run it twice, and show the first event that differs
    #[arg(long)]
    pub(super) check_determinism: bool,
}

#[derive(Debug, Args)]
pub(super) struct One {
    /// A seed ID such as wal:17 or wal:17+BUG, or a case file
    #[arg(value_name = "ID|FILE")]
    reference: PathBuf,
    /// Plant this bug, or `none`, instead of the one that the ID or case names
    #[arg(long, value_name = "NAME")]
    bug: Option<String>,
    #[command(flatten)]
    narrow: Narrow,
}

#[derive(Debug, Args)]
pub(super) struct Narrow {
    /// Use only these kinds of fault, or `none`
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    faults: Option<Vec<String>>,
    /// Pin a setting; `show` prints them all
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[derive(Debug, Args)]
pub(super) struct FollowUp {
    /// How many runs at once [default: all cores]
    #[arg(long, value_name = "N", value_parser = jobs)]
    jobs: Option<NonZeroUsize>,
    /// Save a failure as it is, with no cause or report
    #[arg(long)]
    pub(super) no_shrink: bool,
    #[command(flatten)]
    pub(super) out: Out,
}

#[derive(Debug, Args)]
pub(super) struct Out {
    /// Where cases and reports go
    #[arg(long, value_name = "DIR", default_value = "reports")]
    out: PathBuf,
}

fn positive(text: &str) -> Result<NonZeroU64, String> {
    NonZeroU64::new(parse_number(text)?).ok_or_else(|| "it must be at least 1".to_owned())
}

fn jobs(text: &str) -> Result<NonZeroUsize, String> {
    let jobs = Some(positive(text)?).filter(|jobs| jobs.get() <= JOBS_MAX);
    jobs.and_then(|jobs| jobs.try_into().ok()).ok_or_else(|| format!("the limit is {JOBS_MAX}"))
}

fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(Duration::ZERO) => Err("it must be longer than zero".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

fn start(text: &str) -> Result<u64, String> {
    match text.trim().eq_ignore_ascii_case("random") {
        // Short enough to type, and exact in any JSON reader.
        true => Ok(RandomState::new().hash_one(0) >> 24),
        false => parse_number(text),
    }
}

impl FollowUp {
    pub(super) fn jobs(&self) -> NonZeroUsize {
        self.jobs.unwrap_or_else(all_cores)
    }
}

impl Out {
    /// The directory, refused now if it could never hold a report.
    pub(super) fn dir(&self) -> Result<PathBuf, Error> {
        match self.out.ancestors().find(|path| path.exists()) {
            _ if self.out.to_str().is_none() => Err(Error::Usage("--out must be UTF-8".to_owned())),
            Some(file) if !file.is_dir() => {
                Err(Error::Usage(format!("--out: {} is not a directory", file.display())))
            }
            _ => Ok(self.out.clone()),
        }
    }
}

impl Narrow {
    /// Checks every name against `scenarios`, and gives the part that applies to each.
    pub(super) fn for_each(&self, scenarios: &[&dyn Runnable]) -> Result<Vec<Narrowing>, Error> {
        let declared = || scenarios.iter().flat_map(|scenario| &scenario.about().faults).copied();
        let kinds = self.faults.as_ref().map(|names| {
            let names = names
                .iter()
                .map(|name| name.trim())
                .filter(|name| !name.eq_ignore_ascii_case("none"));
            names.map(|name| lookup("fault kind", name, declared(), |kind| kind.name())).collect()
        });
        let kinds: Option<Vec<FaultKind>> = kinds.transpose()?;
        let mut pins = Vec::new();
        for pair in &self.set {
            let missing = || Error::Usage(format!("--set takes KEY=VALUE, not {pair:?}"));
            let (key, text) = pair.split_once('=').ok_or_else(missing)?;
            let names = scenarios.iter().flat_map(|scenario| scenario.setting_names());
            let value = serde_json::from_str(text).unwrap_or_else(|_| loose_value(text));
            pins.push((lookup("setting", key, names, |name| name)?, value));
        }
        let narrowing = |scenario: &&dyn Runnable| {
            let names = scenario.setting_names();
            let own = |kinds: &Vec<FaultKind>| {
                scenario
                    .about()
                    .faults
                    .iter()
                    .copied()
                    .filter(|kind| kinds.contains(kind))
                    .collect()
            };
            let set = pins.iter().filter(|(key, _)| names.contains(key)).cloned().collect();
            Narrowing { faults: kinds.as_ref().map(own), set }
        };
        Ok(scenarios.iter().map(narrowing).collect())
    }
}

/// A value that is not JSON: a number with separators, or a word.
fn loose_value(text: &str) -> Value {
    match (parse_number(text), text.trim().to_lowercase()) {
        (Ok(number), _) => number.into(),
        (_, word) => word.parse::<bool>().map_or_else(|_| word.into(), Value::from),
    }
}

impl One {
    pub(super) fn specimen(&self, suite: &Suite) -> Result<Specimen, Error> {
        let mut specimen = match Reference::parse(&self.reference, &["".as_ref()])? {
            Reference::Id(id) => {
                let narrowing = self.narrow.for_each(&[&**suite.scenario(&id.scenario)?])?;
                Specimen::from_seed(suite, &id, &narrowing.into_iter().next().unwrap_or_default())?
            }
            Reference::File(_) if self.narrow.faults.is_some() || !self.narrow.set.is_empty() => {
                let reason =
                    "--faults and --set shape the plan that a seed draws; a case holds its own";
                return Err(Error::Usage(reason.to_owned()));
            }
            Reference::File(path) => Specimen::from_file(suite, &path)?,
        };
        if let Some(name) = self.bug.as_deref().map(unwrap_pasted) {
            let bug = Some(name.to_owned()).filter(|name| !name.eq_ignore_ascii_case("none"));
            specimen.subject = suite.subject(&SeedId { bug, ..specimen.subject.id() })?;
        }
        Ok(specimen)
    }
}
