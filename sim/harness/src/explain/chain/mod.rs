//! The few events that tell how a failure happened.

mod choice;
mod formatter;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::graph::{Graph, sending_of};
use super::leads::{Lead, Leads};
use super::order::Order;
use super::source::{Sources, brief_path};
use super::suspects::Ranking;
use crate::plan::PlanText;
use crate::record::{EventId, PollId, Record};
use crate::run::Outcome;
use choice::choose;
use formatter::ChainFormatter;

/// One step towards a violation. Its fields are the JSON interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// The event's number in the trace. A link with no number of its own takes that of the event before it.
    pub event: u64,
    pub time: String,
    pub node: String,
    pub text: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub kind: String,
    /// The node or service that it sends something to.
    pub to: Option<String>,
    /// The node whose request it serves.
    pub from: Option<String>,
    /// The index of the link at which that request left.
    pub sent: Option<usize>,
    /// The index of the latest earlier link that led to it.
    pub after: Option<usize>,
}

pub(super) fn links(
    outcome: &Outcome,
    plan: &PlanText,
    graph: &Graph,
    leads: &Leads,
    ranking: &Ranking,
    sources: &Sources,
) -> Vec<Link> {
    let record = &outcome.record;
    let formatter = ChainFormatter { record, plan, ranking, sources };
    let mut links: Vec<(Option<PollId>, Option<EventId>, Link)> = Vec::new();
    let chosen = choose(outcome, graph, leads, sources);
    for id in &chosen {
        if leads.events(Lead::Promise).first() == Some(id) {
            links.extend(formatter.wakeup_of(*id).map(|(poll, link)| (Some(poll), None, link)));
        }
        links.push((record[*id].poll, Some(*id), formatter.link(*id, &chosen)));
    }
    links.sort_by_key(|(poll, ..)| poll.unwrap_or(PollId(usize::MAX)));
    for index in 0..links.len() {
        let causes = graph.backward(Option::as_slice(&links[index].0.map(|poll| (poll, 1.0))));
        let led_here =
            |(poll, ..): &(Option<PollId>, _, _)| poll.is_some_and(|p| causes[p.0] > 0.0);
        links[index].2.after = links[..index].iter().rposition(led_here);
        let sending = links[index].1.and_then(|id| sending_of(record, id));
        links[index].2.sent = links.iter().position(|(_, id, _)| id.is_some() && *id == sending);
    }
    links.into_iter().map(|(.., link)| link).collect()
}

/// Names the two events whose order decides the failure, each with its line.
pub(super) fn order_in_words(
    order: &Order,
    outcome: &Outcome,
    plan: &PlanText,
    ranking: &Ranking,
    sources: &Sources,
) -> String {
    let line = |record: &Record, id: EventId| {
        let link = ChainFormatter { record, plan, ranking, sources }.link(id, &BTreeSet::new());
        let place = link.file.as_deref().zip(link.line);
        let place = place.map(|(file, line)| format!(" ({}:{line})", brief_path(file)));
        format!("on {}, {}{}", link.node, record.brief_text(&record[id]), place.unwrap_or_default())
    };
    format!(
        "it fails if A comes before B, and passes if A is held back until just after B. Nothing makes A wait for B.\n\
         A: {}\nB: {}",
        line(&outcome.record, order.early),
        line(&order.held.record, order.awaited)
    )
}
