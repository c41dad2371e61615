//! Compares two recorded runs of one plan.

use crate::record::Event;
use crate::run::Outcome;
use crate::{Invariant, Violation};

/// How `second` departs from `first`, if it does.
pub fn divergence(first: &Outcome, second: &Outcome) -> Option<Violation> {
    if first.record.digest == second.record.digest {
        return None;
    }
    fn numbered(run: &Outcome) -> impl Iterator<Item = Option<&Event>> {
        run.record.events.iter().filter(|event| event.number.is_some()).map(Some).chain([None])
    }
    let digest = |event: Option<&Event>| event.map(|event| event.digest);
    let show = |event: Option<&Event>, run: &Outcome| match event {
        Some(event) => run.record.line(event).to_string(),
        None => "   (the run had ended)".to_owned(),
    };
    let differing = numbered(first).zip(numbered(second)).find(|(a, b)| digest(*a) != digest(*b));
    let detail = match differing {
        Some((a, b)) if first.record.recording => format!(
            "the first event that differs is\n  first run  {}\n  second run {}",
            show(a, first),
            show(b, second)
        ),
        _ => "the event that differs was not recorded".to_owned(),
    };
    let message =
        format!("the run is not deterministic: two runs of one plan differ, and {detail}");
    Some(Invariant::DETERMINISTIC.broken(message))
}
