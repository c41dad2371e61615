//! Finds the threads that wait for another one in a loop with no call.
//!
//! A thread that has run for a while is stepped. If it comes back to the same registers and the same memory,
//! only another thread can end its loop. It is then parked at the least state of that cycle, which does not
//! depend on when the watchdog happened to look.

use std::ops::RangeInclusive;
use std::time::Duration;

use crashlab_disk::random::{hash_of, mix};
use crashlab_harness::Error;

use super::state::State;
use super::sys::{Registers, Stop, Tid};
use super::{Supervisor, ThreadId};

/// Stepping is slow, so the most instructions in a cycle grow between these two as the thread runs on.
const CYCLE_LIMITS: RangeInclusive<usize> = 400..=6_000;
const INSTRUCTIONS_PER_TICK: usize = 100;
/// A parked thread takes another turn after a time that doubles between these two.
pub const REST_MIN: Duration = Duration::from_micros(20);
pub const REST_MAX: Duration = Duration::from_millis(10);
/// The flags that instructions set.
const STATUS_FLAGS: u64 = 0xcd5;

type Position = [u64; 18];

pub struct Cycle {
    /// Where the parked thread stands after each turn.
    start: Position,
    len: usize,
    rest: Duration,
}

/// What has become of a thread that was stepped.
pub enum Stepped {
    GoesOn,
    Parked,
    /// It has stopped for a reason of its own.
    Stopped(Stop),
}

fn position(tid: Tid) -> Position {
    let Registers {
        rip,
        rax,
        rbx,
        rcx,
        rdx,
        rsi,
        rdi,
        rbp,
        rsp,
        eflags,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        ..
    } = tid.registers();
    [
        rip,
        rax,
        rbx,
        rcx,
        rdx,
        rsi,
        rdi,
        rbp,
        rsp,
        eflags & STATUS_FLAGS,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
    ]
}

pub fn cycle_limit(ticks: u32) -> usize {
    (ticks as usize * INSTRUCTIONS_PER_TICK).clamp(*CYCLE_LIMITS.start(), *CYCLE_LIMITS.end())
}

impl Supervisor<'_> {
    /// Runs one instruction, unless that is a call. The error says why the thread is no longer being stepped.
    pub fn step_once(&mut self, tid: Tid) -> Result<Result<(), Stepped>, Error> {
        if tid.read(tid.registers().rip, 2).is_ok_and(|code| code == [0x0f, 0x05]) {
            return Ok(Err(Stepped::GoesOn));
        }
        // The kernel would reset the handler of a trap that is blocked.
        let blocked = tid.blocked_signals();
        tid.block_signals(blocked & !(1 << (libc::SIGTRAP - 1)));
        tid.single_step();
        let stop = self.wait_for(tid)?;
        tid.block_signals(blocked);
        let is_step =
            stop == Stop::Signalled(libc::SIGTRAP) && tid.signal_info()[2] == libc::TRAP_TRACE;
        Ok(if is_step { Ok(()) } else { Err(Stepped::Stopped(stop)) })
    }

    fn step_over(&mut self, tid: Tid, count: usize) -> Result<Result<(), Stepped>, Error> {
        for _ in 0..count {
            if let Err(stepped) = self.step_once(tid)? {
                return Ok(Err(stepped));
            }
        }
        Ok(Ok(()))
    }

    /// The thread has run for this many of the watchdog's ticks.
    pub fn park_if_spinning(&mut self, id: ThreadId, ticks: u32) -> Result<Stepped, Error> {
        let limit = cycle_limit(ticks);
        let tid = self.threads[id].tid;
        let mut seen = vec![position(tid)];
        loop {
            if let Err(stepped) = self.step_once(tid)? {
                return Ok(stepped);
            }
            match position(tid) {
                again if again == seen[0] => break,
                _ if seen.len() == limit => return Ok(Stepped::GoesOn),
                other => seen.push(other),
            }
        }
        // A loop can also count in memory, or in the registers for floating point.
        let rest_of_state = || (hash_of(tid.float_registers()), tid.memory_hash());
        let before = rest_of_state();
        if let Err(stepped) = self.step_over(tid, seen.len())? {
            return Ok(stepped);
        } else if rest_of_state() != before || position(tid) != seen[0] {
            return Ok(Stepped::GoesOn);
        }
        let least = (0..seen.len()).min_by_key(|index| seen[*index]).unwrap_or_default();
        if let Err(stepped) = self.step_over(tid, least)? {
            return Ok(stepped);
        }
        Ok(self.park(id, Cycle { start: seen[least], len: seen.len(), rest: REST_MIN }.into()))
    }

    pub fn turn_once_more(
        &mut self,
        id: ThreadId,
        mut cycle: Box<Cycle>,
    ) -> Result<Stepped, Error> {
        let tid = self.threads[id].tid;
        cycle.rest = (2 * cycle.rest).min(REST_MAX);
        if let Err(stepped) = self.step_over(tid, cycle.len)? {
            return Ok(stepped);
        }
        Ok(if position(tid) == cycle.start { self.park(id, cycle) } else { Stepped::GoesOn })
    }

    fn park(&mut self, id: ThreadId, cycle: Box<Cycle>) -> Stepped {
        self.digest = mix(self.digest, cycle.len as u64);
        self.hold(id, Some(self.now + cycle.rest));
        self.threads[id].state = State::Spinning(cycle);
        Stepped::Parked
    }
}
