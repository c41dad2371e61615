//! Follows a traced process and all that it starts, until none is left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crashlab_harness::Error;
use parking_lot::Mutex;

use super::calls;
use super::guard::Guard;
use super::recorder::{Recorder, unreadable};
use super::sys::{self, Stop, Tid};
use crate::recorded::program::{Ending, printable};

/// The threads of one command. The tracer's thread keeps it up to date, and another may kill them.
#[derive(Default)]
pub(super) struct Family {
    /// Each with whether it has been told to end.
    threads: Mutex<BTreeMap<Tid, bool>>,
    /// When the first process ended.
    ended_at: Mutex<Option<Instant>>,
}

impl Family {
    pub(super) fn time_since_the_end(&self) -> Option<Duration> {
        self.ended_at.lock().map(|at| at.elapsed())
    }

    pub(super) fn kill(&self) {
        self.threads.lock().keys().for_each(|tid| tid.signal(libc::SIGKILL));
    }

    /// Lets the threads run until the first process ends, and then ends the rest. Gives how the first one
    /// ended, and the names of the rest.
    ///
    /// A recorded process is killed, so that it changes nothing more. Any other is asked to end, since a
    /// server that is killed can leave shared memory behind.
    pub(super) fn follow(
        &self,
        first: Tid,
        guard: &mut Guard<'_>,
        mut recorder: Option<&mut Recorder>,
    ) -> Result<(Ending, BTreeSet<String>), Error> {
        let mut outcome = None;
        let mut left_running = BTreeSet::new();
        let is_recorded = recorder.is_some();
        self.threads.lock().insert(first, false);
        let failed = |error| Error::Usage(format!("cannot follow a process: {error}"));
        while let Some((tid, stop)) = sys::wait().map_err(failed)? {
            self.note(tid, &stop);
            let handled = match stop {
                Stop::Ended(ending) if tid == first && outcome.is_none() => {
                    outcome = Some(Ok(ending));
                    *self.ended_at.lock() = Some(Instant::now());
                    left_running.extend(
                        self.threads
                            .lock()
                            .keys()
                            .filter_map(|tid| Some(printable(&tid.process_name()?))),
                    );
                    recorder.as_deref_mut().map_or(Ok(()), |recorder| recorder.forget(tid))
                }
                // Once the first process has ended, no new call is let in.
                Stop::Entering { .. } if is_recorded && outcome.is_some() => Ok(()),
                // A process that could not be followed is being killed, and must change nothing more.
                Stop::Entering { .. } if matches!(outcome, Some(Err(_))) => {
                    tid.signal(libc::SIGKILL);
                    Ok(())
                }
                stop => handle(tid, stop, guard, recorder.as_deref_mut()),
            };
            if let Err(error) = handled {
                outcome = Some(Err(error));
                recorder = None;
            }
            if outcome.is_some() && !recorder.as_ref().is_some_and(|recorder| recorder.is_busy()) {
                for (tid, is_told) in
                    self.threads.lock().iter_mut().filter(|(_, is_told)| !**is_told)
                {
                    tid.signal(if is_recorded { libc::SIGKILL } else { libc::SIGTERM });
                    *is_told = true;
                }
            }
        }
        let lost = || {
            Err(Error::Usage(
                "another part of this program has collected a traced process".to_owned(),
            ))
        };
        outcome.unwrap_or_else(lost).map(|ending| (ending, left_running))
    }

    /// An id must be forgotten as soon as it is free, or a signal could reach a stranger.
    fn note(&self, tid: Tid, stop: &Stop) {
        let mut threads = self.threads.lock();
        threads.entry(tid).or_default();
        match stop {
            Stop::Ended(_) => _ = threads.remove(&tid),
            Stop::Executed(former) if *former != tid => _ = threads.remove(former),
            _ => {}
        }
    }
}

/// A thread is about to make a call. The guard sees it first.
fn enter(tid: Tid, guard: &mut Guard<'_>, recorder: Option<&mut Recorder>) -> Result<(), Error> {
    let Some(registers) = tid.registers() else { return Ok(()) };
    let request = calls::decode(&registers, |address| tid.word_at(address).ok()?);
    let objection = match request.as_ref().map_or(Ok(None), |request| guard.objection(tid, request))
    {
        // The thread has been killed since it stopped.
        Err(_) if tid.registers().is_none() => return Ok(()),
        objection => objection.map_err(unreadable(tid))?,
    };
    match (objection, recorder) {
        (None, Some(recorder)) => return recorder.enter(tid),
        (None, None) => tid.resume(0),
        (Some(errno), recorder) => {
            recorder
                .zip(request)
                .into_iter()
                .for_each(|(recorder, request)| recorder.note_refusal(&request));
            tid.deny(&registers, errno);
        }
    }
    Ok(())
}

/// Tells the recorder of a stop, and lets the thread go on.
fn handle(
    tid: Tid,
    stop: Stop,
    guard: &mut Guard<'_>,
    recorder: Option<&mut Recorder>,
) -> Result<(), Error> {
    match (stop, recorder) {
        (Stop::Entering { is_foreign: true }, Some(_)) => {
            let process = printable(&tid.process_name().unwrap_or_default());
            return Err(Error::CannotTell(format!(
                "`{process}` makes 32-bit system calls, which cannot be recorded"
            )));
        }
        (Stop::Entering { is_foreign: false }, recorder) => enter(tid, guard, recorder)?,
        (Stop::Returning, Some(recorder)) => recorder.leave(tid)?,
        (Stop::Ended(_), Some(recorder)) => recorder.forget(tid)?,
        (Stop::Executed(former), Some(recorder)) => {
            tid.resume(0);
            recorder.forget(former).and(recorder.forget(tid))?;
        }
        (Stop::Ended(_), None) => {}
        (Stop::Signalled(signal), _) => tid.resume(signal),
        (Stop::Suspended, _) => tid.stay_suspended(),
        _ => tid.resume(0),
    }
    Ok(())
}
