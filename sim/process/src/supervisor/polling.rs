//! Makes a thread wait that polls under a lock, in a loop with no call.
//!
//! Such a loop often counts its turns or draws random numbers, as Go's `select` does, so it never repeats a state.
//! Only its CPU time gives it away, and by then the number of its turns depends on the machine. The run is therefore
//! made again, with a breakpoint in that loop, at which the thread rests after a fixed number of turns.

use std::collections::BTreeMap;
use std::time::Duration;

use crashlab_disk::random::mix;
use crashlab_harness::Error;

use super::spin::{REST_MAX, REST_MIN, Stepped, cycle_limit};
use super::sys::{Registers, Stop, Tid};
use super::{Supervisor, ThreadId};

/// A loop that takes a lock is suspected of polling after this much CPU time.
const POLLS_AFTER: Duration = Duration::from_secs(1);
/// A loop that goes on for this long may be a computation that ends by itself, and is then left to run.
const POLL_TIME_MAX: Duration = Duration::from_secs(10);
/// A wait has ended if no thread has rested in the loop for this long.
const WAIT_GAP: Duration = Duration::from_millis(100);
const TURNS_BETWEEN_RESTS: u32 = 8;
/// A thread rests up to this many instructions after the breakpoint, so that it does not always hold the lock.
const OFFSET_MAX: u64 = 200;
/// The most loops for which one run is made again.
const LOOPS_MAX: usize = 8;
const CODE_LEN: usize = 16;
const LOCK_PREFIX: u8 = 0xf0;

/// An instruction that a loop passes in every turn.
#[derive(Clone, Debug, PartialEq)]
pub struct PollingLoop {
    address: u64,
    /// The bytes from there on. They tell the program from another that has the same address.
    code: Vec<u8>,
}

/// The latest wait of a process in one loop.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    began: Duration,
    last_rest: Duration,
    rests: u32,
}

/// The instruction pointer and the stack pointer.
type Place = (u64, u64);

/// If `places` go round a loop, gives the first address that its outermost function passes in every turn.
fn head_of(places: &[Place]) -> Option<u64> {
    let outermost = places.iter().map(|(_, rsp)| *rsp).max()?;
    let mut passes = BTreeMap::<u64, usize>::new();
    for (rip, _) in places.iter().filter(|(_, rsp)| *rsp == outermost) {
        *passes.entry(*rip).or_default() += 1;
    }
    // The first and the last turn are incomplete.
    let turns = passes.values().max().filter(|turns| **turns > 2)?;
    passes.iter().find(|(_, count)| **count + 1 >= *turns).map(|(rip, _)| *rip)
}

