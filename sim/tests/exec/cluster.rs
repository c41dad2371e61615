//! `cluster`, on a small server that keeps a set.

use std::fs;
use std::process::{Command, Stdio};

use crate::{Home, Ran, is_running, program, specimen};

const ADAPTER: &str = "run = '$SPECIMEN adapter'\nmodel = 'set'";
const SCRIPT: &str = r#"run = 'for n in 1 2 3 4; do $SPECIMEN add a $n > /dev/null && echo $n; sleep 0.3; done'
check = 'set=$($SPECIMEN add a 0); for n in $(cat "$CRASHLAB_ACKS"); do echo "$set" | grep -q $n || exit; done'"#;
const SOUND: &str = "exec $SPECIMEN server sync-first";
const FAULTY: &str = "exec $SPECIMEN server reply-first";

impl Home {
    fn describe_cluster(&self, node: &str, client: &str) {
        let text = format!(
            "keep-variables = ['SPECIMEN', 'OUT']\n[[nodes]]\nnames = ['a']\nsetup = 'mkdir set'\nrun = '''{node}'''\n[client]\n{client}\n"
        );
        fs::write(self.path("set.toml"), text).unwrap();
    }

    /// Runs `cluster`, which must exit with `status`.
    fn cluster(&self, status: i32, options: &str) -> Ran {
        let ran = self.run(&Vec::from_iter(
            ["cluster", "set.toml"].into_iter().chain(options.split_whitespace()),
        ));
        assert_eq!(ran.status, status, "{options}: {:#}{}", ran.json, ran.errors);
        ran
    }
}

fn home_with(node: &str, client: &str) -> Home {
    let home = Home::new();
    home.describe_cluster(node, client);
    home
}

#[test]
fn a_reply_before_its_sync_is_found_shrunk_and_replayed() {
    let home = home_with(FAULTY, ADAPTER);
    let found = home.cluster(1, "--seeds 300");
    let failure = &found.json["failures"][0];
    assert_eq!(failure["invariant"], "linearizable");
    assert!(failure["steps"].as_u64().unwrap() <= 4, "{failure:#}");
    let case = failure["case"].as_str().unwrap();
    assert!(fs::read_to_string(home.path(case)).unwrap().contains(&specimen()));
    assert_eq!(
        home.cluster(1, &format!("--replay {case}")).each("message"),
        found.each("shrunk_message")
    );
    assert!(home.run(&["replay", case]).errors.contains("cluster FILE --replay"));

    home.describe_cluster(SOUND, ADAPTER);
    assert!(
        home.cluster(0, &format!("--replay {case}"))
            .errors
            .contains("set.toml is not what the case was saved with")
    );
}

#[test]
fn a_script_and_its_check_find_the_same() {
    let found = home_with(FAULTY, SCRIPT).cluster(1, "--seeds 300 --faults slow-disk,power-loss");
    assert_eq!(found.each("invariant"), ["check"]);
    let cause = found.each("cause")[0];
    assert!(cause.contains("power loss on a") || cause.contains("the name set/"), "{cause}");
}

#[test]
fn a_sound_server_passes_every_kind_of_fault_with_one_digest() {
    let home = home_with(SOUND, ADAPTER);
    let [one, two] =
        ["1", "2"].map(|jobs| home.cluster(0, &format!("--seeds 150 --jobs {jobs}")).json);
    assert_eq!(one["digest"], two["digest"]);
    let unfired = one["faults"].as_object().unwrap().iter().filter(|(_, fired)| **fired == 0);
    // The server reads no file, writes no byte sends no datagram and has one thread.
    let unfired = Vec::from_iter(unfired.map(|(kind, _)| kind.as_str()));
    assert_eq!(unfired, ["datagram-loss", "read-error", "short-write", "stall", "write-error"]);
    home_with(SOUND, SCRIPT).cluster(0, "--seeds 30");
}

