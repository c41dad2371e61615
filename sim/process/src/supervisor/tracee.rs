//! Runs one thread up to its next call, and makes calls on its behalf.

use std::time::Duration;

use crashlab_disk::random::mix;
use crashlab_harness::Error;
use libc::c_long;

use super::calls::{Fail, call_name};
use super::spin::Stepped;
use super::state::{Attempt, State};
use super::sys::{self, Registers, Stop, Tid};
use super::watchdog::KERNEL_TIME_MAX;
use super::{Supervisor, ThreadId};
use crate::ending::Ending;

/// The length of the `syscall` instruction.
pub const SYSCALL_SIZE: u64 = 2;
/// The results by which the kernel says that a signal has interrupted a call, which it may then make again.
pub const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;
/// In a repeatable run, the most CPU time that a thread may take between two calls.
const COMPUTE_TIME_MAX: Duration = Duration::from_secs(20);
/// In any other run, a thread that has computed for this long lets time pass and others run.
const TIME_SLICE: Duration = Duration::from_millis(100);

pub fn with_arguments(registers: &Registers, arguments: &[u64]) -> Registers {
    let [rdi, rsi, rdx, r10, r8, r9] =
        std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    Registers { rdi, rsi, rdx, r10, r8, r9, ..*registers }
}

/// The registers with which a thread makes its call again.
fn rewound(registers: &Registers) -> Registers {
    Registers {
        orig_rax: u64::MAX,
        rax: registers.orig_rax,
        rip: registers.rip - SYSCALL_SIZE,
        ..*registers
    }
}

fn result_of(registers: &Registers) -> Result<u64, Fail> {
    match registers.rax as i64 {
        errno @ -4095..0 => Err(Fail::Errno(-errno as i32)),
        _ => Ok(registers.rax),
    }
}

