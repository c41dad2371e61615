//! The state of a world in words, for `--until` and for a run that does not end.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::sync::Arc;

use crate::disk::{Fate, Survival, site_text};
use crate::words::{count, time};
use crate::world::record::Origin;
use crate::world::{State, World};

impl World {
    /// Ends the run if its latest event is the one that it was told to stop at.
    pub(in crate::world) fn stop_if_asked(&self, state: &mut State) {
        if self.0.setup.options.until != Some(state.record.count) {
            return;
        }
        // This captures nothing unless `RUST_BACKTRACE` is set.
        let stack =
            Some(Backtrace::capture()).filter(|stack| stack.status() == BacktraceStatus::Captured);
        if let Some((event, stack)) = state.record.events.last_mut().zip(stack) {
            event.origin = Origin::Stack(Arc::new(stack));
        }
        let phase = if state.healed_at.is_some() { "after" } else { "in" };
        let mut lines = vec![format!("at {}, {phase} the fault phase", time(self.now()))];
        lines.extend(state.history.in_flight.values().map(|op| format!("in flight: {op:?}")));
        lines.extend(state.describe_tasks().iter().map(|tasks| format!("tasks: {tasks}")));
        for (node, name) in state.nodes.iter().zip(&state.record.lanes).skip(1) {
            lines.push(match (&node.process, node.boots) {
                _ if node.is_service => {
                    match node.armed.iter().find(|(_, end)| *end > self.now()) {
                        Some((fault, _)) => format!("{name}: a service, under {}", fault.kind),
                        None => format!("{name}: a service, healthy"),
                    }
                }
                (None, 0) => format!("{name}: not started"),
                (None, boots) => format!("{name}: down, {}", count(boots, "boot")),
                (Some(_), boots) => format!("{name}: running, {}", count(boots, "boot")),
            });
            let (_, report) = node.disk.image(&Survival::Nothing);
            for file in &report.files {
                if let Some(len) = file.cached {
                    lines.push(format!("  {}: {len} B, {} B durable", file.path, file.durable));
                }
            }
            for change in report.changes.iter().filter(|change| change.fate != Fate::Survived) {
                lines.push(format!("  unsynced: {change} ({})", site_text(change.site)));
            }
        }
        state.snapshot = Some(lines.join("\n"));
        self.end();
    }
}

impl State {
    /// What a run that has not ended is still doing, as clauses to add to a message.
    pub(super) fn describe_waiting(&self) -> String {
        let mut text = String::new();
        if !self.waiting_for.is_empty() {
            text += &format!("; it waits for {}", self.waiting_for);
        }
        let in_flight: Vec<_> =
            self.history.in_flight.values().map(|op| op.op.to_string()).collect();
        if !in_flight.is_empty() {
            text += &format!("; unfinished: {}", in_flight.join("; "));
        }
        let tasks = self.describe_tasks();
        // What the scenario says that it waits for tells more than a list of every task.
        if !tasks.is_empty() && self.waiting_for.is_empty() {
            text += &format!("; live tasks: {}", tasks.join(", "));
        }
        text
    }

    /// The tasks of the code under test. The harness's own would only be noise.
    fn describe_tasks(&self) -> Vec<String> {
        let ours = file!().trim_end_matches("run/snapshot.rs");
        let live = self.tasks.live.iter();
        live.filter(|((_, site), count)| **count > 0 && !site.file().starts_with(ours))
            .map(|((lane, site), n)| {
                format!("{n} on {} from {}", self.record.name(*lane), site_text(site))
            })
            .collect()
    }
}
