//! Runs a process under `ptrace`, with all that it starts. That needs no privilege.
//!
//! Every process is traced, since that is a sure way to end its whole tree. A seccomp filter
//! stops it at the calls that the guard must see, and if it is recorded, at all that can change a file.

mod calls;
mod follow;
mod guard;
mod intent;
mod proc;
mod recorder;
mod stacks;
mod sys;
mod terminal;

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crashlab_disk::Tree;
use crashlab_harness::Error;
use crashlab_harness::run::catching;

use super::Faults;
use super::program::{Ending, Finished, Function, Launch, Surroundings, Task, last_lines};
use super::scratch::ANNEXES;
use super::trace::Trace;
use follow::Family;
use guard::Guard;
use recorder::Recorder;
use sys::{Body, Child};
use terminal::Terminal;

const TICK: Duration = Duration::from_millis(20);
/// How long the processes that a command leaves behind get to end by themselves.
const GRACE: Duration = Duration::from_secs(1);
/// A function runs on a copy of the tracer's stack.
const STACK_SIZE: usize = 8 << 20;
/// A process whose output grows past this is killed.
const OUTPUT_SIZE_MAX: u64 = 256 << 20;

/// Without these variables, programs use directories below `HOME`.
const BELOW_HOME: [&str; 4] =
    ["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"];

pub(super) fn refuse_if_absent() -> Result<(), Error> {
    if Path::new("/proc/self/fd").exists() {
        Ok(())
    } else {
        Err(Error::Usage("programs cannot be recorded without /proc".to_owned()))
    }
}

pub(super) fn run(launch: &Launch<'_>) -> Result<Finished, Error> {
    supervise(launch, None, None)
}