#[test]
fn a_seed_is_the_same_whatever_the_length_of_the_path() {
    let home = home_with(SOUND, SCRIPT);
    let digest = |path: &str| {
        let output = home
            .command(&["cluster", "set.toml", "--replay", "3"])
            .env("PATH", path)
            .output()
            .unwrap();
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["digest"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert_eq!(digest("/usr/bin:/bin"), digest("/no/such:/nor/this:/usr/bin:/bin"));
}

#[test]
fn the_case_of_the_first_format_still_replays() {
    let case = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/exec/cluster-case-1.json");
    let ran = home_with(FAULTY, ADAPTER).run(&["cluster", "set.toml", "--replay", case]);
    assert_eq!(ran.each("invariant"), ["linearizable"], "{}", ran.errors);
}

#[test]
fn shards_merge_into_the_whole() {
    let home = home_with(SOUND, ADAPTER);
    let whole = home.cluster(0, "--seeds 8").json;
    (0..2).for_each(|shard| {
        _ = home.cluster(0, &format!("--seeds 8 --shard {shard}/2 --out {shard}"))
    });
    assert_eq!(home.run(&["merge", "0", "1", "--out", "all"]).json["digest"], whole["digest"]);
    assert!(home.path("all/junit.xml").exists());
}

#[test]
fn a_node_that_cannot_start_again_is_a_failure_with_its_log() {
    let node = format!("mkdir lock || {{ echo the lock is held; exit 7; }}; sync; {SOUND}");
    let found = home_with(&node, ADAPTER).cluster(1, "--seeds 20 --faults kill");
    assert_eq!(found.each("invariant"), ["stays-up"]);
    assert!(found.each("message")[0].contains("status 7"));
    assert!(found.json["failures"][0]["logs"].to_string().contains("the lock is held"));
}

#[test]
fn the_chain_has_the_history_of_a_file_that_a_program_names_without_its_folder() {
    let first = "echo > state/manifest.txt; sync; rm state/manifest.txt; touch 1 2 3 4 5 6 7 8 9";
    let later = "echo manifest.txt is missing; exit 7";
    // Only `b` fails, and `a` changes its own file of that name later.
    let healthy = "mkdir state; (sleep 1; echo > state/manifest.txt) &";
    let faulty = format!("if mkdir state; then {first}; else {later}; fi; sync");
    let node = format!("if [ $NODE = a ]; then {healthy} else {faulty}; fi; {SOUND}");
    let home = home_with(&node, SCRIPT);
    let file = fs::read_to_string(home.path("set.toml")).unwrap();
    fs::write(home.path("set.toml"), file.replace("['a']", "['a', 'b']")).unwrap();
    let found = home.cluster(1, "--seeds 20 --faults kill");
    let chain = &found.json["failures"][0]["chain"];
    assert!(chain.to_string().contains("remove_file state/manifest.txt"), "{chain:#}");
}

#[test]
fn a_later_version_that_cannot_read_the_files_of_the_earlier_one_is_found() {
    let upgrading_to = |later: &str| {
        home_with(&format!("echo 1 > format; sync; {SOUND}'''\nupgrade = '''{later}"), ADAPTER)
    };
    upgrading_to(SOUND).cluster(0, "--seeds 6 --faults upgrade");
    let strict = format!("grep 2 format || {{ echo unknown format; exit 7; }}; {SOUND}");
    let found = upgrading_to(&strict).cluster(1, "--seeds 6 --faults upgrade");
    assert_eq!(found.each("invariant"), ["stays-up"]);
    assert!(found.json["failures"][0]["shrunk_steps"].to_string().contains("upgrade on a"));
}

#[test]
fn a_node_that_lives_for_a_while_each_time_does_not_stay_up() {
    let found = home_with("timeout 5 $SPECIMEN server sync-first", ADAPTER)
        .cluster(1, "--seeds 20 --no-shrink");
    assert_eq!(found.each("invariant"), ["stays-up"]);
}

#[test]
fn the_client_waits_for_a_node_that_starts_slowly() {
    let found =
        home_with(&format!("sleep 20; {FAULTY}"), ADAPTER).cluster(1, "--seeds 100 --no-shrink");
    assert_eq!(found.each("invariant"), ["linearizable"]);
}

#[test]
fn a_service_that_never_answers_again_does_not_converge() {
    let node = format!("test -e used && exec sleep 9999; touch used; sync; {SOUND}");
    assert_eq!(
        home_with(&node, ADAPTER)
            .cluster(1, "--seeds 20 --faults kill --no-shrink")
            .each("invariant"),
        ["converges"]
    );
}

#[test]
fn a_run_that_could_not_fail_or_cannot_start_cannot_tell() {
    for (node, client, cause) in [
        ("exit 3", ADAPTER, "a node does not stay up"),
        ("sleep 9999 &", ADAPTER, "must stay in the foreground"),
        (SOUND, "run = 'true'", "neither the client nor the check reaches a node"),
        (SOUND, "run = 'no-such-client'", "exits with status 127"),
        ("sleep 9999", "run = 'bash -c \"echo > /dev/udp/a/9\"'", "reaches a node"),
        (
            SOUND,
            "run = '$SPECIMEN add a 1 >&2'\ncheck = 'eval cat \\$CRASHLAB_AC\"\"KS'",
            "the client prints nothing",
        ),
        (SOUND, "run = 'read op; echo hello'\nmodel = 'set'", "must print a line such as"),
        (
            SOUND,
            r#"run = "while read op; do echo '{\"outcome\": \"ok\"}'; done"
model = 'set'"#,
            "not of the model's type",
        ),
        ("$SPECIMEN call 68", ADAPTER, "absent-calls = [\"msgget\"]"),
    ] {
        let errors = home_with(node, client).cluster(3, "--seeds 5").errors;
        assert!(errors.contains(cause), "{node}: {errors}");
    }
}

#[test]
fn a_call_can_be_declared_absent() {
    let home = home_with(&format!("$SPECIMEN call 68 && {SOUND}"), ADAPTER);
    let text = fs::read_to_string(home.path("set.toml")).unwrap();
    // Some editors save a file like this.
    fs::write(
        home.path("set.toml"),
        format!("\u{feff}absent-calls = ['msgget']\n{text}").replace('\n', "\r\n"),
    )
    .unwrap();
    home.cluster(0, "--seeds 2");
}

#[test]
fn the_processors_own_randomness_is_detected() {
    if std::is_x86_feature_detected!("rdrand") {
        let found =
            home_with(&format!("$SPECIMEN rdrand; {SOUND}"), ADAPTER).cluster(3, "--seeds 2");
        assert_eq!(found.each("invariant"), ["deterministic"]);
        assert!(found.each("message")[0].contains("the first call that differs"));
    }
}

#[test]
fn a_program_that_asks_is_offered_no_randomness() {
    if fs::read_to_string("/proc/cpuinfo").unwrap().contains("cpuid_fault") {
        let node = format!("$SPECIMEN rdrand-if-offered || exit; {SOUND}");
        home_with(&node, ADAPTER).cluster(0, "--seeds 2");
    }
}

#[test]
fn a_thread_that_spins_is_parked_in_the_same_way_each_time() {
    let node = format!("{SOUND} & $SPECIMEN spin && $SPECIMEN poll && echo spun; wait");
    let ran = home_with(&node, ADAPTER)
        .cluster(0, "--replay 1 --faults none --check-determinism --trace log");
    assert!(ran.errors.contains("spun"), "{}", ran.errors);
}

#[test]
fn a_node_reaches_neither_the_files_nor_the_processes_of_the_machine() {
    let mut bystander = Command::new("sleep").arg("600").spawn().unwrap();
    let node =
        format!("echo x > $OUT/outside; rm $OUT/set.toml; kill -9 {}; {SOUND}", bystander.id());
    let home = home_with(&node, ADAPTER);
    let log = home.cluster(0, "--replay 0 --faults none --trace log").errors;
    let was_spared = bystander.try_wait().unwrap().is_none();
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
    assert!(was_spared && log.contains("No such process"), "{log}");
    assert!(home.path("set.toml").exists() && !home.path("outside").exists());
}

#[test]
fn a_replay_stops_at_an_event_and_hands_its_process_over() {
    let home = home_with(SOUND, ADAPTER);
    let trace = home.cluster(0, "--replay 1 --faults none --trace").errors;
    let event = trace
        .lines()
        .find(|line| line.contains("sync_dir set"))
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap();
    let state = home.cluster(0, &format!("--replay 1 --faults none --until {event}")).json["state"]
        .to_string();
    assert!(state.contains("`specimen`") && state.contains("a (10.0.0.1)"), "{state}");
    assert!(
        home.cluster(0, &format!("--replay 1 --faults none --break {event}"))
            .errors
            .contains("gdb -p ")
    );
}

#[test]
fn an_interrupt_leaves_nothing_behind() {
    let word = "987.654";
    let home = home_with(&format!("sleep {word} & {SOUND}"), ADAPTER);
    let mut search = home
        .command(&["cluster", "set.toml", "--time", "10m", "--out", "out"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    while !home.path("out/campaign.json").exists() || !is_running(word) {
        assert!(search.try_wait().unwrap().is_none());
    }
    Command::new("sh").args(["-c", &format!("kill -INT {}", search.id())]).status().unwrap();
    search.wait().unwrap();
    assert!(!is_running(word));
    assert_eq!(home.path("scratch").read_dir().unwrap().count(), 0);
}

#[test]
fn a_sandbox_that_forbids_fixed_addresses_is_told_the_cure() {
    let home = home_with(SOUND, ADAPTER);
    let mut command = Command::new(specimen());
    let output = command
        .arg("as-in-docker")
        .arg(program())
        .args(["cluster", "set.toml"])
        .current_dir(home.path(""))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(String::from_utf8_lossy(&output.stderr).contains("seccomp=unconfined"));
}
