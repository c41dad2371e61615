//! Runs one setup, workload or check under the supervisor, on a machine of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crashlab_disk::random::mix;
use crashlab_disk::{Profile, Tree};
use crashlab_harness::Error;
use crashlab_harness::run::catching;

use super::Faults;
use super::program::{Finished, Function, Launch, Surroundings, Task};
use super::recorder::Recorder;
use crate::ending::{Ending, keep_tail, last_lines};
use crate::scratch::{ANNEXES, Folder};
use crate::supervisor::{
    self, Body, FIRST_PID, Failure, NodeId, Notice, Settings, Stream, Supervisor, Volume, is_cache,
};
use crate::trace::Trace;

const MACHINE: NodeId = NodeId(0);
/// How long the processes that a command leaves behind get to end by themselves.
const GRACE: Duration = Duration::from_secs(1);
/// A process whose output grows past this is killed.
const OUTPUT_SIZE_MAX: usize = 256 << 20;
/// The orders of a workload take these in turn.
const SYNC_TIMES: [Duration; 3] =
    [Duration::from_millis(10), Duration::from_millis(1), Duration::from_millis(40)];
const SWITCH_ONE_IN: [u64; 2] = [8, 2];
/// What a call and a new program take under the supervisor. A loop of them must run into its time limit about as
/// soon as it would without one.
const CALL_COST: Duration = Duration::from_micros(10);
const PROGRAM_COST: Duration = Duration::from_millis(1);
/// How much simulated time passes between two looks at that.
const LOOK_TIME: Duration = Duration::from_millis(50);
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
    supervise(launch, false, |supervisor| follow(supervisor, launch, None))
}

/// `files` is what the folder holds now. It also gives what the folder holds afterwards.
pub(super) fn record(
    launch: &Launch<'_>,
    files: &Tree,
    faults: Faults,
) -> Result<(Finished, Trace, Tree), Error> {
    let disk =
        files.to_disk(Profile::Posix).map_err(Error::io("read", &launch.folder.layout.root))?;
    let (finished, trace) = supervise(launch, true, |supervisor| {
        let mut volume = Volume::for_recording(launch.folder, disk.clone())?;
        volume.counts_closes = faults.counts_closes;
        volume.failures.extend(faults.failure.map(|call| Failure {
            kind: call.kind,
            call: Some(call.number),
            seed: 0,
        }));
        supervisor.attach(MACHINE, volume);
        let mut recorder = Recorder::default();
        let finished = follow(supervisor, launch, Some(&mut recorder))?;
        let refusals = std::mem::take(&mut supervisor.refusals);
        Ok((finished, Trace { refusals, ..recorder.finish() }))
    })?;
    let real = (launch.folder.read()).map_err(|error| {
        Error::CannotTell(format!("the folder cannot be read after the run: {error}"))
    })?;
    if let Some(path) = real.difference(&disk.tree()) {
        return Err(Error::CannotTell(format!(
            "the recording does not account for what became of {path:?}. A call that the recorder does not \
             know has changed it, or a process that the workload did not start"
        )));
    }
    Ok((finished, trace, real))
}

