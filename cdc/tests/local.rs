//! `local`, and the commands around it, as a user runs them.
#![allow(clippy::unwrap_used)]

mod harness;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use harness::{Ledger, Server, TABLES, command, creation, eventually, reached, rows, run, succeed};
use serde_json::Value;

fn start(dir: &Path, options: &str) -> Server {
    let mut server = Server::start(dir, "local", &format!("local data {options}"));
    server.logged("ready");
    server
}

#[test]
fn acknowledged_writes_survive_50_kills() {
    let (scratch, mut ledger) = (tempfile::tempdir().unwrap(), Ledger::default());
    let dir = scratch.path();
    let mut server = Some(start(dir, ""));
    succeed(dir, "write --dir data", TABLES.map(creation).concat());
    ledger.write_during(dir, "--dir data", || {
        for kill in 0..50_u64 {
            // From inside recovery to well after the first upload.
            std::thread::sleep(Duration::from_millis(if kill % 10 == 9 {
                1_500
            } else {
                kill * 37 % 300
            }));
            assert!(
                server.take().unwrap().child.try_wait().unwrap().is_none(),
                "it exited by itself"
            );
            server = Some(Server::start(dir, "local", "local data"));
        }
        server.as_mut().unwrap().logged("ready");
    });
    assert!(ledger.0.len() > 50);
    assert_eq!(rows(&succeed(dir, "consume --dir data", "")), ledger.rows_at(u64::MAX));

    let consumed = ledger.last();
    ledger.write_during(dir, "--dir data", || std::thread::sleep(Duration::from_secs(2)));
    drop(server);
    ["meta", "node", "staging"]
        .iter()
        .for_each(|part| std::fs::remove_dir_all(dir.join("data").join(part)).unwrap());
    let recovered = succeed(dir, "redo apply --dir data", "");
    assert!(reached(&recovered) >= consumed);
    assert_eq!(rows(&recovered), ledger.rows_at(reached(&recovered)));
}

