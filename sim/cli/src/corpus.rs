//! `corpus check`, `add` and `refresh`.

use std::path::PathBuf;

use crashlab_harness::Error;
use crashlab_harness::report::ScenarioRun;
use crashlab_harness::report::corpus::{Corpus, Health, SEARCH_SEEDS, workspace_root};
use crashlab_harness::trial::SeedId;
use crashlab_harness::words::count;
use serde::Serialize;
use serde_json::json;

use super::args::CorpusAction;
use super::{Session, Status};

/// One line of a command's result.
#[derive(Serialize)]
struct Row {
    path: PathBuf,
    id: SeedId,
    status: &'static str,
    /// What is wrong, if anything.
    problem: Option<String>,
}

impl Session<'_> {
    pub(super) fn corpus(
        &self,
        action: &CorpusAction,
        dir: Option<PathBuf>,
    ) -> Result<Status, Error> {
        let corpus = Corpus {
            suite: self.suite,
            dir: dir.unwrap_or_else(|| workspace_root().join("seeds")),
        };
        let rows = match action {
            CorpusAction::Check => check(&corpus, &Corpus::paths(&corpus.dir)?)?,
            CorpusAction::Add { one, name } => {
                vec![add(&corpus, &self.load(one)?, name.as_deref())?]
            }
            CorpusAction::Refresh => refresh(&corpus)?,
        };
        for Row { path, status, problem, .. } in &rows {
            let problem =
                problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default();
            self.tell(format_args!("{status:<8} {}{problem}", path.display()));
        }
        let problems = rows.iter().filter(|row| row.problem.is_some()).count();
        self.tell(format_args!("{}, {}", count(rows.len(), "case"), count(problems, "problem")));
        self.emit(&json!({ "cases": rows, "problems": problems }));
        Ok(if problems == 0 { Status::Held } else { Status::Broken })
    }
}

/// A row for each case, and one for each planted bug that has none.
fn check(corpus: &Corpus<'_>, paths: &[PathBuf]) -> Result<Vec<Row>, Error> {
    let mut rows = Vec::new();
    for path in paths {
        let case = ScenarioRun::of_file(corpus.suite, path)?;
        let (status, problem) = match case.health()? {
            Health::Sound => ("ok", None),
            Health::Stale(now) => {
                let now =
                    now.map_or("passes".to_owned(), |other| format!("breaks {other} instead"));
                (
                    "stale",
                    Some(format!("with its bug it now {now}; `corpus refresh` finds another")),
                )
            }
            Health::Broken(violation) => {
                ("broken", Some(format!("it fails with no bug planted: {violation}")))
            }
        };
        rows.push(Row { path: path.clone(), id: case.trial.seed_id(), status, problem });
    }
    for about in corpus.suite.scenarios.iter().map(|scenario| scenario.about()) {
        for (bug, _) in &about.bugs {
            let id = SeedId { scenario: about.name.into(), seed: 0, bug: Some(bug.name().into()) };
            if rows.iter().all(|row| (&row.id.scenario, &row.id.bug) != (&id.scenario, &id.bug)) {
                let problem = Some("this bug has no case; `corpus refresh` finds one".to_owned());
                rows.push(Row {
                    path: corpus.path_for(&id, None)?,
                    id,
                    status: "missing",
                    problem,
                });
            }
        }
    }
    Ok(rows)
}

fn add(corpus: &Corpus<'_>, reproducer: &ScenarioRun, name: Option<&str>) -> Result<Row, Error> {
    let id = reproducer.trial.seed_id();
    let mut path = corpus.path_for(&id, name)?;
    if let (true, None, Some(bug)) = (path.exists(), name, &id.bug) {
        path = corpus.path_for(&id, Some(&format!("{bug}-{}", id.seed)))?;
    }
    if path.exists() {
        return Err(Error::Usage(format!("{} exists; choose another with --name", path.display())));
    }
    corpus.shrunk_case(reproducer)?.save(&path)?;
    Ok(Row { path, id, status: "added", problem: None })
}

fn refresh(corpus: &Corpus<'_>) -> Result<Vec<Row>, Error> {
    let paths = if corpus.dir.exists() { Corpus::paths(&corpus.dir)? } else { Vec::new() };
    let mut rows = check(corpus, &paths)?;
    for row in rows.iter_mut().filter(|row| matches!(row.status, "stale" | "missing")) {
        if row.status == "missing" && row.path.exists() {
            row.problem = Some("another case has this name; rename that one".to_owned());
            continue;
        }
        let trial = corpus.suite.trial(&row.id)?;
        let about = trial.scenario.about();
        for (bug, usual) in about.bugs.iter().filter(|(bug, _)| Some(*bug) == trial.bug) {
            match corpus.find_case(about.name, *bug, usual.name())? {
                Some(case) => {
                    case.save(&row.path)?;
                    row.status = "new";
                    row.problem = None;
                    row.id = case.id.unwrap_or(row.id.clone());
                }
                None => row.problem = Some(format!("{SEARCH_SEEDS} seeds did not catch its bug")),
            }
        }
    }
    Ok(rows)
}
