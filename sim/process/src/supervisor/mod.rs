//! Runs unmodified programs as the nodes of one simulation, under `ptrace`. That needs no privilege.
//!
//! A seccomp filter stops each thread at its system calls, and only one thread of all the nodes runs at a
//! time. The seed decides which. A call that would wait stays at its stop, and time jumps when all threads wait.
//!
//! | Part | Does |
//! |---|---|
//! | [`schedule`] | Picks the next thread, and keeps the timers |
//! | [`tracee`] | Runs one thread up to its next call, and makes calls on its behalf |
//! | [`calls`] | Answers each call, or lets the kernel make it |
//! | [`breakpoints`] | Stops threads between their calls |
//! | [`net`] | Carries TCP and UDP between nodes |
//! | [`disk`] | Follows each node's real folder on a simulated disk |
//!
//! `exec`, `cluster` and `Simulation` each drive a [`Supervisor`]: they start jobs, call [`Supervisor::run`],
//! and act on the [`Notice`]s that it gives.
#![allow(non_upper_case_globals, reason = "the numbers of calls have the C library's names")]

mod breakpoints;
mod calls;
mod clock;
mod descriptors;
mod disk;
mod emulated;
mod faults;
mod inspect;
mod instructions;
mod jobs;
mod memory;
mod net;
mod polling;
mod proc;
mod schedule;
mod sites;
mod spin;
mod stacks;
mod state;
mod sys;
mod table;
mod tracee;
mod vdso;
mod watchdog;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crashlab_disk::random::{Rng, derive, mix};
use crashlab_harness::Error;
use crashlab_harness::guest::Message;
use crashlab_harness::plan::FaultKind;
use crashlab_harness::record::{Caller, Lane, Moment, Origin, Payload, PollId, Record, Stack};
use crashlab_harness::run::{Hold, WatchedLines};

use crate::ending::Ending;
use crate::scratch::Folder;
use crate::trace::{ProcessId, Step};
use net::Network;
use schedule::Timers;
use stacks::Stacks;
use state::{Node, Process, Thread};
use sys::{SharedPage, Stop, Tid};
use table::Table;
use watchdog::Watchdog;

pub use calls::call_number;
pub use disk::{Failure, Volume, is_cache};
pub use jobs::{Body, JobId, Launch, Stream};
pub use net::Impairment;
pub use polling::PollingLoop;
pub use sites::Sites;
pub use state::ThreadId;

/// Where a node finds its folder in a repeatable run. The real path differs from run to run.
pub const VIRTUAL_FOLDER: &str = "/simulated";
/// A function runs on a copy of the supervisor's stack.
const STACK_SIZE: usize = 8 << 20;
/// No real process has an id this high, so an id that escapes translation names nobody.
pub const FIRST_PID: i32 = 5_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

impl NodeId {
    pub fn lane(self) -> Lane {
        Lane(self.0 + 1)
    }

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, 0, 1 + self.0 as u8)
    }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub seed: u64,
    /// Whether one seed must always give the same run. Nodes then see nothing that depends on the machine.
    pub is_repeatable: bool,
    /// The calendar at the start, as the time since 1970.
    pub epoch: Duration,
    pub first_pid: i32,
    /// How many cores a node is told that it has.
    pub cores: u8,
    /// One step in this many goes to another thread, though the running one could go on.
    pub switch_one_in: u64,
    /// One call in this many holds its thread up for a moment. With 0, none does.
    pub stall_one_in: u64,
    /// The usual time of a sync.
    pub sync_time: Duration,
    /// Whether the stacks of disk calls and of messages are unwound.
    pub takes_stacks: bool,
    /// The lines whose execution is noted in guests.
    pub lines: Option<Arc<WatchedLines>>,
    /// The event after which [`Notice::Reached`] is given.
    pub pause_at: Option<u64>,
    /// The threads that an experiment holds back.
    pub holds: Vec<Hold>,
    /// The loops in which an earlier try at this run has found a thread polling.
    pub polling_loops: Vec<PollingLoop>,
    /// The calls that fail with `ENOSYS`.
    pub absent_calls: Vec<libc::c_long>,
    /// What nodes may change outside their folders.
    pub allowed: Vec<PathBuf>,
    /// Whether a job may be a function, which needs the files that this process has open.
    pub runs_functions: bool,
    pub is_interrupted: fn() -> bool,
}

/// A thread that has said something.
#[derive(Clone)]
pub struct Speaker {
    pub node: NodeId,
    pub job: JobId,
    pub process: ProcessId,
    pub thread: ThreadId,
    pub caller: Arc<Caller>,
}

