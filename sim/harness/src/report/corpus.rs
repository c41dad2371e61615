//! The saved cases under `seeds/`: one for each planted bug, and one for each real bug mended.

use std::path::{Path, PathBuf};

use crashlab_env::Bug;

use super::{Case, ScenarioRun, Source};
use crate::explain::shrink;
use crate::plan::DrawOptions;
use crate::run::RunOptions;
use crate::search::{Batch, FailedRun, Search};
use crate::terminal::Progress;
use crate::trial::{SeedId, Suite, Trial};
use crate::verdict::is_untrusted;
use crate::{Error, Violation};

/// How far a search for a planted bug goes before the bug counts as missed.
pub const SEARCH_SEEDS: u64 = 10_000;
/// How many failing seeds `refresh` shrinks before it keeps the smallest.
const CANDIDATES: usize = 4;

/// The nearest directory, from the current one up, that holds `seeds/` or a lock file. Cargo runs
/// tests in their package, which may lie below the workspace's root.
pub fn workspace_root() -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    let is_root = |dir: &&Path| dir.join("seeds").is_dir() || dir.join("Cargo.lock").is_file();
    match here.ancestors().find(is_root) {
        Some(root) if root != here => root.to_owned(),
        _ => PathBuf::new(),
    }
}

pub struct Corpus<'a> {
    pub suite: &'a Suite,
    pub dir: PathBuf,
}

/// What a saved case does today.
#[derive(Debug)]
pub enum Health {
    /// The case passes with no bug planted. If it has a bug, it fails with that bug as it did when saved.
    Sound,
    /// With its bug it passes, or breaks this other invariant.
    Stale(Option<&'static str>),
    /// The case fails with no bug planted.
    Broken(Violation),
}

impl ScenarioRun {
    pub fn health(&self) -> Result<Health, Error> {
        if let Some(violation) =
            self.trial.without_bug().run(&self.plan, RunOptions::default())?.violation
        {
            return Ok(Health::Broken(violation));
        }
        let (Some(_), Source::File(_, case)) = (self.trial.bug, &self.source) else {
            return Ok(Health::Sound);
        };
        let broke = self.trial.run(&self.plan, RunOptions::default())?.invariant();
        let same = broke.is_some() && broke == case.invariant.as_deref();
        Ok(if same { Health::Sound } else { Health::Stale(broke) })
    }
}

impl Corpus<'_> {
    /// Every `.json` file at or below `dir`, in order.
    pub fn paths(dir: &Path) -> Result<Vec<PathBuf>, Error> {
        let mut found = Vec::new();
        for entry in std::fs::read_dir(dir).map_err(Error::io("read the corpus", dir))? {
            let path = entry.map_err(Error::io("read the corpus", dir))?.path();
            if path.is_dir() && !path.is_symlink() {
                found.extend(Self::paths(&path)?);
            } else if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) {
                found.push(path);
            }
        }
        found.sort();
        Ok(found)
    }

    /// Where a new case belongs: under its scenario, named for its bug unless `name` is given.
    pub fn path_for(&self, id: &SeedId, name: Option<&str>) -> Result<PathBuf, Error> {
        let numbered = format!("seed-{}", id.seed);
        let name = name.or(id.bug.as_deref()).unwrap_or(&numbered);
        let name = name.strip_suffix(".json").unwrap_or(name);
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err(Error::Usage(format!(
                "a case's name takes letters, digits, - and _, not {name:?}"
            )));
        }
        Ok(self.dir.join(&id.scenario).join(format!("{name}.json")))
    }

    /// Shrinks a failing reproducer into a case. With a planted bug it must pass without.
    pub fn shrunk_case(&self, reproducer: &ScenarioRun) -> Result<Case, Error> {
        let trial = &reproducer.trial;
        let id = reproducer.trial.id();
        let first = trial.run(&reproducer.plan, RunOptions::default())?;
        match first.violation {
            None => return Err(Error::Usage(format!("{id} does not fail, so it makes no case"))),
            Some(violation) if is_untrusted(violation.invariant.name()) => {
                return Err(Error::Usage(format!("{id} cannot be trusted: {}", violation.message)));
            }
            Some(_) => {}
        }
        let plan =
            shrink(trial, &reproducer.plan, &Progress::new(format_args!("shrinking {id}"), None))?;
        if trial.bug.is_some()
            && let Some(violation) =
                trial.without_bug().run(&plan, RunOptions::default())?.violation
        {
            return Err(Error::Usage(format!("{id} fails without its bug too: {violation}")));
        }
        let outcome = trial.run(&plan, RunOptions::default())?;
        Case::new(&self.suite.build, trial, &reproducer.options, plan, &outcome, None)
    }

    /// The first seed from `start` on that fails with `bug` planted.
    pub(crate) fn first_failure(
        &self,
        scenario: &str,
        bug: Bug,
        start: u64,
    ) -> Result<Option<FailedRun>, Error> {
        let first = SeedId { scenario: scenario.into(), seed: start, bug: Some(bug.name().into()) };
        let seeds = Batch::new(first, SEARCH_SEEDS, DrawOptions::default());
        let search = Search { suite: self.suite, seeds, deadline: None };
        let found = search.run_here()?.failures.into_iter().next();
        Ok(found.filter(|found| !is_untrusted(&found.invariant)))
    }

    /// A new case for `bug`: of the first few finds, the smallest that breaks `usual`.
    pub fn find_case(&self, scenario: &str, bug: Bug, usual: &str) -> Result<Option<Case>, Error> {
        let mut cases = Vec::new();
        let mut start = 0;
        while cases.len() < CANDIDATES
            && let Some(found) = self.first_failure(scenario, bug, start)?
        {
            start = found.attempt.id.seed + 1;
            cases.push(self.shrunk_case(&ScenarioRun::of_seed(
                self.suite,
                &found.attempt.id,
                &DrawOptions::default(),
            )?)?);
        }
        let rank = |case: &Case| (case.invariant.as_deref() != Some(usual), case.plan.steps());
        Ok(cases.into_iter().min_by_key(rank))
    }
}
