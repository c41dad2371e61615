//! One plan that a user has pointed at, by seed ID or by file.

use std::path::{Path, PathBuf};

use crate::Error;
use crate::case::Case;
use crate::id::{SeedId, unwrap_pasted};
use crate::plan::{Narrowing, Plan};
use crate::search::{Attempt, Found};
use crate::suite::{Subject, Suite};

#[derive(Clone)]
pub(crate) struct Specimen {
    pub(crate) subject: Subject,
    pub(crate) narrowing: Narrowing,
    pub(crate) plan: Plan,
    pub(crate) origin: Origin,
}

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    /// The ID and the narrowing give this plan.
    Seed,
    File(PathBuf, Box<Case>),
    /// Made from another by the named command, so only a case can reproduce it.
    Derived(&'static str),
}

impl Specimen {
    pub(crate) fn from_seed(
        suite: &Suite,
        id: &SeedId,
        narrowing: &Narrowing,
    ) -> Result<Self, Error> {
        let subject = suite.subject(id)?;
        let plan = subject.scenario.plan(id.seed, narrowing, &[])?;
        Ok(Self { subject, narrowing: narrowing.clone(), plan, origin: Origin::Seed })
    }

    /// The plan that a search ran.
    pub(crate) fn found(
        suite: &Suite,
        found: &Found,
        narrowing: &Narrowing,
    ) -> Result<Self, Error> {
        let Attempt { id, twists, .. } = &found.attempt;
        let subject = suite.subject(id)?;
        let plan = subject.scenario.plan(id.seed, narrowing, twists)?;
        let origin = if twists.is_empty() { Origin::Seed } else { Origin::Derived("guided") };
        Ok(Self { subject, narrowing: narrowing.clone(), plan, origin })
    }

    pub(crate) fn from_file(suite: &Suite, path: &Path) -> Result<Self, Error> {
        let (case, subject) = Case::load(suite, path)?;
        let (narrowing, plan) = (case.narrowing.clone(), case.plan.clone());
        Ok(Self { subject, narrowing, plan, origin: Origin::File(path.to_owned(), Box::new(case)) })
    }

    /// A remark for a case that another build saved.
    pub(crate) fn remark(&self, suite: &Suite) -> Option<String> {
        let Origin::File(_, case) = &self.origin else { return None };
        (case.build != suite.build).then(|| {
            let (saved, now) = (&case.build, &suite.build);
            format!(
                "this case was saved by build {} ({}), and this is {} ({}); its schedule may differ",
                saved.commit, saved.toolchain, now.commit, now.toolchain
            )
        })
    }
}

/// What an `ID|FILE` argument turned out to be.
pub(crate) enum Reference {
    Id(SeedId),
    File(PathBuf),
}

impl Reference {
    /// Relative paths are tried from each of `bases`. A report's directory stands for its case.
    pub(crate) fn parse(text: &Path, bases: &[&Path]) -> Result<Self, Error> {
        let lossy = text.to_string_lossy();
        let bare = unwrap_pasted(&lossy);
        let spellings = [text, Path::new(bare)];
        let mut paths = bases.iter().flat_map(|base| spellings.map(|path| base.join(path)));
        if let Some(path) = paths.find(|path| !bare.is_empty() && path.exists()) {
            let case = path.join("case.json");
            if path.is_dir() && case.exists() {
                return Ok(Self::File(case));
            } else if !path.is_dir() || bare.contains('/') {
                return Ok(Self::File(path));
            }
        }
        if bare.contains('/') || bare.to_lowercase().ends_with(".json") {
            return Ok(Self::File(bare.into()));
        }
        lossy.parse().map(Self::Id)
    }
}
