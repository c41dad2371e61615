//! The state of a world in words, for `--until` and for a run that does not end.

use crashlab_disk::{Fate, Survival, site_text};
use crashlab_harness::words::{count, time};

use crate::{State, World};

/// The most keys of one service that are listed.
const KEYS_SHOWN: usize = 200;

impl World {
    /// Adds what the services hold to the state of a run that was told to stop. That waits until
    /// the last poll has ended, since a service is locked while its checkers run.
    pub(super) fn describe_services(&self) {
        let state = &mut *self.0.state.lock();
        let Some(snapshot) = &mut state.snapshot else { return };
        for (lane, contents) in &state.services {
            let name = state.record.name(*lane);
            let contents = contents();
            *snapshot += &format!("\n{name} holds {}", count(contents.len(), "item"));
            for (key, data) in contents.iter().take(KEYS_SHOWN) {
                let meaning = state.record.data_text(key.as_deref().unwrap_or(name), data);
                *snapshot += &format!("\n  {}: {meaning}", key.as_deref().unwrap_or("a record"));
            }
        }
    }

    pub(super) fn describe(&self, state: &State) -> String {
        let now = self.now();
        let phase = if self.is_healed() { "after" } else { "in" };
        let mut lines = vec![format!("at {}, {phase} the fault phase", time(now))];
        lines.extend(
            self.0.operations.lock().in_flight.values().map(|op| format!("in flight: {op:?}")),
        );
        lines.extend(self.describe_tasks(state).iter().map(|tasks| format!("tasks: {tasks}")));
        for (node, name) in state.nodes.iter().zip(&state.record.lanes).skip(1) {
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
    pub(crate) fn describe_waiting(&self) -> String {
        let mut text = String::new();
        let waiting_for = self.0.liveness.lock().waiting_for.clone();
        if !waiting_for.is_empty() {
            text += &format!("; it waits for {waiting_for}");
        }
        let in_flight: Vec<_> =
            self.0.operations.lock().in_flight.values().map(|op| op.op.to_string()).collect();
        if !in_flight.is_empty() {
            text += &format!("; unfinished: {}", in_flight.join("; "));
        }
        let tasks = self.describe_tasks(&self.0.state.lock());
        // What the scenario says that it waits for tells more than a list of every task.
        if !tasks.is_empty() && waiting_for.is_empty() {
            text += &format!("; live tasks: {}", tasks.join(", "));
        }
        text
    }

    /// The tasks of the code under test. The harness's own would only be noise.
    fn describe_tasks(&self, state: &State) -> Vec<String> {
        let ours = file!().trim_end_matches("run/snapshot.rs");
        let tasks = self.0.tasks.lock();
        let live = tasks.live.iter();
        live.filter(|((_, site), count)| **count > 0 && !site.file().starts_with(ours))
            .map(|((lane, site), n)| {
                format!("{n} on {} from {}", state.record.name(*lane), site_text(site))
            })
            .collect()
    }
}
