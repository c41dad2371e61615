//! Stops threads between their calls: to stall one inside a race, to see who catches a panic, to end a turn of
//! polling, and to learn which lines are executed. A breakpoint fires once, and is set again if it is still wanted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crashlab_disk::random::{Ratio, Rng};
use crashlab_harness::Error;
use crashlab_harness::record::PollId;

use super::polling::Wait;
use super::sites::Sites;
use super::spin::Stepped;
use super::sys::{Registers, Tid};
use super::{NodeId, Notice, Supervisor, ThreadId};
use crate::trace::ProcessId;

/// The one-byte instruction `int3`.
const TRAP: u8 = 0xcc;
/// The most switch points of one stall in one binary. A larger program gets a sample.
const POINTS_MAX: usize = 400;
/// A stall strikes at one of the first this many switch points that are passed.
const REACHES: [u64; 3] = [4, 12, 40];
/// The share of stalls that count locks and atomic operations. The others count any line.
const AT_LOCKS: Ratio = Ratio(3, 4);

/// A thread of the node is to stand still for a time.
pub struct Stall {
    /// The driver's number for it.
    id: usize,
    lasts: Duration,
    /// How many more switch points are passed before it strikes. Without any, it strikes the next call.
    points_left: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Breakpoints {
    /// The byte that belongs where each trap is.
    replaced: BTreeMap<u64, u8>,
    /// The switch points that have not been passed. Each says whether all locks go through it.
    switch_points: BTreeMap<u64, bool>,
    /// Such a point counts again once another has been passed.
    last_shared: Option<u64>,
    /// For a guest, how far its program is shifted, and where its panics are caught.
    shift: Option<u64>,
    on_catch: Option<u64>,
    /// The watched lines that have been hit since they were set for this poll.
    passed_lines: Vec<u64>,
    lines_set_for: Option<PollId>,
    /// The polling loops that the process has, by their addresses. One that has turned out to compute has no wait.
    pub waits: BTreeMap<u64, Option<Wait>>,
}

impl Breakpoints {
    pub fn inherited(&self) -> Self {
        Self { switch_points: BTreeMap::new(), last_shared: None, ..self.clone() }
    }

    pub fn is_of_guest(&self) -> bool {
        self.shift.is_some()
    }

    /// The process's code, as it is without traps.
    pub fn code_at(&self, tid: Tid, address: u64, len: usize) -> Option<Vec<u8>> {
        let bytes = (address..).zip(tid.read(address, len).ok()?);
        Some(bytes.map(|(at, byte)| self.replaced.get(&at).copied().unwrap_or(byte)).collect())
    }

    pub fn set(&mut self, tid: Tid, address: u64) {
        if !self.replaced.contains_key(&address) {
            self.replaced.extend(tid.swap_code(address, TRAP).ok().map(|byte| (address, byte)));
        }
    }
}

impl Supervisor<'_> {
    /// The binaries of a process that has several threads, each with how far it is shifted.
    fn binaries_of(&self, process: ProcessId) -> Vec<(Arc<Sites>, u64)> {
        let process = &self.processes[process];
        let mappings =
            process.threads.iter().nth(1).and_then(|id| self.threads[*id].tid.mappings().ok());
        let code = mappings
            .into_iter()
            .flatten()
            .filter(|mapping| mapping.is_code && mapping.path.is_absolute());
        code.map(|mapping| {
            let sites = Sites::of(&mapping.path);
            let shift = mapping
                .addresses
                .start
                .wrapping_sub(mapping.offset.wrapping_add(sites.address_of_offset));
            (sites, shift)
        })
        .collect()
    }

    pub fn has_switch_points(&self, node: NodeId) -> bool {
        let mut binaries =
            self.processes_of(node).into_iter().flat_map(|process| self.binaries_of(process));
        binaries.any(|(sites, _)| !sites.lines.is_empty() || !sites.shared_locks.is_empty())
    }

    /// Has a thread of the node stand still at one of its next switch points, which `rng` picks.
    pub fn arm_stall(&mut self, node: NodeId, id: usize, lasts: Duration, mut rng: Rng) {
        let is_at_locks = rng.chance(AT_LOCKS);
        let reach = rng.one_of(REACHES);
        let points = rng.below(reach);
        let mut has_points = false;
        for process in self.processes_of(node) {
            for (sites, shift) in self.binaries_of(process) {
                let own = if is_at_locks && !sites.locks.is_empty() {
                    &sites.locks
                } else {
                    &sites.lines
                };
                let stride = own.len().div_ceil(POINTS_MAX).max(1);
                let own = own.iter().skip(rng.below(stride as u64) as usize).step_by(stride);
                let process = &mut self.processes[process];
                let Some(tid) = process.threads.last().map(|thread| self.threads[*thread].tid)
                else {
                    continue;
                };
                for (address, is_shared) in
                    own.map(|at| (at, false)).chain(sites.shared_locks.iter().map(|at| (at, true)))
                {
                    process
                        .breakpoints
                        .switch_points
                        .insert(address.wrapping_add(shift), is_shared);
                    process.breakpoints.set(tid, address.wrapping_add(shift));
                    has_points = true;
                }
            }
        }
        self.nodes[node.0].stalls.push(Stall {
            id,
            lasts,
            points_left: has_points.then_some(points),
        });
    }

