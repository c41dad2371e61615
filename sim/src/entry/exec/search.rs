//! Records a program and searches its crashes. The command line and the builder both come here.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use crate::Error;
use crate::disk::Profile;
use crate::report::{Failure, Findings, Reporter};
use crate::search::{Campaign, Coverage, interrupted};
use crate::terminal::Progress;
use crate::trial::recorded::{Program, RecordedTrial};
use crate::trial::{Effort, Trial, processes};
use crate::words::count;

/// How long the search goes on, unless it is told otherwise or has tried all that it means to.
const USUAL_TIME: Duration = Duration::from_secs(30);

pub(in crate::entry) struct Settings {
    pub(in crate::entry) profile: Profile,
    pub(in crate::entry) tears_sectors: bool,
    pub(in crate::entry) fails_calls: bool,
    pub(in crate::entry) crashes_recovery: bool,
    pub(in crate::entry) seed: u64,
    /// With a time, further samples are drawn until it is over or they bring no new image.
    pub(in crate::entry) time: Option<Duration>,
    pub(in crate::entry) jobs: NonZeroUsize,
    pub(in crate::entry) accepted: Vec<String>,
}

#[derive(Default)]
pub(in crate::entry) struct Searched {
    pub(in crate::entry) calls: u64,
    /// All that the workload has. The coverage says how many were tried.
    pub(in crate::entry) crash_points: u64,
    pub(in crate::entry) images: u64,
    /// It counts the crash points and failed calls of the first round alone, since later ones repeat them.
    pub(in crate::entry) coverage: Coverage,
    pub(in crate::entry) failures: Vec<Failure>,
    pub(in crate::entry) accepted: u64,
    pub(in crate::entry) not_tried: Vec<String>,
    pub(in crate::entry) remarks: Vec<String>,
}

pub(in crate::entry) fn search(
    program: &Program<'_>,
    settings: &Settings,
    reporter: &Reporter,
) -> Result<Searched, Error> {
    let recording = Progress::new("recording the workload, and trying the check", None);
    recording.advance(0);
    let trial = RecordedTrial::record(program, interrupted)?;
    drop(recording);
    let deadline = Instant::now().checked_add(settings.time.unwrap_or(USUAL_TIME));
    let plan = processes::plan(settings.profile, settings.tears_sectors, std::iter::empty());
    let mut findings = Findings::new(reporter, &settings.accepted, true, deadline);
    let mut searched = Searched { calls: trial.calls(), ..Searched::default() };
    let crashes_recovery = settings.crashes_recovery && trial.can_crash_recovery();
    for round in 0.. {
        let (usual, images_before) = (trial.effort(), trial.images());
        let second_crashes = if crashes_recovery { usual.second_crashes } else { 0 };
        let effort = Effort {
            second_crashes,
            fails_calls: settings.fails_calls,
            seed: settings.seed.wrapping_add(round),
            ..usual
        };
        let mut campaign = Campaign::new(&trial, &plan, effort, deadline)?;
        campaign.run_on(settings.jobs, &mut |failing| findings.add(&trial, failing))?;
        if round == 0 {
            (searched.crash_points, searched.coverage) =
                (campaign.crash_points(), campaign.coverage.clone());
            searched.not_tried = not_tried(&campaign, settings);
        } else {
            searched.coverage.second_crashes += campaign.coverage.second_crashes;
        }
        if settings.time.is_none() || !campaign.is_complete || trial.images() == images_before {
            break;
        }
    }
    if !crashes_recovery && program.check.is_some() {
        searched.not_tried.push(match settings.crashes_recovery {
            true => "crashes inside recovery, since the check does not pass when it runs twice in one folder".to_owned(),
            false => "crashes inside recovery".to_owned(),
        });
    }
    if findings.failures.is_empty() && interrupted() {
        return Err(Error::Interrupted);
    } else if findings.failures.is_empty() && searched.coverage.crash_points == 0 {
        return Err(Error::CannotTell(
            "the time was over before one crash point had been tried".to_owned(),
        ));
    }
    let (images, remarks) = (trial.images(), trial.remarks());
    Ok(Searched {
        images,
        remarks,
        accepted: findings.accepted(),
        failures: findings.failures,
        ..searched
    })
}

fn not_tried(campaign: &Campaign<'_, RecordedTrial<'_>>, settings: &Settings) -> Vec<String> {
    let Coverage { crash_points, exhausted_points, failed_calls, .. } = campaign.coverage;
    let (unreached, sampled) =
        (campaign.crash_points() - crash_points, crash_points.saturating_sub(exhausted_points));
    let unfailed = campaign.ways_to_fail().saturating_sub(failed_calls);
    let all = [
        (
            unreached > 0,
            format!(
                "{}, which the search ended before it reached",
                count(unreached, "crash point")
            ),
        ),
        (
            sampled > 0,
            format!(
                "some of the images at {}, which got only a sample",
                count(sampled, "crash point")
            ),
        ),
        (
            !campaign.is_complete && settings.crashes_recovery,
            "some of the crashes inside recovery that it had planned".to_owned(),
        ),
        (
            unfailed > 0,
            format!("{unfailed} of the {} ways in which a call can fail", campaign.ways_to_fail()),
        ),
        (!settings.fails_calls, "calls that fail".to_owned()),
        (!settings.tears_sectors, "writes that tear inside a sector".to_owned()),
        (true, "any other order of the workload's threads, since it was recorded once".to_owned()),
    ];
    all.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
}
