//! Records one process of a blocking trial, with a copy of its disk wherever it could crash.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::POINTS_MAX;
use crate::Violation;
use crate::disk::{Action, Call, Change, Disk, DiskFault, Mount, Notice, Site, Tap, Turn, eio};
use crate::plan::{Fault, FaultKind, StepId, When};
use crate::world::record::{Operation, Origin, Payload, Stack};
use crate::world::{Reply, RunOptions};

/// What has become of a workload's operations so far.
#[derive(Clone, Debug, Default, Hash)]
pub(super) struct OpsState {
    /// How many operations have started.
    pub(super) started: usize,
    /// Those that have started and have not succeeded.
    pub(super) unknown: Vec<StepId>,
}

/// The state of a process just before a call, or after its last.
pub(super) struct Snapshot {
    pub(super) call: u32,
    /// The operation that starts next, if it does so before the call.
    pub(super) before: Option<StepId>,
    /// How many entries had been made.
    pub(super) entries: usize,
    pub(super) disk: Disk,
    pub(super) ops_state: OpsState,
}

/// An event, before it has its place in the record of a whole run.
pub(super) struct Entry {
    /// The number of the disk call that it stands for, or else of the next disk call.
    pub(super) call: u32,
    pub(super) origin: Origin,
    pub(super) payload: Payload,
}

/// A violation, with the stack if it was a panic.
#[derive(Clone)]
pub(super) struct Broken {
    pub(super) violation: Violation,
    pub(super) origin: Origin,
}

impl From<Violation> for Broken {
    fn from(violation: Violation) -> Self {
        Self { violation, origin: Origin::Unknown }
    }
}

#[derive(Default)]
pub(super) struct Recording {
    pub(super) calls: u32,
    pub(super) entries: Vec<Entry>,
    /// There is one for each stretch of calls over which neither the disk nor the operations changed.
    pub(super) snapshots: Vec<Snapshot>,
    /// What a failed sync did to a file's writes.
    pub(super) dropped: Vec<Change>,
    pub(super) broken: Option<Broken>,
    pub(super) ops_state: OpsState,
    /// Whether the latest snapshot still holds.
    is_current: bool,
}

impl Recording {
    /// Runs `process` on `disk`. If there is a `failure`, the call that it names fails.
    pub(super) fn of(
        disk: Disk,
        failure: Option<Fault>,
        options: &RunOptions,
        process: impl FnOnce(&Mount, &Recorder) -> Option<Broken>,
    ) -> Self {
        let (turn, recording) = Default::default();
        let takes_stacks = options.stacks.is_some();
        let recorder =
            Arc::new(Recorder { disk: disk.clone(), failure, takes_stacks, turn, recording });
        let broken = process(&disk.mount().tapped(recorder.clone()), &recorder);
        let mut recording = std::mem::take(&mut *recorder.recording.lock());
        recording.take_snapshot(&disk, None);
        // Threads that the process has left behind reach nothing from here on.
        disk.kill_process();
        for notice in disk.take_notices() {
            if let Notice::Dropped(changes) = notice {
                recording.dropped = changes;
            }
        }
        Self { broken, ..recording }
    }

    /// A process of which only the verdict is known.
    pub(super) fn unrecorded(broken: Option<Broken>) -> Self {
        Self { broken, ..Self::default() }
    }

    fn add(&mut self, origin: Origin, payload: Payload) {
        self.entries.push(Entry { call: self.calls + 1, origin, payload });
    }

    fn take_snapshot(&mut self, disk: &Disk, before: Option<StepId>) {
        if !std::mem::replace(&mut self.is_current, true) && self.snapshots.len() <= POINTS_MAX {
            let (call, entries, ops_state) =
                (self.calls + 1, self.entries.len(), self.ops_state.clone());
            self.snapshots.push(Snapshot { call, before, entries, disk: disk.fork(), ops_state });
        }
    }
}

/// Sees the operations and the disk calls of a process, from any of its threads.
pub(super) struct Recorder {
    disk: Disk,
    failure: Option<Fault>,
    takes_stacks: bool,
    turn: Mutex<()>,
    recording: Mutex<Recording>,
}

impl Recorder {
    pub(super) fn begin(&self, operation: &Arc<Operation>) {
        let (_turn, recording) = (self.turn.lock(), &mut *self.recording.lock());
        // A crash is judged more strictly now than once this operation is in flight.
        recording.take_snapshot(&self.disk, Some(operation.step));
        recording.ops_state.unknown.push(operation.step);
        recording.ops_state.started += 1;
        recording.add(Origin::Unknown, Payload::Invoked(operation.clone()));
    }

    pub(super) fn end(&self, operation: Arc<Operation>, acknowledged: bool) {
        let recording = &mut *self.recording.lock();
        recording.ops_state.unknown.pop_if(|_| acknowledged);
        recording.is_current = false;
        let reply = if acknowledged { Reply::Acknowledged } else { Reply::Unknown };
        recording.add(Origin::Unknown, Payload::Replied(operation, reply(String::new())));
    }
}

impl Tap for Recorder {
    fn before(&self, call: Call, site: Site) -> io::Result<Turn<'_>> {
        let (turn, recording) = (self.turn.lock(), &mut *self.recording.lock());
        // A write of one byte cannot be short, and must not leave that fault armed for the next.
        self.disk.heal();
        recording.take_snapshot(&self.disk, None);
        recording.is_current = call.action.only_reads();
        let failure = self.failure.as_ref().filter(|f| f.when == When::Call(recording.calls + 1));
        let action = call.action.clone();
        recording.add(
            Origin::Line(site).with(self.takes_stacks.then(Stack::capture)),
            Payload::Disk(call, None),
        );
        recording.calls += 1;
        match (failure, action) {
            (None, _) => {}
            (Some(fault), Action::Sync | Action::SyncDir) => {
                self.disk.inject(DiskFault::SyncError, fault.seed.into())
            }
            (Some(fault), Action::Write(_)) if fault.kind == FaultKind::ShortWrite => {
                self.disk.inject(DiskFault::ShortWrite, fault.seed.into())
            }
            (Some(_), _) => return Err(eio()),
        }
        Ok(turn)
    }
}
