//! Two data nodes and three captures as processes, on the etcd and S3 that `.ci/real` starts.
#![allow(clippy::unwrap_used)]

mod harness;

use std::time::Duration;

use harness::{Ledger, Server, TABLES, creation, eventually, reached, rows, succeed};
use serde_json::Value;

const SINK: &str = "--sink s3://test/sink";
const REDO: &str = "--redo s3://test/redo";

#[test]
fn a_cluster_survives_kills_and_stops_and_then_the_loss_of_its_sources() {
    let etcd =
        std::env::var("TEST_ETCD").unwrap_or_else(|_| panic!("TEST_ETCD is not set; run .ci/real"));
    let (scratch, target, mut ledger) =
        (tempfile::tempdir().unwrap(), format!("--etcd {etcd}"), Ledger::default());
    let dir = scratch.path();
    let start = |index: usize| {
        let words = match index {
            0 | 1 => format!("source --id {} --data node-{index} {target}", index + 1),
            _ => format!("capture --staging staging-{index} --lease 2s {target}"),
        };
        let mut server = Server::start(dir, &format!("process-{index}"), &words);
        let announced = server.logged("ready: ");
        (server, announced)
    };
    let status = || {
        serde_json::from_str::<Value>(&succeed(dir, &format!("status --json {target}"), "").out)
            .unwrap()
    };
    let mut servers: Vec<_> = (0..5).map(start).collect();
    succeed(dir, &format!("changefeed create feed {SINK} {REDO} {target}"), "");
    succeed(dir, &format!("write {target}"), TABLES.map(creation).concat());

    ledger.write_during(dir, &target, || {
        for round in 0..20 {
            std::thread::sleep(Duration::from_millis(800 + round as u64 * 311 % 1_500));
            let owner = || {
                let status = status();
                let owner = status["captures"]
                    .as_array()?
                    .iter()
                    .find(|capture| capture["owner"] == true)?;
                servers.iter().position(|(_, announced)| {
                    announced.ends_with(owner["address"].as_str().unwrap())
                })
            };
            let victim = if round % 3 == 0 { eventually("a live owner", owner) } else { round % 5 };
            if round % 2 == 0 {
                drop(servers.remove(victim));
                servers.insert(victim, start(victim));
            } else {
                servers[victim].0.signal("STOP");
                std::thread::sleep(Duration::from_secs(3));
                servers[victim].0.signal("CONT");
            }
        }
    });
    let consumed = succeed(dir, &format!("consume {SINK} --until {}", ledger.last()), "");
    assert_eq!(rows(&consumed), ledger.rows_at(u64::MAX));
    assert!(ledger.0.len() > 100);

    let holder = || {
        let tables = status()["changefeeds"][0]["tables"].clone();
        Some(tables.as_array()?.iter().find(|table| table["name"] == TABLES[0])?["capture"].clone())
    };
    let (before, captures) = (eventually("a holder", holder), status()["captures"].clone());
    let other = captures
        .as_array()
        .unwrap()
        .iter()
        .map(|capture| &capture["id"])
        .find(|id| **id != before)
        .unwrap();
    eventually("the move", || {
        succeed(dir, &format!("move feed {} {} {target}", TABLES[0], other.as_str().unwrap()), "");
        std::thread::sleep(Duration::from_secs(1));
        holder().filter(|holder| holder == other)
    });

    let settled = ledger.last();
    ledger.write_during(dir, &target, || {
        let resolved = || status()["changefeeds"][0]["resolved_ts"].as_str()?.parse::<u64>().ok();
        std::thread::sleep(Duration::from_secs(2));
        eventually("the resolved ts", || resolved().filter(|ts| *ts > settled));
        servers.truncate(2);
    });
    drop(servers);
    let recovered = succeed(dir, &format!("redo apply {SINK} {REDO}"), "");
    assert!(reached(&recovered) > settled);
    assert_eq!(rows(&recovered), ledger.rows_at(reached(&recovered)));
}
