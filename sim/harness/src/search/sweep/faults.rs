//! Which crashes and failed calls a sweep tries.

use crashlab_disk::random::{mix, scale};
use crashlab_disk::{Action, Survival};

use super::Sweep;
use crate::plan::{Anchor, Fault, FaultKind, Plan, When};
use crate::record::{Moment, Payload};
use crate::run::CrashPoint;
use crate::trial::Images;

/// At one point, at most this many changes are each lost alone.
const LOST_ALONE_MAX: usize = 32;

impl Sweep {
    /// The crashes to add to `plan` at a point, and whether they are only a sample. A kill is first.
    pub(super) fn crashes(
        &self,
        plan: &Plan,
        point: &CrashPoint,
        images: Images,
    ) -> (Vec<Fault>, bool) {
        let disk = point.disk.get();
        let all = disk.survivals(images.attempts).filter(|all| all.len() <= images.most);
        let is_sample = all.is_none();
        let survivals = all.unwrap_or_else(|| {
            let unsynced = if self.effort.many_failures { disk.unsynced() } else { Vec::new() };
            let random = (0..images.random as u64).map(|n| {
                let random = Survival::Random(self.draw(point.call, n) >> 32);
                // A search for many failures spends half of its sample on images in which one change alone is at risk.
                match unsynced.get(scale(self.draw(point.call, !n), unsynced.len() as u64) as usize)
                {
                    Some(change) if n % 2 == 1 => Survival::AllBut(vec![*change], random.into()),
                    _ => random,
                }
            });
            [Survival::Nothing, Survival::NamesOnly, Survival::Everything]
                .into_iter()
                .chain(random)
                .collect()
        });
        (self.faults_at(plan, point, survivals), is_sample)
    }

    /// A random word that follows from the seed, a call and a number.
    pub(super) fn draw(&self, call: u32, number: u64) -> u64 {
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        mix(u64::from(call) ^ self.effort.seed.wrapping_mul(SPREAD), number)
    }

    /// A kill at the point, and then a power loss for each of `survivals`.
    pub(super) fn faults_at(
        &self,
        plan: &Plan,
        point: &CrashPoint,
        survivals: Vec<Survival>,
    ) -> Vec<Fault> {
        let node = self.survey.record.name(point.lane);
        let (after, when) = match point.before {
            Some(operation) => (Anchor::Step(operation), When::AT_ONCE),
            None => (Anchor::Start, When::Call(point.call)),
        };
        let kill = Fault::new(plan.next_id(), FaultKind::Kill, node, after, when);
        let power_loss = |survival| Fault {
            kind: FaultKind::PowerLoss,
            survival: Some(survival),
            ..kill.clone()
        };
        let kills = self.takes_kills[point.lane.0].then(|| kill.clone());
        kills.into_iter().chain(survivals.into_iter().map(power_loss)).collect()
    }

    /// Each way in which each call of the workload can fail. A failed sync can drop any part of what
    /// was written, so it gets several seeds.
    pub(super) fn failed_calls(&self) -> Vec<Fault> {
        let mut failures = Vec::new();
        for event in &self.survey.record.events {
            let (Payload::Disk(call, _), Moment::Call(at)) = (&event.payload, event.at) else {
                continue;
            };
            let kinds: &[FaultKind] = match &call.action {
                action if action.is_sync() => &[FaultKind::SyncError; 4],
                Action::Write(_) => &[FaultKind::WriteError, FaultKind::ShortWrite],
                action if action.only_reads() => &[FaultKind::ReadError],
                _ => &[FaultKind::WriteError],
            };
            let needs_space = !call.action.only_reads()
                && !matches!(
                    call.action,
                    Action::RemoveFile | Action::RemoveDir | Action::SetLen(0)
                );
            let full = (self.effort.fills_disk && needs_space).then_some(&FaultKind::DiskFull);
            let id = self.base.next_id();
            let node = self.survey.record.name(event.lane);
            failures.extend((0..).zip(kinds.iter().chain(full)).map(|(variant, kind)| Fault {
                seed: at << 8 | variant,
                ..Fault::new(id, *kind, node, Anchor::Start, When::Call(at))
            }));
        }
        failures
    }

    /// The latest changes come first. If there are too many, half of those tried are the latest, and the
    /// others are a sample.
    pub(super) fn each_lost_alone(&self, point: &CrashPoint) -> Vec<Survival> {
        let mut changes = Vec::from_iter(point.disk.get().unsynced().into_iter().rev().zip(0..));
        if changes.len() > LOST_ALONE_MAX {
            changes[LOST_ALONE_MAX / 2..].sort_by_key(|(_, age)| self.draw(point.call, *age));
        }
        let lost_alone = |(change, _)| Survival::AllBut(vec![change], Survival::Nothing.into());
        changes.into_iter().take(LOST_ALONE_MAX).map(lost_alone).collect()
    }
}
