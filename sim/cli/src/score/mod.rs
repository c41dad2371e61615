//! `score`.

mod grade;
mod search;

use crashlab_harness::Error;
use crashlab_harness::plan::Draw;
use crashlab_harness::search::Batch;
use crashlab_harness::trial::SeedId;
use crashlab_harness::words::count;
use serde::Serialize;
use serde_json::json;

use super::args::ScoreArgs;
use super::{Session, Status};
use grade::{FIRST_FILES, Grade, grade_all};
use search::{Score, score};

/// The fields of a row are the JSON interface.
#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    score: &'a Score,
    explanation: Option<&'a Grade>,
}

impl Session<'_> {
    pub(super) fn score(&self, args: &ScoreArgs) -> Result<Status, Error> {
        let bugs = self.bugs_to_score(args)?;
        let starts = args.starts.get();
        self.tell(format_args!(
            "from seed {}, {} of up to {}, build {}",
            args.start.seed,
            count(starts, "start"),
            count(args.seeds.get(), "seed"),
            self.suite.build.commit
        ));
        let scores = score(self.suite, &bugs, starts, args.jobs.get())?;
        let grades = if args.no_shrink {
            Vec::new()
        } else {
            grade_all(self.suite, &bugs, &scores, args.jobs.get())?
        };
        let rows = scores.iter().enumerate().map(|(index, score)| Row {
            score,
            explanation: grades.get(index).and_then(Option::as_ref),
        });
        let rows = Vec::from_iter(rows);
        let graded =
            Vec::from_iter(grades.iter().flatten().filter(|grade| grade.located.is_some()));
        let width = scores.iter().map(|score| score.name.len()).max().unwrap_or_default();
        let heading = if graded.is_empty() { "" } else { "  faulty file" };
        self.tell(format_args!("\n{:width$}  median seeds    most  median CPU{heading}", "bug"));
        for Row { score, explanation } in &rows {
            let Score { name, misses, median_seeds, most_seeds, median_cpu_seconds: cpu, .. } =
                score;
            let rank = explanation.filter(|grade| grade.located.is_some()).map(|grade| {
                format!(
                    "  {:>11}",
                    grade.faulty_file_rank.map_or("not named".to_owned(), |rank| rank.to_string())
                )
            });
            let missed = (*misses > 0).then(|| format!("  MISSED from {misses} of {starts}"));
            self.tell(format_args!(
                "{name:width$}  {median_seeds:>12}  {most_seeds:>6}  {cpu:>8.3} s{}{}",
                rank.unwrap_or_default(),
                missed.unwrap_or_default()
            ));
        }
        let caught = scores.iter().filter(|score| score.caught).count();
        let cpu: f64 = scores.iter().map(|score| score.median_cpu_seconds).sum();
        self.tell(format_args!(
            "\n{caught} of {} caught from every start; the medians add up to {cpu:.2} CPU-seconds",
            count(scores.len(), "bug")
        ));
        let located = graded.iter().filter(|grade| grade.located == Some(true)).count();
        let mut seconds = Vec::from_iter(graded.iter().map(|grade| grade.wall_seconds));
        seconds.sort_by(f64::total_cmp);
        if let Some(median) = seconds.get(seconds.len() / 2) {
            self.tell(format_args!(
                "the faulty file is among the first {FIRST_FILES} files of the suspects for {located} of {}; \
                 shrinking and explaining took a median of {median:.1} s",
                graded.len()
            ));
        }
        let untrusted: Vec<&String> = scores.iter().flat_map(|score| &score.untrusted).collect();
        untrusted.iter().for_each(|run| self.tell(format_args!("UNTRUSTED {run}")));
        self.emit(&json!({
            "start": args.start.seed, "starts": starts, "build": self.suite.build.commit,
            "cpu_seconds": cpu, "located": (!graded.is_empty()).then_some(located), "bugs": rows,
        }));
        Ok(match (untrusted.is_empty(), caught == scores.len()) {
            (false, _) => Status::Untrusted,
            (_, false) => Status::Broken,
            _ => Status::Held,
        })
    }

    /// A search for each bug, in the first of the chosen scenarios that has it.
    fn bugs_to_score(&self, args: &ScoreArgs) -> Result<Vec<Batch>, Error> {
        let only = args.bug.iter().map(|name| self.suite.bug(name));
        let only = only.collect::<Result<Vec<_>, _>>()?;
        let scenarios = self.scenarios(&args.scenarios, None)?;
        let mut batches: Vec<Batch> = Vec::new();
        for (scenario, options) in scenarios.iter().zip(args.draw.for_each(self.suite, &scenarios)?)
        {
            scenario.plan(Draw::new(args.start.seed, &options))?;
            let about = scenario.about();
            let asked = |bug: &&_| only.contains(bug) && !args.scenarios.is_empty();
            let own = about.bugs.iter().map(|(bug, _)| bug);
            for bug in own.chain(about.other_bugs.iter().filter(asked)) {
                let scenario = scenario.about().name.into();
                let name = Some(bug.name().into());
                let taken = batches.iter().any(|batch| batch.start.bug == name);
                if !taken && (only.is_empty() || only.contains(bug)) {
                    let start = SeedId { scenario, seed: args.start.seed, bug: name };
                    batches.push(Batch::new(start, args.seeds.get(), options.clone()));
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
