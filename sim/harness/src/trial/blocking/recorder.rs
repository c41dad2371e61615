//! Records one process of a blocking trial, with a copy of its disk wherever it could crash.

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use crashlab_disk::{Action, Call, Disk, DiskFault, LazyDisk, Mount, Notice, Site, Tap, Turn, eio};
use parking_lot::Mutex;

use super::{POINTS_MAX, Verdict};
use crate::plan::{Fault, FaultKind, StepId, When};
use crate::record::{Operation, Origin, Payload, Reply, Stack};
use crate::run::RunOptions;
use crate::trial::processes::{Broken, Entry, Recording, Snapshot};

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

    fn add(&mut self, origin: Origin, payload: Payload) {
        self.entries.push(Entry { call: self.calls + 1, origin, payload, change: None });
    }

    fn take_snapshot(&mut self, disk: &Disk, before: Option<StepId>) {
        if !std::mem::replace(&mut self.is_current, true) && self.snapshots.len() <= POINTS_MAX {
            let call = self.calls + 1;
            let entries = self.entries.len();
            let ops_state = self.ops_state.clone();
            self.snapshots.push(Snapshot {
                call,
                before,
                entries,
                disk: LazyDisk::copy_of(disk),
                ops_state,
            });
        }
    }
}

/// Sees the operations and the disk calls of a process, from any of its threads.
pub(crate) struct Recorder {
    disk: Disk,
    failure: Option<Fault>,
    takes_stacks: bool,
    turn: Mutex<()>,
    recording: Mutex<Recording>,
}

impl Recorder {
    /// Records that `op` starts, calls `perform`, and records how that ended.
    pub(crate) fn perform(
        &self,
        step: StepId,
        op: &dyn Debug,
        perform: &mut dyn FnMut() -> Verdict,
    ) -> Verdict {
        const SHOWN: usize = 200;
        let text = format!("{op:?}");
        let text = text
            .char_indices()
            .nth(SHOWN)
            .map(|(cut, _)| format!("{}…", &text[..cut]))
            .unwrap_or(text);
        let operation = Arc::new(Operation { step, op: Arc::new(text), subjects: Vec::new() });
        self.begin(&operation);
        let result = perform();
        self.end(operation, result.is_ok());
        result
    }

    fn begin(&self, operation: &Arc<Operation>) {
        let _turn = self.turn.lock();
        let recording = &mut *self.recording.lock();
        // A crash is judged more strictly now than once this operation is in flight.
        recording.take_snapshot(&self.disk, Some(operation.step));
        recording.ops_state.unknown.push(operation.step);
        recording.ops_state.started += 1;
        recording.add(Origin::Unknown, Payload::Invoked(operation.clone()));
    }

    fn end(&self, operation: Arc<Operation>, acknowledged: bool) {
        let recording = &mut *self.recording.lock();
        recording.ops_state.unknown.pop_if(|_| acknowledged);
        recording.is_current = false;
        let reply = if acknowledged { Reply::Acknowledged } else { Reply::Unknown };
        recording.add(Origin::Unknown, Payload::Replied(operation, reply(String::new())));
    }
}

impl Tap for Recorder {
    fn before(&self, call: Call, site: Site) -> io::Result<Turn<'_>> {
        let turn = self.turn.lock();
        let recording = &mut *self.recording.lock();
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
            (Some(fault), action) if action.is_sync() => {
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
