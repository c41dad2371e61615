//! A trial with a plan for it, and where that plan came from.

use std::path::{Path, PathBuf};

use super::Case;
use crate::Error;
use crate::plan::{DrawOptions, Plan};
use crate::search::Attempt;
use crate::trial::{ScenarioTrial, SeedId, Suite, Trial, unwrap_pasted};

#[derive(Clone)]
pub(crate) struct Reproducer<T = ScenarioTrial> {
    pub(crate) trial: T,
    pub(crate) options: DrawOptions,
    pub(crate) plan: Plan,
    pub(crate) source: Source,
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// The ID and the options give this plan.
    Seed,
    File(PathBuf, Box<Case>),
    /// The named command made it from another plan, so only a case can reproduce it.
    Derived(&'static str),
    /// It is one of the findings of a campaign over crashes.
    Campaign,
}

impl Reproducer {
    pub(crate) fn of_seed(suite: &Suite, id: SeedId, options: &DrawOptions) -> Result<Self, Error> {
        Self::of_attempt(suite, &Attempt { id, place: 0, mutations: Vec::new() }, options)
    }

    /// The plan that a search ran.
    pub(crate) fn of_attempt(
        suite: &Suite,
        attempt: &Attempt,
        options: &DrawOptions,
    ) -> Result<Self, Error> {
        let trial = suite.trial(&attempt.id)?;
        let plan = trial.scenario.plan(attempt.draw(options))?;
        let source =
            if attempt.mutations.is_empty() { Source::Seed } else { Source::Derived("guided") };
        Ok(Self { trial, options: options.clone(), plan, source })
    }

    /// Reads a case, and checks that `suite` can run it.
    pub(crate) fn of_file(suite: &Suite, path: &Path) -> Result<Self, Error> {
        let case = Case::load(path)?;
        let bad = |reason: String| Error::File { path: path.to_owned(), reason };
        let id = case.id.as_ref().ok_or_else(|| match &case.explorer {
            Some(name) => bad(format!(
                "it is a case of the explorer {name:?}; give it to that test in CRASHLAB_CASE"
            )),
            None if case.image.is_some() => {
                bad("it is the case of a recorded program, which only `replay` takes".to_owned())
            }
            None => bad("not a valid case: missing field `id`".to_owned()),
        })?;
        let trial = suite.trial(id).and_then(|trial| trial.validate(&case.plan).map(|()| trial));
        let (trial, options, plan) =
            (trial.map_err(|e| bad(e.to_string()))?, case.options.clone(), case.plan.clone());
        Ok(Self { trial, options, plan, source: Source::File(path.to_owned(), Box::new(case)) })
    }

    /// A remark for a case that another build saved.
    pub(crate) fn remark(&self, suite: &Suite) -> Option<String> {
        let Source::File(_, case) = &self.source else { return None };
        let (saved, now) = (&case.build, &suite.build);
        (saved != now).then(|| {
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
    pub(crate) fn parse(text: &Path, bases: &[&Path]) -> Result<Self, Error> {
        let lossy = text.to_string_lossy();
        let bare = unwrap_pasted(&lossy);
        match Self::existing(text, bases) {
            Some(path) if !path.is_dir() || bare.contains('/') => Ok(Self::File(path)),
            _ if bare.contains('/') || bare.to_lowercase().ends_with(".json") => {
                Ok(Self::File(bare.into()))
            }
            _ => lossy.parse().map(Self::Id),
        }
    }

    /// Tries a relative path from each of `bases`. A report's directory stands for its case.
    pub(crate) fn existing(text: &Path, bases: &[&Path]) -> Option<PathBuf> {
        let lossy = text.to_string_lossy();
        let bare = Some(unwrap_pasted(&lossy)).filter(|bare| !bare.is_empty())?;
        let mut paths = bases.iter().flat_map(|base| [base.join(text), base.join(bare)]);
        let path = paths.find(|path| path.exists())?;
        Some(path.join("case.json")).filter(|case| case.exists()).or(Some(path))
    }
}
