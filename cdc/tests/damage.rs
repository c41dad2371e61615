//! `local` on files that have been lost, restored, cut short or mixed up, and under other mishaps.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "these tests need only a part of it")]
mod harness;

use std::net::TcpStream;
use std::process::Command;

use harness::{Ran, Server, creation, eventually, rows, run, succeed};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A directory in which `local` has replicated one row of the table `s.a`, and has stopped.
struct Installation(TempDir);

impl Installation {
    fn new() -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        this.session(|| {
            this.succeed("write --dir data", creation("s.a"));
            this.put("s.a", 1);
        });
        this
    }

    fn start(&self, options: &str) -> Server {
        let mut server = Server::start(self.0.path(), "local", &format!("local data {options}"));
        server.logged("ready");
        server
    }

    /// Runs `local` until what `work` has written is in the sink.
    fn session(&self, work: impl FnOnce()) {
        let mut server = self.start("");
        work();
        // The second wait lets the slot pass the first one's checkpoint.
        (0..2).for_each(|_| _ = self.succeed("consume --dir data", ""));
        server.signal("TERM");
        assert!(server.child.wait().unwrap().success());
    }

    fn succeed(&self, words: &str, input: impl AsRef<[u8]>) -> Ran {
        succeed(self.0.path(), words, input)
    }

    fn fails_with(&self, words: &str, reason: &str) {
        let ran = run(self.0.path(), words, "");
        assert!(ran.status == 1 && ran.errors.contains(reason), "{words}: {}", ran.errors);
        assert_eq!(ran.out, "");
    }

    fn put(&self, table: &str, id: i64) {
        let line = json!({ "table": table, "put": { "id": id, "v": "x" } });
        self.succeed("write --dir data", line.to_string());
    }

    fn shell(&self, script: &str) {
        let status = Command::new("sh").args(["-ec", script]).current_dir(self.0.path()).status();
        assert!(status.unwrap().success(), "{script}");
    }

    /// The table and the key of each row in the sink.
    fn consumed(&self) -> Vec<String> {
        let rows = rows(&self.succeed("consume --dir data", ""));
        rows.into_keys().map(|(table, id)| format!("{table}:{id}")).collect()
    }

    /// Waits until the changefeed is shown as failing, and gives the reason.
    fn failure(&self) -> String {
        eventually("the changefeed to fail", || {
            let status = self.succeed("status --dir data --json", "").out;
            let status: Value = serde_json::from_str(&status).unwrap();
            Some(status["changefeeds"][0]["errors"][0]["message"].as_str()?.to_owned())
        })
    }
}

/// Tries the cases side by side, since they spend most of their time waiting for a server.
fn try_each<Case: Send>(cases: [Case; 3], test: impl Fn(Case) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}

#[test]
fn a_table_that_has_lost_commits_is_named_and_can_start_again_from_what_is_left() {
    let damages = [
        "rm -r data/node/regions/1",
        "rm data/node/regions/1/MANIFEST",
        "truncate -s 200 data/node/wal/000001.log",
    ];
    try_each(damages, |damage| {
        let local = Installation::new();
        local.shell(damage);
        local.fails_with("local data", "has lost commits of table 1 (s.a)");
        local.fails_with("local data", "--accept-loss");

        drop(local.start("--accept-loss"));
        local.session(|| local.put("s.a", 2));
        assert_eq!(local.consumed(), ["s.a:1", "s.a:2"], "{damage}");
    });
}

#[test]
fn an_older_meta_store_is_refused_and_a_new_table_inherits_no_rows() {
    let local = Installation::new();
    local.shell("cp -a data/meta backup");
    local.session(|| {
        local.succeed("write --dir data", creation("s.first"));
        local.put("s.first", 7);
    });
    local.shell("rm -r data/meta; mv backup data/meta");
    local.fails_with("local data", "is ahead of its meta store");

    let _server = local.start("--accept-loss");
    assert!(local.failure().contains("ahead of the meta store"));
    local.succeed("changefeed resume default --dir data --accept-loss", "");
    local.succeed("write --dir data", creation("s.second"));
    local.put("s.second", 7);
    assert_eq!(local.consumed(), ["s.a:1", "s.second:7"]);
    local.shell("grep -q INSERT data/out/sink/s/second/*/*/CDC*.json");
}