    /// Holds the thread if a stall is due. It is at a call, or else at a switch point.
    pub fn stall_if_due(&mut self, id: ThreadId, is_at_call: bool) -> bool {
        let node = self.threads[id].node;
        let stalls = &mut self.nodes[node.0].stalls;
        let due = if is_at_call { None } else { Some(0) };
        let stall = stalls
            .iter()
            .position(|stall| stall.points_left == due)
            .map(|index| stalls.remove(index));
        let counts = stalls.iter_mut().filter_map(|stall| stall.points_left.as_mut());
        counts.filter(|_| !is_at_call).for_each(|left| *left = left.saturating_sub(1));
        let Some(stall) = stall else { return false };
        let caller = self.caller_at(id, &self.threads[id].tid.registers(), "a step");
        self.hold(id, Some(self.now + stall.lasts));
        self.notices.push_back(Notice::Stalled { stall: stall.id, thread: id, caller });
        true
    }

    /// Takes note that the thread's process is a guest, whose program has its entry point at this address. Says
    /// whether it will be seen where its panics are caught.
    pub fn adopt_guest(&mut self, id: ThreadId, program: &Sites, entry_point: u64) -> bool {
        let Some(thread) = self.threads.get(&id) else { return true };
        let shift = entry_point.wrapping_sub(program.entry_point);
        self.processes[thread.process].first_own_thread = id;
        let breakpoints = &mut self.processes[thread.process].breakpoints;
        breakpoints.shift = Some(shift);
        breakpoints.on_catch = program.on_catch.map(|address| address.wrapping_add(shift));
        let lines = self.settings.lines.iter().flat_map(|lines| lines.by_address.keys());
        for address in lines.chain(&program.on_catch) {
            breakpoints.set(thread.tid, address.wrapping_add(shift));
        }
        program.on_catch.is_some()
    }

    /// The poll that the thread's code follows from, if its lines are kept apart.
    fn examined_poll(&self, id: ThreadId) -> Option<PollId> {
        let polls = &self.settings.lines.as_ref()?.polls;
        self.record[self.threads[id].strand.latest()?].poll.filter(|poll| polls.contains(poll))
    }

    /// The thread is about to run.
    pub fn watch_lines_again(&mut self, id: ThreadId) {
        let Some(poll) = self.examined_poll(id) else { return };
        let thread = &self.threads[id];
        let breakpoints = &mut self.processes[thread.process].breakpoints;
        if breakpoints.lines_set_for.replace(poll) != Some(poll) {
            std::mem::take(&mut breakpoints.passed_lines)
                .into_iter()
                .for_each(|address| breakpoints.set(thread.tid, address));
        }
    }

    /// Gives nothing unless the thread has stopped at one of our breakpoints.
    pub fn pass_breakpoint(&mut self, id: ThreadId) -> Result<Option<Stepped>, Error> {
        let poll = self.examined_poll(id);
        let thread = &self.threads[id];
        let tid = thread.tid;
        let process = thread.process;
        let mut registers = tid.registers();
        registers.rip -= 1;
        let address = registers.rip;
        let breakpoints = &mut self.processes[process].breakpoints;
        let is_trap = tid.signal_info()[2] == libc::SI_KERNEL;
        let Some(byte) = is_trap.then(|| breakpoints.replaced.remove(&address)).flatten() else {
            return Ok(None);
        };
        _ = tid.swap_code(address, byte);
        tid.set_registers(&registers);
        let watched = self.settings.lines.as_ref().zip(breakpoints.shift);
        if let Some(line) =
            watched.and_then(|(lines, shift)| lines.by_address.get(&address.wrapping_sub(shift)))
        {
            self.executed.insert((poll, *line));
            breakpoints.passed_lines.push(address);
            breakpoints.lines_set_for = poll;
        }
        if breakpoints.on_catch == Some(address) {
            return self.note_catch(id, &registers).map(Some);
        } else if let Some(Some(wait)) = breakpoints.waits.get(&address).copied() {
            return self.pass_polling_loop(id, address, wait).map(Some);
        } else if self.nodes[thread.node.0].stalls.is_empty() {
            breakpoints.switch_points.clear();
        }
        let Some(is_shared) = breakpoints.switch_points.remove(&address) else {
            return Ok(Some(Stepped::GoesOn));
        };
        if let Some(shared) =
            std::mem::replace(&mut breakpoints.last_shared, is_shared.then_some(address))
                .filter(|shared| *shared != address)
        {
            breakpoints.switch_points.insert(shared, true);
            breakpoints.set(tid, shared);
        }
        Ok(Some(if self.stall_if_due(id, false) { Stepped::Parked } else { Stepped::GoesOn }))
    }

    fn note_catch(&mut self, id: ThreadId, registers: &Registers) -> Result<Stepped, Error> {
        let thread = &self.threads[id];
        let tid = thread.tid;
        let process = thread.process;
        let shift = self.processes[process].breakpoints.shift.unwrap_or_default();
        let stack =
            self.stacks.addresses(process, tid, registers, self.nodes[thread.node.0].folder);
        let stack = stack.into_iter().map(|address| address.wrapping_sub(shift)).collect();
        self.notices.push_back(Notice::Caught { node: thread.node, thread: id, stack });
        // The panic can be passed on and caught again before the thread makes any call.
        let stepped = self.step_exactly(tid, 1)?.err().unwrap_or(Stepped::GoesOn);
        self.processes[process].breakpoints.set(tid, registers.rip);
        Ok(stepped)
    }
}
