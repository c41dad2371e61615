//! Case files and the corpus.

use crate::{Shell, text, workspace};

fn fixture() -> String {
    std::fs::read_to_string(workspace("scenarios/tests/fixtures/case-v1.json")).unwrap()
}

#[test]
fn a_case_of_format_1_replays_however_it_was_saved_with_a_remark() {
    let (shell, case) = (Shell::new(), fixture());
    let wide = [0xfeff].into_iter().chain(case.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}\r\n{}\r\n", case.replace('\n', "\r\n")).into_bytes();
    for bytes in [case.clone().into_bytes(), windows, wide] {
        std::fs::write(shell.dir().join("my case.JSON"), bytes).unwrap();
        let ran = shell.run("replay 'my case.JSON'");
        assert_eq!(ran.status, 1, "{}", ran.errors);
        assert!(
            ran.out.contains("durability-barrier")
                && ran.out.contains("crashlab replay 'my case.JSON'")
        );
        assert!(ran.errors.contains("this case was saved by build"), "{}", ran.errors);
    }
    shell.json(0, "replay 'my case.JSON' --bug none");
}

#[test]
fn a_bad_case_gets_a_clear_error() {
    let (shell, case) = (Shell::new(), fixture());
    let edited = |from: &str, to: &str| {
        assert!(case.contains(from), "{from}");
        case.replacen(from, to, 1)
    };
    for (contents, cause) in [
        (String::new(), "the case is empty"),
        (case[..case.len() / 2].to_owned(), "cut short"),
        ("seed: 17".to_owned(), "not valid JSON"),
        ("[1]".to_owned(), "no `format` version"),
        ("[".repeat(100_000), "recursion limit"),
        (case.clone() + &" ".repeat(32 << 20), "at most 32 MiB"),
        (edited("\"format\": 1", "\"format\": 2, \"new\": 1"), "format 2, from a later version"),
        (edited("\"wal:", "\"wall:"), "nearest is `wal`"),
        (edited("\"faults\"", "\"fault\""), "unknown field `fault`"),
        (edited("\"flush\"", "\"flsuh\""), "unknown variant `flsuh`"),
        (edited("\"queue_depth\": 64", "\"queue_depth\": 0"), "must be from 1 to"),
        (edited("\"size\": 600", "\"size\": 4000000000"), "a write is above"),
        (edited("\"id\": 2", "\"id\": 1"), "two steps have the id 1"),
        (edited("\"node-1\"", "\"node-9\""), "no short write on \"node-9\""),
        (edited("\"step\": 2", "\"step\": 77"), "step 77, which is not in the plan"),
    ] {
        std::fs::write(shell.dir().join("case.json"), contents).unwrap();
        shell.refuses("replay case.json", cause);
    }
    shell.refuses("show /dev/zero", "at most 32 MiB");
}

#[test]
fn check_fails_on_a_case_that_has_stopped_biting_and_refresh_mends_it() {
    let shell = Shell::new();
    assert_eq!(shell.line(&format!("cp -r '{}' seeds", workspace("seeds").display())).status, 0);
    let toothless = fixture().replace("\"early_ack\": true", "\"early_ack\": false");
    std::fs::write(shell.dir().join("seeds/wal/wal-barrier-skipped.json"), toothless).unwrap();
    std::fs::remove_file(shell.dir().join("seeds/wal/wal-ack-before-sync.json")).unwrap();
    let ran = shell.line("cd seeds/wal && crashlab corpus check");
    assert_eq!(ran.status, 1);
    let status_of =
        |name: &str| ran.out.lines().find(|line| line.contains(name)).unwrap().split(' ').next();
    assert_eq!(
        [status_of("barrier-skipped"), status_of("ack-before")],
        [Some("stale"), Some("missing")]
    );
    shell.json(0, "corpus refresh");
    shell.json(0, "corpus check");
}

#[test]
fn add_saves_a_shrunk_case_and_replaces_none() {
    let shell = Shell::new();
    let found = shell.json(1, "run --bug wal-ack-before-sync --no-shrink");
    let add = format!("corpus add {} --corpus mine", text(&found["failures"][0]["id"]));
    let path = shell.json(0, &add)["cases"][0]["path"].clone();
    assert_eq!(path, "mine/wal/wal-ack-before-sync.json");
    assert!(shell.json(1, &format!("replay {path}"))["failures"][0]["steps"].as_u64() < Some(4));
    shell.refuses(&format!("{add} --name wal-ack-before-sync"), "exists");
    shell.refuses(&format!("{add} --name ../out"), "letters, digits");
    shell.refuses("corpus add wal:1 --corpus mine", "does not fail");
}

#[test]
fn waits_that_a_case_asks_for_are_no_deadlock() {
    let shell = Shell::new();
    // An operation pauses for 70 minutes, or the node stays down that long once the workload is over.
    for (short, long) in
        [("\"pause_us\": 100", "\"pause_us\""), ("\"lasts_us\": 1000", "\"lasts_us\"")]
    {
        let case = fixture().replacen(short, &format!("{long}: 4200000000"), 1);
        assert_ne!(case, fixture());
        std::fs::write(shell.dir().join("case.json"), case).unwrap();
        shell.json(0, "replay case.json --bug none");
    }
    let mut case = shell.json(0, "show scheduler:1 --faults none");
    let pause = r#"{"id": 9999, "kind": "pause", "target": "node-1", "after": "end",
        "when": {"time_us": 0}, "lasts_us": 400000000, "seed": 0}"#;
    case["plan"]["faults"] = serde_json::from_str(&format!("[{pause}]")).unwrap();
    let mut edited: serde_json::Value = serde_json::from_str(&fixture()).unwrap();
    (edited["id"], edited["plan"]) = (case["id"].take(), case["plan"].take());
    std::fs::write(shell.dir().join("case.json"), edited.to_string()).unwrap();
    shell.json(0, "replay case.json");
}

#[test]
fn a_case_of_an_explorer_is_sent_to_its_test() {
    let case = workspace("sim/tests/fixtures/explorer-case-v1.json");
    Shell::new().refuses(&format!("replay '{}'", case.display()), "CRASHLAB_CASE");
}
