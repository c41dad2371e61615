//! Worker processes, so that an abort or a hang costs one seed.
//!
//! A worker is this same program. It reads one batch per line on stdin and answers with one marked
//! line on stdout. Unmarked lines are the scenario's own printing, and go to stderr.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use super::{Batch, Summary};
use crate::console::{say, warn};
use crate::run::has_hung;
use crate::world::Outcome;
use crate::{Error, Suite};

pub(crate) const SUBCOMMAND: &str = "worker";
const MARK: &str = "\u{1e}crashlab-summary ";

#[derive(serde::Serialize, serde::Deserialize)]
struct Answer {
    result: Result<Summary, String>,
    /// The worker is about to exit, to be rid of a hung thread.
    last: bool,
}

/// The worker's side. It ends when its parent closes the pipe.
pub(crate) fn serve(suite: &Suite) -> Result<(), Error> {
    let garbled =
        |error: serde_json::Error| Error::Usage(format!("bad request to a worker: {error}"));
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        let batch: Batch = serde_json::from_str(&line).map_err(garbled)?;
        let result = batch.run(suite).map_err(|error| error.to_string());
        let answer =
            serde_json::to_string(&Answer { result, last: has_hung() }).map_err(garbled)?;
        say(format_args!("{MARK}{answer}"));
        if has_hung() {
            break;
        }
    }
    Ok(())
}

struct Process {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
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
        let (requests, answers) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { child, requests, answers: BufReader::new(answers) })
    }

    /// `None` if the worker died.
    fn ask(&mut self, batch: &Batch) -> Option<Answer> {
        self.requests.write_all((serde_json::to_string(batch).ok()? + "\n").as_bytes()).ok()?;
        loop {
            let mut line = Vec::new();
            self.answers.read_until(b'\n', &mut line).ok().filter(|read| *read > 0)?;
            let line = String::from_utf8_lossy(&line);
            let (printed, answer) =
                line.split_once(MARK).map_or((&*line, None), |(p, a)| (p, Some(a)));
            if !printed.is_empty() {
                warn(printed.trim_end());
            }
            if let Some(answer) = answer {
                return serde_json::from_str(answer).ok();
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// The parent's side: one worker, started on demand and replaced when it dies.
#[derive(Default)]
pub(super) struct Worker(Option<Process>);

impl Worker {
    pub(super) fn run(&mut self, batch: &Batch) -> Result<Summary, Error> {
        let mut summary = Summary::default();
        let mut stride = batch.count;
        while summary.seeds < batch.count && (summary.failed == 0 || batch.keep_going) {
            let part = batch.slice(summary.seeds, stride);
            let mut process = match self.0.take() {
                Some(process) => process,
                None => {
                    Process::start().map_err(Error::io("start", Path::new("a worker process")))?
                }
            };
            match process.ask(&part) {
                Some(Answer { result, last }) => {
                    summary.merge(result.map_err(Error::Usage)?);
                    self.0 = (!last).then_some(process);
                }
                // One seed at a time shows which one it was.
                None if part.count > 1 => stride = 1,
                None => {
                    let status =
                        process.child.wait().map_or_else(|e| e.to_string(), |s| s.to_string());
                    let reason = format!("the run aborted its process ({status})");
                    summary.add_run(part.first, &Outcome::void(reason), 0);
                }
            }
        }
        Ok(summary)
    }
}
