//! The disk at each crash, laid out as one bar per file.

use std::ops::Range;

use crashlab_disk::{Change, ChangeKind, Fate, FileAtCrash, site_text};

use crate::explain::LossKey;
use crate::record::{Incident, IncidentKind};
use crate::run::Outcome;

/// The most crashes, and the most changes of each, that are shown; the latest are chosen.
const INCIDENTS_MAX: usize = 12;
const CHANGES_MAX: usize = 200;

pub(super) struct DiskView {
    pub(super) title: String,
    pub(super) files: Vec<FileRow>,
    pub(super) changes: Vec<ChangeRow>,
}

pub(super) struct FileRow {
    pub(super) path: String,
    pub(super) lengths: String,
    pub(super) gone: bool,
    pub(super) spans: Vec<Span>,
}

/// A stretch of a bar, in percent. Later spans are drawn over earlier ones.
pub(super) struct Span {
    pub(super) class: String,
    pub(super) title: String,
    pub(super) left: f64,
    pub(super) width: f64,
}

pub(super) struct ChangeRow {
    pub(super) what: String,
    pub(super) fate: String,
    pub(super) site: String,
    pub(super) needed: bool,
}

pub(super) fn views(outcome: &Outcome, losses: &[LossKey]) -> Vec<DiskView> {
    let view = |incident: &Incident| {
        let node = outcome.record.name(incident.lane);
        let at = incident.at;
        let changes = &incident.report.changes;
        let row = |(index, change): (usize, &Change)| {
            let needed = losses.contains(&(incident.lane, change.id));
            (needed || index + CHANGES_MAX >= changes.len()).then(|| ChangeRow {
                what: change.to_string(),
                fate: change.fate.to_string(),
                site: site_text(change.site),
                needed,
            })
        };
        DiskView {
            title: match incident.kind {
                IncidentKind::PowerLoss => format!("{node} loses power at {at}"),
                IncidentKind::Hypothetical => format!("If {node} loses power at {at}"),
                IncidentKind::FailedSync(_) => format!("A sync fails on {node} at {at}"),
            },
            files: incident.report.files.iter().map(|file| file_row(file, changes)).collect(),
            changes: changes.iter().enumerate().filter_map(row).collect(),
        }
    };
    let incidents = &outcome.record.incidents;
    incidents[incidents.len().saturating_sub(INCIDENTS_MAX)..].iter().map(view).collect()
}

fn file_row(file: &FileAtCrash, changes: &[Change]) -> FileRow {
    let whole = file.durable.max(file.cached.max(file.after).unwrap_or(0)).max(1);
    let mut spans = Vec::new();
    let mut paint = |class: &str, range: Range<u64>| {
        let percent = |bytes: u64| 100.0 * bytes.min(whole) as f64 / whole as f64;
        let left = percent(range.start);
        let right = percent(range.end);
        if right > left {
            spans.push(Span {
                class: class.into(),
                title: format!("{range:?} {class}"),
                left,
                width: right - left,
            });
        }
    };
    paint("durable", 0..if file.cached.is_some() { file.durable } else { whole });
    for change in changes.iter().filter(|change| change.path == file.path) {
        match change.kind {
            ChangeKind::Write(ref range) => paint(&change.fate.to_string(), range.clone()),
            ChangeKind::Resize { from, to } => {
                paint(&change.fate.to_string(), from.min(to)..from.max(to))
            }
            _ => {}
        }
        if let Fate::Torn(kept) = &change.fate {
            kept.iter().for_each(|range| paint("survived", range.clone()));
        }
    }
    let length = |len: Option<u64>| len.map_or("absent".to_owned(), |len| format!("{len} B"));
    let lengths = if file.cached == file.after {
        length(file.after)
    } else {
        format!("{} → {}", length(file.cached), length(file.after))
    };
    FileRow { path: file.path.clone(), lengths, gone: file.after.is_none(), spans }
}
