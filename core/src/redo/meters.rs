//! What a redo log measures.

use metrics::{Counter, Histogram, counter, gauge, histogram};

use super::Changefeed;
use crate::meters::{Open, labels};

pub(super) struct Meters {
    pub(super) bytes: Counter,
    pub(super) fsync_seconds: Histogram,
    pub(super) flush_seconds: Histogram,
    _open: Open,
}

impl Meters {
    pub(super) fn new(changefeed: &Changefeed) -> Self {
        let labels = labels(Some(changefeed.name()));
        Self {
            bytes: counter!("redo_written_bytes_total", labels.clone()),
            fsync_seconds: histogram!("redo_fsync_seconds", labels.clone()),
            flush_seconds: histogram!("redo_flush_seconds", labels.clone()),
            _open: Open::new(gauge!("redo_open", labels)),
        }
    }
}