#[test]
fn a_destination_that_is_not_as_it_was_left_fails_the_changefeed_until_that_is_accepted() {
    let damages = [
        ("rm -r data/out/sink", "local://sink has lost"),
        ("rm -r data/out/sink; mv backup data/out/sink", "local://sink has lost"),
        ("rm -r data/out/redo", "local://redo has lost"),
    ];
    try_each(damages, |(damage, reason)| {
        let local = Installation::new();
        local.shell("cp -a data/out/sink backup");
        local.session(|| local.put("s.a", 2));
        local.shell(damage);
        let _server = local.start("");
        local.put("s.a", 3);
        assert!(local.failure().contains(reason), "{damage}: {}", local.failure());
        local.fails_with("consume --dir data --timeout 500ms", reason);

        local.succeed("changefeed resume default --dir data --accept-loss", "");
        assert_eq!(local.consumed(), ["s.a:1", "s.a:2", "s.a:3"], "{damage}");
    });
}

#[test]
fn the_sink_of_another_installation_is_never_written_to() {
    let (local, other) = (Installation::new(), Installation::new());
    let foreign = other.0.path().join("data/out/sink").display().to_string();
    local.shell(&format!("rm -r data/out/sink; cp -a '{foreign}' data/out"));
    let _server = local.start("");
    assert!(local.failure().contains("has been written by another changefeed"));
    local.fails_with("changefeed resume default --dir data --rebuild", "another changefeed");
    local.put("s.a", 2);
    local.fails_with("consume --dir data --timeout 2s", "another changefeed");
    local.shell(&format!("diff -r '{foreign}' data/out/sink"));
}

#[test]
fn a_consumer_notices_a_file_that_is_missing_or_changed() {
    let local = Installation::new();
    local.shell("cp -a data/out/sink backup");
    for (damage, reason) in [
        ("rm data/out/sink/s/a/*/*/CDC*.json", "has lost the data file s/a/"),
        ("truncate -s 0 data/out/sink/s/a/*/*/CDC*.json", "has lost the data file s/a/"),
        ("rm data/out/sink/s/a/meta/*", "has lost the schema file s/a/meta/"),
        ("rm -r data/out/sink/s/a", "has lost the schema file s/a/meta/"),
        ("find data/out/sink -name a -prune -exec rm -r {} +", "has lost the schema file s/a/"),
        (
            "find data/out/sink -name '20??-??-??' -prune -exec rm -r {} +",
            "has lost the data file s/a/",
        ),
        ("rm -r data/out/sink/meta", "has lost the record of"),
        (
            r#"sed -i 's/"x"/"y"/' data/out/sink/s/a/*/*/CDC*.json"#,
            "has changed since it was recorded",
        ),
    ] {
        local.shell(&format!("rm -r data/out/sink; cp -a backup data/out/sink; {damage}"));
        local.fails_with("consume --dir data", reason);
        local.fails_with("redo apply --dir data", reason);
    }
}

#[test]
fn a_backup_that_is_copied_over_newer_files_is_noticed_and_can_be_rebuilt() {
    let local = Installation::new();
    local.shell("cp -a data backup");
    local.session(|| local.put("s.a", 2));
    // The claims alone must show it, as they do when no checkpoint has come in between.
    local.shell("rm -r data/meta data/node data/out/sink/meta/v1/checkpoints data/out/sink/meta/v1/rows; cp -a backup/. data");
    let _server = local.start("");
    assert!(local.failure().contains("claimed by a copy of this installation"));
    local.succeed("changefeed resume default --dir data --rebuild", "");
    assert_eq!(local.consumed(), ["s.a:1"]);
}

#[test]
fn a_backup_of_a_running_process_or_from_before_a_rebuild_is_noticed_too() {
    for rebuilds in [false, true] {
        let local = Installation::new();
        let server = local.start("");
        local.put("s.a", 2);
        local.consumed();
        server.signal("STOP");
        local.shell("cp -a data backup");
        server.signal("CONT");
        if rebuilds {
            local.succeed("changefeed resume default --dir data --rebuild", "");
        }
        local.put("s.a", 3);
        (0..2).for_each(|_| _ = local.consumed());
        drop(server);
        local.shell("rm -r data/meta data/node; cp -a backup/. data");
        let _server = local.start("");
        assert!(local.failure().contains("ahead of the meta store"));
        local.succeed("changefeed resume default --dir data --rebuild", "");
        assert_eq!(local.consumed(), ["s.a:1", "s.a:2"]);
    }
}

