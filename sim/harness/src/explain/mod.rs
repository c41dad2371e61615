//! Makes a failure small, and finds out what causes it, how it happened and where to look.
//!
//! A shrunk plan replays exactly, so its explanation can afford what a search cannot. It runs the
//! plan again with small changes (`experiments`), follows cause and effect through the record
//! (`graph`, `leads`), and runs it once more to learn which code was involved (`source`).

mod answer;
mod cause;
mod chain;
mod changes;
mod experiments;
mod graph;
mod half_done;
mod leads;
mod logs;
mod losses;
mod mildest;
mod nearest;
mod order;
mod settings;
mod shrink;
mod source;
mod stuck;
mod subject;
mod suspects;
mod threads;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use crashlab_disk::Profile;
use crashlab_disk::random::derive;

use crate::Error;
use crate::plan::{Plan, PlanText};
use crate::record::{PollId, Record};
use crate::run::{Outcome, RunOptions};
use crate::search::symptom_of;
use crate::trial::{Trial, TrialId};
use experiments::Lab;
use graph::Graph;
use leads::Leads;
use source::Sources;
use suspects::{Facts, Ranking, Spectrum};

pub use chain::Link;
pub use changes::{Changed, Changes};
pub(crate) use half_done::step_before_the_crash;
pub use logs::LogLine;
pub use losses::LossKey;
pub use nearest::NearestPass;
pub use shrink::{lowered_settings, perturbed, shrink};
#[cfg(all(feature = "lines", target_os = "linux", target_arch = "x86_64"))]
pub use source::OwnCode;
pub(crate) use source::brief_path;
pub use source::within_crashlab;
pub use source::{Excerpt, Place, describe_stack};

/// The first polls of a run go through the test's own file, which shows where the workspace is.
const FIRST_POLLS: usize = 16;
/// The most polls whose stacks and executed lines are collected.
const EXAMINED_POLLS_MAX: usize = 1_000;
/// The same for supervised programs, in which each executed line costs a stop.
const EXAMINED_EVENTS_MAX: usize = 200;

pub struct Explanation {
    /// The recorded run that it explains.
    pub outcome: Outcome,
    pub cause: String,
    /// The lost changes that the failure needs.
    pub(crate) losses: Vec<LossKey>,
    /// For blocking code and recorded programs, the mildest crash that causes it, and where it can happen.
    pub profile: Option<&'static str>,
    pub file_systems: Option<Vec<Profile>>,
    pub chain: Vec<Link>,
    pub logs: Vec<LogLine>,
    pub suspects: Vec<Place>,
    /// The source round each suspect, where it can be read.
    pub(crate) excerpts: Vec<Option<Excerpt>>,
    /// The file of each suspect, and the lines of its function.
    extents: Vec<(PathBuf, RangeInclusive<u32>)>,
    pub(crate) nearest_pass: Option<NearestPass>,
    /// What the explanation had to do without, and why.
    pub limits: Vec<String>,
    /// A hash that failures with the same cause share.
    pub fingerprint: String,
}

