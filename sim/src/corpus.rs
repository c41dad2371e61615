//! The saved cases under `seeds/`: one for each planted bug, and one for each real bug mended.

use std::path::{Path, PathBuf};

use crashlab_env::Bug;

use crate::case::Case;
use crate::console::Progress;
use crate::id::SeedId;
use crate::plan::Narrowing;
use crate::search::{Batch, Found, Search};
use crate::shrink::shrink;
use crate::specimen::{Origin, Specimen};
use crate::verdict::voids_the_run;
use crate::world::Watch;
use crate::{Error, Suite, Violation};

/// How far a search for a planted bug goes before the bug counts as missed.
pub(crate) const HUNT_SEEDS: u64 = 10_000;
/// How many failing seeds `refresh` shrinks before it keeps the smallest.
const CANDIDATES: usize = 4;

/// The nearest directory, from the current one up, that holds `seeds/` or a lock file. Cargo runs
/// tests in their package, which may lie below the workspace's root.
pub(crate) fn workspace_root() -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    let is_root = |dir: &&Path| dir.join("seeds").is_dir() || dir.join("Cargo.lock").is_file();
    match here.ancestors().find(is_root) {
        Some(root) if root != here => root.to_owned(),
        _ => PathBuf::new(),
    }
}

pub(crate) struct Corpus<'a> {
    pub(crate) suite: &'a Suite,
    pub(crate) dir: PathBuf,
}

/// What a saved case does today.
#[derive(Debug)]
pub(crate) enum Health {
    /// It passes, and if it has a planted bug, fails with that as it did.
    Sound,
    /// With its bug it passes, or breaks this other invariant.
    Stale(Option<&'static str>),
    /// It fails with no bug planted.
    Broken(Violation),
}

impl Specimen {
    pub(crate) fn health(&self) -> Result<Health, Error> {
        if let Some(violation) =
            self.subject.without_bug().run(&self.plan, Watch::default())?.violation
        {
            return Ok(Health::Broken(violation));
        }
        let (Some(_), Origin::File(_, case)) = (self.subject.bug, &self.origin) else {
            return Ok(Health::Sound);
        };
        let broke = self.subject.run(&self.plan, Watch::default())?.invariant();
        let bites = broke.is_some() && broke == case.invariant.as_deref();
        Ok(if bites { Health::Sound } else { Health::Stale(broke) })
    }
}

impl Corpus<'_> {
    /// Every `.json` file at or below `dir`, in order.
    pub(crate) fn paths(dir: &Path) -> Result<Vec<PathBuf>, Error> {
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
    pub(crate) fn path_for(&self, id: &SeedId, name: Option<&str>) -> Result<PathBuf, Error> {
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

    /// Shrinks a failing specimen into a case. With a planted bug it must pass without.
    pub(crate) fn distil(&self, specimen: &Specimen) -> Result<Case, Error> {
        let (subject, id) = (&specimen.subject, specimen.subject.id());
        let first = subject.run(&specimen.plan, Watch::default())?;
        match first.violation {
            None => return Err(Error::Usage(format!("{id} does not fail, so it makes no case"))),
            Some(violation) if voids_the_run(violation.invariant.name()) => {
                return Err(Error::Usage(format!("{id} cannot be trusted: {}", violation.message)));
            }
            Some(_) => {}
        }
        let plan =
            shrink(subject, &specimen.plan, &Progress::new(format_args!("shrinking {id}"), None))?;
        if subject.bug.is_some()
            && let Some(violation) = subject.without_bug().run(&plan, Watch::default())?.violation
        {
            return Err(Error::Usage(format!("{id} fails without its bug too: {violation}")));
        }
        let outcome = subject.run(&plan, Watch::default())?;
        Ok(Case::new(self.suite, subject, &specimen.narrowing, plan, &outcome))
    }

    /// The first seed from `start` on that fails with `bug` planted.
    pub(crate) fn hunt(
        &self,
        scenario: &str,
        bug: Bug,
        start: u64,
    ) -> Result<Option<Found>, Error> {
        let first = SeedId { scenario: scenario.into(), seed: start, bug: Some(bug.name().into()) };
        let seeds = Batch::new(first, HUNT_SEEDS, Narrowing::default());
        let search = Search { suite: self.suite, seeds, deadline: None };
        let found = search.run_here()?.failures.into_iter().next();
        Ok(found.filter(|found| !voids_the_run(&found.invariant)))
    }

    /// A new case for `bug`: of the first few finds, the smallest that breaks `usual`.
    pub(crate) fn find_case(
        &self,
        scenario: &str,
        bug: Bug,
        usual: &str,
    ) -> Result<Option<Case>, Error> {
        let (mut cases, mut start) = (Vec::new(), 0);
        while cases.len() < CANDIDATES
            && let Some(found) = self.hunt(scenario, bug, start)?
        {
            start = found.attempt.id.seed + 1;
            cases.push(self.distil(&Specimen::found(
                self.suite,
                &found,
                &Narrowing::default(),
            )?)?);
        }
        let rank = |case: &Case| (case.invariant.as_deref() != Some(usual), case.plan.steps());
        Ok(cases.into_iter().min_by_key(rank))
    }
}
