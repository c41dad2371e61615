//! A campaign as JUnit XML: a suite for each scenario, and a test case for each failure.

use std::path::Path;
use std::time::Duration;

use crashlab_harness::Error;
use crashlab_harness::report::Failure;
use crashlab_harness::report::stored::write_file;
use crashlab_harness::trial::TrialId;
use crashlab_harness::verdict::is_untrusted;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::{Campaign, Group, Part};

/// `caveats` say which shards are missing or unfinished.
pub(super) fn render(
    campaign: &Campaign,
    groups: &[Group],
    caveats: Vec<String>,
) -> Result<String, Error> {
    let mut report = Report::new("crashlab");
    report.set_time(Duration::try_from_secs_f64(campaign.wall_seconds()).unwrap_or_default());
    for Part { scenario, summary, .. } in &campaign.parts {
        let is_own = |failure: &&Failure| matches!(&failure.id, TrialId::Seed(id) if id.scenario == *scenario);
        let mut cases: Vec<_> =
            groups.iter().flat_map(|group| &group.failures).filter(is_own).map(failed).collect();
        if cases.is_empty() {
            let status = if summary.seeds == 0 {
                TestCaseStatus::skipped()
            } else {
                TestCaseStatus::success()
            };
            cases.push(("every invariant holds".to_owned(), status));
        }
        let mut suite = suite(scenario, cases);
        suite.set_time(Duration::from_micros(summary.cpu_micros)).add_properties([
            ("build", &*campaign.build.commit),
            ("start", &campaign.parameters.start.to_string()),
            ("seeds", &summary.seeds.to_string()),
        ]);
        report.add_test_suite(suite);
    }
    for caveat in caveats {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_message(caveat);
        report.add_test_suite(suite("campaign", vec![("every shard finishes".to_owned(), status)]));
    }
    text(&report)
}

/// Writes the result for one recorded program. `doubt` is why it cannot be trusted.
pub(crate) fn write_for_program(
    path: &Path,
    name: &str,
    failures: &[Failure],
    doubt: Option<&str>,
) -> Result<(), Error> {
    let mut cases = Vec::from_iter(failures.iter().map(failed));
    if cases.is_empty() {
        let mut status = doubt.map_or(TestCaseStatus::success(), |_| {
            TestCaseStatus::non_success(NonSuccessKind::Error)
        });
        doubt.inspect(|doubt| _ = status.set_message(*doubt));
        cases.push(("every invariant holds".to_owned(), status));
    }
    let mut report = Report::new("crashlab");
    report.add_test_suite(suite(name, cases));
    write_file(path, &text(&report)?)
}

fn text(report: &Report) -> Result<String, Error> {
    report.to_string().map_err(|error| Error::Usage(format!("cannot write JUnit XML: {error}")))
}

fn failed(failure: &Failure) -> (String, TestCaseStatus) {
    let kind = if is_untrusted(&failure.invariant) {
        NonSuccessKind::Error
    } else {
        NonSuccessKind::Failure
    };
    let mut status = TestCaseStatus::non_success(kind);
    status.set_type(&failure.invariant).set_message(&failure.message);
    status.set_description(failure.text(false).to_string());
    (format!("{} in {}", failure.invariant, failure.id), status)
}

fn suite(name: &str, cases: Vec<(String, TestCaseStatus)>) -> TestSuite {
    let mut suite = TestSuite::new(name);
    for (title, status) in cases {
        let mut case = TestCase::new(title, status);
        case.set_classname(name);
        suite.add_test_case(case);
    }
    suite
}
