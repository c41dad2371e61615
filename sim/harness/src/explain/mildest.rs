//! The mildest kind of crash that causes a failure: a kill, or a power loss under some profile.

use crashlab_disk::{Change, ChangeId, Profile, Survival};

use super::experiments::Lab;
use super::losses::{Losses, PowerLoss, power_losses};
use crate::plan::{FaultKind, When};
use crate::record::Moment;
use crate::run::RunOptions;

const RANDOM_IMAGES: u64 = 6;

/// The name of the mildest crash of all, which loses nothing.
pub const KILL: &str = "kill";

/// Its name, and a sentence about it.
pub(super) fn find(lab: &Lab<'_>, losses: &Losses) -> (&'static str, String) {
    let crashes = power_losses(lab.plan, lab.failure);
    let own = lab.plan.world.profile;
    if crashes.is_empty() {
        return (KILL, "It needs no power loss: killing the process is enough.".to_owned());
    } else if let Some(call) = fatal_kill(lab, losses, &crashes) {
        let sentence =
            format!("Killing the process before {call} fails too, so no sync alone can cure it.");
        return (KILL, sentence);
    }
    let mut milder = Profile::ALL.iter().copied().rev().take_while(|profile| *profile != own);
    let mildest =
        milder.find(|profile| happens_under(lab, losses, &crashes, *profile)).unwrap_or(own);
    let sentence = match mildest {
        Profile::Ordered => {
            "It happens even on a disk that keeps all changes in order (profile `ordered`)."
        }
        Profile::Ext4 if losses.include_a_replacement(&lab.failure.record) => {
            "It happens under the profile `ext4`, and was not found under `ordered`. A real ext4 usually \
             hides it: with `auto_da_alloc`, its default, it writes a file's data before the rename or \
             the truncation by which that file replaces another. Nothing promises that."
        }
        Profile::Ext4 => "It happens under the profile `ext4`, and was not found under `ordered`.",
        _ => "POSIX allows it (profile `posix`). It was not found under `ext4`.",
    };
    (mildest.name(), sentence.to_owned())
}

/// A kill that makes the plan fail in place of its last power loss: at the same call, or just before a
/// change that the failure needs to lose.
fn fatal_kill(lab: &Lab<'_>, losses: &Losses, crashes: &[PowerLoss]) -> Option<Moment> {
    let (record, [crash]) = (&lab.failure.record, crashes) else { return None };
    let (When::Call(own), struck) =
        (&lab.plan.faults[crash.fault].when, record.incidents.last()?.at)
    else {
        return None;
    };
    let lost_at = losses.each(record).into_iter().filter_map(|loss| Some(record[loss.call?].at));
    lost_at.chain([struck]).find(|moment| {
        // A crash inside recovery counts its calls from the crash before it.
        let Some(call) = u64::from(*own).checked_sub(struck.ticks().saturating_sub(moment.ticks()))
        else {
            return false;
        };
        let mut plan = lab.plan.clone();
        let fault = &mut plan.faults[crash.fault];
        fault.kind = FaultKind::Kill;
        fault.survival = None;
        fault.when = When::Call(call as u32);
        lab.trial
            .run(&plan, RunOptions::default())
            .is_ok_and(|run| run.invariant() == lab.failure.invariant())
    })
}

/// A milder profile may lose a change only together with all that follow it, so that is tried too. Those
/// can cause a failure of their own, so one counts only if it goes when the needed losses are spared.
fn happens_under(lab: &Lab<'_>, losses: &Losses, crashes: &[PowerLoss], profile: Profile) -> bool {
    let sort = |change: &Change| (change.is_name(), change.path_pattern());
    let changes = || {
        lab.failure.record.incidents.iter().flat_map(|incident| {
            incident.report.changes.iter().map(|change| (incident.lane, change))
        })
    };
    let needed = Vec::from_iter(
        changes()
            .filter(|(lane, change)| losses.keys.contains(&(*lane, change.id)))
            .map(|(_, change)| sort(change)),
    );
    let alike = Vec::from_iter(
        changes()
            .filter(|(_, change)| needed.contains(&sort(change)))
            .map(|(lane, change)| (lane, change.id)),
    );
    let fails = |at_risk: fn(&PowerLoss) -> &Vec<ChangeId>, fate: Option<Survival>| {
        let mut plan = lab.plan.clone();
        plan.world.profile = profile;
        for crash in crashes {
            let fault = &mut plan.faults[crash.fault];
            let fate = fate.clone().unwrap_or_else(|| fault.survival().of_changes_at_risk());
            fault.survival = Some(Survival::AllBut(at_risk(crash).clone(), fate.into()));
        }
        let is_broken = |spared| {
            let run = lab.trial.run(&plan, RunOptions { spared, ..RunOptions::default() });
            run.is_ok_and(|run| run.invariant() == lab.failure.invariant())
        };
        is_broken(Vec::new()) && (alike.is_empty() || !is_broken(alike.clone()))
    };
    let others = [Survival::Nothing].into_iter().chain((0..RANDOM_IMAGES).map(Survival::Random));
    // The plan's own choices come first.
    let mut fates = [None].into_iter().chain(others.map(Some));
    fates.any(|fate| {
        fails(|crash| &crash.lost, fate.clone()) || fails(|crash| &crash.from_first_lost, fate)
    })
}
