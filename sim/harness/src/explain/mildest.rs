//! The mildest kind of crash that causes a failure, and the real file systems on which it can happen.

use std::collections::BTreeSet;

use crashlab_disk::{Change, ChangeId, Profile, Survival};

use super::experiments::Lab;
use super::losses::{LossKey, Losses, PowerLoss, power_losses};
use crate::plan::{Anchor, Fault, FaultKind, Plan, When};
use crate::record::Moment;
use crate::run::{CrashPoint, RunOptions};

/// Every image of a crash point is tried if this many attempts list them, and otherwise a fixed sample.
const LISTING_ATTEMPTS: usize = 48;
const RANDOM_IMAGES: u64 = 8;
/// Beside the failure's own crash point, at most this many others are tried.
const OTHER_POINTS: usize = 4;

pub(super) struct Mildest {
    /// `kill`, or the name of a profile.
    pub(super) name: &'static str,
    pub(super) file_systems: Vec<Profile>,
    pub(super) sentence: String,
    /// If a kill is enough, a failing plan that ends with one.
    pub(super) fatal_kill: Option<Plan>,
}

impl Mildest {
    fn kill(plan: Plan, sentence: String) -> Self {
        let file_systems = Profile::FILE_SYSTEMS.to_vec();
        Self { name: "kill", file_systems, sentence, fatal_kill: Some(plan) }
    }
}

pub(super) fn find(lab: &Lab<'_>, losses: &Losses) -> Mildest {
    let crashes = power_losses(lab.plan, lab.failure);
    if crashes.is_empty() {
        let sentence = "It needs no power loss: killing the process is enough.";
        return Mildest::kill(lab.plan.clone(), sentence.to_owned());
    } else if let Some((call, plan)) = fatal_kill(lab, losses, &crashes) {
        let sentence =
            format!("Killing the process before {call} fails too, so no sync alone can cure it.");
        return Mildest::kill(plan, sentence);
    }
    let own = lab.plan.world.profile;
    let comparison =
        Comparison { lab, alike: alike(lab, losses), crashes, first_loss: first_loss(lab, losses) };
    let happens = |profile: &Profile| *profile == own || comparison.happens_under(*profile);
    let is_everywhere = happens(&Profile::Ordered);
    let (found, spared): (Vec<Profile>, Vec<Profile>) =
        Profile::FILE_SYSTEMS.iter().partition(|profile| is_everywhere || happens(profile));
    let (mildest, sentence) = if is_everywhere {
        let sentence = "It happens on any file system, even one that keeps all changes in order (profile `ordered`).";
        (Profile::Ordered, sentence.to_owned())
    } else if !found.is_empty() {
        let others = if spared.is_empty() {
            String::new()
        } else {
            format!(", and was not found on {}", names(&spared, "or"))
        };
        let mildest = [Profile::Ext4, own].into_iter().find(|profile| found.contains(profile));
        (
            mildest.unwrap_or(Profile::Linux),
            format!("It happens on {}{others}.", names(&found, "and")),
        )
    } else if happens(&Profile::Linux) {
        let sentence = "The profile `linux` allows it, but it was found on no one of ext4, XFS, btrfs and ZFS alone.";
        (Profile::Linux, sentence.to_owned())
    } else {
        let sentence =
            "POSIX allows it (profile `posix`). It was not found on ext4, XFS, btrfs or ZFS.";
        (Profile::Posix, sentence.to_owned())
    };
    Mildest { name: mildest.name(), file_systems: found, sentence, fatal_kill: None }
}

fn names(profiles: &[Profile], conjunction: &str) -> String {
    let names = Vec::from_iter(profiles.iter().map(|profile| match profile {
        Profile::Xfs => "XFS",
        Profile::Zfs => "ZFS",
        other => other.name(),
    }));
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} {conjunction} {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// A kill that makes the plan fail in place of its only power loss: at the same call, or just before a
/// change that the failure needs to lose.
fn fatal_kill(lab: &Lab<'_>, losses: &Losses, crashes: &[PowerLoss]) -> Option<(Moment, Plan)> {
    let record = &lab.failure.record;
    let [crash] = crashes else { return None };
    let When::Call(own) = lab.plan.faults[crash.fault].when else { return None };
    let struck = record.incidents.last()?.at;
    let lost_at = losses.each(record).into_iter().filter_map(|loss| Some(record[loss.call?].at));
    lost_at.chain([struck]).find_map(|moment| {
        // A crash inside recovery counts its calls from the crash before it.
        let call = u64::from(own).checked_sub(struck.ticks().saturating_sub(moment.ticks()))?;
        let mut plan = lab.plan.clone();
        let fault = &mut plan.faults[crash.fault];
        fault.kind = FaultKind::Kill;
        fault.survival = None;
        fault.when = When::Call(call as u32);
        let run = lab.trial.run(&plan, RunOptions::default()).ok()?;
        (run.invariant() == lab.failure.invariant()).then_some((moment, plan))
    })
}

/// The unsynced changes of the same sorts as those that the failure needs to lose.
fn alike(lab: &Lab<'_>, losses: &Losses) -> Vec<LossKey> {
    let sort = |change: &Change| (change.is_name(), change.path_pattern());
    let changes = Vec::from_iter(lab.failure.record.incidents.iter().flat_map(|incident| {
        incident.report.changes.iter().map(|change| ((incident.lane, change.id), sort(change)))
    }));
    let needed = changes.iter().filter(|(key, _)| losses.keys.contains(key));
    let needed = BTreeSet::from_iter(needed.map(|(_, sort)| sort));
    changes.iter().filter(|(_, sort)| needed.contains(sort)).map(|(key, _)| *key).collect()
}

/// The number of the first call whose work the failure needs to lose.
fn first_loss(lab: &Lab<'_>, losses: &Losses) -> Option<u64> {
    let record = &lab.failure.record;
    losses.each(record).iter().filter_map(|loss| Some(record[loss.call?].at.ticks())).min()
}

/// Tries a failure under other profiles. What it tries follows from the losses, and not from the search's seed.
struct Comparison<'a> {
    lab: &'a Lab<'a>,
    crashes: Vec<PowerLoss>,
    alike: Vec<LossKey>,
    first_loss: Option<u64>,
}

