//! A scenario as an ordinary `#[test]`.

use std::path::Path;
use std::time::Instant;

use crate::plan::DrawOptions;
use crate::random::random_seed;
use crate::report::corpus::{Corpus, Health, SEARCH_SEEDS, workspace_root};
use crate::report::{Invocation, Reference, Reporter, Reproducer, Source, TraceFilter};
use crate::search::{Batch, Search};
use crate::trial::{SeedId, Trial, parse_number, unwrap_pasted};
use crate::world::{engine, run};
use crate::{About, Error, Suite};

impl Suite {
    /// The body of a `#[test]` for one scenario.
    ///
    /// It replays the scenario's cases from `seeds/`, runs a fixed range of seeds, and checks that
    /// each planted bug is still caught. These variables change that:
    ///
    /// | Variable | Meaning |
    /// |---|---|
    /// | `CRASHLAB_SEED` | Run only this seed ID, seed number or case file |
    /// | `CRASHLAB_SEEDS`, `MADSIM_TEST_NUM` | How many seeds |
    /// | `CRASHLAB_START` | The first seed, or `random` |
    /// | `MADSIM_TEST_SEED` | The first seed, and by default the only one |
    /// | `CRASHLAB_TIME` | Search for this long, such as `5m` |
    /// | `RUST_LOG` | Print the trace of the chosen or failing seed |
    ///
    /// # Panics
    ///
    /// With the explained failure, if an invariant is broken; and on a bad variable.
    #[track_caller]
    pub fn test(&self, scenario: &str) {
        let outcome =
            self.scenario(scenario).and_then(|found| Test::new(self, found.about())?.run());
        match outcome {
            Ok(None) => {}
            Ok(Some(complaint)) => panic!("\n{complaint}\n"),
            Err(error) => panic!("{error}"),
        }
    }
}

/// The first seed that `CRASHLAB_START` asks for. A random one is printed, so that it can be given again.
pub(super) fn start_variable() -> Result<Option<u64>, Error> {
    variable("CRASHLAB_START", |text| match text.eq_ignore_ascii_case("random") {
        true => Ok(random_seed()).inspect(|seed| eprintln!("CRASHLAB_START={seed}")),
        false => parse_number(text),
    })
}

pub(super) fn time_variable() -> Result<Option<std::time::Duration>, Error> {
    variable("CRASHLAB_TIME", humantime::parse_duration)
}

/// Parses an environment variable, unless it is unset or empty.
pub(super) fn variable<T, E: ToString>(
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, Error> {
    let text = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let parsed = Some(unwrap_pasted(&text)).filter(|text| !text.is_empty()).map(parse).transpose();
    parsed.map_err(|error| Error::Usage(format!("{name}: {}, in {text:?}", error.to_string())))
}

struct Test<'a> {
    about: &'a About,
    reporter: Reporter,
    corpus: Corpus<'a>,
    trace: Option<TraceFilter>,
}

/// `Some` is the text that the test fails with.
type Complaint = Result<Option<String>, Error>;

impl<'a> Test<'a> {
    fn new(suite: &'a Suite, about: &'a About) -> Result<Self, Error> {
        if !engine::AVAILABLE {
            return Err(Error::FlagsMissing);
        }
        let root = workspace_root();
        let (invocation, out) = (Invocation::of_test("CRASHLAB_SEED"), root.join("reports"));
        Ok(Self {
            about,
            reporter: Reporter { build: suite.build.clone(), invocation, out, shrink: true },
            corpus: Corpus { suite, dir: root.join("seeds") },
            trace: variable("RUST_LOG", str::parse)?,
        })
    }

    fn id(&self, seed: u64) -> SeedId {
        SeedId { scenario: self.about.name.into(), seed, bug: None }
    }

