//! Calls that would leave the simulation. Each one is refused, and ends the run as one that cannot be
//! trusted, with the line that made it and the way round.
#![cfg_attr(not(intercepts), allow(dead_code, reason = "nothing is intercepted in this build"))]

use std::path::{Path, PathBuf};

use crashlab_harness::record::{Lane, Origin, Stack};
use crashlab_harness::run::{Panic, take_panic};
use crashlab_harness::{Invariant, Violation};

use super::current;
use super::env::Process;

/// Any program may read under these, for such things as the time zone or a backtrace's symbols.
const SYSTEM_FOLDERS: [&str; 7] = ["/dev", "/etc", "/lib", "/lib64", "/proc", "/sys", "/usr"];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Escape<'a> {
    FileRead(&'a Path),
    FileChange(&'a Path),
    Socket,
    NameLookup,
    Thread,
    Sleep,
    Process,
    /// A runtime of the program's own, or a wait that blocks the thread.
    Runtime,
    /// The run has no tokio runtimes.
    TokioUndeclared,
}

impl Escape<'_> {
    /// What the code did, and what it can do instead.
    fn words(self) -> (String, &'static str) {
        match self {
            Self::FileRead(path) | Self::FileChange(path) => (
                format!("`std::fs` reached for {path:?} on the real disk"),
                "Use `tokio::fs` from crashlab-tokio, or `Env::fs`. Read a real file before the run, or \
                 with `include_bytes!`. If the code must stay on `std::fs`, test it with `exec`",
            ),
            Self::Socket => (
                "a real socket was opened".to_owned(),
                "Use `TcpListener` and `TcpStream` from crashlab-tokio, or `Env::net`, and hand those to \
                 a library that would open its own. UDP and Unix sockets are not simulated",
            ),
            Self::NameLookup => (
                "a name was looked up in the real DNS".to_owned(),
                "Use `tokio::net::lookup_host` from crashlab-tokio, or give the name to `TcpStream::connect`",
            ),
            Self::Thread => (
                "a thread was started".to_owned(),
                "Use `spawn` or `spawn_blocking` from crashlab-tokio, or `Env::spawn`. The real tokio starts \
                 threads for files and name lookups, so a crate that uses those must depend on crashlab-tokio too. \
                 Links, permissions and `canonicalize` are not simulated at all",
            ),
            Self::Sleep => (
                "the real thread was put to sleep, while the node's clock stands still".to_owned(),
                "Use `tokio::time::sleep`",
            ),
            Self::Process => (
                "another program was started".to_owned(),
                "Run its code as a host of the simulation, or test it with `exec`",
            ),
            Self::Runtime => (
                "a real runtime was started, or the thread was blocked to wait for a future"
                    .to_owned(),
                "The node has a runtime already. Give the simulation the async function that `main` would \
                 run, and use `.await` in place of `block_on` and the `blocking_` methods",
            ),
            Self::TokioUndeclared => {
                ("tokio's runtime was used in a run that has none".to_owned(), DECLARE_TOKIO)
            }
        }
    }

    /// The escape that a panic of tokio's reveals, if it is one of those.
    fn behind(panic: &Panic) -> Option<Self> {
        let known = [
            ("Cannot start a runtime from within a runtime", Self::Runtime),
            ("Cannot block the current thread from within a runtime", Self::Runtime),
            ("Cannot drop a runtime in a context", Self::Runtime),
            ("context was found, but IO is disabled", Self::Socket),
            ("context was found, but timers are disabled", Self::TokioUndeclared),
        ];
        known.into_iter().find(|(words, _)| panic.text.contains(words)).map(|(_, escape)| escape)
    }

    fn is_harmless(self, process: &Process) -> bool {
        let is_beside_program = |path: &Path| {
            let program = std::env::current_exe().ok();
            program.as_deref().and_then(Path::parent).is_some_and(|folder| path.starts_with(folder))
        };
        match self {
            // The scenario's own tasks may keep reports and read fixtures.
            Self::FileRead(_) | Self::FileChange(_) if process.lane == Lane::SCENARIO => true,
            // Code on `Env` keeps its own files on the simulated disk, so what it reads is a fixture.
            Self::FileRead(_) | Self::Sleep if process.hosted.get().is_none() => true,
            Self::FileRead(path) if path.ends_with("urandom") || path.ends_with("random") => false,
            Self::FileRead(path) => {
                SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
                    || is_beside_program(path)
            }
            Self::FileChange(path) => path.starts_with("/dev") && !path.starts_with("/dev/shm"),
            _ => false,
        }
    }

    /// Whether the call must fail. It then has ended the run.
    pub(crate) fn is_refused(self) -> bool {
        let judge = |process: &Process| {
            // While the lock is held, the caller is the harness itself.
            let is_allowed = process.world.0.state.is_locked() || std::thread::panicking();
            if is_allowed || self.is_harmless(process) {
                return false;
            }
            if !process.world.is_over() {
                let stack = Stack::capture();
                process
                    .world
                    .fail_at(self.violation(process, Some(&stack)), Origin::Stack(stack, None));
            }
            true
        };
        current::with(|process| current::enter(None, || judge(process))).unwrap_or(false)
    }

    fn violation(self, process: &Process, stack: Option<&Stack>) -> Violation {
        let (what, way_round) = self.words();
        let node = process.world.0.state.lock().record.name(process.lane).to_owned();
        let line =
            stack.and_then(users_line).map(|line| format!(", at {line}")).unwrap_or_default();
        Invariant::SIMULATED
            .broken(format!("the run left the simulator on {node}{line}: {what}. {way_round}."))
    }
}

pub(crate) const DECLARE_TOKIO: &str = "Call `tokio()` on the scenario's `About` or on the `Script`, which gives \
    every process a runtime";

impl Process {
    /// tokio catches a task's panic for its `JoinHandle`, which nobody may ever await.
    pub(crate) fn report_caught_panic(&self) {
        if self.hosted.get().is_some() {
            take_panic().into_iter().for_each(|panic| self.report_panic(panic));
        }
    }

    /// Ends the run with a panic of one of this process's tasks.
    pub(crate) fn report_panic(&self, panic: Panic) {
        let violation = match Escape::behind(&panic) {
            Some(escape) => current::enter(None, || escape.violation(self, panic.origin.stack())),
            None => Invariant::NO_PANIC.broken(panic.text),
        };
        self.world.fail_at(violation, panic.origin);
    }
}

/// The innermost line of the user's own code, or else that of a dependency.
fn users_line(stack: &Stack) -> Option<String> {
    let Stack::Own(addresses) = stack else { return None };
    let mut lines: Vec<(PathBuf, u32)> = Vec::new();
    for address in addresses.iter() {
        backtrace::resolve(*address as *mut _, |symbol| {
            lines.extend(symbol.filename().map(Path::to_owned).zip(symbol.lineno()));
        });
    }
    let is_in = |path: &Path, folder: &str| path.to_string_lossy().contains(folder);
    lines.retain(|(path, _)| {
        let is_ours = crashlab_harness::explain::within_crashlab(path).is_some();
        let is_runtime = ["/rustc/", "/rustlib/", "/tokio-1.", "/madsim-", "/backtrace-"];
        !is_ours && !is_runtime.iter().any(|name| is_in(path, name)) && is_in(path, ".rs")
    });
    let own = lines.iter().find(|(path, _)| !is_in(path, "/registry/src/"));
    let (path, line) = own.or(lines.first())?;
    let folder = std::env::current_dir().unwrap_or_default();
    Some(format!("{}:{line}", path.strip_prefix(folder).unwrap_or(path).display()))
}