impl Supervisor<'_> {
    pub fn wait_for(&mut self, tid: Tid) -> Result<Stop, Error> {
        if let Some(stop) = self.early_stops.remove(&tid) {
            return Ok(stop);
        }
        loop {
            match sys::wait() {
                Ok((other, stop)) if other == tid || stop == Stop::Executed(tid) => {
                    return Ok(stop);
                }
                Ok((other, stop)) => _ = self.early_stops.insert(other, stop),
                Err(error) => {
                    return Err(Error::CannotTell(format!(
                        "a process cannot be followed: {error}"
                    )));
                }
            }
        }
    }

    /// Names a thread in a message.
    pub fn who(&self, id: ThreadId) -> String {
        let thread = &self.threads[id];
        let name = &self.processes[thread.process].name;
        match &self.nodes[..] {
            [_] => format!("`{name}`"),
            nodes => format!("`{name}` on {}", nodes[thread.node.0].name),
        }
    }

    fn sleeps_in_kernel(&self, id: ThreadId) -> Error {
        let call = call_name(self.threads[id].registers.orig_rax as c_long);
        Error::CannotTell(format!(
            "{} hangs in `{call}`, waiting for something outside the simulation, such as a device or the machine's \
             own pipe. Keep what it uses inside its folder",
            self.who(id)
        ))
    }

    /// Lets a thread go on until its call returns, or starts a thread, a process or a program.
    pub fn run_in_kernel(&mut self, id: ThreadId) -> Result<Stop, Error> {
        let tid = self.threads[id].tid;
        self.threads[id].is_entering = false;
        loop {
            self.watchdog.enter(tid, true, 0);
            tid.resume_until_return();
            let stop = self.wait_for(tid);
            let (was_killed, _) = self.watchdog.leave();
            match stop? {
                Stop::Entering | Stop::Signalled(libc::SIGSTOP) => {}
                stop @ (Stop::Returning | Stop::Forked(_) | Stop::Executed(_)) => return Ok(stop),
                stop => {
                    self.early_stops.insert(tid, stop);
                    return Err(if was_killed {
                        let error = self.sleeps_in_kernel(id);
                        Error::CannotTell(format!("after {} s, {error}", KERNEL_TIME_MAX.as_secs()))
                    } else {
                        self.killed_from_outside(id)
                    });
                }
            }
        }
    }

    fn killed_from_outside(&self, id: ThreadId) -> Error {
        Error::CannotTell(format!(
            "{} was killed from outside the simulation. The machine may be out of memory; use fewer --jobs",
            self.who(id)
        ))
    }

    /// Brings a thread back to the start of its call, after something else has been called in its place.
    pub fn enter_again(&mut self, id: ThreadId) -> Result<(), Error> {
        let thread = &self.threads[id];
        if thread.is_entering {
            return Ok(());
        }
        let tid = thread.tid;
        let blocked = tid.blocked_signals();
        tid.block_signals(u64::MAX);
        tid.set_registers(&rewound(&thread.registers));
        loop {
            tid.resume(0);
            match self.wait_for(tid)? {
                Stop::Entering => break,
                Stop::Signalled(libc::SIGSTOP) => {}
                stop => {
                    self.early_stops.insert(tid, stop);
                    return Err(self.killed_from_outside(id));
                }
            }
        }
        tid.block_signals(blocked);
        self.threads[id].is_entering = true;
        Ok(())
    }

    /// Has the kernel begin this call in place of the thread's own.
    pub fn begin_call(
        &mut self,
        id: ThreadId,
        number: c_long,
        arguments: &[u64],
    ) -> Result<Stop, Error> {
        self.enter_again(id)?;
        let thread = &self.threads[id];
        let registers = with_arguments(&thread.registers, arguments);
        thread.tid.set_registers(&Registers { orig_rax: number as u64, ..registers });
        self.run_in_kernel(id)
    }

    /// Has the kernel make this call in place of the thread's own, which must be answered afterwards.
    pub fn make_call(
        &mut self,
        id: ThreadId,
        number: c_long,
        arguments: &[u64],
    ) -> Result<u64, Fail> {
        self.begin_call(id, number, arguments)?;
        result_of(&self.threads[id].tid.registers())
    }

    /// Has a thread make a call that it knows nothing of, wherever it has stopped.
    pub fn inject(&mut self, id: ThreadId, number: c_long, arguments: &[u64]) -> Result<u64, Fail> {
        let thread = &self.threads[id];
        let tid = thread.tid;
        let saved = tid.registers();
        let blocked = tid.blocked_signals();
        tid.block_signals(u64::MAX);
        let registers = with_arguments(&saved, arguments);
        if thread.is_entering {
            tid.set_registers(&Registers { orig_rax: number as u64, ..registers });
        } else {
            let rip = self.processes[thread.process].gadget;
            tid.set_registers(&Registers {
                orig_rax: u64::MAX,
                rax: number as u64,
                rip,
                ..registers
            });
            self.run_in_kernel(id)?;
        }
        self.run_in_kernel(id)?;
        let result = result_of(&tid.registers());
        tid.set_registers(&saved);
        tid.block_signals(blocked);
        result
    }

    /// Ends a thread's call with this result. Its registers are as it left them, whatever was called in between.
    pub fn answer(&mut self, id: ThreadId, result: i64) {
        let thread = &mut self.threads[id];
        let orig_rax =
            if RESTARTS.contains(&result) { thread.registers.orig_rax } else { u64::MAX };
        thread.tid.set_registers(&Registers { orig_rax, rax: result as u64, ..thread.registers });
        thread.state = State::Ready;
    }

    /// Runs a thread's own code, up to its next call.
    pub fn resume(&mut self, id: ThreadId) -> Result<(), Error> {
        let thread = &self.threads[id];
        self.processes[thread.process].has_run = true;
        self.show_clock(thread.node);
        self.watch_lines_again(id);
        self.watch_polling_loops(id);
        let result = self.run_code(id);
        self.count_clock_reads();
        result
    }

    fn run_code(&mut self, id: ThreadId) -> Result<(), Error> {
        let tid = self.threads[id].tid;
        let process = self.threads[id].process;
        let mut next = match std::mem::replace(&mut self.threads[id].state, State::Ready) {
            State::Spinning(cycle) => self.turn_once_more(id, cycle)?,
            _ => self.sample_stores(id)?,
        };
        let mut signal = 0;
        let mut ticks = 0;
        let mut is_being_stopped = false;
        let mut cpu_time_at_first_look = None;
        loop {
            let stop = match std::mem::replace(&mut next, Stepped::GoesOn) {
                Stepped::Parked => return Ok(()),
                Stepped::Stopped(stop) => stop,
                Stepped::GoesOn => {
                    self.watchdog.enter(tid, false, ticks);
                    tid.resume(std::mem::take(&mut signal));
                    let stop = self.wait_for(tid);
                    let (has_intervened, ticks_so_far) = self.watchdog.leave();
                    is_being_stopped |= has_intervened;
                    ticks = ticks_so_far;
                    stop?
                }
            };
            self.threads[id].is_entering = stop == Stop::Entering;
            match stop {
                // The watchdog's signal came too late, and must not disturb the call.
                Stop::Entering if is_being_stopped => {
                    tid.set_registers(&rewound(&tid.registers()));
                    is_being_stopped = false;
                }
                Stop::Entering => {
                    let thread = &mut self.threads[id];
                    thread.registers = tid.registers();
                    thread.state = State::AtCall;
                    thread.attempt = Attempt::default();
                    return Ok(());
                }
                Stop::Ended(Ending::Signalled(libc::SIGKILL)) => {
                    self.early_stops.insert(tid, stop);
                    return Err(self.killed_from_outside(id));
                }
                Stop::Ended(_) => {
                    self.early_stops.insert(tid, stop);
                    return self.bury(process);
                }
                Stop::Signalled(libc::SIGSTOP) => {
                    is_being_stopped = false;
                    let registers = tid.registers();
                    if registers.orig_rax as i64 >= 0
                        && RESTARTS.contains(&(registers.rax as i64))
                        && registers.orig_rax == self.threads[id].registers.orig_rax
                        && !self.threads[id].may_be_signalled
                    {
                        return Err(self.sleeps_in_kernel(id));
                    } else if (self.settings.is_interrupted)() {
                        return Err(Error::Interrupted);
                    }
                    next = self.park_if_spinning(id, ticks)?;
                    let used = self.processes[process].real.cpu_time();
                    let used = used.saturating_sub(*cpu_time_at_first_look.get_or_insert(used));
                    if matches!(next, Stepped::GoesOn) {
                        next = self.stop_if_polling(id, ticks, used)?;
                    }
                    if matches!(next, Stepped::GoesOn) && self.has_computed_enough(id, used)? {
                        return Ok(());
                    }
                }
                Stop::Signalled(libc::SIGSEGV)
                    if let Some(must_yield) = self.emulate_instruction(tid) =>
                {
                    if !must_yield || is_being_stopped {
                        continue;
                    }
                    self.current = None;
                    return Ok(());
                }
                Stop::Signalled(libc::SIGTRAP)
                    if let Some(stepped) = self.pass_breakpoint(id)? =>
                {
                    next = stepped
                }
                Stop::Signalled(taken) => {
                    self.digest = mix(self.digest, taken as u64);
                    signal = self.prepare_delivery(id, taken)?;
                }
                _ => {}
            }
        }
    }

    /// Whether a thread that has used this much CPU time without a call must let others run.
    fn has_computed_enough(&mut self, id: ThreadId, used: Duration) -> Result<bool, Error> {
        if !self.settings.is_repeatable && used >= TIME_SLICE {
            self.hold(id, Some(self.now + used));
            return Ok(true);
        } else if used > COMPUTE_TIME_MAX {
            return Err(Error::CannotTell(format!(
                "{} has used {} s of CPU time without a system call. Threads take turns only at calls, so a loop \
                 that counts while it waits for another thread never ends. Have it yield or sleep",
                self.who(id),
                COMPUTE_TIME_MAX.as_secs()
            )));
        }
        Ok(false)
    }
}
