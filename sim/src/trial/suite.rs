//! A set of scenarios, and the names by which a seed ID picks one of them.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use crashlab_env::Bug;
use serde::{Deserialize, Serialize};

use super::definition::OfType;
use super::{AnyScenario, Scenario, ScenarioTrial, SeedId, Typed};
use crate::Error;
use crate::words::lookup;

/// The scenarios of one project. It gives them a command line and `cargo test` entries.
#[derive(Clone)]
#[must_use]
pub struct Suite {
    pub(crate) name: &'static str,
    pub(crate) build: Build,
    pub(crate) scenarios: Vec<Arc<dyn AnyScenario>>,
    pub(crate) faulty_files: Vec<(Bug, &'static str)>,
}

/// What a seed number is relative to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Build {
    /// The commit, with `-dirty` if the tree had changes; or the crate version outside git.
    pub(crate) commit: String,
    pub(crate) toolchain: String,
}

impl Build {
    pub(crate) fn new(commit: &str) -> Self {
        Self { commit: commit.into(), toolchain: env!("CRASHLAB_TOOLCHAIN").into() }
    }
}

impl Suite {
    /// An empty suite. `name` is that of its program, and `build` is printed beside every seed
    /// ID: the commit if it is known, or the crate's version.
    pub fn new(name: &'static str, build: &str) -> Self {
        Self { name, build: Build::new(build), scenarios: Vec::new(), faulty_files: Vec::new() }
    }

    /// Adds a scenario.
    pub fn with<S: Scenario>(mut self) -> Self {
        self.scenarios.push(Arc::new(Typed {
            about: S::about(),
            scenario: Arc::new(OfType::<S>(PhantomData)),
        }));
        self
    }

    /// Says which file holds each planted bug, by its path in the workspace. A bug may be listed
    /// with several. `score` uses this to grade the suspects, and explanations never see it.
    pub fn faulty_files(mut self, files: &[(Bug, &'static str)]) -> Self {
        self.faulty_files.extend(files);
        self
    }

    pub(crate) fn scenario(&self, name: &str) -> Result<&Arc<dyn AnyScenario>, Error> {
        lookup("scenario", name, &self.scenarios, |scenario| scenario.about().name)
    }

    pub(crate) fn bug(&self, name: &str) -> Result<Bug, Error> {
        let bugs = self.scenarios.iter().flat_map(|scenario| &scenario.about().bugs);
        lookup("bug", name, bugs.map(|(bug, _)| *bug), |bug| bug.name())
    }

    /// The scenario and bug that an ID names.
    pub(crate) fn trial(&self, id: &SeedId) -> Result<ScenarioTrial, Error> {
        let scenario = self.scenario(&id.scenario)?.clone();
        let bug = id.bug.as_deref().map(|name| self.bug(name)).transpose()?;
        match bug {
            Some(bug) if !scenario.can_plant(bug) => Err(Error::Usage(format!(
                "scenario `{}` has no bug `{}`; `list` shows where each belongs",
                id.scenario,
                bug.name()
            ))),
            _ => Ok(ScenarioTrial { scenario, bug, seed: id.seed }),
        }
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.scenarios.iter().map(|scenario| scenario.about().name)).finish()
    }
}
