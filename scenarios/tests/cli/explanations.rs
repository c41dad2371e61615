//! `shrink` and `sweep`: from a failure to its cause.

use serde_json::Value;

use crate::{Shell, text, workspace};

fn first_failure(shell: &Shell, bug: &str) -> Value {
    shell.json(1, &format!("run --bug {bug}"))["failures"][0].clone()
}

/// The source line that a cause names.
fn line_named(cause: &str) -> String {
    let site = cause.split([' ', ',']).find(|word| word.contains(".rs:")).unwrap();
    let (file, line) = site.split_once(':').unwrap();
    let source = std::fs::read_to_string(workspace(file)).unwrap();
    source.lines().nth(line.parse::<usize>().unwrap() - 1).unwrap().to_owned()
}

#[test]
fn the_cause_names_the_file_the_source_line_and_the_missing_sync() {
    for (bug, sync, code) in [
        ("wal-dir-sync-missing", "the directory wal/ was not synced", "rename(&staging, &path)"),
        ("wal-ack-before-sync", ".log was not synced", "write_all_at(start"),
        (
            "wal-manifest-renamed-unsynced",
            "/MANIFEST was not synced",
            "write_all_at(0, manifest.encode())",
        ),
    ] {
        let failure = first_failure(&Shell::new(), bug);
        let cause = text(&failure["cause"]);
        assert!(cause.contains(sync) && cause.lines().count() == 1, "{cause}");
        assert!(line_named(cause).contains(code), "{cause}");
    }
}

#[test]
fn without_a_loss_the_cause_gives_the_events_that_touched_the_region() {
    let failure = first_failure(&Shell::new(), "wal-mark-covers-unapplied-write");
    let cause = text(&failure["cause"]);
    assert!(cause.starts_with("no lost write explains it"), "{cause}");
    assert!(
        cause.contains("events that touched region ") && cause.contains("flush region "),
        "{cause}"
    );
}

#[test]
fn shrinking_twice_gives_the_same_case() {
    let shell = Shell::new();
    let found = first_failure(&shell, "wal-retry-after-failed-sync");
    let again = shell.json(1, &format!("shrink {} --out again", text(&found["id"])));
    let read = |failure: &Value| std::fs::read(shell.dir().join(text(&failure["case"]))).unwrap();
    assert_eq!(read(&found), read(&again["failures"][0]));
    assert!(
        found["steps"].as_u64() <= Some(15)
            && found["steps"].as_u64() < again["steps_before"].as_u64()
    );
    let replayed = shell.json(1, &format!("replay {}", text(&found["case"])));
    assert_eq!(replayed["failures"][0]["message"], found["shrunk_message"]);
    assert_eq!(shell.json(0, "shrink wal:1")["failures"], Value::Array(vec![]));
}

#[test]
fn a_sweep_finds_nothing_in_a_sound_workload_and_finds_a_planted_bug() {
    let shell = Shell::new();
    let sweep = format!("sweep '{}'", workspace("scenarios/tests/fixtures/case-v1.json").display());
    let sound = shell.json(0, &format!("{sweep} --bug none"));
    let count = |field: &str| sound[field].as_u64().unwrap();
    assert!(
        count("crash_points") > 20
            && count("images") > count("crash_points")
            && count("second_crashes") > 0
    );

    let failure = &shell.json(1, &format!("{sweep} --bug wal-dir-sync-missing"))["failures"][0];
    assert!(text(&failure["cause"]).contains("the directory wal/ was not synced"), "{failure}");
    assert_eq!(shell.line(text(&failure["replay"])).status, 1);
}

#[test]
fn the_text_of_a_failure() {
    let shell = Shell::new();
    std::fs::copy(
        workspace("scenarios/tests/fixtures/case-v1.json"),
        shell.dir().join("case.json"),
    )
    .unwrap();
    // Times, offsets and lines move with every honest edit of the core.
    let filters = vec![
        (r"\n {10}", " "),
        (r"\d+\.\d ms", "[time]"),
        (r"\d+\.\.\d+", "[range]"),
        (r"\.rs:\d+", ".rs:[line]"),
        (r"build   \S+", "build   [build]"),
        (r"case-[0-9a-f]{6}", "case-[hash]"),
    ];
    insta::with_settings!({ filters => filters }, {
        insta::assert_snapshot!("failure", shell.run("shrink case.json").out);
    });
}
