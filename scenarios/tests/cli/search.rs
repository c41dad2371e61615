//! `run`, `show` and `replay`.

use crate::{Shell, text};

#[test]
fn the_digest_depends_on_the_seeds_and_not_on_the_jobs() {
    let shell = Shell::new();
    let digest = |options: &str| shell.json(0, &format!("run wal {options}"))["digest"].clone();
    let first = digest("--seeds 200 --jobs 1");
    assert_eq!(first, digest("--seeds 200 --jobs 2"));
    // This runs each seed twice in one process, recorded.
    assert_eq!(first, digest("--seeds 200 --jobs 3 --check-determinism"));
    assert_ne!(first, digest("--seeds 200 --start 1"));
    let replayed =
        |options: &str| shell.json(0, &format!("replay wal:3 {options}"))["digest"].clone();
    assert_eq!(replayed(""), replayed("--trace all"));
}

#[test]
fn a_search_stops_at_the_lowest_failing_seed_whatever_the_jobs() {
    let shell = Shell::new();
    let search = "run --bug wal-no-checksum --no-shrink --start 100";
    let all = shell.json(1, &format!("{search} --seeds 400 --keep-going"));
    assert!(all["seeds"] == 400 && all["failed"].as_u64() > Some(1));
    let [one, five] = [1, 5].map(|jobs| shell.json(1, &format!("{search} --jobs {jobs}")));
    assert_eq!((&one["digest"], &one["failures"]), (&five["digest"], &five["failures"]));
    assert_eq!(one["failures"][0]["id"], all["failures"][0]["id"]);
    assert!(one["failures"][0]["report"].is_null());
}

#[test]
fn the_replay_line_works_as_pasted_and_carries_the_options() {
    let shell = Shell::new();
    let options =
        "--faults power-loss,kill --set profile=EXT4 --set early_ack=true --out \"it's here\"";
    let failure =
        &shell.json(1, &format!("run --bug wal-barrier-skipped {options}"))["failures"][0];
    let replay = text(&failure["replay"]);
    assert!(
        replay.ends_with("--faults kill,power-loss --set profile=ext4 --set early_ack=true"),
        "{replay}"
    );
    let again: serde_json::Value =
        serde_json::from_str(&shell.line(&format!("{replay} --json")).out).unwrap();
    assert_eq!(again["failures"][0]["message"], failure["message"]);

    let case = std::fs::read_to_string(shell.dir().join(text(&failure["case"]))).unwrap();
    let case: serde_json::Value = serde_json::from_str(&case).unwrap();
    assert_eq!(case["options"]["set"]["profile"], "ext4");
    assert!(shell.dir().join(text(&failure["report"])).starts_with(shell.dir().join("it's here")));
}

#[test]
fn narrowed_faults_are_the_only_ones_and_the_others_show_as_zero() {
    let faults = &Shell::new().json(0, "run wal --seeds 30 --faults kill")["faults"];
    let fired: Vec<&String> = faults
        .as_object()
        .unwrap()
        .iter()
        .filter(|(_, n)| **n != 0)
        .map(|(kind, _)| kind)
        .collect();
    assert_eq!(fired, ["kill"]);
    assert_eq!(faults["power-loss"], 0);
}

#[test]
fn a_trace_can_be_filtered_and_stopped() {
    let shell = Shell::new();
    let replay = "replay wal:3 --faults none --set noop_region=0";
    let disk = shell.run(&format!("{replay} --trace disk")).out;
    let rename = disk.lines().find(|line| line.contains("rename wal/000001.tmp")).unwrap();
    assert!(rename.contains(" ms  node-1 ") && !disk.contains(" op "), "{disk}");
    assert!(
        shell
            .run(&format!("{replay} --trace crashlab_core=debug"))
            .out
            .contains("opened at entry 0")
    );

    let number = rename.split_whitespace().next().unwrap();
    let state = shell.run(&format!("{replay} --until '{number}'")).out;
    assert!(state.contains("unsynced: the rename of wal/000001.tmp to wal/000001.log"), "{state}");
}

#[test]
fn calls_to_services_have_a_line_and_a_cause_and_services_are_not_down() {
    let shell = Shell::new();
    let trace = shell.run("replay binlog:1 --faults none --trace remote,probe").out;
    for (words, place) in [
        ("to meta: commit", "(core/src/"),
        ("send to data-", "(core/src/"),
        (" probe ", "(core/src/"),
        ("from scenario: commit", "[after #"),
    ] {
        let line = trace.lines().find(|line| line.contains(words)).unwrap();
        assert!(line.contains(place), "{line}");
    }
    let state = shell.run("replay binlog:1 --faults none --until 50").out;
    assert!(state.contains("meta: a service, healthy") && !state.contains("down"), "{state}");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let ran = Shell::new().line("(crashlab replay wal:3 --trace; echo $? >&2) | true");
    assert_eq!(ran.errors, "0\n");
}

#[test]
fn help_and_list() {
    let shell = Shell::new();
    insta::assert_snapshot!("help", shell.run("--help").out + "\n" + &shell.run("run --help").out);
    insta::assert_snapshot!("list", shell.run("list").out);
}
