//! Worker processes, so that an abort or a hang costs one seed.
//!
//! A worker is this same program. It reads one request per line on stdin and answers with marked
//! lines on stdout. Unmarked lines are the scenario's own printing, and go to stderr.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::guide::{Guide, Guides};
use super::interrupt::{SIGNALS, interrupted};
use super::{Attempt, Batch, Summary};
use crate::Error;
use crate::plan::Plan;
use crate::terminal::{say, warn};
use crate::trial::{SeedId, Suite};
use crate::world::Outcome;
use crate::world::heap::use_one_arena;
use crate::world::run::has_hung;

pub(crate) const SUBCOMMAND: &str = "worker";
const MARK: &str = "\u{1e}crashlab-answer ";
const INTERRUPT_POLL: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
enum Request {
    Run(Batch),
    /// Plans for the guided search that begins at this seed to run first.
    Carry(SeedId, Vec<Plan>),
    /// Asks for the plans that the guided search of this batch has kept.
    Kept(Batch),
    /// Other work that runs the code under test, and so might abort or hang.
    Errand(Value),
}

#[derive(Serialize, Deserialize)]
enum Answer {
    /// What a guided batch runs next, in case that aborts. More answers follow.
    Trying(Attempt),
    /// The worker will exit after its next answer, to be rid of a hung thread.
    Leaving,
    Ran(Summary),
    Kept(Vec<Plan>),
    Done(Value),
    Refused(String),
}

/// The worker's side. It ends when its parent closes the pipe.
pub(crate) fn serve(
    suite: &Suite,
    errand: impl Fn(Value) -> Result<Value, Error>,
) -> Result<(), Error> {
    let send = |answer: &Answer| {
        say(format_args!("{MARK}{}", serde_json::to_string(answer).unwrap_or_default()));
    };
    use_one_arena();
    let mut guides = Guides::new();
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        let answer = match serde_json::from_str(&line) {
            Ok(Request::Run(batch)) => {
                let announce = |attempt: &Attempt| send(&Answer::Trying(attempt.clone()));
                batch.run(suite, &mut guides, announce).map(Answer::Ran)
            }
            Ok(Request::Carry(start, plans)) => {
                guides.insert(start, Guide::new(plans));
                Ok(Answer::Done(Value::Null))
            }
            Ok(Request::Kept(batch)) => batch.kept_plans(suite, &guides).map(Answer::Kept),
            Ok(Request::Errand(request)) => errand(request).map(Answer::Done),
            Err(error) => return Err(Error::Usage(format!("bad request to a worker: {error}"))),
        };
        let answer = answer.unwrap_or_else(|error| Answer::Refused(error.to_string()));
        if has_hung() {
            [Answer::Leaving, answer].iter().for_each(send);
            break;
        }
        send(&answer);
    }
    Ok(())
}

struct Process {
    child: Child,
    requests: ChildStdin,
    answers: Receiver<Answer>,
}

