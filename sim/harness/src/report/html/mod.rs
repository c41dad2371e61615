//! The report: one HTML file that needs nothing else.
//!
//! The template escapes all text. The diagrams and the trace are drawn by a script from embedded
//! JSON, which it inserts only as text.

mod disk;

use std::collections::BTreeMap;

use askama::Template;
use serde_json::{Value, json};

use super::Failure;
use crate::Error;
use crate::explain::{Excerpt, Explanation, Link, NearestPass, Place};
use crate::plan::PlanText;
use crate::record::{Moment, Payload};
use crate::run::Outcome;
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
    chain: &'a [Link],
    suspects: Vec<(&'a Place, Option<&'a Excerpt>)>,
    nearest_pass: Option<&'a NearestPass>,
    has_series: bool,
    has_holders: bool,
    data: Value,
}

pub(super) fn render(
    failure: &Failure,
    replay_case: Option<String>,
    plan: &PlanText,
    explanation: &Explanation,
) -> Result<String, Error> {
    let Explanation { outcome, cause, losses, chain, suspects, excerpts, .. } = explanation;
    let mut data = data(outcome);
    data["chain"] = json!(chain);
    let page = Page {
        failure,
        message: failure.shrunk_message.as_ref().unwrap_or(&failure.message),
        promise: outcome.violation.as_ref().map_or("", |violation| violation.invariant.promise()),
        cause,
        replay_case,
        plan,
        disks: disk::views(outcome, losses),
        chain,
        suspects: suspects.iter().zip(excerpts.iter().map(Option::as_ref)).collect(),
        nearest_pass: explanation.nearest_pass.as_ref(),
        has_series: data["series"] != json!([]),
        has_holders: data["holders"] != json!([]),
        data,
    };
    page.render().map_err(|error| Error::Usage(format!("cannot render the report: {error}")))
}

fn data(Outcome { record, .. }: &Outcome) -> Value {
    let position = |at: Moment| match at {
        Moment::Time(time) => time.as_nanos() as f64 / 1e3,
        Moment::Call(call) => call.into(),
    };
    let mut events = Vec::new();
    let [mut series, mut holders]: [BTreeMap<&str, Vec<Value>>; 2] = Default::default();
    for event in &record.events {
        let at = position(event.at);
        let kind = event.payload.kind().name();
        let text = record.text(event);
        events.push(json!([event.number, at, event.lane.0, kind, text, event.origin.line()]));
        match &event.payload {
            // The value goes as text, since a timestamp does not fit a JavaScript number.
            Payload::Published { series: name, value } => {
                series.entry(name).or_default().push(json!([at, value.to_string()]))
            }
            Payload::Assigned { subject, holder } => {
                holders.entry(subject).or_default().push(json!([at, holder]))
            }
            _ => {}
        }
    }
    let last_number = record.events.iter().rev().find_map(|event| event.number);
    json!({
        "counts_calls": record.events.iter().any(|event| matches!(event.at, Moment::Call(_))),
        "lanes": record.lanes,
        "events": events,
        "unrecorded": record.count - last_number.unwrap_or_default(),
        "series": series.into_iter().collect::<Vec<_>>(),
        "holders": holders.into_iter().collect::<Vec<_>>(),
        "supposed": record.hypothetical_crash().map(|crash| json!([position(crash.at), crash.lane.0])),
    })
}
