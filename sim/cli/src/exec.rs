//! `exec`, and `replay` of its cases.

use std::io::{IsTerminal, stderr, stdin};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use crashlab_disk::Profile;
use crashlab_disk::random::derive;
use crashlab_harness::Error;
use crashlab_harness::crashes::{CrashOptions, Explored, Searched};
use crashlab_harness::report::stored::lock_directory;
use crashlab_harness::report::{Case, Reference};
use crashlab_harness::terminal::{lose_result, warn};
use crashlab_harness::words::{count, lookup};
use crashlab_process::{Ignored, Program, ProgramCase, SavedCheck, Task, search};
use serde_json::json;

use super::args::{Jobs, Out, ReplayArgs, Start, duration, start};
use super::search_corpus::is_search_corpus;
use super::{Session, Status};
use crate::campaign::junit;
use crate::worker::catch_interrupts;

#[derive(Debug, Args)]
pub(super) struct ExecArgs {
    /// The workload. It is recorded in a few orders of its threads
    #[arg(long, value_name = "CMD", value_parser = command)]
    run: String,
    /// Prepares the folder. All that it writes is durable
    #[arg(long, value_name = "CMD", value_parser = command)]
    setup: Option<String>,
    /// Start from a copy of this folder, which is never changed
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Runs in each crash image, and fails by its status. $CRASHLAB_ACKS names a file with what the
    /// workload had printed [default: each file that lasts must have a complete version]
    #[arg(long, value_name = "CMD", value_parser = command)]
    check: Option<String>,
    /// What the file system promises: linux, one of ext4, xfs, btrfs and zfs, posix or ordered
    #[arg(long, value_name = "P", default_value = "linux", value_parser = profile)]
    profile: Profile,
    /// Let a power loss cut a write inside a sector
    #[arg(long)]
    tear_sectors: bool,
    /// Also run the workload with each of its calls failing in turn
    #[arg(long)]
    fail_calls: bool,
    /// Do not crash the check itself
    #[arg(long)]
    no_recovery_crashes: bool,
    /// Changes to these files make no new images
    #[arg(long, value_name = "GLOB")]
    ignore: Vec<String>,
    /// Let the commands change this file or directory, outside their folder. No crash strikes it
    #[arg(long, value_name = "PATH")]
    allow: Vec<PathBuf>,
    /// Accept a known finding, whose message or cause contains this text
    #[arg(long, value_name = "TEXT", value_parser = command)]
    accept: Vec<String>,
    /// How long a check may take [default: 5 s more than ten times what it takes with no crash]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// How long to search, such as 90s or 10m [default: until every crash point has been tried]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    time: Option<Duration>,
    /// The seed of the first sample
    #[arg(long, value_name = "N|random", default_value = "0", value_parser = start)]
    start: Start,
    #[command(flatten)]
    jobs: Jobs,
    #[command(flatten)]
    out: Out,
}

fn command(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("it is empty") } else { Ok(text.to_owned()) }
}

pub(super) fn profile(text: &str) -> Result<Profile, String> {
    let named = Profile::ALL.iter().chain(&Profile::FILE_SYSTEMS[1..]);
    let named = named.map(|profile| (profile.name(), *profile));
    lookup("profile", text, named, |(name, _)| name)
        .map(|(_, profile)| profile)
        .map_err(|error| error.to_string())
}

impl ExecArgs {
    fn program(&self) -> Result<Program<'static>, Error> {
        let identity = format!("{:?}", (&self.from, &self.setup, &self.run, &self.check));
        Ok(Program {
            name: format!("exec-{:06x}", derive(0, &identity) >> 40),
            from: self.from.clone(),
            setup: self.setup.clone().map(Task::Shell),
            workload: Task::Shell(self.run.clone()),
            check: self.check.clone().map(Task::Shell),
            ignored: Ignored::new(&self.ignore)?,
            allowed: self.allow.clone(),
            fails_calls: self.fail_calls,
            timeout: self.timeout,
            test_file: "",
        })
    }

    fn options(&self) -> CrashOptions {
        CrashOptions {
            profile: self.profile,
            tears_sectors: self.tear_sectors,
            fails_calls: self.fail_calls,
            crashes_recovery: !self.no_recovery_crashes,
            seed: self.start.seed,
            time: self.time,
            jobs: self.jobs.get(),
            accepted: self.accept.clone(),
            ..CrashOptions::default()
        }
    }

    /// The folder for reports. It must not be inside the one that is never changed.
    fn out(&self) -> Result<PathBuf, Error> {
        let (out, Some(from)) = (self.out.dir()?, &self.from) else { return self.out.dir() };
        let from = from.canonicalize().map_err(Error::io("read", from))?;
        let whole = std::path::absolute(&out).map_err(Error::io("find", &out))?;
        match whole.ancestors().find_map(|path| path.canonicalize().ok()) {
            _ if !from.is_dir() => {
                Err(Error::Usage(format!("--from: {} is not a directory", from.display())))
            }
            Some(nearest) if nearest.starts_with(&from) => Err(Error::Usage(format!(
                "reports would go to {}, inside the folder of --from; choose another place with --out",
                out.display()
            ))),
            _ => Ok(out),
        }
    }
}

