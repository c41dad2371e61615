//! The command line.

mod args;
mod corpus;
mod inspect;
mod narrow;
mod results;
mod run;
mod score;
mod single;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use serde_json::Value;

use crate::console::{colourful, say, warn};
use crate::failure::{Failure, Inquiry};
use crate::invocation::Invocation;
use crate::specimen::Specimen;
use crate::verdict::voids_the_run;
use crate::{Error, Suite, engine};
use args::{Cli, Command, One};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Status {
    Held = 0,
    Broken = 1,
    BadInput = 2,
    Untrusted = 3,
}

impl Status {
    fn of(failures: &[Failure]) -> Self {
        Self::of_invariants(failures.iter().map(|failure| &*failure.invariant))
    }

    fn of_invariants<'a>(broken: impl Iterator<Item = &'a str>) -> Self {
        let status = |name| if voids_the_run(name) { Self::Untrusted } else { Self::Broken };
        broken.map(status).max().unwrap_or(Self::Held)
    }
}

/// What every command needs.
struct Session<'a> {
    suite: &'a Suite,
    json: bool,
}

impl Session<'_> {
    fn inquiry(&self, out: PathBuf, shrink: bool) -> Inquiry<'_> {
        Inquiry { suite: self.suite, invocation: Invocation::of_program(), out, shrink }
    }

    /// Prints for people. With `--json`, stdout belongs to the one object.
    fn tell(&self, text: impl std::fmt::Display) {
        if !self.json {
            say(text);
        }
    }

    fn tell_failure(&self, failure: &Failure) {
        self.tell(failure.text(colourful()));
    }

    fn emit(&self, object: &Value) {
        if self.json {
            say(format_args!("{object:#}"));
        }
    }

    fn load(&self, one: &One) -> Result<Specimen, Error> {
        let specimen = one.specimen(self.suite)?;
        specimen.remark(self.suite).inspect(|remark| warn(format_args!("note: {remark}")));
        Ok(specimen)
    }

    fn dispatch(&self, command: &Command) -> Result<Status, Error> {
        match command {
            Command::List => Ok(self.list()),
            Command::Show(one) => self.show(&self.load(one)?),
            Command::Merge(args) => self.merge(args),
            _ if !engine::AVAILABLE => Err(Error::FlagsMissing),
            _ if let Err(reason) = &*crate::run::WATCHDOG => Err(Error::Usage(reason.clone())),
            Command::Run(args) => self.run(args),
            Command::Score(args) => self.score(args),
            Command::Replay(args) => self.replay(args),
            Command::Shrink { one, out } => self.shrink(&self.load(one)?, out.dir()?),
            Command::Sweep { one, follow_up } => self.sweep(self.load(one)?, follow_up),
            Command::Corpus { action, corpus } => self.corpus(action, corpus.clone()),
            Command::Worker => crate::search::worker::serve(self.suite).map(|()| Status::Held),
        }
    }
}

impl Suite {
    /// The whole command line, as the body of `main`. A search starts this same program again as
    /// its workers, so nothing before this call should have side effects.
    pub fn main(&self) -> ExitCode {
        let version = format!("{} ({})", self.build.commit, self.build.toolchain);
        let matches = Cli::command().name(self.name).version(version).get_matches();
        let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let status = Session { suite: self, json: cli.json }.dispatch(&cli.command);
        let status = status.unwrap_or_else(|error| {
            warn(format_args!("error: {error}"));
            Status::BadInput
        });
        ExitCode::from(status as u8)
    }
}