#[test]
fn a_backup_that_is_less_than_a_checkpoint_old_is_noticed() {
    let local = Installation::new();
    let server = local.start("");
    local.consumed();
    server.signal("STOP");
    local.shell("cp -a data backup");
    server.signal("CONT");
    local.put("s.a", 2);
    local.consumed();
    drop(server);
    // These are the files of a process that was killed between the row and its checkpoint.
    local.shell("rm -r data/meta data/node data/out/sink/meta/v1/checkpoints; cp -a backup/. data");
    let _server = local.start("");
    assert!(local.failure().contains("ahead of the meta store"));
    local.succeed("changefeed resume default --dir data --rebuild", "");
    assert_eq!(local.consumed(), ["s.a:1"]);
}

#[test]
fn a_single_redo_log_that_is_lost_or_emptied_is_named() {
    let local = Installation::new();
    // The sink takes no row for ten minutes, so only the redo log has this one.
    let mut server = local.start("");
    let uris = "--sink local://slow?flush-interval=10m --redo local://logs";
    local.succeed("write --dir data", json!({ "table": "s.a", "drop": true }).to_string());
    local.succeed(&format!("changefeed create slow --dir data {uris}"), "");
    local.succeed("write --dir data", creation("s.b"));
    local.put("s.b", 2);
    let apply = format!("redo apply --dir data {uris}");
    eventually("the row to be logged", || {
        run(local.0.path(), &apply, "").out.contains("s.b").then_some(())
    });
    server.child.kill().unwrap();
    for damage in ["truncate -s 0", "rm", "rm -rf data/out/logs/record"] {
        local.shell(&format!("{damage} data/out/logs/*_row_*"));
        local.fails_with(&apply, "has lost all or part of");
    }
    // A new owner must not count what is left as all that there was.
    let _server = local.start("");
    local.put("s.b", 3);
    local.consumed();
    local.fails_with(&apply, "has lost all or part of");
}

#[test]
fn damage_to_the_record_itself_is_an_error_that_a_rebuild_cures() {
    for (damage, reason) in [
        ("sed -i 's/\"checkpoint-ts\":4/\"checkpoint-ts\":5/' metadata", "checksum"),
        ("find s -name CDC.index -delete; find meta -name 'CDC*' -delete", "the record of"),
        (": > meta/v1/claims/00000000000000000001; mkdir old; mv s old", "has lost"),
    ] {
        let local = Installation::new();
        local.shell(&format!("cd data/out/sink; {damage}"));
        local.fails_with("redo apply --dir data", reason);
        let _server = local.start("");
        local.succeed("changefeed resume default --dir data --rebuild", "");
        assert_eq!(local.consumed(), ["s.a:1"], "{damage}");
    }
}

#[test]
fn a_redo_log_that_is_emptied_under_its_writer_or_is_another_sinks_is_not_applied() {
    let local = Installation::new();
    let server = local.start("");
    local.succeed("changefeed create f --dir data --sink local://f", "");
    local.succeed("consume --dir data --sink local://f", "");
    let mixed = run(local.0.path(), "redo apply --dir data --sink local://f", "");
    assert!(mixed.status == 2 && mixed.errors.contains("not that of the sink"), "{}", mixed.errors);

    server.signal("STOP");
    local.shell("rm -r data/out/redo/*");
    server.signal("CONT");
    local.put("s.a", 2);
    assert!(local.failure().contains("local://redo has lost"));
}

#[test]
fn a_table_that_cannot_be_opened_is_named_as_the_cause_of_a_stall() {
    let local = Installation::new();
    local.shell("truncate -s 20 data/node/regions/1/MANIFEST");
    let _server = local.start("");
    let failure = local.failure();
    assert!(failure.contains("s.a cannot be read") && failure.contains("MANIFEST"), "{failure}");
}

#[test]
fn a_server_that_does_not_answer_is_not_taken_for_one_that_has_stopped() {
    let local = Installation::new();
    let server = local.start("");
    server.signal("STOP");
    local.fails_with("consume --dir data", "does not answer");
}

#[test]
fn idle_connections_do_not_lock_a_writer_out() {
    let local = Installation::new();
    let _server = local.start("");
    let endpoint = std::fs::read(local.0.path().join("data/endpoint.json")).unwrap();
    let endpoint: Value = serde_json::from_slice(&endpoint).unwrap();
    let connect = |_| TcpStream::connect(endpoint["address"].as_str().unwrap()).unwrap();
    let _idle = Vec::from_iter((0..300).map(connect));
    local.put("s.a", 2);
    assert_eq!(local.consumed(), ["s.a:1", "s.a:2"]);
}