/// Something that the driver may want to act on. No thread runs until it calls [`Supervisor::run`] again.
pub enum Notice {
    Printed(Speaker, Stream, Vec<u8>),
    /// A job's first process has ended.
    Ended(JobId, Ending),
    /// A job has no process left.
    Emptied(JobId),
    Forked {
        parent: ProcessId,
        child: ProcessId,
    },
    /// A process has written to the pipe with this inode, or read from it.
    Piped {
        process: ProcessId,
        pipe: u64,
        is_write: bool,
    },
    Sent {
        process: ProcessId,
        from: NodeId,
        to: NodeId,
    },
    /// A node has changed or synced its disk.
    Step(NodeId, Step),
    /// A program is done with these bytes of a file, which are given by their hash.
    Completed(PathBuf, u64),
    /// A failure that was armed on a disk has struck.
    Struck(NodeId, FaultKind),
    /// The stall with this number has struck.
    Stalled {
        stall: usize,
        thread: ThreadId,
        caller: Arc<Caller>,
    },
    Told(Speaker, Message),
    /// A guest has caught a panic. The addresses of its stack are those of the program's file.
    Caught {
        node: NodeId,
        thread: ThreadId,
        stack: Vec<u64>,
    },
    /// The record has reached the event of [`Settings::pause_at`], which this thread made.
    Reached(Option<ThreadId>),
}

pub struct Supervisor<'a> {
    settings: Settings,
    pub record: Record,
    now: Duration,
    /// When the run began, by the machine's own calendar.
    really_began: SystemTime,
    rng: Rng,
    nodes: Vec<Node<'a>>,
    jobs: Table<JobId, jobs::Job>,
    processes: Table<ProcessId, Process>,
    threads: Table<ThreadId, Thread>,
    /// The threads that do not wait, in the order in which they came to that.
    runnable: Vec<ThreadId>,
    current: Option<ThreadId>,
    timers: Timers,
    network: Network,
    notices: VecDeque<Notice>,
    /// Numbers threads, jobs and syncs.
    last_id: i32,
    page: SharedPage,
    watchdog: &'a Watchdog,
    /// The stops that came while another thread was awaited.
    early_stops: BTreeMap<Tid, Stop>,
    /// How often the running thread has passed a polling loop since it got its turn.
    polling_turns: u32,
    /// If this is set, the run is void, and must be made again with this among [`Settings::polling_loops`].
    pub new_polling_loop: Option<PollingLoop>,
    stacks: Stacks,
    /// Whether the kernel lends descriptors through `pidfd_getfd`, as far as is known.
    can_borrow_directly: bool,
    /// A hash of every call so far, with its time, its result and the bytes that it wrote.
    digest: u64,
    pub calls: u64,
    pub programs_started: u64,
    /// The CPU time of the processes that have ended.
    pub cpu_time: Duration,
    /// The files that processes have executed.
    pub programs: BTreeSet<PathBuf>,
    /// What programs have been denied, in sentences.
    pub refusals: BTreeSet<String>,
    /// Whether any process has looked for the file of acknowledgements.
    pub has_read_acks: bool,
    /// Those of [`Settings::lines`] that were executed.
    pub executed: BTreeSet<(Option<PollId>, usize)>,
}

