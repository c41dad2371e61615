//! `list` and `show`: commands that run nothing.

use std::collections::BTreeMap;

use crashlab_harness::plan::FaultKind;
use crashlab_harness::report::ScenarioRun;
use crashlab_harness::trial::Trial;
use crashlab_harness::words::count;
use crashlab_harness::{Error, Invariant};
use serde_json::{Value, json};

use super::{Session, Status};

impl Session<'_> {
    pub(super) fn list(&self) -> Status {
        let abouts = || self.suite.scenarios.iter().map(|scenario| scenario.about());
        let scenarios =
            abouts().map(|about| json!({ "name": about.name, "summary": about.summary }));

        let mut invariants: Vec<Invariant> = Vec::new();
        for invariant in abouts().flat_map(|about| &about.invariants).chain(&Invariant::BUILT_IN) {
            if invariants.iter().all(|listed| listed.name() != invariant.name()) {
                invariants.push(*invariant);
            }
        }
        let invariants =
            invariants.iter().map(|i| json!({ "name": i.name(), "promise": i.promise() }));

        let faults = (FaultKind::ALL.iter())
            .filter(|kind| abouts().any(|about| about.faults.contains(kind)))
            .map(|kind| json!({ "name": kind.name(), "meaning": kind.meaning() }));

        let excuses = abouts().flat_map(|about| &about.excuses).map(|excuse| (excuse.name, excuse));
        let excuses = BTreeMap::from_iter(excuses).into_values().map(|excuse| {
            let accepts = if excuse.is_loss { "loss" } else { "error" };
            json!({ "name": excuse.name, "accepts": accepts, "evidence": excuse.evidence })
        });

        let mut bugs: Vec<Value> = Vec::new();
        for about in abouts() {
            for (bug, breaks) in &about.bugs {
                if bugs.iter().all(|listed| listed["name"] != bug.name()) {
                    bugs.push(json!({
                        "name": bug.name(), "scenario": about.name,
                        "invariant": breaks.name(), "mistake": bug.mistake(),
                    }));
                }
            }
        }

        let listing = json!({
            "scenarios": scenarios.collect::<Value>(),
            "invariants": invariants.collect::<Value>(),
            "faults": faults.collect::<Value>(),
            "excuses": excuses.collect::<Value>(),
            "bugs": bugs,
        });
        let tables = listing.as_object().into_iter().flatten();
        self.tell(tables.map(|(title, rows)| table(title, rows)).collect::<Vec<_>>().join("\n\n"));
        self.emit(&listing);
        Status::Held
    }

    pub(super) fn show(&self, reproducer: &ScenarioRun) -> Result<Status, Error> {
        let ScenarioRun { trial, plan, .. } = reproducer;
        let text = trial.describe(plan)?;
        let operations = count(plan.operations.len(), "operation");
        let faults = count(plan.faults.len(), "fault");
        self.tell(format_args!("{}   {operations}, {faults}\n\n  settings", trial.id()));
        text.settings.iter().for_each(|setting| self.tell(format_args!("    {setting}")));
        self.tell(format_args!("\n  steps\n{}", text.to_string().trim_end()));
        self.emit(&json!({ "id": trial.id(), "steps": plan.steps(), "plan": plan }));
        Ok(Status::Held)
    }
}

/// A list of flat objects as aligned columns.
fn table(title: &str, rows: &Value) -> String {
    let rows = rows.as_array().into_iter().flatten().filter_map(Value::as_object);
    let rows: Vec<Vec<&str>> =
        rows.map(|row| row.values().filter_map(Value::as_str).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let mut text = title.to_owned();
    for row in &rows {
        let cells = row.iter().enumerate().map(|(i, cell)| format!("  {cell:<0$}", width(i)));
        text += &format!("\n{}", cells.collect::<String>().trim_end());
    }
    text
}
