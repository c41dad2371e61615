//! Labels the metrics of a sink or a redo log with its changefeed, and shows when it has closed.

use metrics::{Gauge, Label};

pub(crate) fn labels(changefeed: Option<&str>) -> Vec<Label> {
    Vec::from_iter(changefeed.map(|name| Label::new("changefeed", name.to_owned())))
}

/// Counts as one in a gauge until it is dropped. The `metrics` crate cannot remove a series, so this
/// is how an exporter knows which ones to leave out.
pub(crate) struct Open(Gauge);

impl Open {
    pub(crate) fn new(gauge: Gauge) -> Self {
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