impl<'a> Supervisor<'a> {
    /// Runs `drive` on a thread of its own, since the thread that traces must have no other children. Every
    /// process that is left is killed afterwards.
    pub fn with<T: Send>(
        name: &str,
        settings: Settings,
        nodes: &[(&str, &Folder)],
        drive: impl FnOnce(&mut Supervisor<'_>) -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let watchdog = &Watchdog::default();
        let (ended, end) = std::sync::mpsc::channel::<()>();
        let supervise = move || {
            let _ended = ended;
            let _core = sys::prepare_thread(settings.runs_functions);
            drive(&mut Supervisor::new(settings, nodes, watchdog)?)
        };
        std::thread::scope(|scope| {
            // A function's process takes its name from this thread.
            let thread = std::thread::Builder::new().name(name.to_owned()).stack_size(STACK_SIZE);
            let thread = thread
                .spawn_scoped(scope, supervise)
                .map_err(|error| Error::Usage(format!("cannot start a thread: {error}")))?;
            watchdog.watch_until(&end);
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn new(
        settings: Settings,
        nodes: &[(&str, &'a Folder)],
        watchdog: &'a Watchdog,
    ) -> Result<Self, Error> {
        let page = SharedPage::new(vdso::code()).map_err(|error| {
            Error::CannotTell(format!("the simulated clock cannot be set up: {error}"))
        })?;
        let nodes = nodes.iter().map(|(name, folder)| Node::new(name, folder, &settings));
        let nodes = Vec::from_iter(nodes);
        let lanes = ["crashlab".to_owned()].into_iter().chain(nodes.iter().map(|n| n.name.clone()));
        Ok(Self {
            record: Record { lanes: lanes.collect(), ..Record::default() },
            now: Duration::ZERO,
            really_began: SystemTime::now(),
            rng: Rng::new(derive(settings.seed, "threads")),
            nodes,
            jobs: Table::default(),
            processes: Table::default(),
            threads: Table::default(),
            runnable: Vec::new(),
            current: None,
            timers: Timers::default(),
            network: Network::default(),
            notices: VecDeque::new(),
            last_id: settings.first_pid,
            page,
            watchdog,
            early_stops: BTreeMap::new(),
            polling_turns: 0,
            new_polling_loop: None,
            stacks: Stacks::default(),
            can_borrow_directly: true,
            digest: 0,
            calls: 0,
            programs_started: 0,
            cpu_time: Duration::ZERO,
            programs: BTreeSet::new(),
            refusals: BTreeSet::new(),
            has_read_acks: false,
            executed: BTreeSet::new(),
            settings,
        })
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn name(&self, node: NodeId) -> &str {
        &self.nodes[node.0].name
    }

    /// The paths outside its folder that a node has been stopped from changing.
    pub fn stopped_paths(&self, node: NodeId) -> &BTreeSet<PathBuf> {
        &self.nodes[node.0].guard.stopped
    }

    /// Whether a call on one of those paths has failed. What is only appended to one is discarded instead.
    pub fn has_refused_a_change(&self, node: NodeId) -> bool {
        self.nodes[node.0].guard.has_refused
    }

    /// The times that the kernel can have given a file since the run began. It stamps files by a coarse clock.
    pub fn real_span(&self) -> std::ops::Range<SystemTime> {
        const COARSENESS: Duration = Duration::from_millis(50);
        self.really_began - COARSENESS..SystemTime::now() + COARSENESS
    }

    /// Ends the run. No disk is followed any longer.
    pub fn kill_all(&mut self) {
        for node in &mut self.nodes {
            node.volume = None;
            node.folder.forget(std::mem::take(&mut node.guard.touched));
        }
        for process in Vec::from_iter(self.processes.keys().rev().copied()) {
            // Whatever this fails to kill dies with the thread that traces it.
            _ = self.kill_process(process);
        }
    }

    fn next_id(&mut self) -> i32 {
        self.last_id += 1;
        self.last_id
    }

    /// Adds an event to the record. It is the doing of `thread`, if there is one.
    pub fn emit(
        &mut self,
        thread: Option<ThreadId>,
        lane: Lane,
        caller: Option<&Arc<Caller>>,
        detail: u64,
        payload: impl FnOnce() -> Payload,
    ) {
        let origin = caller.map(|caller| Origin::Stack(Stack::Recorded(caller.clone()), None));
        let strand = thread.and_then(|id| self.threads.get_mut(&id)).map(|found| &mut found.strand);
        let detail = mix(self.digest, detail);
        let origin = origin.unwrap_or(Origin::Unknown);
        self.record.push_by(strand, Moment::Time(self.now), lane, origin, detail, payload);
        if self.settings.pause_at.take_if(|event| self.record.count >= *event).is_some() {
            self.notices.push_back(Notice::Reached(thread));
        }
    }

    /// Goes on with another order of threads, which `variant` picks.
    pub fn reschedule(&mut self, variant: u64) {
        self.rng = Rng::new(mix(self.settings.seed, variant));
        for node in &mut self.nodes {
            node.delays = Rng::new(self.rng.word());
        }
    }

    /// Runs until there is a notice, and gives it. Gives nothing once the time is `until`.
    pub fn run(&mut self, until: Duration) -> Result<Option<Notice>, Error> {
        loop {
            self.fire_timers()?;
            self.wake_pollers();
            if let Some(notice) = self.notices.pop_front() {
                return Ok(Some(notice));
            } else if self.now >= until {
                return Ok(None);
            } else if (self.settings.is_interrupted)() {
                return Err(Error::Interrupted);
            }
            match self.pick() {
                Some(thread) => self.step(thread)?,
                None => self.now = self.timers.next().map_or(until, |due| due.min(until)),
            }
        }
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.kill_all();
    }
}