fn supervise<T: Send>(
    launch: &Launch<'_>,
    is_recorded: bool,
    drive: impl FnOnce(&mut Supervisor<'_>) -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let seed = launch.seed;
    let today = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let settings = Settings {
        seed,
        is_repeatable: false,
        epoch: today.max(*launch.calendar.lock()),
        // A file that names a process of an earlier run must not name one of this run.
        first_pid: FIRST_PID + (mix(seed, 0) % 4_000) as i32 * 1_000,
        cores: 2,
        switch_one_in: SWITCH_ONE_IN[seed as usize % SWITCH_ONE_IN.len()],
        stall_one_in: 0,
        sync_time: SYNC_TIMES[seed as usize % SYNC_TIMES.len()],
        lines: None,
        takes_stacks: is_recorded,
        pause_at: None,
        holds: Vec::new(),
        polling_loops: Vec::new(),
        absent_calls: Vec::new(),
        allowed: launch.allowed.to_vec(),
        runs_functions: matches!(launch.task, Task::Function(_)),
        is_interrupted: launch.is_interrupted,
    };
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or("machine".to_owned());
    let result = Supervisor::with(launch.role, settings, &[(host.trim(), launch.folder)], drive);
    launch.folder.clear_memory().and(result)
}

/// Lets a command run until its first process ends, and then ends the rest.
///
/// A recorded process is killed, so that it changes nothing more. Any other is asked to end.
fn follow(
    supervisor: &mut Supervisor<'_>,
    launch: &Launch<'_>,
    mut recorder: Option<&mut Recorder>,
) -> Result<Finished, Error> {
    let folder = launch.folder;
    let acks_path = folder.outer.join("acks");
    launch
        .acks
        .map(|acks| fs::write(&acks_path, acks))
        .transpose()
        .map_err(Error::io("write", &acks_path))?;
    let acks = launch.acks.map(|_| &*acks_path);
    let error_path = folder.memory().join("error");
    fs::create_dir_all(folder.memory()).map_err(Error::io("create", &folder.memory()))?;
    // What a check prints acknowledges nothing, and nor does what the engine of a function prints.
    let acknowledges = recorder.is_some() && acks.is_none();
    let function;
    let (body, stdout) = match launch.task {
        Task::Shell(command) => {
            (Body::shell(command), if acknowledges { Stream::Terminal } else { Stream::Log })
        }
        Task::Function(body) => {
            function = |terminal: &File| {
                let terminal = Some(terminal).filter(|_| acknowledges);
                call(body, Surroundings { dir: &folder.layout.root, acks, terminal }, &error_path)
            };
            (Body::Function(&function), Stream::Log)
        }
    };
    let job = supervisor.start(
        MACHINE,
        &supervisor::Launch {
            body,
            variables: environment(folder, acks),
            stdout,
            takes_input: false,
            dir: None,
        },
    )?;

    let cost = |supervisor: &Supervisor<'_>| {
        CALL_COST * supervisor.calls as u32 + PROGRAM_COST * supervisor.programs_started as u32
    };
    let mut output = Vec::new();
    let mut output_size = 0;
    let mut ending = None;
    let mut left_running = BTreeSet::new();
    let mut deadline = launch.limit;
    loop {
        let notice = supervisor.run(deadline.min(supervisor.now() + LOOK_TIME))?;
        match &notice {
            Some(Notice::Emptied(_)) => break,
            Some(Notice::Printed(_, Stream::Log, bytes)) => {
                keep_tail(&mut output, bytes);
                output_size += bytes.len();
            }
            Some(Notice::Ended(_, first)) if ending.is_none() => {
                ending = Some(*first);
                left_running = supervisor.names_in(job).iter().map(ToString::to_string).collect();
                deadline = supervisor.now() + GRACE;
                supervisor.signal_job(
                    job,
                    if recorder.is_some() { libc::SIGKILL } else { libc::SIGTERM },
                )?;
            }
            _ => {}
        }
        notice
            .zip(recorder.as_deref_mut())
            .map(|(notice, recorder)| recorder.heed(notice))
            .transpose()?;
        let floods = output_size > OUTPUT_SIZE_MAX;
        if floods || supervisor.now() >= deadline || cost(supervisor) > launch.limit {
            ending.get_or_insert(if floods {
                Ending::Flooded
            } else {
                Ending::TimedOut(launch.limit)
            });
            supervisor.signal_job(job, libc::SIGKILL)?;
        }
    }
    if acks.is_none() {
        *launch.calendar.lock() = supervisor.calendar(MACHINE);
    }
    let root = folder.layout.root.to_string_lossy();
    let shown =
        |bytes: &[u8]| last_lines(String::from_utf8_lossy(bytes).replace(&*root, ".").as_bytes());
    let mut error = Vec::new();
    keep_tail(&mut error, &fs::read(&error_path).unwrap_or_default());
    Ok(Finished {
        ending: ending.unwrap_or(Ending::SUCCESS),
        output: shown(&output),
        error: Some(shown(&error).join("\n")).filter(|text| !text.is_empty()),
        took: supervisor.now().max(cost(supervisor)),
        cost: supervisor.cpu_time.max(cost(supervisor)),
        left_running,
        has_only_appended: !supervisor.has_refused_a_change(MACHINE)
            && left_in_tmp(folder).next().is_none(),
        outside: supervisor
            .stopped_paths(MACHINE)
            .iter()
            .cloned()
            .chain(left_in_tmp(folder))
            .collect(),
    })
}

/// What a command has left in its own `/tmp`. A real machine would keep that, and no crash strikes it here.
fn left_in_tmp(folder: &Folder) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(folder.memory().join("tmp")).into_iter().flatten().flatten();
    let holds_something = |entry: &fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => {
            entry.path().read_dir().is_ok_and(|mut names| names.next().is_some())
        }
        found => found.is_ok_and(|found| found.len() > 0),
    };
    entries
        .filter(holds_something)
        .map(|entry| Path::new("/tmp").join(entry.file_name()))
        .filter(|path| !is_cache(path))
}

/// Our own variables, as they are changed for a process.
fn environment(folder: &Folder, acks: Option<&Path>) -> Vec<(OsString, OsString)> {
    let layout = &folder.layout;
    let mut variables = BTreeMap::from_iter(std::env::vars_os());
    variables.retain(|name, _| !BELOW_HOME.iter().any(|below| name == below));
    let annexes =
        ANNEXES.iter().zip(&layout.annexes).map(|((variable, _), (_, real))| (*variable, &**real));
    // On a terminal, programs would otherwise start a pager or print colours.
    let plain = [("PWD", &*layout.root), ("TERM", Path::new("dumb")), ("PAGER", Path::new("cat"))];
    let own = annexes.chain(plain).chain(acks.map(|path| ("CRASHLAB_ACKS", path)));
    variables.extend(own.map(|(name, value)| (name.into(), value.into())));
    variables.into_iter().collect()
}

/// The body of a function's process. It gives the exit status, and writes a reason to the file `error`.
fn call(function: &Function<'_>, surroundings: Surroundings<'_>, error: &Path) -> i32 {
    let (status, reason) = match catching(|| function(surroundings)) {
        Ok(Ok(())) => return 0,
        Ok(Err(failed)) => (Ending::ERROR_STATUS, failed.to_string()),
        Err(panic) => (Ending::PANIC_STATUS, panic.text),
    };
    _ = fs::write(error, reason);
    status
}
