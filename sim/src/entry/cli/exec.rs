//! `exec`, and `replay` of its cases.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;

use super::args::{Jobs, Out, ReplayArgs, Start, duration, start};
use super::{Session, Status};
use crate::Error;
use crate::disk::Profile;
use crate::entry::exec::{Searched, Settings, replay, search};
use crate::random::derive;
use crate::report::campaign::junit;
use crate::report::{Case, Reference, lock_directory};
use crate::search::catch_interrupts;
use crate::terminal::{lose_result, warn};
use crate::trial::recorded::{Ignored, Program, SavedCheck, Task};
use crate::words::{count, lookup};

#[derive(Debug, Args)]
pub(super) struct ExecArgs {
    /// The workload. It is recorded once
    #[arg(long, value_name = "CMD", value_parser = command)]
    run: String,
    /// Prepares the folder. All that it writes is durable
    #[arg(long, value_name = "CMD", value_parser = command)]
    setup: Option<String>,
    /// Start from a copy of this folder, which is never changed
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// Runs in each crash image, and fails by its status. $CRASHLAB_ACKS names a file with what the
    /// workload had printed [default: each file that lasts must have its old or its new bytes]
    #[arg(long, value_name = "CMD", value_parser = command)]
    check: Option<String>,
    /// What the file system promises: posix, ext4 or ordered
    #[arg(long, value_name = "P", default_value = "posix", value_parser = profile)]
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
    /// Accept a known finding, whose message or cause contains this text
    #[arg(long, value_name = "TEXT", value_parser = command)]
    accept: Vec<String>,
    /// How long a check may take [default: 5 s more than ten times what it takes with no crash]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    /// How long to search, such as 90s or 10m [default: one sample, within 30 s]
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

fn profile(text: &str) -> Result<Profile, String> {
    let named = Profile::ALL.iter().map(|profile| (profile.name(), *profile));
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
            timeout: self.timeout,
            test_file: "",
        })
    }

    fn settings(&self) -> Settings {
        Settings {
            profile: self.profile,
            tears_sectors: self.tear_sectors,
            fails_calls: self.fail_calls,
            crashes_recovery: !self.no_recovery_crashes,
            seed: self.start.seed,
            time: self.time,
            jobs: self.jobs.get(),
            accepted: self.accept.clone(),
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
        let (program, out, began) = (args.program()?, args.out()?, Instant::now());
        let _lock = args.out.is_given().then(|| lock_directory(&out)).transpose()?;
        catch_interrupts();
        let (searched, doubt) =
            match search(&program, &args.settings(), &self.reporter(out.clone(), true)) {
                Err(error @ (Error::CannotTell(_) | Error::Interrupted)) => {
                    (Searched::default(), Some(error.to_string()))
                }
                searched => (searched?, None),
            };
        let Searched {
            calls,
            crash_points,
            images,
            coverage,
            failures,
            accepted,
            not_tried,
            remarks,
        } = &searched;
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
        remarks.iter().for_each(|remark| warn(format_args!("note: {remark}")));
        match &doubt {
            Some(doubt) => warn(format_args!("cannot tell: {doubt}")),
            None => self.tell(summary(&searched, args)),
        }
        self.emit(&json!({
            "id": program.name, "calls": calls, "crash_points": crash_points, "images": images,
            "crash_points_tried": coverage.crash_points, "second_crashes": coverage.second_crashes,
            "failed_calls": coverage.failed_calls, "accepted": accepted, "start": args.start.seed,
            "wall_seconds": began.elapsed().as_secs_f64(), "not_tried": not_tried, "notes": remarks,
            "cannot_tell": doubt, "failures": failures,
        }));
        Ok(if doubt.is_some() { Status::Untrusted } else { Status::of(failures) })
    }

    /// Replays the case if it is one of a recorded program. Anything else is left to the caller.
    pub(super) fn replay_image(&self, args: &ReplayArgs) -> Result<Option<Status>, Error> {
        let path = Reference::existing(&args.one.reference, &[Path::new("")])
            .filter(|path| path.is_file());
        let case = path.as_deref().map(Case::load).transpose()?;
        let (Some(path), Some(case @ Case { image: Some(image), .. })) = (&path, &case) else {
            return args.keep.as_ref().map_or(Ok(None), |_| {
                Err(Error::Usage("--keep needs a case of `exec`".to_owned()))
            });
        };
        if args.trace.is_some()
            || args.until.is_some()
            || args.r#break.is_some()
            || args.check_determinism
            || args.one.is_varied()
        {
            return Err(Error::Usage(
                "a case of `exec` holds only an image, and takes no option but --keep".to_owned(),
            ));
        }
        if let Some(dir) = &args.keep {
            image.keep_in(dir)?;
            self.tell(format_args!("the image is in {}", dir.display()));
        }
        if let SavedCheck::Shell(command) = &image.check {
            self.tell(format_args!("running the check: {command:?}"));
        }
        catch_interrupts();
        let failures =
            Vec::from_iter(replay(case, image, path, None, &self.reporter(PathBuf::new(), false))?);
        match failures.first() {
            Some(failure) => self.tell_failure(failure),
            None => self.tell(format_args!("PASSED {}", image.name)),
        }
        self.emit(&json!({ "id": image.name, "digest": case.digest, "failures": failures }));
        Ok(Some(Status::of(&failures)))
    }
}

fn summary(searched: &Searched, args: &ExecArgs) -> String {
    let Searched { calls, crash_points, images, coverage, failures, accepted, not_tried, .. } =
        searched;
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
        coverage.crash_points,
        count(*crash_points, "crash point"),
        count(*calls, "call"),
        args.profile.name(),
        args.start.seed,
    );
    for (number, what) in [
        (coverage.second_crashes, "crashes inside recovery"),
        (coverage.failed_calls, "failed calls"),
    ] {
        text.extend((number > 0).then(|| format!("\n             {what}: {number}")));
    }
    let labels = std::iter::once("not tried").chain(std::iter::repeat(""));
    text.extend(labels.zip(not_tried).map(|(label, what)| format!("\n  {label:<9}  {what}")));
    text
}