impl Comparison<'_> {
    /// A profile may lose a change only together with all that follow it, so that is tried too.
    fn happens_under(&self, profile: Profile) -> bool {
        let risks: [fn(&PowerLoss) -> &Vec<ChangeId>; 2] =
            [|crash| &crash.lost, |crash| &crash.from_first_lost];
        let with_fate = |risk: fn(&PowerLoss) -> &Vec<ChangeId>, fate: Option<&Survival>| {
            let mut plan = self.lab.plan.clone();
            plan.world.profile = profile;
            for crash in &self.crashes {
                let fault = &mut plan.faults[crash.fault];
                let fate = fate.cloned().unwrap_or_else(|| fault.survival().of_changes_at_risk());
                fault.survival = Some(Survival::AllBut(risk(crash).clone(), fate.into()));
            }
            plan
        };
        let fails = |fate| risks.iter().any(|risk| self.fails(&with_fate(*risk, fate)));
        let sample = sample();
        fails(None)
            || sample.iter().any(|fate| fails(Some(fate)))
            || self.fails_nearby(with_fate(risks[1], None))
    }

    /// Tries the images of the last crash's point, and of some others at which the same change is unsynced.
    fn fails_nearby(&self, mut plan: Plan) -> bool {
        let Some(crash) = self.crashes.last().filter(|crash| crash.fault + 1 == plan.faults.len())
        else {
            return false;
        };
        let (Some(last), Some(first_lost)) = (plan.faults.pop(), crash.lost.first()) else {
            return false;
        };
        let Ok(survey) =
            self.lab.trial.run(&plan, RunOptions { survey: true, ..RunOptions::default() })
        else {
            return false;
        };
        let struck = self.lab.failure.record.incidents.last().map_or(0, |last| last.at.ticks());
        let own = survey.crash_points.iter().rfind(|point| u64::from(point.call) <= struck);
        let is_first_crash = !plan.faults.iter().any(|fault| fault.kind.is_crash());
        let is_later =
            |point: &&CrashPoint| self.first_loss.is_some_and(|call| u64::from(point.call) > call);
        let later = survey.crash_points.iter().filter(|point| is_first_crash && is_later(point));
        let promised = later.clone().filter(|point| point.follows_promise).take(OTHER_POINTS / 2);
        let others = later.take(OTHER_POINTS / 2).chain(promised).map(|point| match point.before {
            Some(operation) => (point, Anchor::Step(operation), When::AT_ONCE),
            None => (point, Anchor::Start, When::Call(point.call)),
        });
        let mut places =
            own.map(|point| (point, last.after, last.when.clone())).into_iter().chain(others);
        places.any(|(point, after, when)| {
            let unsynced = point.disk.get().unsynced();
            let from_first_lost =
                Vec::from_iter(unsynced.iter().copied().filter(|id| id >= first_lost));
            [crash.lost.clone(), from_first_lost].into_iter().any(|at_risk| {
                let disk = point.disk.get();
                disk.spare(
                    unsynced.iter().copied().filter(|id| at_risk.binary_search(id).is_err()),
                );
                disk.survivals(LISTING_ATTEMPTS).unwrap_or_else(sample).into_iter().any(|fate| {
                    let survival = Some(Survival::AllBut(at_risk.clone(), fate.into()));
                    let mut plan = plan.clone();
                    plan.faults.push(Fault { after, when: when.clone(), survival, ..last.clone() });
                    self.fails(&plan)
                })
            })
        })
    }

    /// Other losses can cause a failure of their own, so one counts only if it goes when the needed ones are spared.
    fn fails(&self, plan: &Plan) -> bool {
        let is_broken = |spared| {
            let run = self.lab.trial.run(plan, RunOptions { spared, ..RunOptions::default() });
            run.is_ok_and(|run| run.invariant() == self.lab.failure.invariant())
        };
        is_broken(Vec::new()) && (self.alike.is_empty() || !is_broken(self.alike.clone()))
    }
}

fn sample() -> Vec<Survival> {
    [Survival::Nothing, Survival::NamesOnly]
        .into_iter()
        .chain((0..RANDOM_IMAGES).map(Survival::Random))
        .collect()
}