    fn run(&self) -> Complaint {
        let suite = self.corpus.suite;
        let chosen = variable("CRASHLAB_SEED", |text| match parse_number(text) {
            Ok(seed) => Reproducer::of_seed(suite, self.id(seed), &DrawOptions::default()),
            Err(_) => match Reference::parse(text.as_ref(), &[Path::new(""), &workspace_root()])? {
                Reference::Id(id) => Reproducer::of_seed(suite, id, &DrawOptions::default()),
                Reference::File(path) => Reproducer::of_file(suite, &path),
            },
        })?;
        if let Some(reproducer) = chosen {
            let ours = reproducer.trial.scenario.about().name == self.about.name;
            return if ours { self.run_one(&reproducer) } else { Ok(None) };
        }

        let pinned = variable("MADSIM_TEST_SEED", parse_number)?;
        let start = start_variable()?.or(pinned).unwrap_or(0);
        let count = variable("CRASHLAB_SEEDS", parse_number)?
            .or(variable("MADSIM_TEST_NUM", parse_number)?);
        let time = time_variable()?;
        if count == Some(0) {
            return Err(Error::Usage("the number of seeds must be at least 1".to_owned()));
        }
        if pinned.is_some() && time.is_none() && count.is_none_or(|count| count == 1) {
            return self.run_one(&Reproducer::of_seed(
                suite,
                self.id(start),
                &DrawOptions::default(),
            )?);
        }
        if pinned.is_none()
            && let Some(complaint) = self.replay_cases()?
        {
            return Ok(Some(complaint));
        }
        let count = count.unwrap_or(if time.is_some() { u64::MAX } else { self.about.test_seeds });
        self.search(start, count, time.and_then(|time| Instant::now().checked_add(time)))
    }

    fn print_trace(&self, reproducer: &Reproducer) -> Result<(), Error> {
        if let Some(filter) = &self.trace {
            filter
                .lines(&reproducer.trial.record(&reproducer.plan)?)
                .for_each(|line| eprintln!("{line}"));
        }
        Ok(())
    }

    fn run_one(&self, reproducer: &Reproducer) -> Complaint {
        self.print_trace(reproducer)?;
        let failure = self.reporter.investigate(reproducer)?;
        if failure.is_none() {
            println!("{} passed", reproducer.trial.id());
        }
        Ok(failure.map(|failure| failure.text(false).to_string()))
    }

    fn replay_cases(&self) -> Complaint {
        let dir = &self.corpus.dir;
        let mut caught = Vec::new();
        for path in if dir.is_dir() { Corpus::paths(dir)? } else { Vec::new() } {
            let case = match Reproducer::of_file(self.corpus.suite, &path) {
                // Other suites may keep their cases beside ours.
                Err(_) if !path.starts_with(dir.join(self.about.name)) => continue,
                case => case?,
            };
            if case.trial.scenario.about().name != self.about.name {
                continue;
            }
            match case.health()? {
                Health::Sound | Health::Stale(Some(_)) => caught.extend(case.trial.bug),
                Health::Stale(None) => {}
                Health::Broken(_) => {
                    let plain = Reproducer {
                        trial: case.trial.without_bug(),
                        source: Source::Derived("case"),
                        ..case
                    };
                    return Ok(self
                        .run_one(&plain)?
                        .map(|text| format!("{}:\n{text}", path.display())));
                }
            }
        }
        for (bug, _) in self.about.bugs.iter().filter(|(bug, _)| !caught.contains(bug)) {
            if self.corpus.first_failure(self.about.name, *bug, 0)?.is_none() {
                let name = bug.name();
                return Ok(Some(format!(
                    "neither a saved case nor {SEARCH_SEEDS} seeds catch the planted bug {name}"
                )));
            }
        }
        Ok(None)
    }

    fn search(&self, start: u64, count: u64, deadline: Option<Instant>) -> Complaint {
        let (suite, options) = (self.corpus.suite, DrawOptions::default());
        let seeds = Batch { rerun_first: 1, ..Batch::new(self.id(start), count, options.clone()) };
        let summary = Search { suite, seeds, deadline }.run_here()?;
        let Some(found) = summary.failures.first() else {
            println!("{}: {} seeds from {start} passed", self.about.name, summary.seeds);
            return Ok(None);
        };
        if !run::has_hung() {
            self.print_trace(&Reproducer::of_attempt(suite, &found.attempt, &options)?)?;
        }
        Ok(Some(self.reporter.follow_up(suite, found, &options)?.text(false).to_string()))
    }
}
