//! `fork`, `ptrace` and `seccomp`, which take `unsafe`.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::{c_char, c_int, c_long, c_void, sock_filter};

use crate::recorded::program::Ending;

/// The exit status of a child that could not be prepared.
const UNPREPARED: c_int = 126;
const ARCH_X86_64: u32 = 0xc000_003e;
/// Calls from this number on belong to the x32 interface.
const X32_CALLS: u32 = 0x4000_0000;
/// What the filter tells the tracer about a call through an interface that it does not know.
const FOREIGN: u32 = 1;

/// The stack of a child that shares our memory.
const SHARED_STACK_SIZE: usize = 256 << 10;

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

pub(super) type Registers = libc::user_regs_struct;

/// A thread of a traced process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tid(pub(super) c_int);

/// Why a traced thread has stopped.
pub(super) enum Stop {
    /// It is about to make a call that the filter picks.
    Entering {
        is_foreign: bool,
    },
    /// It has made a call, after it was resumed with [`Tid::resume_until_return`].
    Returning,
    /// It runs another program now. It had this id before, which differs if it was not the main thread.
    Executed(Tid),
    Signalled(c_int),
    /// Its process has been stopped by a signal.
    Suspended,
    /// It is new, or has started another thread or process.
    Other,
    Ended(Ending),
}

fn checked(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// A seccomp filter that stops a thread at these calls, and at any call that is not x86-64's own.
fn filter(calls: &[c_long]) -> Vec<sock_filter> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset: usize| step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0);
    let stop = |tag| step(BPF_RET | BPF_K, libc::SECCOMP_RET_TRACE | tag, 0, 0);
    let mut steps = vec![
        load(std::mem::offset_of!(libc::seccomp_data, arch)),
        step(BPF_JMP | BPF_JEQ | BPF_K, ARCH_X86_64, 1, 0),
        stop(FOREIGN),
        load(std::mem::offset_of!(libc::seccomp_data, nr)),
        step(BPF_JMP | BPF_JGE | BPF_K, X32_CALLS, 0, 1),
        stop(FOREIGN),
    ];
    steps.extend(
        calls
            .iter()
            .flat_map(|call| [step(BPF_JMP | BPF_JEQ | BPF_K, *call as u32, 0, 1), stop(0)]),
    );
    steps.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0));
    steps
}

/// Puts the child in a session of its own, so that a terminal's signals reach only the tracer.
fn prepare(stdio: [BorrowedFd<'_>; 3], filter: &[sock_filter]) -> io::Result<()> {
    // SAFETY: the filter outlives the call that copies it, and no other call here takes a pointer.
    unsafe {
        for (number, fd) in (0..).zip(stdio) {
            checked(libc::dup2(fd.as_raw_fd(), number).into())?;
        }
        checked(libc::setsid().into())?;
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGABRT] {
            libc::signal(signal, libc::SIG_DFL);
        }
        // A crash of a check must not fill the scratch folder.
        checked(
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }).into(),
        )?;
        let program =
            libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
        let (on, unused): (libc::c_ulong, libc::c_ulong) = (1, 0);
        checked(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, on, unused, unused, unused).into())?;
        checked(libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            0,
            &raw const program,
        ))?;
    }
    Ok(())
}

/// What a child runs.
pub(super) enum Body<'a> {
    /// It runs in a forked copy of this process, and gives the exit status.
    Function(Box<dyn Fn() -> c_int + 'a>),
    /// A program's path and its arguments. A fork takes time in proportion to the images that this process holds,
    /// so until it runs the program, this child shares our memory.
    Program(Vec<CString>),
}