/// Explains why `plan` fails. `text` is that plan in words.
pub fn explain(trial: &dyn Trial, plan: &Plan, text: &PlanText) -> Result<Explanation, Error> {
    let first_polls = BTreeSet::from_iter((0..FIRST_POLLS).map(PollId));
    let (outcome, repeats) = record_with_stacks(trial, plan, first_polls)?;
    let sources = Sources::new(trial.source_file(), &outcome.record);

    let lab = Lab::new(trial, plan, &outcome);
    let losses = losses::needed(&lab);
    let faults = cause::needed_faults(&lab);
    let nearest_pass = nearest::find(&lab, &losses, &faults, text);
    let mut stuck = stuck::tasks(&outcome, &sources);
    let graph = Graph::of(&outcome.record);
    let mut leads = Leads::new(&outcome, &graph, &losses, &faults, &stuck, nearest_pass.as_ref());
    let order = losses.keys.is_empty().then(|| order::find(&lab, &leads)).flatten();
    if let Some(order) = &order {
        leads.add_early(order.early, &outcome.record, &graph);
    }

    let examined = leads.most_relevant(if trial.runs_programs() {
        EXAMINED_EVENTS_MAX
    } else {
        EXAMINED_POLLS_MAX
    });
    let measured = Spectrum::measure(&lab, &sources, &examined).transpose();
    let spectrum = measured.as_ref().ok().and_then(Option::as_ref);
    if let Some(spectrum) = spectrum {
        for task in &mut stuck {
            let lines = task
                .latest_polls(&outcome.record)
                .into_iter()
                .flat_map(|poll| spectrum.lines_of(poll, &sources));
            task.look_inside(&Vec::from_iter(lines), &sources);
        }
    }
    // The supervisor takes every stack in the first run.
    let detailed = if trial.is_scheduled() && !trial.runs_programs() {
        Some(record_with_stacks(trial, plan, examined)?.0)
    } else {
        None
    };
    let detailed = detailed.filter(|again| again.record.digest == outcome.record.digest);
    let repeats = repeats && (detailed.is_some() || !trial.is_scheduled() || trial.runs_programs());
    // Log lines are not in the digest. If they differ, the events of the two runs have different ids.
    let size = |record: &Record| (record.events.len(), record.polls.len());
    let detailed = detailed.filter(|again| size(&again.record) == size(&outcome.record));
    let run = detailed.as_ref().unwrap_or(&outcome);

    let scenario = match trial.id() {
        TrialId::Seed(id) => id.scenario,
        TrialId::Explorer(_) => String::new(),
    };
    let facts = Facts {
        run,
        leads: &leads,
        stuck: &stuck,
        spectrum,
        sources: &sources,
        scenario: &scenario,
    };
    let ranking = Ranking::new(&facts);
    let chain = chain::links(run, text, &graph, &leads, &ranking, &sources);
    let crashes = plan.faults.iter().filter(|fault| fault.kind.is_crash()).count();
    let mildest = (!trial.is_scheduled() && crashes > 0).then(|| mildest::find(&lab, &losses));
    let fatal_kill = mildest.as_ref().and_then(|mildest| mildest.fatal_kill.as_ref());
    let half_done = fatal_kill.and_then(|kill| half_done::find(&lab, kill));
    let mut cause = losses.sentences(trial, &run.record, &sources);
    if cause.is_empty() && half_done.is_none() {
        cause.extend(
            order.map(|order| chain::order_in_words(&order, run, text, &ranking, &sources)),
        );
        let faults = faults.sentence(&lab, text);
        cause.push(if cause.is_empty() { format!("it {faults}") } else { format!("It {faults}") });
    }
    cause.extend(settings::sentence(&lab));
    cause.extend(losses.doubt());
    cause.extend(half_done.as_ref().map(|step| step.sentence.clone()));
    cause.extend(mildest.as_ref().map(|mildest| mildest.sentence.clone()));
    if crashes > 1 && sources.is_recorded() && !trial.is_scheduled() {
        cause.push(
            "The second crash strikes the check, which stands for the program's recovery. If only the check's \
             own files are at fault, give --ignore for them or --no-recovery-crashes."
                .to_owned(),
        );
    }
    cause.extend(cause::steadiness(&lab, repeats));
    cause.extend(stuck::sentences(&stuck, &run.record, &sources));
    cause.extend(threads::sentences(&run.record, &sources));

    let suspects = ranking.suspects();
    let mut identity = match half_done {
        Some(step) => BTreeSet::from([step.likeness.to_string()]),
        None => losses.lines(trial, &run.record, &sources),
    };
    if identity.is_empty() {
        let function = suspects.first().map(|top| format!("{} {}", top.file, top.function));
        identity.extend(function.or_else(|| symptom_of(run)));
    }
    let identity = format!("{} {identity:?}", run.invariant().unwrap_or_default());
    let mut limits = sources.limits(&suspects);
    limits.extend(spectrum.and_then(Spectrum::limit));
    if let (Err(reason), true) = (&measured, sources.has_debug_info()) {
        limits.push(format!("the suspects come from stacks alone, since executed lines could not be measured: {reason}."));
    }
    Ok(Explanation {
        cause: cause.join("\n"),
        losses: losses.keys,
        profile: mildest.as_ref().map(|mildest| mildest.name),
        file_systems: mildest.map(|mildest| mildest.file_systems),
        chain,
        logs: logs::round_the_failure(&run.record),
        excerpts: suspects.iter().map(|place| sources.excerpt(place)).collect(),
        extents: suspects.iter().map(|place| sources.extent(place)).collect(),
        suspects,
        nearest_pass,
        limits,
        fingerprint: format!("{:012x}", derive(0, &identity) >> 16),
        outcome: detailed.unwrap_or(outcome),
    })
}

/// Runs the plan with the stacks of these polls. Also says whether the run repeats.
fn record_with_stacks(
    trial: &dyn Trial,
    plan: &Plan,
    polls: BTreeSet<PollId>,
) -> Result<(Outcome, bool), Error> {
    let stacks = Some(Arc::new(polls));
    let fresh =
        trial.run(plan, RunOptions { stacks, afresh: true, ..RunOptions::following_polls() })?;
    if trial.is_scheduled() {
        return Ok((fresh, true));
    }
    // Blocking code may go otherwise each time. The trial has kept the run that failed.
    let mut kept = trial.run(plan, RunOptions::following_polls())?;
    let texts = |record: &Record| Vec::from_iter(record.events.iter().map(|e| record.text(e)));
    let kept_texts = texts(&kept.record);
    let fresh_texts = texts(&fresh.record);
    let mut origins: BTreeMap<&str, VecDeque<_>> = BTreeMap::new();
    for (text, event) in fresh_texts.iter().zip(&fresh.record.events) {
        origins.entry(text).or_default().push_back(event.origin.stack().cloned());
    }
    for (text, event) in kept_texts.iter().zip(&mut kept.record.events) {
        let stack = origins.get_mut(text.as_str()).and_then(VecDeque::pop_front).flatten();
        event.origin = event.origin.clone().with(stack);
    }
    // The last event is the violation, whose message may name a temporary path or an address.
    let calls = |texts: &[String]| texts.split_last().map(|(_, calls)| calls.to_vec());
    let repeats =
        fresh.invariant() == kept.invariant() && calls(&kept_texts) == calls(&fresh_texts);
    Ok((kept, repeats))
}
