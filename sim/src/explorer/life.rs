//! One life of the process under test, with a copy of its disk at each point where it could end.

use std::fmt::{self, Debug};
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::history::{Ops, Standing};
use super::search::POINTS_MAX;
use super::story::BadCall;
use super::{Explorer, RECOVERABLE, Verdict, WORKS};
use crate::disk::{
    CallKind, Change, ChangeId, Disk, DiskFault, Mount, Notice, Site, Tap, Turn, eio,
};
use crate::world::{EventKind, catching};
use crate::{Invariant, Violation};

/// Just before a call, or after the last.
pub(super) struct Moment {
    pub(super) call: u32,
    pub(super) disk: Disk,
    pub(super) standing: Standing,
}

/// A line of the trace.
pub(super) struct Note {
    /// The call that it is, or else the next.
    pub(super) call: u32,
    pub(super) kind: EventKind,
    pub(super) text: String,
    pub(super) site: Option<Site>,
}

#[derive(Default)]
pub(super) struct Life {
    pub(super) calls: Vec<CallKind>,
    /// One for each stretch of calls over which neither the disk nor the standing changed.
    pub(super) moments: Vec<Moment>,
    pub(super) notes: Vec<Note>,
    /// What a failed sync did to a file's writes.
    pub(super) dropped: Vec<Change>,
    pub(super) violation: Option<Violation>,
    standing: Standing,
    changed: bool,
}

impl Life {
    fn next_call(&self) -> u32 {
        self.calls.len() as u32 + 1
    }

    fn note(&mut self, kind: EventKind, text: String, site: Option<Site>) {
        self.notes.push(Note { call: self.next_call(), kind, text, site });
    }

    fn keep_moment(&mut self, disk: &Disk) {
        if std::mem::take(&mut self.changed) && self.moments.len() <= POINTS_MAX {
            let (call, standing) = (self.next_call(), self.standing.clone());
            self.moments.push(Moment { call, disk: disk.fork(), standing });
        }
    }

    /// The state just before `call`.
    pub(super) fn moment(&self, call: u32) -> Option<&Moment> {
        self.moments.iter().rfind(|moment| moment.call <= call)
    }
}

/// Sees the calls of a life, from any of its threads.
pub(super) struct Witness {
    disk: Disk,
    bad_call: Option<BadCall>,
    turn: Mutex<()>,
    life: Mutex<Life>,
}

impl Witness {
    pub(super) fn begin(&self, op: &str) {
        let _turn = self.turn.lock();
        let life = &mut *self.life.lock();
        // The stricter moment: what has been acknowledged, with nothing else in flight.
        life.keep_moment(&self.disk);
        life.standing.unknown.push(life.standing.started);
        life.standing.started += 1;
        life.note(EventKind::Op, op.to_owned(), None);
    }

    pub(super) fn end(&self, op: &str, acknowledged: bool) {
        let life = &mut *self.life.lock();
        life.standing.unknown.pop_if(|_| acknowledged);
        life.changed = true;
        let reply = if acknowledged { "acknowledged" } else { "outcome unknown" };
        life.note(EventKind::Op, format!("{op}: {reply}"), None);
    }
}

impl Tap for Witness {
    fn before(&self, kind: CallKind, site: Site, text: fmt::Arguments<'_>) -> io::Result<Turn<'_>> {
        let (turn, life) = (self.turn.lock(), &mut *self.life.lock());
        // A write of one byte cannot be short, and must not leave that to the next.
        self.disk.heal();
        life.keep_moment(&self.disk);
        let bad = self.bad_call.filter(|bad| bad.call == life.next_call());
        match bad {
            Some(bad) => {
                life.note(EventKind::Fault, format!("{text} {}", bad.how(kind)), Some(site))
            }
            None => life.note(EventKind::Disk, text.to_string(), Some(site)),
        }
        life.calls.push(kind);
        life.changed = !matches!(kind, CallKind::Read | CallKind::Look);
        let Some(bad) = bad else { return Ok(turn) };
        let fault = match kind {
            CallKind::Sync => DiskFault::SyncError,
            CallKind::Write if bad.is_short() => DiskFault::ShortWrite,
            _ => return Err(eio()),
        };
        self.disk.inject(fault, u64::from(bad.call) << 8 | u64::from(bad.variant));
        Ok(turn)
    }
}

impl<Op: Clone + Debug> Explorer<'_, Op> {
    /// Runs the setup and then the workload, on a new disk.
    pub(super) fn work(&self, ops: &[Op], bad_call: Option<BadCall>, spared: &[ChangeId]) -> Life {
        let disk = Disk::new(self.profile);
        disk.tear_sectors(self.tears_sectors);
        if let Some(violation) = self.judge(WORKS, || (self.setup)(&disk.mount())) {
            return Life { violation: Some(violation), ..Life::default() };
        }
        disk.kill_process();
        disk.sync_everything();
        disk.spare(spared.iter().copied());
        let mut life = self.watch(disk, bad_call, WORKS, |mount, witness| {
            (self.workload)(mount, &mut Ops { rest: ops.iter(), witness })
        });
        // An error is the right answer to a failed call.
        life.violation.take_if(|violation| bad_call.is_some() && violation.invariant == WORKS);
        life
    }

    /// Runs the check, with no record of its calls.
    pub(super) fn check(&self, disk: &Disk, standing: &Standing, ops: &[Op]) -> Option<Violation> {
        self.judge(RECOVERABLE, || (self.check)(&disk.mount(), &standing.history(ops)))
    }

    /// Runs the check as a life that can be crashed in turn.
    pub(super) fn recover(&self, disk: Disk, standing: &Standing, ops: &[Op]) -> Life {
        self.watch(disk, None, RECOVERABLE, |mount, _| (self.check)(mount, &standing.history(ops)))
    }

    fn watch(
        &self,
        disk: Disk,
        bad_call: Option<BadCall>,
        invariant: Invariant,
        body: impl FnOnce(&Mount, &Witness) -> Verdict,
    ) -> Life {
        let life = Mutex::new(Life { changed: true, ..Life::default() });
        let witness =
            Arc::new(Witness { disk: disk.clone(), bad_call, turn: Mutex::new(()), life });
        let violation =
            self.judge(invariant, || body(&disk.mount().tapped(witness.clone()), &witness));
        let mut life = std::mem::take(&mut *witness.life.lock());
        life.keep_moment(&disk);
        // Threads that it has left behind reach nothing from here on.
        disk.kill_process();
        for notice in disk.take_notices() {
            if let Notice::Dropped(changes) = notice {
                life.dropped = changes;
            }
        }
        Life { violation, ..life }
    }

    fn judge(&self, invariant: Invariant, body: impl FnOnce() -> Verdict) -> Option<Violation> {
        match catching(body) {
            Ok(verdict) => verdict.err().map(|error| match error.downcast::<Violation>() {
                Ok(violation) => *violation,
                Err(error) => invariant.broken(error.to_string()),
            }),
            Err(panic) => {
                let is_own = panic.starts_with(&format!("panicked at {}:", self.home));
                let is_verdict = is_own && invariant == RECOVERABLE;
                Some(if is_verdict { invariant } else { Invariant::NO_PANIC }.broken(panic))
            }
        }
    }
}
