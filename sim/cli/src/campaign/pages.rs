//! A campaign for people and for CI: HTML, JUnit XML, and Markdown for a step summary.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use askama::Template;
use crashlab_harness::Error;
use crashlab_harness::report::{Failure, digest_text};
use crashlab_harness::search::Summary;
use crashlab_harness::words::{count, listing, time};

use super::{Campaign, Group, junit};

/// With these, a step summary stays under GitHub's limit of 1 MiB.
const MARKDOWN_GROUPS_MAX: usize = 30;
const MARKDOWN_TEXT_MAX: usize = 4_000;

struct View<'a> {
    campaign: &'a Campaign,
    total: Summary,
    groups: &'a [Group],
}

#[derive(Template)]
#[template(path = "campaign.html")]
struct Html<'a>(&'a View<'a>);

#[derive(Template)]
#[template(path = "campaign.md", escape = "none")]
struct Markdown<'a>(&'a View<'a>);

/// Each page with its file name.
pub(super) fn render(
    campaign: &Campaign,
    groups: &[Group],
) -> Result<[(&'static str, String); 3], Error> {
    let view = View { campaign, total: campaign.total(), groups };
    let failed = |error| Error::Usage(format!("cannot render the campaign's report: {error}"));
    Ok([
        ("index.html", Html(&view).render().map_err(failed)?),
        ("junit.xml", junit::render(campaign, groups, view.caveats())?),
        ("summary.md", Markdown(&view).render().map_err(failed)?),
    ])
}

/// The last two parts of a case's or a report's path, if they are names that we could have made.
pub(super) fn within_out(path: &Path) -> Option<String> {
    let dir = path.parent()?.file_name()?.to_str()?;
    let name = path.file_name()?.to_str()?;
    let ours = dir.chars().all(|c| c.is_ascii_alphanumeric() || "+-".contains(c))
        && ["case.json", "unshrunk.json", "index.html"].contains(&name);
    ours.then(|| format!("{dir}/{name}"))
}

impl View<'_> {
    fn verdict(&self) -> String {
        match self.total.failed {
            0 => format!("Every invariant held in {}", count(self.total.seeds, "seed")),
            failed => format!(
                "{failed} of {} failed, in {}",
                count(self.total.seeds, "seed"),
                count(self.groups.len(), "group")
            ),
        }
    }

    fn terms(&self) -> String {
        let Campaign { build, parameters, .. } = self.campaign;
        let bug = parameters.bug.as_ref().map(|bug| format!(", with {bug} planted"));
        format!(
            "Build {}, {}from seed {}{}. {} in {}; digest {}.",
            build.commit,
            if parameters.guided { "guided, " } else { "" },
            parameters.start,
            bug.unwrap_or_default(),
            count(self.campaign.shards.len(), "shard"),
            time(Duration::try_from_secs_f64(self.campaign.wall_seconds()).unwrap_or_default()),
            digest_text(self.total.digest),
        )
    }

    fn caveats(&self) -> Vec<String> {
        let missing = self.campaign.missing_shards();
        let unfinished = self.campaign.unfinished_shards();
        let all = self.campaign.parameters.shards;
        [("It does not cover", missing), ("It has only a partial result from", unfinished)]
            .iter()
            .filter(|(_, shards)| !shards.is_empty())
            .map(|(words, shards)| format!("{words} {} of {all}.", listing("shard", shards)))
            .collect()
    }

    fn fault_share(&self, fired: &u64) -> String {
        let most = self.total.faults.values().max().copied().unwrap_or_default();
        // On a log scale, since an outage counts once for each call that it strikes.
        format!("{:.1}", 100.0 * (*fired as f64).ln_1p() / (most.max(1) as f64).ln_1p())
    }
}

fn simulated(summary: &Summary) -> String {
    time(Duration::from_micros(summary.simulated_micros))
}

fn never(counts: &BTreeMap<String, u64>) -> Vec<&str> {
    counts.iter().filter(|(_, count)| **count == 0).map(|(name, _)| &**name).collect()
}

fn link(failure: &Failure) -> Option<String> {
    within_out(failure.report.as_ref().or(failure.case.as_ref())?)
}

/// Text on one line that Markdown shows as it is.
fn plain(text: impl AsRef<str>) -> String {
    let escaped = text.as_ref().chars().take(MARKDOWN_TEXT_MAX).map(|c| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '$' | '#' | '@' => {
            format!("\\{c}")
        }
        _ if c.is_control() => " ".to_owned(),
        _ => c.to_string(),
    });
    escaped.collect()
}

/// A code block that nothing inside can close.
fn fenced(failure: &Failure) -> String {
    let text: String = failure.text(false).to_string().chars().take(MARKDOWN_TEXT_MAX).collect();
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or_default();
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}text\n{text}\n{fence}")
}
