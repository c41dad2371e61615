//! A scenario as an ordinary `#[test]`.

use std::path::Path;
use std::time::Instant;

use crate::corpus::{Corpus, HUNT_SEEDS, Health, workspace_root};
use crate::failure::Inquiry;
use crate::id::{SeedId, parse_number, unwrap_pasted};
use crate::invocation::Invocation;
use crate::plan::Narrowing;
use crate::search::{Batch, Search};
use crate::specimen::{Origin, Reference, Specimen};
use crate::trace::TraceFilter;
use crate::{About, Error, Suite, engine};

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
    /// | `CRASHLAB_START` | The first seed |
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

fn variable<T, E: ToString>(
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, Error> {
    let text = std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let parsed = Some(unwrap_pasted(&text)).filter(|text| !text.is_empty()).map(parse).transpose();
    parsed.map_err(|error| Error::Usage(format!("{name}={text:?}: {}", error.to_string())))
}

struct Test<'a> {
    about: &'a About,
    inquiry: Inquiry<'a>,
    corpus: Corpus<'a>,
    trace: Option<TraceFilter>,
}

/// `Some` is the text that the test fails with.
type Verdict = Result<Option<String>, Error>;

impl<'a> Test<'a> {
    fn new(suite: &'a Suite, about: &'a About) -> Result<Self, Error> {
        if !engine::AVAILABLE {
            return Err(Error::FlagsMissing);
        }
        let root = workspace_root();
        let (invocation, out) = (Invocation::of_test(), root.join("reports"));
        Ok(Self {
            about,
            inquiry: Inquiry { suite, invocation, out, shrink: true },
            corpus: Corpus { suite, dir: root.join("seeds") },
            trace: variable("RUST_LOG", str::parse)?,
        })
    }

    fn id(&self, seed: u64) -> SeedId {
        SeedId { scenario: self.about.name.into(), seed, bug: None }
    }

    fn run(&self) -> Verdict {
        let suite = self.corpus.suite;
        let chosen = variable("CRASHLAB_SEED", |text| match parse_number(text) {
            Ok(seed) => Specimen::from_seed(suite, &self.id(seed), &Narrowing::default()),
            Err(_) => match Reference::parse(text.as_ref(), &[Path::new(""), &workspace_root()])? {
                Reference::Id(id) => Specimen::from_seed(suite, &id, &Narrowing::default()),
                Reference::File(path) => Specimen::from_file(suite, &path),
            },
        })?;
        if let Some(specimen) = chosen {
            let ours = specimen.subject.scenario.about().name == self.about.name;
            return if ours { self.run_one(&specimen) } else { Ok(None) };
        }

        let pinned = variable("MADSIM_TEST_SEED", parse_number)?;
        let start = variable("CRASHLAB_START", parse_number)?.or(pinned).unwrap_or(0);
        let count = variable("CRASHLAB_SEEDS", parse_number)?
            .or(variable("MADSIM_TEST_NUM", parse_number)?);
        let time = variable("CRASHLAB_TIME", humantime::parse_duration)?;
        if count == Some(0) {
            return Err(Error::Usage("the number of seeds must be at least 1".to_owned()));
        }
        if pinned.is_some() && time.is_none() && count.is_none_or(|count| count == 1) {
            return self.run_one(&Specimen::from_seed(
                suite,
                &self.id(start),
                &Narrowing::default(),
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

    fn print_trace(&self, specimen: &Specimen) -> Result<(), Error> {
        if let Some(filter) = &self.trace {
            filter
                .lines(&specimen.subject.record(&specimen.plan)?)
                .for_each(|line| eprintln!("{line}"));
        }
        Ok(())
    }

    fn run_one(&self, specimen: &Specimen) -> Verdict {
        self.print_trace(specimen)?;
        let failure = self.inquiry.investigate(specimen)?;
        if failure.is_none() {
            println!("{} passed", specimen.subject.id());
        }
        Ok(failure.map(|failure| failure.text(false).to_string()))
    }

    fn replay_cases(&self) -> Verdict {
        let dir = &self.corpus.dir;
        let mut caught = Vec::new();
        for path in if dir.is_dir() { Corpus::paths(dir)? } else { Vec::new() } {
            let case = match Specimen::from_file(self.corpus.suite, &path) {
                // Other suites may keep their cases beside ours.
                Err(_) if !path.starts_with(dir.join(self.about.name)) => continue,
                case => case?,
            };
            if case.subject.scenario.about().name != self.about.name {
                continue;
            }
            match case.health()? {
                Health::Sound | Health::Stale(Some(_)) => caught.extend(case.subject.bug),
                Health::Stale(None) => {}
                Health::Broken(_) => {
                    let plain = Specimen {
                        subject: case.subject.without_bug(),
                        origin: Origin::Derived("case"),
                        ..case
                    };
                    return Ok(self
                        .run_one(&plain)?
                        .map(|text| format!("{}:\n{text}", path.display())));
                }
            }
        }
        for (bug, _) in self.about.bugs.iter().filter(|(bug, _)| !caught.contains(bug)) {
            if self.corpus.hunt(self.about.name, *bug, 0)?.is_none() {
                let name = bug.name();
                return Ok(Some(format!(
                    "neither a saved case nor {HUNT_SEEDS} seeds catch the planted bug {name}"
                )));
            }
        }
        Ok(None)
    }

    fn search(&self, start: u64, count: u64, deadline: Option<Instant>) -> Verdict {
        let (suite, narrowing) = (self.corpus.suite, Narrowing::default());
        let seeds =
            Batch { rerun_first: 1, ..Batch::new(self.id(start), count, narrowing.clone()) };
        let summary = Search { suite, seeds, deadline }.run_here()?;
        let Some(found) = summary.failures.first() else {
            println!("{}: {} seeds from {start} passed", self.about.name, summary.seeds);
            return Ok(None);
        };
        if !crate::run::has_hung() {
            self.print_trace(&Specimen::found(suite, found, &narrowing)?)?;
        }
        Ok(Some(self.inquiry.follow_up(found, &narrowing)?.text(false).to_string()))
    }
}