pub(super) struct Child<'a> {
    pub(super) body: Body<'a>,
    pub(super) dir: CString,
    /// All of its environment, as `NAME=value`.
    pub(super) variables: Vec<CString>,
    pub(super) stdio: [BorrowedFd<'a>; 3],
    /// The calls at which it stops.
    pub(super) calls: &'a [c_long],
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

extern "C" fn call(start: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a closure of this type, which outlives the child's use of it.
    unsafe { (*start.cast::<&dyn Fn() -> c_int>())() }
}

/// Starts a child, and has `follow` wait for it. This thread traces the child and all that it starts, and they
/// are killed if this thread ends.
pub(super) fn spawn<T>(child: &Child<'_>, follow: impl FnOnce(Tid) -> T) -> io::Result<T> {
    let (gate, mut opener) = io::pipe()?;
    let gate_ends = [gate.as_raw_fd(), opener.as_raw_fd()];
    let filter = filter(child.calls);
    let variables = pointers(&child.variables);
    let arguments = pointers(if let Body::Program(words) = &child.body { words } else { &[] });
    // Where memory is shared, this may not allocate, take a lock or drop anything.
    let start = || {
        // SAFETY: every pointer is to a list or a string that lives until `follow` has returned. A function's
        // process has one thread, so nothing else reads its environment.
        unsafe {
            libc::close(gate_ends[1]);
            let is_traced = libc::read(gate_ends[0], [0_u8].as_mut_ptr().cast(), 1) == 1;
            if is_traced
                && prepare(child.stdio, &filter).is_ok()
                && libc::chdir(child.dir.as_ptr()) == 0
            {
                match &child.body {
                    Body::Program(_) => {
                        _ = libc::execve(arguments[0], arguments.as_ptr(), variables.as_ptr())
                    }
                    Body::Function(function) => {
                        environ = variables.as_ptr();
                        return catch_unwind(AssertUnwindSafe(function))
                            .unwrap_or(Ending::PANIC_STATUS);
                    }
                }
            }
        }
        _ = rustix::io::write(child.stdio[2], b"crashlab cannot start the process. A sandbox that forbids seccomp can be the reason\n");
        UNPREPARED
    };
    let mut start: &dyn Fn() -> c_int = &start;
    let mut stack = Vec::<u128>::with_capacity(SHARED_STACK_SIZE / size_of::<u128>());
    // SAFETY: a forked child has its own copy of all memory, and ends without running the parent's exit handlers.
    // The other kind runs only `start`, on a stack of its own.
    let child = Tid(unsafe {
        match child.body {
            Body::Function(_) => match libc::fork() {
                0 => libc::_exit(start()),
                child => child,
            },
            Body::Program(_) => {
                let top = stack.as_mut_ptr().add(stack.capacity());
                libc::clone(
                    call,
                    top.cast(),
                    libc::CLONE_VM | libc::SIGCHLD,
                    (&raw mut start).cast(),
                )
            }
        }
    });
    checked(child.0.into())?;
    let options = libc::PTRACE_O_EXITKILL
        | libc::PTRACE_O_TRACESYSGOOD
        | libc::PTRACE_O_TRACESECCOMP
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEVFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEEXEC;
    let started =
        child.request(libc::PTRACE_SEIZE, options as usize).and_then(|()| opener.write_all(&[0]));
    if started.is_err() {
        child.signal(libc::SIGKILL);
        while wait()?.is_some() {}
    }
    started.map(|()| follow(child))
}

/// Waits until a thread that this one traces stops or ends. Gives `None` once none is left.
pub(super) fn wait() -> io::Result<Option<(Tid, Stop)>> {
    let mut status = 0;
    let tid = loop {
        // SAFETY: `status` outlives the call. The last flag leaves other threads' children alone.
        let tid = unsafe { libc::waitpid(-1, &raw mut status, libc::__WALL | libc::__WNOTHREAD) };
        match checked(tid.into()) {
            Ok(()) => break Tid(tid),
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    };
    let stop = match (libc::WSTOPSIG(status), status >> 16) {
        _ if libc::WIFEXITED(status) => Stop::Ended(Ending::Exited(libc::WEXITSTATUS(status))),
        _ if libc::WIFSIGNALED(status) => Stop::Ended(Ending::Signalled(libc::WTERMSIG(status))),
        (signal, 0) if signal == libc::SIGTRAP | 0x80 => Stop::Returning,
        (signal, 0) => Stop::Signalled(signal),
        (_, libc::PTRACE_EVENT_SECCOMP) => {
            Stop::Entering { is_foreign: tid.event_message() == u64::from(FOREIGN) }
        }
        (_, libc::PTRACE_EVENT_EXEC) => Stop::Executed(Tid(tid.event_message() as c_int)),
        (signal, libc::PTRACE_EVENT_STOP) if signal != libc::SIGTRAP => Stop::Suspended,
        _ => Stop::Other,
    };
    Ok(Some((tid, stop)))
}

/// A thread can be killed at any moment, and [`wait`] then says so. So the calls that resume one
/// do not report that they have failed.
impl Tid {
    /// `data` is a number, or a pointer to as much memory as the request uses.
    fn request(self, request: impl Into<i64>, data: usize) -> io::Result<()> {
        // SAFETY: each caller in this file passes what its request takes.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), self.0, 0_usize, data) })
    }

    fn event_message(self) -> u64 {
        let mut message = 0_u64;
        _ = self.request(libc::PTRACE_GETEVENTMSG, (&raw mut message).expose_provenance());
        message
    }

    pub(super) fn resume(self, signal: c_int) {
        _ = self.request(libc::PTRACE_CONT, signal as usize);
    }

    pub(super) fn resume_until_return(self) {
        _ = self.request(libc::PTRACE_SYSCALL, 0);
    }

    pub(super) fn stay_suspended(self) {
        _ = self.request(libc::PTRACE_LISTEN, 0);
    }

    /// Sends a signal to its whole process.
    pub(super) fn signal(self, signal: c_int) {
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(self.0, signal) };
    }

    pub(super) fn registers(self) -> Option<Registers> {
        // SAFETY: the struct holds only integers.
        let mut registers: Registers = unsafe { std::mem::zeroed() };
        self.request(libc::PTRACE_GETREGS, (&raw mut registers).expose_provenance())
            .ok()
            .map(|()| registers)
    }

    pub(super) fn set_registers(self, registers: &Registers) {
        _ = self.request(libc::PTRACE_SETREGS, std::ptr::from_ref(registers).expose_provenance());
    }

    /// Skips the call that it is about to make, which returns this error.
    pub(super) fn deny(self, registers: &Registers, errno: c_int) {
        self.set_registers(&Registers {
            orig_rax: u64::MAX,
            rax: -i64::from(errno) as u64,
            ..*registers
        });
        self.resume(0);
    }
}
