//! The result of a search over several scenarios, or of several shards of one.

mod file;
pub(crate) mod junit;
mod merge;
mod pages;

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value, json, to_value};

pub(crate) use merge::merge;

use super::{Failure, Reporter, digest_text};
use crate::Error;
use crate::plan::DrawOptions;
use crate::search::worker::Silence;
use crate::search::{FailedRun, Summary, SymptomGroup, Worker};
use crate::terminal::warn;
use crate::trial::{Build, Suite};

/// How many symptoms of one scenario are shrunk; the commonest are chosen.
const SHRUNK_MAX: usize = 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Campaign {
    format: u64,
    pub(crate) build: Build,
    /// A hash of the program, if its commit does not say what it was built from.
    program: Option<String>,
    #[serde(rename = "terms")]
    pub(crate) parameters: Parameters,
    pub(crate) shards: Vec<ShardRun>,
    pub(crate) parts: Vec<Part>,
}

/// What all shards of a campaign have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Parameters {
    pub(crate) start: u64,
    pub(crate) seeds: Option<NonZeroU64>,
    pub(crate) shards: NonZeroU64,
    pub(crate) bug: Option<String>,
    pub(crate) guided: bool,
    pub(crate) keep_going: bool,
}

/// How one shard fared.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ShardRun {
    pub(crate) index: u64,
    /// Whether it came to its own end.
    pub(crate) finished: bool,
    pub(crate) wall_seconds: f64,
}

/// One scenario's share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) scenario: String,
    pub(crate) options: DrawOptions,
    pub(crate) summary: Summary,
    /// For each symptom that was followed up: the place of the run, and what came of it.
    examined: BTreeMap<String, (u64, Failure)>,
}

/// Failures with one cause.
#[derive(Debug)]
pub(crate) struct Group {
    pub(crate) count: u64,
    /// One for each symptom, the smallest first.
    pub(crate) failures: Vec<Failure>,
}

/// Which symptoms are followed up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Examine {
    /// Those that have no report yet.
    New,
    /// Also those that have had a smaller failure since.
    Smallest,
}

impl Part {
    pub(crate) fn new(suite: &Suite, scenario: &str, options: DrawOptions) -> Result<Self, Error> {
        let summary = Summary::declaring(suite.scenario(scenario)?.about());
        Ok(Self { scenario: scenario.into(), options, summary, examined: BTreeMap::new() })
    }

    /// The next symptom that lacks a report, and its smallest failure.
    fn unexamined(&self, which: Examine) -> Option<(String, FailedRun)> {
        let mut symptoms: Vec<_> = self.summary.symptoms.iter().collect();
        symptoms.sort_by_key(|(_, group)| std::cmp::Reverse(group.count));
        // A guided find needs its case however rare it is.
        let wanted = symptoms.into_iter().enumerate().filter(|(rank, (_, group))| {
            *rank < SHRUNK_MAX || !group.smallest.attempt.mutations.is_empty()
        });
        wanted.map(|(_, pair)| pair).find_map(|(symptom, group)| {
            let done = self.examined.get(symptom).is_some_and(|(place, _)| {
                which == Examine::New || *place == group.smallest.attempt.place
            });
            (!done).then(|| (symptom.clone(), group.smallest.clone()))
        })
    }

    /// The failure that stands for each symptom, with how many share it.
    fn representatives(&self, reporter: &Reporter) -> Vec<(u64, Option<(u64, Failure)>)> {
        let of = |(symptom, group): (&String, &SymptomGroup)| {
            let examined = self.examined.get(symptom).cloned();
            (group.count, examined.or_else(|| self.listed(&group.smallest, reporter)))
        };
        self.summary.symptoms.iter().map(of).collect()
    }

    /// A guided find is listed only with its case, since its ID does not reproduce it.
    fn listed(&self, found: &FailedRun, reporter: &Reporter) -> Option<(u64, Failure)> {
        let listed = || (found.attempt.place, reporter.failure_of_search(found, &self.options));
        found.attempt.mutations.is_empty().then(listed)
    }

    fn failures(&self, reporter: &Reporter) -> impl Iterator<Item = Failure> + use<> {
        let listed = self.summary.failures.iter().filter_map(|found| self.listed(found, reporter));
        let chosen = self.representatives(reporter).into_iter().filter_map(|(_, chosen)| chosen);
        listed.chain(chosen).collect::<BTreeMap<_, _>>().into_values()
    }
}

/// A worker's side of [`Campaign::examine_next`].
pub(crate) fn examine_in_worker(suite: &Suite, request: Value) -> Result<Value, Error> {
    let (reporter, found, options): (Reporter, _, _) = from_value(request)?;
    Ok(to_value(reporter.follow_up(suite, &found, &options)?)?)
}

