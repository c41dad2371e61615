//! What the checkers know of all changefeeds, kept up to date at every change of either store.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use crashlab_core::Ts;
use crashlab_core::sink::SinkOptions;
use crashlab_env::meta_store::{Changes, MetaState};
use crashlab_env::{Env, ObjectKey, Probe};
use crashlab_sim::{Violation, World};

use super::output::Output;
use crate::cluster::meta::{feeds, ts};
use crate::cluster::{Publication, Watcher};
use crate::invariants::NO_PHANTOM;
use crate::shards::Model;

pub(super) const ADVANCED_AFTER_FAULT: Probe = Probe::new("checkpoint-passed-a-row-after-a-fault");
pub(super) const ADVANCED_UNDER_FIRE: Probe = Probe::new("checkpoint-passed-a-row-under-faults");

#[derive(Default)]
pub(super) struct State {
    pub(super) watcher: Watcher,
    /// By URI. Each changefeed that is created gets a new one.
    pub(super) outputs: BTreeMap<String, Output>,
    pub(super) latest_error: Option<String>,
    hit: BTreeSet<Probe>,
}

impl State {
    pub(super) fn covered(&self, model: &Model) -> Result<(), Violation> {
        self.outputs.values().try_for_each(|output| output.covered(model))
    }

    pub(super) fn observe_meta(
        &mut self,
        world: &World,
        model: &Model,
        news @ (meta, _, changes): (&MetaState, Option<&str>, &Changes),
    ) -> Result<(), Violation> {
        let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
        if changes.keys.iter().any(|(key, _)| key.contains("/changefeed/info/")) {
            for (feed, info) in feeds(meta) {
                let (config, start) = (&info["config"], ts(&info, "start-ts"));
                let output = self.outputs.entry(text(&config["sink"])).or_default();
                (output.feed, output.id, output.start) = (feed, text(&config["id"]), start);
                if info["phase"] == "removed" && !output.removed {
                    output.doomed = output.logs.keys().cloned().collect();
                }
                (output.has_redo, output.removed) =
                    (config["redo"].is_string(), info["phase"] == "removed");
            }
        }
        let Some(Publication { feed, info, before, job }) =
            self.watcher.observe(world, model.now(), news)?
        else {
            return Ok(());
        };
        world.publish(format_args!("{feed} checkpoint"), model.ordinal(job.checkpoint));
        world.publish(format_args!("{feed} resolved"), model.ordinal(job.resolved));
        if !world.is_healed() && model.facts(before, job.checkpoint).next().is_some() {
            let after_fault = (world.faults_struck() > 0).then_some(ADVANCED_AFTER_FAULT);
            let new = after_fault
                .into_iter()
                .chain([ADVANCED_UNDER_FIRE])
                .filter(|p| self.hit.insert(*p));
            new.for_each(|probe| world.env().probe(probe));
        }
        let output = self.outputs.entry(text(&info["config"]["sink"])).or_default();
        output.published = job.checkpoint;
        output.covered(model)
    }

    pub(super) fn observe_object(
        &mut self,
        (world, model, options): (&World, &mut Model, &SinkOptions),
        key: &ObjectKey,
        versions: (Option<&Bytes>, Option<&Bytes>),
    ) -> Result<(), Violation> {
        let stray = || NO_PHANTOM.broken(format!("{key} belongs to no changefeed"));
        let [uri, kind, rest] = key.as_str().splitn(3, '/').collect::<Vec<_>>()[..] else {
            return Err(stray());
        };
        let output = self.outputs.get_mut(uri).ok_or_else(stray)?;
        match kind {
            "sink" => output.observe_sink((world, model, options), rest, versions)?,
            _ => output.observe_redo((world, model), rest, versions.1)?,
        }
        self.covered(model)
    }

    /// The outputs of the changefeeds in this phase, each with its target ts.
    pub(super) fn in_phase(&self, meta: &MetaState, phase: &str) -> Vec<(&Output, Ts)> {
        let chosen = feeds(meta).into_iter().filter(|(_, info)| info["phase"] == phase);
        let output = |(_, info): (String, serde_json::Value)| {
            Some((self.outputs.get(info["config"]["sink"].as_str()?)?, ts(&info, "target-ts")))
        };
        chosen.filter_map(output).collect()
    }

    /// What the owner has yet to record or let go of, once every checkpoint has reached `last`.
    pub(super) fn unsettled(&self, meta: &MetaState, model: &Model, last: Ts) -> Option<String> {
        let has_slot = |output: &Output| model.slots.contains_key(&format!("feed-{}", output.id));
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