#[test]
fn the_example_goes_through_and_a_bad_line_says_what_is_committed() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, mut server) = (scratch.path(), start(scratch.path(), ""));
    succeed(dir, "changefeed create csv --dir data --sink local://csv?protocol=csv", "");
    let example = std::fs::read_to_string("example.jsonl").unwrap();
    succeed(dir, "write --dir data", format!("\u{feff}{}", example.replace('\n', "\r\n\r\n")));
    let expected = std::fs::read_to_string("tests/fixtures/example-rows.jsonl").unwrap();

    let good = r#"{"table":"shop.orders","delete":{"id":99}}"#;
    let huge =
        format!(r#"{{"table":"shop.orders","put":{{"id":9,"item":"{}"}}}}"#, "x".repeat(9 << 20));
    let many = format!(r#"{{"table":"shop.orders","put":[{}]}}"#, ["{}"; 20_001].join(","));
    for (bad, reason) in [
        (r#"{"table":"shop.orders","put":[{"id":8},{"id":"x"}]}"#, r#"column "id" is BIGINT"#),
        (r#"{"table":"shop.orders","put":{"id":8,"itme":1}}"#, r#"no column "itme""#),
        (r#"{"table":"shop.none","put":{"id":8}}"#, "does not exist"),
        (r#"{"table":"shop.orders","put":"#, "EOF while parsing"),
        (r#"{"table":"shop.orders"}"#, "it needs `put`"),
        (&huge, "longer than 8 MiB"),
        (&many, "more than 20000 rows"),
    ] {
        let ran = run(dir, "write --dir data", format!("{good}\n\n{bad}\n{good}"));
        assert!(ran.status == 2 && ran.errors.contains(reason), "{}", ran.errors);
        assert!(ran.errors.contains("lines 1 to 2 are committed; line 3 is not"), "{}", ran.errors);
    }
    assert!(
        succeed(dir, "write --dir data --from-line 2", format!("{huge}\n{good}"))
            .errors
            .contains("line 2 is")
    );
    for sink in ["", "--sink local://csv?protocol=csv"] {
        assert_eq!(succeed(dir, &format!("consume --dir data {sink}"), "").out, expected);
    }

    server.signal("TERM");
    assert!(server.child.wait().unwrap().success());
    let stale = succeed(dir, "consume --dir data", "");
    assert!(stale.out == expected && stale.errors.contains("is not running"));
    std::fs::remove_dir_all(dir.join("data/meta")).unwrap();
    assert!(run(dir, "local data", "").errors.contains("its meta store is new"));
}

#[test]
fn a_dead_sink_is_shown_as_failing_and_stops_no_other_changefeed() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, _server) = (scratch.path(), start(scratch.path(), ""));
    succeed(dir, "changefeed create dead --dir data --sink local://dead", "");
    // A file where the table's folder belongs makes the store refuse every data file.
    let obstacle = dir.join("data/out/dead/a");
    std::fs::write(&obstacle, "").unwrap();
    succeed(dir, "write --dir data", creation("a.b") + r#"{"table":"a.b","put":{"id":1,"v":"x"}}"#);
    let failing = || {
        let status: Value =
            serde_json::from_str(&succeed(dir, "status --dir data --json", "").out).unwrap();
        let feeds = status["changefeeds"].as_array().unwrap().iter();
        Vec::from_iter(
            feeds.filter(|feed| feed["failing"] == true).map(|feed| feed["name"].clone()),
        )
    };
    eventually("the failure to be shown", || (failing() == ["dead"]).then_some(()));
    let status = succeed(dir, "status --dir data", "").out;
    assert!(
        status.contains("changefeed dead: failing") && status.contains("error on capture"),
        "{status}"
    );
    assert_eq!(rows(&succeed(dir, "consume --dir data", "")).len(), 1);

    std::fs::remove_file(obstacle).unwrap();
    eventually("the failure to pass", || failing().is_empty().then_some(()));
    assert_eq!(rows(&succeed(dir, "consume --dir data --sink local://dead", "")).len(), 1);
}

#[test]
fn strangers_and_mistakes_are_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, mut server) = (scratch.path(), start(scratch.path(), "--metrics 127.0.0.1:0"));
    let status = || {
        serde_json::from_str::<Value>(&succeed(dir, "status --dir data --json", "").out).unwrap()
    };
    let address =
        eventually("a capture", || Some(status()["captures"][0]["address"].as_str()?.to_owned()));
    let ask = |address: &str, request: &[u8]| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), Vec::new());
        stream.write_all(request).unwrap();
        _ = stream.read_to_end(&mut reply);
        String::from_utf8_lossy(&reply).into_owned()
    };
    assert!(ask(&address, b"GET / HTTP/1.1\r\n\r\n").contains("does not speak"));
    assert!(ask(&address, b"\0\0\0\x0bcrashlab 1 ").contains("its token"));

    for (words, reason) in [
        ("local data", "another process is using data"),
        ("local other --metrics 0.0.0.0:0", "needs a shared token"),
        ("changefeed create two --dir data --sink local://sink", "changefeed default writes there"),
        ("changefeed create two --dir data --sink s3://key:hunter2@bucket", "credentials go in"),
        ("changefeed pause none --dir data", "does not exist"),
        ("move default shop.none 1 --dir data", "does not exist"),
    ] {
        let ran = run(dir, words, "");
        assert!(
            ran.status == 2 && ran.errors.contains(reason) && !ran.errors.contains("hunter2"),
            "{}",
            ran.errors
        );
    }

    succeed(dir, "write --dir data", creation("a.b") + r#"{"table":"a.b","put":{"id":1,"v":"x"}}"#);
    succeed(dir, "rebalance default --dir data", "");
    assert_eq!(rows(&succeed(dir, "consume --dir data", "")).len(), 1);
    let exporter = server.logged("metrics at ");
    let scrape = || ask(&exporter, b"GET /metrics HTTP/1.1\r\n\r\n");
    let metrics = scrape();
    for series in ["sink_written_rows_total", "sink_row_bytes_count", "sink_open"] {
        assert!(metrics.contains(&format!("{series}{{changefeed=\"default\"}} 1\n")), "{metrics}");
    }
    assert!(metrics.contains(r#"redo_written_bytes_total{changefeed="default"}"#), "{metrics}");
    assert!(
        metrics.contains(r#"changefeed_checkpoint_seconds{changefeed="default"}"#),
        "{metrics}"
    );
    succeed(dir, "changefeed pause default --dir data", "");
    assert_eq!(status()["changefeeds"][0]["phase"], "paused");
    succeed(dir, "changefeed remove default --dir data", "");
    eventually("its metrics to go", || {
        (!scrape().contains(r#"changefeed="default""#)).then_some(())
    });
}

#[test]
fn metrics_are_served_over_http_to_holders_of_the_token() {
    let scratch = tempfile::tempdir().unwrap();
    let mut local = command(scratch.path(), "local data --metrics 127.0.0.1:0");
    let mut server = Server::spawn(scratch.path(), "local", local.env("CRASHLAB_TOKEN", "sesame"));
    let address = server.logged("metrics at ");
    let ask = |target: &str, token: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(&address).unwrap(), String::new());
        let request = format!("{target} HTTP/1.1\r\nHost: {address}\r\n{token}\r\n");
        stream.write_all(request.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    };
    // A client that sends nothing must not keep the others waiting.
    let _idle = TcpStream::connect(&address).unwrap();
    let token = "Authorization: Bearer sesame\r\n";
    for (target, token, status) in [
        ("GET /metrics", "", 401),
        ("GET /metrics", "Authorization: Bearer other\r\n", 401),
        ("GET /", token, 404),
        ("POST /metrics", token, 404),
        ("GET /metrics", "not a header\r\n", 400),
    ] {
        let reply = ask(target, token);
        assert!(reply.starts_with(&format!("HTTP/1.1 {status} ")), "{target}: {reply}");
        assert!(!reply.contains("up_since_seconds"), "{target}: {reply}");
    }
    let reply = ask("GET /metrics", token);
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 200 OK"), "{head}");
    assert!(head.contains("content-type: text/plain; version=0.0.4"), "{head}");
    assert!(head.contains(&format!("content-length: {}", body.len())), "{head}");
    assert!(body.contains("# TYPE up_since_seconds gauge"), "{body}");
}

#[test]
fn a_directory_of_version_1_opens() {
    let scratch = tempfile::tempdir().unwrap();
    let (dir, mut copy) = (scratch.path(), Command::new("cp"));
    assert!(
        copy.args(["-R", "tests/fixtures/local-v1"])
            .arg(dir.join("data"))
            .status()
            .unwrap()
            .success()
    );
    let expected = std::fs::read_to_string("tests/fixtures/example-rows.jsonl").unwrap();
    assert_eq!(succeed(dir, "redo apply --dir data", "").out, expected);

    let _server = start(dir, "");
    succeed(dir, "write --dir data", r#"{"table":"shop.orders","delete":{"id":1}}"#);
    assert_eq!(succeed(dir, "consume --dir data", "").out, expected.split_once('\n').unwrap().1);

    // Its files get a record, which exposes later damage.
    let shell =
        |script| Command::new("sh").args(["-ec", script]).current_dir(dir).status().unwrap();
    let count = |folder| format!("$(find data/out/sink/{folder} -name 'CDC0*' | wc -l)");
    let is_recorded = format!("test {} = {}", count("shop"), count("meta"));
    eventually("the record", || shell(&*is_recorded).success().then_some(()));
    assert!(
        shell("sed -i 's/\"id\":\"/&9/' $(ls data/out/sink/shop/*/*/*/CDC*1.json | head -1)")
            .success()
    );
    let damaged = run(dir, "consume --dir data", "");
    assert!(
        damaged.status == 1 && damaged.errors.contains("since it was recorded"),
        "{}",
        damaged.errors
    );
}

#[test]
fn the_output_of_this_version_opens_and_shows_a_lost_log() {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path();
    let copy =
        Command::new("cp").args(["-R", "tests/fixtures/output-v2"]).arg(dir.join("out")).status();
    assert!(copy.unwrap().success());
    let applied = succeed(dir, "redo apply --dir .", "").out;
    assert_eq!(applied, "{\"table\":\"s.t\",\"row\":{\"id\":1}}\n");
    for file in std::fs::read_dir(dir.join("out/redo")).unwrap().map(|entry| entry.unwrap().path())
    {
        if file.extension().is_some_and(|ending| ending == "log") {
            std::fs::remove_file(file).unwrap();
        }
    }
    assert!(run(dir, "redo apply --dir .", "").errors.contains("has lost all or part of"));
}

#[test]
fn a_new_changefeed_copies_the_tables_that_its_filter_takes_and_follows_their_ddls() {
    use std::os::unix::fs::PermissionsExt;

    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path();
    let _server = start(dir, "");
    let write = |lines: &str| run(dir, "write --dir data", lines);
    for table in ["s.a", "s.b", "s.tmp", "other.c"] {
        write(&format!(r#"{}{{"table":"{table}","put":{{"id":1,"v":"x"}}}}"#, creation(table)));
    }
    succeed(dir, "changefeed create f --dir data --sink local://f --tables s.*,!s.t*", "");
    let consume = || succeed(dir, "consume --dir data --sink local://f", "").out;
    let row =
        |table: &str, fields: &str| format!("{{\"table\":\"{table}\",\"row\":{{{fields}}}}}\n");
    assert_eq!(consume(), row("s.a", r#""id":1,"v":"x""#) + &row("s.b", r#""id":1,"v":"x""#));
    let ddls = r#"{"table":"s.a","drop_column":"v"}
        {"table":"s.a","rename":"s.z"}
        {"table":"s.b","truncate":true}
        {"table":"s.tmp","truncate":true}"#;
    assert_eq!(write(ddls).status, 0);
    assert_eq!(consume(), row("s.z", r#""id":1"#));

    assert_eq!(write(r#"{"table":"other.c","rename":"s.c"}"#).status, 0);
    let status = || succeed(dir, "status --dir data", "").out;
    eventually("the rename to be shown", || status().contains("crosses its filter").then_some(()));
    succeed(dir, "changefeed resume f --dir data --rebuild", "");
    assert_eq!(consume(), row("s.c", r#""id":1,"v":"x""#) + &row("s.z", r#""id":1"#));

    let keyed = r#"{"table":"s.p","create":[{"name":"t","type":"int","key":true,"default":0},{"name":"id","type":"int","key":true}]}"#;
    assert_eq!(write(keyed).status, 0);
    for (line, reason) in [
        (r#"{"table":"s.p","delete":{"id":1}}"#, "needs a value"),
        (r#"{"table":"s.p","put":{"id":1,"id":2}}"#, "is given twice"),
        (r#"{"table":"s.p","drop_column":"id"}"#, "outside its key"),
        (r#"{"table":"s.p","add_column":{"name":"ID","type":"int"}}"#, "letter case"),
        (r#"{"table":"s.q","create":[{"name":"j","type":"json","key":true}]}"#, "without a json"),
    ] {
        let ran = write(line);
        assert!(ran.status == 2 && ran.errors.contains(reason), "{}", ran.errors);
    }
    for path in ["data", "data/node/wal/000001.log", "data/out/f/metadata"] {
        assert_eq!(dir.join(path).metadata().unwrap().permissions().mode() & 0o77, 0, "{path}");
    }
}

/// It has a rebuilt sink with a record, a compacted catalog, a rename, a truncation and a dropped column.
#[test]
fn a_directory_of_version_2_opens() {
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path();
    let mut copy = Command::new("cp");
    assert!(
        copy.args(["-R", "tests/fixtures/local-v2"])
            .arg(dir.join("data"))
            .status()
            .unwrap()
            .success()
    );
    let row = |id, v| format!("{{\"table\":\"s.z\",\"row\":{{\"id\":{id},\"v\":\"{v}\"}}}}\n");
    assert_eq!(succeed(dir, "redo apply --dir data", "").out, row(1, "one"));

    let _server = start(dir, "");
    succeed(dir, "write --dir data", r#"{"table":"s.z","put":{"id":2,"v":"two"}}"#);
    succeed(dir, "changefeed create f --dir data --sink local://f", "");
    for sink in ["local://sink", "local://f"] {
        let consumed = succeed(dir, &format!("consume --dir data --sink {sink}"), "");
        assert_eq!(consumed.out, row(1, "one") + &row(2, "two"));
    }
}

#[test]
fn a_node_at_rest_takes_room_for_its_live_rows_and_not_for_their_history() {
    const KEYS: u64 = 500;
    const VALUE_SIZE: usize = 200;
    fn size_of(path: &Path) -> u64 {
        match std::fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|entry| size_of(&entry.path())).sum(),
            Err(_) => path.metadata().map_or(0, |file| file.len()),
        }
    }
    let scratch = tempfile::tempdir().unwrap();
    let dir = scratch.path();
    let _server = start(dir, "");
    let columns =
        r#"[{"name":"id","type":"bigint","key":true},{"name":"v","type":"varchar(200)"}]"#;
    let mut lines = format!(r#"{{"table":"s.a","create":{columns}}}"#);
    for round in 0..20 {
        let row = |id| format!(r#"{{"id":{id},"v":"{round:0VALUE_SIZE$}"}}"#);
        let rows = Vec::from_iter((0..KEYS).map(row)).join(",");
        lines += &format!("\n{{\"table\":\"s.a\",\"put\":[{rows}]}}");
    }
    succeed(dir, "write --dir data", &lines);
    let is_small = || size_of(&dir.join("data/node")) <= 5 * KEYS * VALUE_SIZE as u64;
    eventually("a small node", || is_small().then_some(()));
    let last = format!("{:0VALUE_SIZE$}", 19);
    assert_eq!(succeed(dir, "consume --dir data", "").out.matches(&last).count() as u64, KEYS);
}
