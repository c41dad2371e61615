//! What `exec` finds in shell commands, and what it leaves alone.

use std::process::{Command, Stdio};
use std::time::Duration;

use crate::{Home, is_running};

const OLD: &str = "seq 1000 > f";
/// Every line that the workload has printed must be in the log.
const LOG_HAS_ACKS: &str =
    r#"test -f log && for line in $(cat "$CRASHLAB_ACKS"); do grep -qax "$line" log || exit; done"#;

#[test]
fn each_mistake_gets_its_mildest_crash_and_its_missing_sync() {
    let home = Home::new();
    for (run, profile, cause) in [
        ("seq 2000 > f", "kill", "killing the process is enough"),
        ("seq 2000 > new && mv new f", "ext4", "the file f was not synced"),
        ("seq 2000 > new && sync new && ln new other && rm f && ln other f", "kill", "killing"),
    ] {
        let ran = home.exec(1, [OLD, run, ""], &[]);
        assert!(
            ran.each("profile").contains(&profile) && ran.each("cause").concat().contains(cause),
            "{:#}",
            ran.json
        );
    }
    let passed = home.exec(0, [OLD, "seq 2000 > new && sync new && mv new f", ""], &[]).json;
    assert!(
        passed["calls"].as_u64() >= Some(4)
            && passed["images"].as_u64() > passed["crash_points"].as_u64(),
        "{passed}"
    );
}

#[test]
fn one_mistake_is_one_finding_and_two_are_two() {
    let home = Home::new();
    let ran = home.exec(
        1,
        [": > log", "for n in 1 2 3 4 5 6; do echo $n >> log; echo $n; done", LOG_HAS_ACKS],
        &[],
    );
    assert_eq!(ran.each("profile"), ["ordered"]);
    assert!(ran.each("cause")[0].contains("by `sh` (write, call"), "{}", ran.each("cause")[0]);

    let check = r#"test ! -s "$CRASHLAB_ACKS" || { grep -q x a && grep -q x b; }"#;
    let commands = [": > a; : > b", "echo x > a; echo x > b; echo done", check];
    let causes = home.exec(1, commands, &[]).each("cause").concat();
    assert!(
        causes.contains("the file a was not") && causes.contains("the file b was not"),
        "{causes}"
    );
    assert_eq!(home.exec(1, commands, &["--accept", "the file a"]).each("cause").len(), 1);
    assert_eq!(home.exec(1, commands, &["--ignore", "b"]).each("cause").len(), 1);
}

