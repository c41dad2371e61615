//! The state of a world in words, for `--until` and for a run that does not end.

use std::time::Duration;

use crate::disk::{Fate, Survival, site_text};
use crate::words::{count, time};
use crate::world::{State, World};

/// The most keys of one service that are listed.
const KEYS_SHOWN: usize = 200;

impl World {
    /// Adds what the services hold to the state of a run that was told to stop. That waits until
    /// the last poll has ended, since a service is locked while its checkers run.
    pub(super) fn describe_services(&self) {
        let state = &mut *self.0.state.lock();
        let Some(snapshot) = &mut state.snapshot else { return };
        for (lane, contents) in &state.services {
            let (name, contents) = (state.record.name(*lane), contents());
            *snapshot += &format!("\n{name} holds {}", count(contents.len(), "item"));
            for (key, data) in contents.iter().take(KEYS_SHOWN) {
                let meaning = state.record.data_text(key.as_deref().unwrap_or(name), data);
                *snapshot += &format!("\n  {}: {meaning}", key.as_deref().unwrap_or("a record"));
            }
        }
    }
}

impl State {
    pub(super) fn describe(&self, now: Duration) -> String {
        let phase = if self.healed_at.is_some() { "after" } else { "in" };
        let mut lines = vec![format!("at {}, {phase} the fault phase", time(now))];
        lines.extend(self.history.in_flight.values().map(|op| format!("in flight: {op:?}")));
        lines.extend(self.describe_tasks().iter().map(|tasks| format!("tasks: {tasks}")));
        for (node, name) in self.nodes.iter().zip(&self.record.lanes).skip(1) {
            lines.push(match (&node.process, node.boots) {
                _ if node.is_service => match node.armed.iter().find(|(_, end)| *end > now) {
                    Some((fault, _)) => format!("{name}: a service, under {}", fault.kind),
                    None => format!("{name}: a service, healthy"),
                },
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
        lines.join("\n")
    }

    /// What a run that has not ended is still doing, as clauses to add to a message.
    pub(in crate::world) fn describe_waiting(&self) -> String {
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