impl Process {
    fn start() -> io::Result<Self> {
        // This path still names the running program after a rebuild has replaced its file.
        let own = Path::new("/proc/self/exe");
        let program = if own.exists() { own.to_owned() } else { std::env::current_exe()? };
        let mut child = Command::new(program)
            .arg(SUBCOMMAND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (requests, output) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let (sender, answers) = mpsc::channel();
        let process = Self { child, requests, answers };
        std::thread::Builder::new().spawn(move || relay(output, &sender))?;
        Ok(process)
    }
}

fn relay(output: ChildStdout, answers: &Sender<Answer>) -> Option<()> {
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let (printed, answer) = line.split_once(MARK).map_or((&*line, None), |(p, a)| (p, Some(a)));
        if !printed.is_empty() {
            warn(printed.trim_end());
        }
        if let Some(answer) = answer {
            answers.send(serde_json::from_str(answer).ok()?).ok()?;
        }
    }
    None
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Why a request got no answer.
pub(crate) enum Silence {
    Interrupted,
    Died { status: String, trying: Option<Attempt> },
}

/// The parent's side: one worker, started on demand and replaced when it dies.
#[derive(Default)]
pub(crate) struct Worker(Option<Process>);

impl Worker {
    fn ask(&mut self, request: &Request) -> Result<Result<Answer, Silence>, Error> {
        let line = serde_json::to_string(request)? + "\n";
        while !interrupted() {
            let mut process = (self.0.take().map_or_else(Process::start, Ok))
                .map_err(Error::io("start", Path::new("a worker process")))?;
            // If this fails the worker is dead, which the wait below finds out.
            _ = process.requests.write_all(line.as_bytes());
            let (mut trying, mut leaving) = (None, false);
            loop {
                match process.answers.recv_timeout(INTERRUPT_POLL) {
                    Ok(Answer::Trying(attempt)) => trying = Some(attempt),
                    Ok(Answer::Leaving) => leaving = true,
                    Ok(Answer::Refused(reason)) => return Err(Error::Usage(reason)),
                    Ok(answer) => {
                        self.0 = (!leaving).then_some(process);
                        return Ok(Ok(answer));
                    }
                    Err(_) if interrupted() => return Ok(Err(Silence::Interrupted)),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            _ = process.child.kill();
            match process.child.wait() {
                // Someone stopped it, which is no fault of the seed.
                Ok(status) if status.signal().is_some_and(|signal| SIGNALS.contains(&signal)) => {}
                ended => {
                    let status = ended.map_or_else(|e| e.to_string(), |status| status.to_string());
                    return Ok(Err(Silence::Died { status, trying }));
                }
            }
        }
        Ok(Err(Silence::Interrupted))
    }

    /// After an interrupt, the summary covers only the first seeds of the batch.
    pub(super) fn run(&mut self, batch: &Batch) -> Result<Summary, Error> {
        let mut summary = Summary::default();
        let mut stride = batch.count;
        while summary.seeds < batch.count && (summary.failed == 0 || batch.keep_going) {
            let part = batch.slice(summary.seeds, stride);
            match self.ask(&Request::Run(part.clone()))? {
                Ok(Answer::Ran(ran)) => summary.merge(ran),
                Ok(_) | Err(Silence::Interrupted) => break,
                // One seed at a time shows which one it was.
                Err(Silence::Died { trying: None, .. }) if part.count > 1 => stride = 1,
                Err(Silence::Died { status, trying }) => {
                    let attempt = trying.unwrap_or_else(|| part.attempt(0));
                    // The results before it went down with the process.
                    let before = attempt.place.wrapping_sub(part.place) / part.stride;
                    summary.merge(self.run(&part.slice(0, before))?);
                    if !interrupted() && (summary.failed == 0 || batch.keep_going) {
                        let reason = format!("the run aborted its process ({status})");
                        summary.add_run(attempt, &Outcome::untrusted(reason), 0);
                    }
                }
            }
        }
        Ok(summary)
    }

    /// Makes the guided search of `batch` begin with these plans. A worker that replaces this one does
    /// not get them, since one of them may be what ended it.
    pub(crate) fn carry(&mut self, batch: &Batch, plans: Vec<Plan>) -> Result<(), Error> {
        self.ask(&Request::Carry(batch.start.clone(), plans)).map(drop)
    }

    /// The plans that its guided search of `batch` has kept. There are none after an interrupt.
    pub(crate) fn kept_plans(&mut self, batch: &Batch) -> Result<Vec<Plan>, Error> {
        Ok(match self.ask(&Request::Kept(batch.clone()))? {
            Ok(Answer::Kept(plans)) => plans,
            _ => Vec::new(),
        })
    }

    /// Passes `request` to the function that the worker gave to [`serve`].
    pub(crate) fn errand(&mut self, request: Value) -> Result<Result<Value, Silence>, Error> {
        Ok(self.ask(&Request::Errand(request))?.and_then(|answer| match answer {
            Answer::Done(result) => Ok(result),
            _ => Err(Silence::Interrupted),
        }))
    }
}
