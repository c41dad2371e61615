//! `score`.

use serde_json::json;

use super::args::ScoreArgs;
use super::{Session, Status};
use crate::Error;
use crate::plan::Draw;
use crate::search::{Batch, Score, score};
use crate::trial::{SeedId, unwrap_pasted};
use crate::words::count;

impl Session<'_> {
    pub(super) fn score(&self, args: &ScoreArgs) -> Result<Status, Error> {
        let (bugs, starts) = (self.bugs_to_score(args)?, args.starts.get());
        self.tell(format_args!(
            "from seed {}, {} of up to {}, build {}",
            args.start.seed,
            count(starts, "start"),
            count(args.seeds.get(), "seed"),
            self.suite.build.commit
        ));
        let scores = score(self.suite, &bugs, starts, args.jobs.get())?;
        let width = scores.iter().map(|score| score.name.len()).max().unwrap_or_default();
        self.tell(format_args!("\n{:width$}  median seeds    most  median CPU", "bug"));
        for Score { name, misses, median_seeds, most_seeds, median_cpu_seconds: cpu, .. } in &scores
        {
            let missed = (*misses > 0).then(|| format!("  MISSED from {misses} of {starts}"));
            self.tell(format_args!(
                "{name:width$}  {median_seeds:>12}  {most_seeds:>6}  {cpu:>8.3} s{}",
                missed.unwrap_or_default()
            ));
        }
        let caught = scores.iter().filter(|score| score.caught).count();
        let cpu: f64 = scores.iter().map(|score| score.median_cpu_seconds).sum();
        self.tell(format_args!(
            "\n{caught} of {} caught from every start; the medians add up to {cpu:.2} CPU-seconds",
            count(scores.len(), "bug")
        ));
        let untrusted: Vec<&String> = scores.iter().flat_map(|score| &score.untrusted).collect();
        untrusted.iter().for_each(|run| self.tell(format_args!("UNTRUSTED {run}")));
        self.emit(&json!({
            "start": args.start.seed, "starts": starts, "build": self.suite.build.commit,
            "cpu_seconds": cpu, "bugs": scores,
        }));
        Ok(match (untrusted.is_empty(), caught == scores.len()) {
            (false, _) => Status::Untrusted,
            (_, false) => Status::Broken,
            _ => Status::Held,
        })
    }

    /// A search for each bug, in the first of the chosen scenarios that has it.
    fn bugs_to_score(&self, args: &ScoreArgs) -> Result<Vec<Batch>, Error> {
        let only = args.bug.iter().map(|name| self.suite.bug(unwrap_pasted(name)));
        let only = only.collect::<Result<Vec<_>, _>>()?;
        let scenarios = self.scenarios(&args.scenarios, None)?;
        let mut batches: Vec<Batch> = Vec::new();
        for (scenario, options) in scenarios.iter().zip(args.draw.for_each(self.suite, &scenarios)?)
        {
            scenario.plan(Draw::new(args.start.seed, &options))?;
            for (bug, _) in &scenario.about().bugs {
                let (scenario, name) = (scenario.about().name.into(), Some(bug.name().into()));
                let taken = batches.iter().any(|batch| batch.start.bug == name);
                if !taken && (only.is_empty() || only.contains(bug)) {
                    let start = SeedId { scenario, seed: args.start.seed, bug: name };
                    let batch = Batch::new(start, args.seeds.get(), options.clone());
                    batches.push(Batch { guided: args.draw.is_guided(), ..batch });
                }
            }
        }
        let scored = |name| batches.iter().any(|batch| batch.start.bug.as_deref() == Some(name));
        match only.iter().find(|bug| !scored(bug.name())) {
            Some(bug) => {
                Err(Error::Usage(format!("no chosen scenario has the bug `{}`", bug.name())))
            }
            None if batches.is_empty() => {
                Err(Error::Usage("there is no planted bug to score".into()))
            }
            None => Ok(batches),
        }
    }
}
