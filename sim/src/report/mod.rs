//! The report: one HTML file that needs nothing else.
//!
//! The template escapes all text. The timeline, the chart and the trace are drawn by a script from
//! embedded JSON, which it inserts only as text.

mod disk;

use std::collections::BTreeMap;

use askama::Template;
use serde_json::{Value, json};

use crate::Error;
use crate::disk::site_text;
use crate::explain::Cause;
use crate::failure::Failure;
use crate::plan::PlanText;
use crate::world::{EventKind, IncidentKind, Outcome};
use disk::DiskView;

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    failure: &'a Failure,
    message: &'a str,
    promise: &'a str,
    cause: &'a str,
    replay_case: Option<String>,
    plan: &'a PlanText,
    disks: Vec<DiskView>,
    has_series: bool,
    has_holders: bool,
    data: Value,
}

/// `outcome` is the recorded run of the shrunk plan.
pub(crate) fn render(
    failure: &Failure,
    replay_case: Option<String>,
    plan: &PlanText,
    outcome: &Outcome,
    cause: &Cause,
) -> Result<String, Error> {
    let page = Page {
        failure,
        message: failure.shrunk_message.as_ref().unwrap_or(&failure.message),
        promise: outcome.violation.as_ref().map_or("", |violation| violation.invariant.promise()),
        cause: &cause.text,
        replay_case,
        plan,
        disks: disk::views(outcome, cause),
        has_series: !outcome.record.samples.is_empty(),
        has_holders: !outcome.record.holdings.is_empty(),
        data: data(outcome),
    };
    page.render().map_err(|error| Error::Usage(format!("cannot render the report: {error}")))
}

fn data(outcome: &Outcome) -> Value {
    let micros = |at: std::time::Duration| at.as_nanos() as f64 / 1e3;
    let events = outcome.record.events.iter().map(|event| {
        let site = event.site.map(site_text);
        json!([event.number, micros(event.at), event.lane.0, event.kind.name(), event.text, site])
    });
    let mut series: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
    for sample in &outcome.record.samples {
        // As text, since a timestamp does not fit a JavaScript number.
        series
            .entry(&sample.series)
            .or_default()
            .push(json!([micros(sample.at), sample.value.to_string()]));
    }
    let mut holders: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
    for holding in &outcome.record.holdings {
        holders
            .entry(&holding.subject)
            .or_default()
            .push(json!([micros(holding.at), holding.holder]));
    }
    let supposed = outcome.record.incidents.last().filter(|i| i.kind == IncidentKind::Supposed);
    let numbered =
        outcome.record.events.iter().filter(|event| event.kind != EventKind::Log).count();
    json!({
        "counts_calls": outcome.counts_calls,
        "lanes": outcome.lanes,
        "events": events.collect::<Value>(),
        "unrecorded": outcome.record.count - numbered as u64,
        "series": series.into_iter().collect::<Vec<_>>(),
        "holders": holders.into_iter().collect::<Vec<_>>(),
        "supposed": supposed.map(|incident| json!([micros(incident.at), incident.lane.0])),
    })
}
