//! What a sink measures.

use metrics::{Counter, Histogram, counter, gauge, histogram};

use crate::meters::{Open, labels};

pub(super) struct Meters {
    pub(super) rows: Counter,
    pub(super) bytes: Counter,
    pub(super) files: Counter,
    pub(super) flush_seconds: Histogram,
    pub(super) row_bytes: Histogram,
    _open: Open,
}

impl Meters {
    pub(super) fn new(changefeed: Option<&str>) -> Self {
        let labels = labels(changefeed);
        Self {
            rows: counter!("sink_written_rows_total", labels.clone()),
            bytes: counter!("sink_written_bytes_total", labels.clone()),
            files: counter!("sink_written_files_total", labels.clone()),
            flush_seconds: histogram!("sink_flush_seconds", labels.clone()),
            row_bytes: histogram!("sink_row_bytes", labels.clone()),
            _open: Open::new(gauge!("sink_open", labels)),
        }
    }
}