#[test]
fn syncs_of_every_kind_count() {
    let home = Home::new();
    for append in [
        "echo $n >> log && sync log",
        "echo $n >> log && sync -f log",
        "echo $n | dd of=log oflag=append,dsync conv=notrunc status=none",
    ] {
        home.exec(
            0,
            [": > log", &format!("for n in 1 2; do {append} && echo $n; done"), LOG_HAS_ACKS],
            &[],
        );
    }
    let run = "echo 1 > log && sync log && sync . && echo 1";
    home.exec(
        0,
        ["", run, &format!(r#"test ! -s "$CRASHLAB_ACKS" || {{ {LOG_HAS_ACKS}; }}"#)],
        &[],
    );
}

#[test]
fn a_failed_call_that_is_not_heeded_is_found() {
    let home = Home::new();
    let (careless, careful) =
        ("echo 1 >> log; sync log; echo 1", "echo 1 >> log && sync log && echo 1");
    home.exec(0, [": > log", careless, LOG_HAS_ACKS], &[]);
    let ran = home.exec(1, [": > log", careless, LOG_HAS_ACKS], &["--fail-calls"]);
    assert!(
        ran.json["failures"][0]["shrunk_steps"][0].as_str().unwrap().ends_with("fails"),
        "{:#}",
        ran.json
    );
    assert!(
        home.exec(0, [": > log", careful, LOG_HAS_ACKS], &["--fail-calls"]).json["failed_calls"]
            .as_u64()
            > Some(2)
    );
}

#[test]
fn a_recovery_that_is_not_safe_itself_is_found() {
    let home = Home::new();
    let commands =
        ["echo kept > f", "touch g", "text=$(cat f) && echo $text > f && test x$text = xkept"];
    assert_eq!(home.exec(1, commands, &[]).json["failures"][0]["steps"], 2);
    home.exec(0, commands, &["--no-recovery-crashes"]);
    // A check that uses up its files cannot be run twice, which is no fault of the program's.
    let ran = home.exec(0, ["echo kept > f", "touch g", "rm f"], &[]);
    assert!(ran.json["not_tried"].to_string().contains("runs twice"), "{}", ran.json);
}

#[test]
fn checks_that_get_in_each_others_way_raise_no_alarm() {
    let check = "mkdir $OUT/busy || exit; sleep 0.05; rmdir $OUT/busy; test -f f";
    let ran = Home::new().exec(
        0,
        [OLD, "touch a b c", check],
        &["--jobs", "4", "--no-recovery-crashes", "--allow", "busy"],
    );
    assert!(ran.errors.contains("one at a time"), "{}", ran.errors);
}

#[test]
fn a_check_that_hangs_fails_and_leaves_no_process() {
    let check =
        "setsid sleep 4711.1 & test -f f && while test -f g && test ! -s g; do sleep 1; done";
    let ran = Home::new().exec(
        1,
        [OLD, "echo x > g", check],
        &["--timeout", "1s", "--no-recovery-crashes"],
    );
    assert!(ran.each("message")[0].contains("does not end within 1s"));
    assert!(!is_running("4711.1"));
}

#[test]
fn nothing_is_left_after_a_signal() {
    for signal in ["INT", "KILL"] {
        let home = Home::new();
        let mut exec = home.command(&["exec", "--run", "touch f; setsid sleep 4711.2 & wait"]);
        let mut exec = exec.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let wait_until = |holds: &dyn Fn() -> bool| {
            assert!(
                (0..3_000).any(|_| {
                    std::thread::sleep(Duration::from_millis(10));
                    holds()
                }),
                "{signal}"
            )
        };
        wait_until(&|| is_running("4711.2"));
        Command::new("sh")
            .args(["-c", &format!("kill -s {signal} {}", exec.id())])
            .status()
            .unwrap();
        assert_eq!(exec.wait().unwrap().code(), (signal == "INT").then_some(3));
        wait_until(&|| {
            !is_running("4711.2") && home.path("scratch").read_dir().unwrap().count() == 0
        });
    }
}

#[test]
fn the_folder_to_start_from_is_copied_and_never_changed() {
    let home = Home::new();
    let (from, file) = (home.path("from"), home.path("from/sub/f"));
    std::fs::create_dir_all(from.join("sub")).unwrap();
    std::fs::write(&file, "old").unwrap();
    std::os::unix::fs::symlink("from", home.path("alias")).unwrap();
    std::os::unix::fs::symlink(home.path("alias/sub/f"), from.join("link")).unwrap();
    home.exec(1, ["", "echo new > link; chmod 500 sub", ""], &["--from", "from"]);
    assert_eq!(std::fs::read(&file).unwrap(), b"old");
    assert!(home.exec(2, ["", "touch f", ""], &["--from", "."]).errors.contains("--out"));
    assert!(home.exec(2, ["", "touch f", ""], &["--from", "missing"]).errors.contains("missing"));
}

#[test]
fn bad_input_and_large_traces_are_refused() {
    let home = Home::new();
    for (commands, options, cause) in [
        (["echo broken >&2; false", "touch f", ""], &[][..], "broken"),
        (["", "touch f", ""], &["--profile", "ext3"], "`ext4`"),
        (["", "touch f", ""], &["--ignore", "[a"], "not a glob"),
        (["", "truncate -s 5G f", ""], &[], "4 GiB"),
        (["", "touch f", ""], &["--timeout", "0s"], "longer than zero"),
    ] {
        let errors = home.exec(2, commands, options).errors;
        assert!(errors.contains(cause), "{errors}");
    }
}

#[test]
fn an_accepted_finding_hides_no_other_in_the_same_file() {
    let run = "for at in 0 8192; do printf B | dd of=f bs=1 seek=$at conv=notrunc status=none; done; echo done";
    let check = r#"both=$(head -c1 f)$(tail -c1 f); test -f f || exit; test $both != AB || { echo corrupt; exit 1; }
        test $both = BB || test ! -s "$CRASHLAB_ACKS" || { echo a lost commit; exit 1; }"#;
    let ran = Home::new().exec(
        1,
        ["head -c 8193 /dev/zero | tr '\\0' A > f", run, check],
        &["--accept", "a lost commit"],
    );
    assert!(
        ran.each("message")[0].contains("corrupt") && ran.json["accepted"] == 1,
        "{:#}",
        ran.json
    );
}

#[test]
fn nothing_stands_in_for_the_sync_of_a_file_that_replaces_another() {
    let home = Home::new();
    home.exec(1, [OLD, "echo new > a.tmp; mv a.tmp b.tmp; mv b.tmp f", ""], &["--ignore", "*.tmp"]);
    home.exec(1, [OLD, "echo new > new; sync -f /proc; mv new f", ""], &[]);
}

#[test]
fn a_loss_that_a_kill_would_match_is_called_a_kill() {
    let ran = Home::new().exec(
        1,
        ["echo old > a; echo old > b", "echo new > a; sync a; echo new > b; sync b", ""],
        &[],
    );
    assert!(ran.each("profile").iter().all(|profile| *profile == "kill"), "{:#}", ran.json);
}

#[test]
fn a_server_that_a_check_leaves_is_asked_to_end() {
    let home = Home::new();
    let check = r#"sh -c 'trap "touch $OUT/asked; exit" TERM; touch ready; while :; do sleep 0.01; done' &
        until test -f ready; do sleep 0.01; done; test -f f"#;
    let ran = home.exec(
        0,
        [OLD, "sh -c 'touch g; exec sleep 4711.3' & until test -f g; do :; done", check],
        &["--no-recovery-crashes", "--allow", "asked"],
    );
    assert!(
        home.path("asked").exists() && ran.errors.contains("left processes running"),
        "{}",
        ran.errors
    );
}

#[test]
fn a_finding_names_its_file_systems_whatever_the_seed() {
    let home = Home::new();
    let torn = [
        "head -c 16384 /dev/zero | tr '\\0' x > whole",
        "dd if=whole of=f bs=16k conv=fsync status=none",
        "test -f whole && { ! test -s f || cmp f whole; }",
    ];
    let zeros =
        ["printf o > f", "printf o >> f", r#"test -s f && test "$(tr -d o < f | wc -c)" = 0"#];
    let unrenamed = [
        "echo o > f",
        "mv f r && sync -d r && echo ok",
        r#"test -e r || { test -e f && ! test -s "$CRASHLAB_ACKS"; }"#,
    ];
    let reordered = ["touch x", "touch a; touch b", "test -f x && { test -f a || ! test -f b; }"];
    for (commands, expected) in
        [(torn, "ext4 xfs btrfs zfs"), (zeros, "ext4"), (unrenamed, "ext4"), (reordered, "btrfs")]
    {
        for seed in ["0", "2", "5"] {
            let ran = home.exec(1, commands, &["--start", seed, "--no-recovery-crashes"]);
            let expected = Vec::from_iter(expected.split(' '));
            assert_eq!(
                ran.json["failures"][0]["file_systems"],
                serde_json::json!(expected),
                "{:#}",
                ran.json
            );
        }
    }
}

#[test]
fn what_only_posix_allows_is_no_finding_by_default() {
    let home = Home::new();
    let commands = [
        "touch x",
        "echo 1 > log && sync log && echo 1",
        &format!(r#"test -f x && {{ ! test -s "$CRASHLAB_ACKS" || {{ {LOG_HAS_ACKS}; }}; }}"#),
    ];
    home.exec(0, commands, &[]);
    assert_eq!(home.exec(1, commands, &["--profile", "posix"]).each("profile"), ["posix"]);
}

#[test]
fn each_step_that_a_kill_leaves_half_done_is_a_cause() {
    let home = Home::new();
    let commands = [
        "for f in a b c; do echo old > $f; done",
        "for f in a b c a; do seq 9 > $f; sync $f; done",
        "test -s a && test -s b && test -s c",
    ];
    let ran = home.exec(1, commands, &[]);
    let causes = ran.each("cause");
    assert_eq!(causes.len(), 3, "{causes:#?}");
    for file in ["a", "b", "c"] {
        assert!(
            causes.concat().contains(&format!("from the truncation of {file} by")),
            "{causes:#?}"
        );
    }
    assert_eq!(home.exec(1, commands, &["--accept", "the truncation of a"]).each("cause").len(), 2);
}

#[test]
fn files_that_one_process_writes_in_bulk_have_one_cause() {
    let setup = "mkdir from to; for f in a b c d e f g; do echo $f > from/$f; done";
    let check = r#"test -d to && { ! test -s "$CRASHLAB_ACKS" || diff -r from to; }"#;
    let ran = Home::new().exec(1, [setup, "cp from/* to && echo done", check], &[]);
    assert!(
        matches!(ran.each("cause")[..], [cause] if cause.contains("writes 7 files")),
        "{:#?}",
        ran.each("cause")
    );
}

#[test]
fn the_default_check_accepts_every_complete_version() {
    let home = Home::new();
    home.exec(0, [OLD, "for n in 1 2 3; do echo $n > t; sync t; mv t f; sync .; done", ""], &[]);
    home.exec(
        0,
        [OLD, "for n in a b; do echo $n | dd of=f conv=notrunc,fsync status=none; done", ""],
        &[],
    );
    home.exec(1, [OLD, ": > f; sync f; echo new >> f; sync f", ""], &["--profile", "ordered"]);
}