impl Campaign {
    /// Shrinks and explains one more symptom. `false` if none is left, or after an interrupt.
    pub(crate) fn examine_next(
        &mut self,
        suite: &Suite,
        which: Examine,
        reporter: &Reporter,
        worker: &mut Worker,
    ) -> Result<bool, Error> {
        for part in &mut self.parts {
            if let Some((symptom, found)) = part.unexamined(which) {
                // Shrinking runs plans that no search has, and one of them may abort.
                let failure = match worker.errand(to_value((reporter, &found, &part.options))?)? {
                    Ok(failure) => from_value(failure)?,
                    Err(Silence::Interrupted) => break,
                    Err(Silence::Died { status, .. }) => {
                        let id = &found.attempt.id;
                        warn(format_args!(
                            "warning: shrinking {id} aborted ({status}), so it stays whole"
                        ));
                        reporter.save_without_rerun(suite, &found, &part.options)?
                    }
                };
                part.examined.insert(symptom, (found.attempt.place, failure));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Saves the case of each guided find that has none, since nothing else can stand for it.
    pub(crate) fn keep_guided_finds(
        &mut self,
        suite: &Suite,
        reporter: &Reporter,
    ) -> Result<(), Error> {
        for part in &mut self.parts {
            for (symptom, SymptomGroup { smallest, .. }) in &part.summary.symptoms {
                if !smallest.attempt.mutations.is_empty() && !part.examined.contains_key(symptom) {
                    // Inverting its place marks it as not yet shrunk, so that `unexamined` picks it later.
                    let kept = (
                        !smallest.attempt.place,
                        reporter.save_without_rerun(suite, smallest, &part.options)?,
                    );
                    part.examined.insert(symptom.clone(), kept);
                }
            }
        }
        Ok(())
    }

    pub(crate) fn total(&self) -> Summary {
        let mut total = Summary::default();
        self.parts.iter().for_each(|part| total.count_in(&part.summary));
        total
    }

    /// The groups of failures, with the largest first.
    pub(crate) fn groups(&self, reporter: &Reporter) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        for (count, chosen) in self.parts.iter().flat_map(|part| part.representatives(reporter)) {
            let Some((_, failure)) = chosen else { continue };
            let same = |other: &Failure| {
                failure.fingerprint.is_some() && other.fingerprint == failure.fingerprint
            };
            match groups.iter_mut().find(|group| group.failures.iter().any(same)) {
                Some(group) => {
                    group.count = group.count.saturating_add(count);
                    group.failures.push(failure);
                    group.failures.sort_by_key(|failure| failure.steps);
                }
                None => groups.push(Group { count, failures: vec![failure] }),
            }
        }
        groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        groups
    }

    pub(crate) fn missing_shards(&self) -> Vec<u64> {
        let absent = |index: &u64| self.shards.iter().all(|shard| shard.index != *index);
        (0..self.parameters.shards.get()).filter(absent).collect()
    }

    pub(crate) fn unfinished_shards(&self) -> Vec<u64> {
        self.shards.iter().filter(|shard| !shard.finished).map(|shard| shard.index).collect()
    }

    pub(crate) fn wall_seconds(&self) -> f64 {
        self.shards.iter().map(|shard| shard.wall_seconds).fold(0.0, f64::max)
    }

    /// The JSON interface: add fields, but never rename or remove one.
    pub(crate) fn json(&self, reporter: &Reporter) -> Value {
        let total = self.total();
        let failures: Vec<_> = self.parts.iter().flat_map(|part| part.failures(reporter)).collect();
        let groups = self
            .groups(reporter)
            .into_iter()
            .map(|Group { count, failures }| json!({ "count": count, "failures": failures }));
        let scenarios = self.parts.iter().map(|Part { scenario, summary, .. }| {
            json!({
                "name": scenario, "seeds": summary.seeds, "failed": summary.failed,
                "excused": summary.excused, "operations": summary.operations,
                "simulated_seconds": summary.simulated_micros as f64 / 1e6,
                "cpu_seconds": summary.cpu_micros as f64 / 1e6,
            })
        });
        json!({
            "start": self.parameters.start,
            "build": self.build.commit,
            "seeds": total.seeds,
            "failed": total.failed,
            "excused": total.excused,
            "digest": digest_text(total.digest),
            "operations": total.operations,
            "simulated_seconds": total.simulated_micros as f64 / 1e6,
            "wall_seconds": self.wall_seconds(),
            "interrupted": !self.unfinished_shards().is_empty(),
            "shards": self.shards,
            "scenarios": scenarios.collect::<Value>(),
            "faults": total.faults,
            "probes": total.probes,
            "excuses": total.excuses,
            "groups": groups.collect::<Value>(),
            "failures": failures,
        })
    }
}
