//! The mildest kind of crash that causes a failure: a kill, or a power loss under some profile.

use super::experiments::Lab;
use super::losses::{Losses, PowerLoss, power_losses};
use crate::disk::{Change, ChangeId, Profile, Survival};
use crate::world::RunOptions;

const RANDOM_IMAGES: u64 = 6;

/// Its name, and a sentence about it.
pub(super) fn find(lab: &Lab<'_>, losses: &Losses) -> (&'static str, String) {
    let (crashes, own) = (power_losses(lab.plan, lab.failure), lab.plan.world.profile);
    if crashes.is_empty() {
        return ("kill", "It needs no power loss: killing the process is enough.".to_owned());
    }
    let mut milder = Profile::ALL.iter().copied().rev().take_while(|profile| *profile != own);
    let mildest =
        milder.find(|profile| happens_under(lab, losses, &crashes, *profile)).unwrap_or(own);
    let sentence = match mildest {
        Profile::Ordered => {
            "It happens even on a disk that keeps all changes in order (profile `ordered`)."
        }
        Profile::Ext4 => "It happens under the profile `ext4`, and was not found under `ordered`.",
        Profile::Posix => "POSIX allows it (profile `posix`). It was not found under `ext4`.",
    };
    (mildest.name(), sentence.to_owned())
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
    let fails = |at_risk: fn(&PowerLoss) -> &Vec<ChangeId>, fate: Survival| {
        let mut plan = lab.plan.clone();
        plan.world.profile = profile;
        for crash in crashes {
            plan.faults[crash.fault].survival =
                Some(Survival::AllBut(at_risk(crash).clone(), fate.clone().into()));
        }
        let is_broken = |spared| {
            let run = lab.trial.run(&plan, RunOptions { spared, ..RunOptions::default() });
            run.is_ok_and(|run| run.invariant() == lab.failure.invariant())
        };
        is_broken(Vec::new()) && (alike.is_empty() || !is_broken(alike.clone()))
    };
    let mut fates = [Survival::Nothing].into_iter().chain((0..RANDOM_IMAGES).map(Survival::Random));
    fates.any(|fate| {
        fails(|crash| &crash.lost, fate.clone()) || fails(|crash| &crash.from_first_lost, fate)
    })
}