/// `files` is what the folder holds now. It also gives what the folder holds afterwards.
pub(super) fn record(
    launch: &Launch<'_>,
    files: &Tree,
    faults: Faults,
) -> Result<(Finished, Trace, Tree), Error> {
    let dir = &launch.folder.layout.root;
    let terminal_failed = || Error::io("use a terminal from", "/dev/ptmx".as_ref());
    // What a check prints acknowledges nothing.
    let terminal =
        launch.acks.is_none().then(Terminal::open).transpose().map_err(terminal_failed())?;
    let path = terminal.as_ref().map(|terminal| terminal.path.as_path());
    let mut recorder =
        Recorder::new(launch.folder, files, path, faults).map_err(Error::io("read", dir))?;
    let has_ended = AtomicBool::new(false);
    let (finished, printed) = std::thread::scope(|scope| {
        let drain = scope.spawn(|| {
            terminal.as_ref().map_or(Ok(Vec::new()), |terminal| terminal.drain(&has_ended))
        });
        let finished = supervise(launch, terminal.as_ref(), Some(&mut recorder));
        has_ended.store(true, Ordering::Release);
        (finished, drain.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let finished = finished?;
    let printed = printed.map_err(terminal_failed())?;
    recorder.finish(launch.folder, printed).map(|(trace, files)| (finished, trace, files))
}

/// Traces the process on a thread of its own, and kills it from this one if it must not go on.
fn supervise(
    launch: &Launch<'_>,
    terminal: Option<&Terminal>,
    recorder: Option<&mut Recorder>,
) -> Result<Finished, Error> {
    let folder = launch.folder;
    let began = Instant::now();
    let (output_path, output) = folder.file_beside("output", &[])?;
    let (error_path, error) = folder.file_beside("error", &[])?;
    let acks =
        launch.acks.map(|acks| folder.file_beside("acks", acks)).transpose()?.map(|(path, _)| path);
    let nothing = File::open("/dev/null").map_err(Error::io("open", "/dev/null".as_ref()))?;
    let terminal = terminal.map(|terminal| &terminal.program_side);
    // A function is given the terminal, so that what its engine prints acknowledges nothing.
    let stdout = terminal.filter(|_| matches!(launch.task, Task::Shell(_))).unwrap_or(&output);
    let surroundings = Surroundings { dir: &folder.layout.root, acks: acks.as_deref(), terminal };
    let family = &Family::default();
    let (ended, end) = mpsc::channel::<()>();
    let stdio = [nothing.as_fd(), stdout.as_fd(), output.as_fd()];
    let error_file = &error;
    let trace = move || {
        let _ended = ended;
        let recorded = recorder.iter().flat_map(|recorder| recorder.calls());
        let calls = Vec::from_iter(calls::GUARDED.iter().copied().chain(recorded));
        let body = match launch.task {
            Task::Function(function) => {
                Body::Function(Box::new(move || call(function, surroundings, error_file)))
            }
            Task::Shell(command) => {
                let words = ["/bin/sh", "-c", command].map(|word| c_string(word.as_ref()));
                Body::Program(words.into_iter().collect::<Result<_, _>>()?)
            }
        };
        let dir = c_string(surroundings.dir.as_os_str())?;
        let variables = environment(launch, surroundings.acks)?;
        let child = Child { body, dir, variables, stdio, calls: &calls };
        let mut guard = Guard::new(launch);
        let followed = sys::spawn(&child, |tid| family.follow(tid, &mut guard, recorder)).map_err(|error| {
            Error::Usage(format!("cannot trace a process: {error}. A debugger, or a sandbox that forbids ptrace, can be the reason"))
        })?;
        let outside = guard.finish();
        followed.map(|(ending, left_running)| (ending, left_running, outside))
    };
    let ((ending, left_running, outside), cut_short) = std::thread::scope(|scope| {
        // A function's process takes its name from this thread.
        let thread =
            std::thread::Builder::new().name(launch.role.to_owned()).stack_size(STACK_SIZE);
        let tracer = thread
            .spawn_scoped(scope, trace)
            .map_err(|error| Error::Usage(format!("cannot start a thread: {error}")))?;
        let mut cut_short = None;
        while end.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            let floods = output.metadata().is_ok_and(|found| found.len() > OUTPUT_SIZE_MAX);
            match family.time_since_the_end() {
                Some(time) if time > GRACE => family.kill(),
                None if floods || began.elapsed() > launch.limit || (launch.is_interrupted)() => {
                    cut_short =
                        Some(if floods { Ending::Flooded } else { Ending::TimedOut(launch.limit) });
                    family.kill();
                }
                _ => {}
            }
        }
        Ok::<_, Error>((
            tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
            cut_short,
        ))
    })?;
    if (launch.is_interrupted)() {
        return Err(Error::Interrupted);
    }
    let ending = cut_short.unwrap_or(ending);
    let error =
        last_lines(&error, &folder.layout.root).map_err(Error::io("read", &error_path))?.join("\n");
    let output =
        last_lines(&output, &folder.layout.root).map_err(Error::io("read", &output_path))?;
    Ok(Finished {
        ending,
        output,
        error: Some(error).filter(|text| !text.is_empty()),
        took: began.elapsed(),
        left_running,
        outside,
    })
}

fn c_string(text: &OsStr) -> Result<CString, Error> {
    CString::new(text.as_encoded_bytes())
        .map_err(|_| Error::Usage(format!("{text:?} holds a zero byte")))
}

/// Our own variables, as they are changed for a process.
fn environment(launch: &Launch<'_>, acks: Option<&Path>) -> Result<Vec<CString>, Error> {
    let layout = &launch.folder.layout;
    let mut variables = BTreeMap::from_iter(std::env::vars_os());
    variables.retain(|name, _| !BELOW_HOME.iter().any(|below| name == below));
    let mut set = |name: &str, value: &OsStr| variables.insert(name.into(), value.to_owned());
    for ((variable, _), (_, real)) in ANNEXES.iter().zip(&layout.annexes) {
        set(variable, real.as_os_str());
    }
    set("PWD", layout.root.as_os_str());
    // On a terminal, programs would otherwise start a pager or print colours.
    set("TERM", "dumb".as_ref());
    set("PAGER", "cat".as_ref());
    acks.and_then(|path| set("CRASHLAB_ACKS", path.as_os_str()));
    let joined =
        |(name, value): (OsString, OsString)| c_string(&[name, value].join(OsStr::new("=")));
    variables.into_iter().map(joined).collect()
}

/// The body of a function's process. It gives the exit status, and writes a reason to `error`.
fn call(function: &Function<'_>, surroundings: Surroundings<'_>, mut error: &File) -> i32 {
    let (status, reason) = match catching(|| function(surroundings)) {
        Ok(Ok(())) => return 0,
        Ok(Err(failed)) => (Ending::ERROR_STATUS, failed.to_string()),
        Err(panic) => (Ending::PANIC_STATUS, panic.text),
    };
    _ = error.write_all(reason.as_bytes());
    status
}
