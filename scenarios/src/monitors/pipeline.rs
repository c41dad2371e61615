//! Follows every changefeed of the `pipeline` scenario, through both stores.

use super::{ScheduleMonitor, observe_coverage, observe_recovery, observe_redo, observe_sink};
use crate::checkers::{about, no_phantom};
use crate::models::{FeedOutput, Publication, SourceModel, feeds, ts_field};
use crate::prelude::*;

pub const ADVANCED_AFTER_FAULT: Probe = Probe::new("checkpoint-passed-a-row-after-a-fault");
pub const ADVANCED_UNDER_FAULTS: Probe = Probe::new("checkpoint-passed-a-row-under-faults");

#[derive(Default)]
pub struct PipelineMonitor {
    pub schedule: ScheduleMonitor,
    /// By URI. Each changefeed that is created gets a new one.
    pub outputs: BTreeMap<String, FeedOutput>,
    pub latest_error: Option<String>,
    hit: BTreeSet<Probe>,
}

impl PipelineMonitor {
    pub fn covered(&self, model: &SourceModel) -> Verdict {
        self.outputs
            .values()
            .try_for_each(|output| observe_coverage(model, output).map_err(in_feed(output)))
    }

    pub fn observe_meta(&mut self, model: &SourceModel, change: MetaChange<'_>) -> Verdict {
        let MetaChange { world, state: meta, changes, .. } = change;
        let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
        if changes.keys.iter().any(|(key, _)| key.contains("/changefeed/info/")) {
            for (feed, info) in feeds(meta) {
                let (config, start) = (&info["config"], ts_field(&info, "start-ts"));
                let output = self.outputs.entry(text(&config["sink"])).or_default();
                (output.feed, output.id, output.start) = (feed, text(&config["id"]), start);
                if info["phase"] == "removed" && !output.removed {
                    output.doomed = output.logs.keys().cloned().collect();
                }
                (output.has_redo, output.removed) =
                    (config["redo"].is_string(), info["phase"] == "removed");
            }
        }
        let published = self.schedule.observe(change, model.now(), |table| model.subject(table))?;
        let Some(Publication { feed, info, before, job }) = published else { return Ok(()) };
        world.publish(format_args!("{feed} checkpoint"), model.ordinal(job.checkpoint));
        world.publish(format_args!("{feed} resolved"), model.ordinal(job.resolved));
        if !world.is_healed() && model.facts(before, job.checkpoint).next().is_some() {
            let after_fault = (world.faults_struck() > 0).then_some(ADVANCED_AFTER_FAULT);
            let new = after_fault
                .into_iter()
                .chain([ADVANCED_UNDER_FAULTS])
                .filter(|p| self.hit.insert(*p));
            new.for_each(|probe| world.env().probe(probe));
        }
        let output = self.outputs.entry(text(&info["config"]["sink"])).or_default();
        output.published = job.checkpoint;
        observe_coverage(model, output).map_err(in_feed(output))
    }

    pub fn observe_object(
        &mut self,
        model: &mut SourceModel,
        options: &SinkOptions,
        change: ObjectChange<'_>,
    ) -> Verdict {
        let stray = || no_phantom::malformed(change, "nothing, as it belongs to no changefeed");
        let parts: Vec<_> = change.key.as_str().splitn(3, '/').collect();
        let [uri, kind, path] = parts[..] else { return Err(stray()) };
        let output = self.outputs.get_mut(uri).ok_or_else(stray)?;
        let verdict = match kind {
            "sink" => observe_sink(model, output, options, path, change),
            _ => observe_redo(model, output, path, change),
        };
        verdict.map_err(in_feed(output))?;
        self.covered(model)
    }

    pub fn recover(
        &self,
        model: &SourceModel,
        options: &SinkOptions,
        objects: &Objects,
    ) -> Verdict {
        self.outputs.iter().try_for_each(|(uri, output)| {
            observe_recovery(model, output, options, objects, uri).map_err(in_feed(output))
        })
    }

    /// The outputs of the changefeeds in this phase, each with its target ts.
    pub fn in_phase(&self, meta: &MetaState, phase: &str) -> Vec<(&FeedOutput, Ts)> {
        let chosen = feeds(meta).into_iter().filter(|(_, info)| info["phase"] == phase);
        let output = |(_, info): (String, serde_json::Value)| {
            Some((
                self.outputs.get(info["config"]["sink"].as_str()?)?,
                ts_field(&info, "target-ts"),
            ))
        };
        chosen.filter_map(output).collect()
    }

    /// What the owner has yet to record or let go of, once every checkpoint has reached `last`.
    pub fn unsettled(&self, meta: &MetaState, model: &SourceModel, last: Ts) -> Option<String> {
        let has_slot = |output: &FeedOutput| output.slot(model).is_some();
        let running = self.in_phase(meta, "running").into_iter().find_map(|(output, _)| {
            let feed = &output.feed;
            match output.logs.keys().next() {
                _ if output.stored < Some(last) => Some(format!("the sink's metadata of {feed}")),
                _ if !has_slot(output) => Some(format!("{feed} to be marked as expired")),
                log => log.map(|log| format!("{log} to be collected")),
            }
        });
        let finished = self.in_phase(meta, "finished").into_iter().find_map(|(output, target)| {
            let done = output.stored == Some(target) && !has_slot(output);
            (!done).then(|| format!("{} to store its target ts and release its slot", output.feed))
        });
        let removed = self
            .outputs
            .values()
            .find(|output| output.removed && (has_slot(output) || !output.doomed.is_empty()));
        running
            .or(finished)
            .or(removed
                .map(|output| format!("the slot and the redo logs of {} to go", output.feed)))
    }
}

fn in_feed(output: &FeedOutput) -> impl FnOnce(Violation) -> Violation {
    |mut violation| {
        violation.message += &format!("; in {}", output.feed);
        about(&output.feed)(violation)
    }
}