impl Session<'_> {
    pub(super) fn exec(&self, args: &ExecArgs) -> Result<Status, Error> {
        let program = args.program()?;
        let out = args.out()?;
        let began = Instant::now();
        let _lock = args.out.is_given().then(|| lock_directory(&out)).transpose()?;
        catch_interrupts();
        let searched = match search(&program, &args.options(), &self.reporter(out.clone(), true)) {
            Err(error @ (Error::CannotTell(_) | Error::Interrupted)) => {
                Searched { cannot_tell: Some(error.to_string()), ..Searched::default() }
            }
            searched => searched?,
        };
        let Searched { explored, failures, cannot_tell: doubt } = &searched;
        if args.out.is_given() {
            junit::write_for_program(
                &out.join("junit.xml"),
                &program.name,
                failures,
                doubt.as_deref(),
            )
            .unwrap_or_else(lose_result);
        }
        for failure in failures {
            self.tell_failure(failure);
            self.tell("");
        }
        explored.notes.iter().for_each(|remark| warn(format_args!("note: {remark}")));
        match &doubt {
            Some(doubt) => warn(format_args!("cannot tell: {doubt}")),
            None => self.tell(summary(&searched, args)),
        }
        self.emit(&json!({
            "id": program.name, "calls": explored.calls, "crash_points": explored.crash_points_total,
            "images": explored.images, "crash_points_tried": explored.crash_points,
            "second_crashes": explored.second_crashes, "failed_calls": explored.failed_calls,
            "accepted": explored.accepted, "start": args.start.seed,
            "wall_seconds": began.elapsed().as_secs_f64(), "not_tried": explored.not_tried, "notes": explored.notes,
            "cannot_tell": doubt, "failures": failures,
        }));
        Ok(if doubt.is_some() { Status::Untrusted } else { Status::of(failures) })
    }

    /// Replays the case if it is one of a recorded program. Anything else is left to the caller.
    pub(super) fn replay_image(&self, args: &ReplayArgs) -> Result<Option<Status>, Error> {
        let path = Reference::existing(&args.one.reference, &[Path::new("")])
            .filter(|path| path.is_file());
        let path = path.filter(|path| !is_search_corpus(path));
        let case = path
            .map(|path| ProgramCase::new(path.clone(), Case::load(&path)?))
            .transpose()?
            .flatten();
        let Some(case @ ProgramCase { image, .. }) = &case else {
            return args.keep.as_ref().map_or(Ok(None), |_| {
                Err(Error::Usage("--keep needs a case of `exec`".to_owned()))
            });
        };
        if args.observes_one_run() || args.one.is_varied() {
            return Err(Error::Usage(
                "a case of `exec` holds only an image, and takes no option but --keep and --trust"
                    .to_owned(),
            ));
        }
        if let Some(dir) = &args.keep {
            case.keep_in(dir)?;
            self.tell(format_args!("the image is in {}", dir.display()));
            if !args.trust {
                self.emit(&json!({ "id": image.name, "digest": case.case.digest, "kept": dir }));
                return Ok(Some(Status::of(&[])));
            }
        }
        if let SavedCheck::Shell(command) = &image.check {
            if !args.trust && !image.is_own() {
                confirm(command, &image.allowed)?;
            }
            self.tell(format_args!("running the check: {command:?}"));
        }
        catch_interrupts();
        let failures = Vec::from_iter(case.replay(None, &self.reporter(PathBuf::new(), false))?);
        match failures.first() {
            Some(failure) => {
                self.tell_failure(failure);
                self.tell(format_args!(
                    "This checked the saved image. To try a fix of the workload, run `exec` again."
                ));
            }
            None => self.tell(format_args!("PASSED {}", image.name)),
        }
        self.emit(&json!({ "id": image.name, "digest": case.case.digest, "failures": failures }));
        Ok(Some(Status::of(&failures)))
    }
}

/// Asks whether to run the command of a case that has come from elsewhere, if there is anyone to ask.
fn confirm(command: &str, allowed: &[PathBuf]) -> Result<(), Error> {
    let mut question = format!(
        "this case does not come from a run of yours on this machine. Its check is {command:?}"
    );
    question.extend(allowed.iter().map(|path| format!(", and may change {path:?}")));
    let mut answer = String::new();
    if stdin().is_terminal() && stderr().is_terminal() {
        warn(format_args!("{question}. Run it? [y/N]"));
        stdin().read_line(&mut answer).map_err(Error::io("read", "stdin".as_ref()))?;
    }
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::Usage(format!(
            "{question}. Give --trust to run that, or --keep DIR to get the files and run nothing"
        ))),
    }
}

fn summary(searched: &Searched, args: &ExecArgs) -> String {
    let Searched { explored, failures, .. } = searched;
    let Explored { calls, crash_points_total, images, accepted, not_tried, .. } = explored;
    let mut text = match failures.len() {
        0 => "PASSED".to_owned(),
        causes => format!("found {}", count(causes, "cause")),
    };
    if *accepted > 0 {
        text += &format!(", and accepted {}", count(*accepted, "known finding"));
    }
    text += &format!(
        "\n  tried      {} at {} of {} among {}, under the profile {}, from seed {}",
        count(*images, "image"),
        explored.crash_points,
        count(*crash_points_total, "crash point"),
        count(*calls, "call"),
        args.profile.name(),
        args.start.seed,
    );
    for (number, what) in [
        (explored.second_crashes, "crashes inside recovery"),
        (explored.failed_calls, "failed calls"),
    ] {
        text.extend((number > 0).then(|| format!("\n             {what}: {number}")));
    }
    let labels = std::iter::once("not tried").chain(std::iter::repeat(""));
    text.extend(labels.zip(not_tried).map(|(label, what)| format!("\n  {label:<9}  {what}")));
    text
}