impl Supervisor<'_> {
    /// The thread does not repeat a state, and has `used` this much CPU time without a call. If it polls, the run
    /// ends with an error, and `new_polling_loop` says where.
    pub fn stop_if_polling(
        &mut self,
        id: ThreadId,
        ticks: u32,
        used: Duration,
    ) -> Result<Stepped, Error> {
        let can_run_again =
            self.settings.is_repeatable && self.settings.polling_loops.len() < LOOPS_MAX;
        if used < POLLS_AFTER || !can_run_again {
            return Ok(Stepped::GoesOn);
        }
        let tid = self.threads[id].tid;
        let mut places = Vec::new();
        for _ in 0..2 * cycle_limit(ticks) {
            if let Err(stepped) = self.step_once(tid)? {
                return Ok(stepped);
            }
            let Registers { rip, rsp, .. } = tid.registers();
            places.push((rip, rsp));
        }
        let is_locked =
            |(rip, _): &Place| tid.read(*rip, 1).is_ok_and(|code| code == [LOCK_PREFIX]);
        let found = head_of(&places)
            .filter(|_| places.iter().any(is_locked))
            .and_then(|address| self.polling_loop_at(id, address))
            .filter(|found| !self.settings.polling_loops.contains(found));
        if found.is_none() {
            return Ok(Stepped::GoesOn);
        }
        self.new_polling_loop = found;
        Err(Error::CannotTell(format!("{} polls without a system call", self.who(id))))
    }

    fn polling_loop_at(&self, id: ThreadId, address: u64) -> Option<PollingLoop> {
        let thread = &self.threads[id];
        let breakpoints = &self.processes[thread.process].breakpoints;
        Some(PollingLoop { address, code: breakpoints.code_at(thread.tid, address, CODE_LEN)? })
    }

    /// The thread is about to run, and its process may have loaded the code of a known loop.
    pub fn watch_polling_loops(&mut self, id: ThreadId) {
        self.polling_turns = 0;
        let tid = self.threads[id].tid;
        let process = self.threads[id].process;
        for known in &self.settings.polling_loops {
            if !self.processes[process].breakpoints.waits.contains_key(&known.address)
                && self.polling_loop_at(id, known.address).as_ref() == Some(known)
            {
                let breakpoints = &mut self.processes[process].breakpoints;
                breakpoints.waits.insert(known.address, Some(Wait::default()));
                breakpoints.set(tid, known.address);
            }
        }
    }

    /// The thread stands at the breakpoint of a known loop, which has been taken out.
    pub fn pass_polling_loop(
        &mut self,
        id: ThreadId,
        address: u64,
        mut wait: Wait,
    ) -> Result<Stepped, Error> {
        let tid = self.threads[id].tid;
        let process = self.threads[id].process;
        self.polling_turns += 1;
        if self.polling_turns < TURNS_BETWEEN_RESTS {
            let stepped = self.step_exactly(tid, 1)?;
            self.processes[process].breakpoints.set(tid, address);
            return Ok(stepped.err().unwrap_or(Stepped::GoesOn));
        }
        if wait.rests == 0 || self.now > wait.last_rest + WAIT_GAP {
            wait = Wait { began: self.now, ..Wait::default() };
        } else if self.now > wait.began + POLL_TIME_MAX {
            self.processes[process].breakpoints.waits.insert(address, None);
            return Ok(Stepped::GoesOn);
        }
        let rest = REST_MIN.saturating_mul(2_u32.saturating_pow(wait.rests)).min(REST_MAX);
        let stepped = self.step_exactly(tid, 1 + mix(0, wait.rests.into()) % OFFSET_MAX)?;
        let wait = Wait { last_rest: self.now, rests: wait.rests + 1, ..wait };
        let breakpoints = &mut self.processes[process].breakpoints;
        breakpoints.waits.insert(address, Some(wait));
        breakpoints.set(tid, address);
        if let Err(stepped) = stepped {
            return Ok(stepped);
        }
        self.hold(id, Some(self.now + rest));
        Ok(Stepped::Parked)
    }

    /// Runs this many instructions, whenever the watchdog looks in.
    pub fn step_exactly(&mut self, tid: Tid, mut count: u64) -> Result<Result<(), Stepped>, Error> {
        while count > 0 {
            match self.step_once(tid)? {
                Ok(()) => count -= 1,
                Err(Stepped::Stopped(Stop::Signalled(libc::SIGSTOP))) => {}
                Err(stepped) => return Ok(Err(stepped)),
            }
        }
        Ok(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_has_one_head_wherever_it_was_stopped_and_whichever_branches_it_took() {
        let plain = [(5, 80), (1, 72), (9, 80), (1, 72), (7, 80)];
        let detour = [(5, 80), (2, 72), (3, 80), (9, 80), (7, 80)];
        let run = [plain, detour, plain, plain, detour, plain, plain, plain].concat();
        for (skipped, len) in (0..10).flat_map(|skipped| (20..30).map(move |len| (skipped, len))) {
            assert_eq!(head_of(&run[skipped..skipped + len]), Some(5));
        }
        assert_eq!(head_of(&plain), None);
    }
}
