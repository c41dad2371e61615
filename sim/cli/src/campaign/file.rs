//! `campaign.json`: all that a merge needs from a shard.

use std::path::Path;

use crashlab_harness::Error;
use crashlab_harness::report::stored::{self, JsonFile};
use crashlab_harness::report::{Reporter, digest_text};
use crashlab_harness::search::SHARDS_MAX;
use crashlab_harness::trial::Suite;
use xxhash_rust::xxh3::xxh3_64;

use super::{Campaign, Parameters, Part, ShardRun};

const FORMAT: u64 = 1;
pub(super) const NAME: &str = "campaign.json";

/// Two dirty trees on one commit can differ, so their programs are compared.
pub(super) fn program_hash(suite: &Suite) -> Option<String> {
    suite.build.commit.strip_suffix("-dirty")?;
    let program = std::fs::read(std::env::current_exe().ok()?).ok()?;
    Some(digest_text(xxh3_64(&program)))
}

impl Campaign {
    pub(crate) fn new(suite: &Suite, parameters: Parameters, shard: u64, parts: Vec<Part>) -> Self {
        let shards = vec![ShardRun { index: shard, finished: false, wall_seconds: 0.0 }];
        let program = (parameters.shards.get() > 1).then(|| program_hash(suite)).flatten();
        Self { format: FORMAT, build: suite.build.clone(), program, parameters, shards, parts }
    }

    /// Whether this program can run its seeds again.
    pub(crate) fn is_from(&self, suite: &Suite) -> bool {
        self.build == suite.build && (self.program.is_none() || self.program == program_hash(suite))
    }

    pub(super) fn load(dir: &Path) -> Result<Self, Error> {
        let path = dir.join(NAME);
        if dir.is_dir() && !path.exists() {
            let reason = format!("it has no {NAME}; give the --out directory of each shard");
            return Err(Error::File { path: dir.to_owned(), reason });
        }
        let campaign: Self = JsonFile::read(&path, "campaign")?.parse(FORMAT)?;
        let shards = campaign.parameters.shards.get();
        if shards > SHARDS_MAX || campaign.shards.iter().any(|shard| shard.index >= shards) {
            return Err(Error::File { path, reason: "its shard is out of range".to_owned() });
        }
        Ok(campaign)
    }

    /// Keeps the failures of the campaign that a new one in `dir` is about to replace.
    pub(crate) fn set_aside(dir: &Path) -> Result<(), Error> {
        if Self::load(dir).is_ok_and(|earlier| earlier.total().failed > 0) {
            let kept = dir.join("campaign.previous.json");
            std::fs::rename(dir.join(NAME), &kept).map_err(Error::io("write", &kept))?;
        }
        Ok(())
    }

    /// Writes it and its pages. Each file is replaced whole.
    pub(crate) fn save(&self, reporter: &Reporter) -> Result<(), Error> {
        stored::save(&reporter.out.join(NAME), self)?;
        let pages = super::pages::render(self, &self.groups(reporter))?;
        pages.iter().try_for_each(|(name, text)| stored::write_file(&reporter.out.join(name), text))
    }
}
