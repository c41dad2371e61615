//! Runs that cannot be trusted report their ID and exit with 3. These drive the `unruly` example.

use std::process::Command;

use serde_json::Value;

/// The exit status, stdout and stderr.
fn unruly(arguments: &str) -> (i32, String, String) {
    let tests = std::env::current_exe().unwrap();
    let program = tests.ancestors().nth(2).unwrap().join("examples/unruly");
    assert!(program.exists(), "build it with `cargo build -p crashlab-sim --examples`");
    let dir = tempfile::tempdir().unwrap();
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).current_dir(dir.path()).env("CRASHLAB_WATCHDOG", "1s");
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

/// The first seed that misbehaves.
fn first_unruly(scenario: &str) -> String {
    let mut ids = (0..).map(|seed| format!("{scenario}:{seed}"));
    ids.find(|id| unruly(&format!("show {id}")).1.contains("unruly=true")).unwrap()
}

#[test]
fn a_process_wide_counter_is_reported_with_the_first_differing_event() {
    for command in [
        "run counter --start 5",
        "run counter --check-determinism",
        "replay counter:1 --check-determinism",
    ] {
        let (status, out, _) = unruly(command);
        assert_eq!(status, 3, "{out}");
        assert!(
            out.contains("not deterministic") && out.contains(" --check-determinism\n"),
            "{out}"
        );
        let line = |which: &str| out.lines().find(|line| line.contains(which)).unwrap();
        assert!(
            line("first run").contains("#2") && line("first run").ends_with("counter is 0"),
            "{out}"
        );
        assert!(line("second run").ends_with("counter is 1"), "{out}");
    }
}

#[test]
fn a_hang_or_an_abort_reports_its_id() {
    for (scenario, words) in [("hang", "without yielding"), ("abort", "aborted")] {
        let id = first_unruly(scenario);
        let (status, out, _) = unruly(&format!("run {scenario} --jobs 1 --json"));
        let failure = &serde_json::from_str::<Value>(&out).unwrap()["failures"][0];
        assert_eq!((status, failure["id"].as_str()), (3, Some(&*id)));
        assert!(failure["message"].as_str().unwrap().contains(words), "{failure}");

        let (status, out, errors) = unruly(&format!("replay {id}"));
        let printed = out + &errors;
        assert_eq!(status, 3);
        assert!(printed.contains(&id) && printed.contains(words), "{printed}");
    }
}

#[test]
fn an_abort_costs_one_seed() {
    let (status, out, _) = unruly("run abort --seeds 40 --keep-going --json");
    let summary: Value = serde_json::from_str(&out).unwrap();
    let unruly_seeds =
        (0..40).filter(|seed| unruly(&format!("show abort:{seed}")).1.contains("unruly=true"));
    assert_eq!((status, &summary["seeds"]), (3, &Value::from(40)));
    assert_eq!(summary["failed"], unruly_seeds.count());
}

#[test]
fn a_campaign_outlives_hangs_and_aborts() {
    let (status, out, _) = unruly("run hang abort --shard 0/1 --seeds 12 --json");
    let summary: Value = serde_json::from_str(&out).unwrap();
    assert_eq!((status, &summary["seeds"]), (3, &Value::from(24)));
    assert_eq!(summary["groups"].as_array().unwrap().len(), 2);
}
