//! The mildest kind of crash that causes a failure: a kill, or a power loss under some profile.

use super::experiments::Lab;
use super::losses::{Losses, PowerLoss, power_losses};
use crate::disk::{ChangeId, Profile, Survival};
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

/// A milder profile may lose a change only together with all that follow it, so that is tried too.
fn happens_under(lab: &Lab<'_>, losses: &Losses, crashes: &[PowerLoss], profile: Profile) -> bool {
    let fails = |at_risk: fn(&PowerLoss) -> &Vec<ChangeId>, fate: Survival| {
        let mut plan = lab.plan.clone();
        plan.world.profile = profile;
        for crash in crashes {
            plan.faults[crash.fault].survival =
                Some(Survival::AllBut(at_risk(crash).clone(), fate.clone().into()));
        }
        lab.trial.run(&plan, RunOptions::default()).is_ok_and(|run| {
            let lost =
                Vec::from_iter(power_losses(&plan, &run).into_iter().flat_map(|crash| crash.lost));
            let is_same_loss = losses.keys.is_empty()
                || losses.keys.iter().any(|(_, change)| lost.contains(change));
            run.invariant() == lab.failure.invariant() && is_same_loss
        })
    };
    let mut fates = [Survival::Nothing].into_iter().chain((0..RANDOM_IMAGES).map(Survival::Random));
    fates.any(|fate| {
        fails(|crash| &crash.lost, fate.clone()) || fails(|crash| &crash.from_first_lost, fate)
    })
}
