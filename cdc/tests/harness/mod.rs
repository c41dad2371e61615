//! Runs the program, and keeps steady writes going while its processes are killed.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const TABLES: [&str; 3] = ["shop.a", "shop.b", "shop.c"];

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub errors: String,
}

/// The program with these words, in `dir`.
pub fn command(dir: &Path, words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_crashlab-cdc"));
    command.args(words.split_whitespace()).current_dir(dir).env_remove("RUST_LOG");
    command
}

pub fn run(dir: &Path, words: &str, input: impl AsRef<[u8]>) -> Ran {
    let mut child = command(dir, words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // It may refuse before it has read everything.
    _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let (output, text) =
        (child.wait_with_output().unwrap(), |bytes| String::from_utf8(bytes).unwrap());
    Ran {
        status: output.status.code().unwrap(),
        out: text(output.stdout),
        errors: text(output.stderr),
    }
}

pub fn succeed(dir: &Path, words: &str, input: impl AsRef<[u8]>) -> Ran {
    let ran = run(dir, words, input);
    assert_eq!(ran.status, 0, "{words}: {}", ran.errors);
    ran
}

/// Waits for something that is sure to come.
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A process that serves. It is killed when dropped.
pub struct Server {
    pub child: Child,
    log: PathBuf,
}

impl Server {
    pub fn start(dir: &Path, name: &str, words: &str) -> Self {
        Self::spawn(dir, name, &mut command(dir, words))
    }

    /// Starts a prepared command, with its log in `dir`.
    pub fn spawn(dir: &Path, name: &str, command: &mut Command) -> Self {
        let log = dir.join(format!("{name}.log"));
        Self { child: command.stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap(), log }
    }

    /// The rest of the first line of its log that has `words`.
    pub fn logged(&mut self, words: &str) -> String {
        eventually(words, || {
            let log = std::fs::read_to_string(&self.log).unwrap();
            assert!(self.child.try_wait().unwrap().is_none(), "it has exited: {log}");
            Some(log.split_once(words)?.1.split_once('\n')?.0.to_owned())
        })
    }

    pub fn signal(&self, name: &str) {
        let script = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!(
                "{}:\n{}",
                self.log.display(),
                std::fs::read_to_string(&self.log).unwrap_or_default()
            );
        }
    }
}

pub fn creation(table: &str) -> String {
    let columns = json!([{ "name": "id", "type": "bigint", "key": true }, { "name": "v", "type": "varchar(99)" }]);
    format!("{}\n", json!({ "table": table, "create": columns }))
}

/// Each row's text, by table and id.
pub type Rows = BTreeMap<(String, i64), String>;

pub fn rows(ran: &Ran) -> Rows {
    let row = |line| {
        let line: Value = serde_json::from_str(line).unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        ((text(&line["table"]), line["row"]["id"].as_i64().unwrap()), text(&line["row"]["v"]))
    };
    ran.out.lines().map(row).collect()
}

/// The ts that `consume` or `redo apply` has reached.
pub fn reached(ran: &Ran) -> u64 {
    ran.errors.trim().rsplit(' ').next().unwrap().parse().unwrap()
}

/// The acknowledged writes, each of one row.
#[derive(Default)]
pub struct Ledger(pub Vec<(u64, (String, i64), Option<String>)>);

impl Ledger {
    pub fn rows_at(&self, ts: u64) -> Rows {
        let latest: BTreeMap<_, _> =
            self.0.iter().filter(|(at, ..)| *at <= ts).map(|(_, key, v)| (key, v)).collect();
        latest.into_iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))).collect()
    }

    pub fn last(&self) -> u64 {
        self.0.last().unwrap().0
    }

    /// Inserts, updates and deletes until `stop`, repeating each write until it is acknowledged. A
    /// row whose write was repeated is left alone after that, since the first try may yet land.
    /// Gives the number of tries that failed.
    pub fn write_until(&mut self, dir: &Path, target: &str, stop: &AtomicBool) -> u32 {
        let (mut writer, mut settled, mut failures) = (None, Vec::new(), 0);
        while !stop.load(Ordering::Relaxed) {
            let number = self.0.len() as i64;
            let earlier = (number % 3 == 2 && !settled.is_empty()).then(|| settled.remove(0));
            let value =
                (earlier.is_none() || number % 2 == 0).then(|| format!("value \"{number}\""));
            let key @ (table, id) =
                &earlier.unwrap_or((TABLES[number as usize % 4 % 3].to_owned(), number));
            let line = match &value {
                Some(value) => json!({ "table": table, "put": { "id": id, "v": value } }),
                None => json!({ "table": table, "delete": { "id": id } }),
            };
            let mut tries = 0;
            let ts = eventually("an acknowledgement", || {
                tries += 1;
                let (child, acks) = writer.get_or_insert_with(|| {
                    let mut write = command(dir, &format!("write --acks {target}"));
                    let mut child = write
                        .stdin(Stdio::piped())
                        .stdout(Stdio::piped())
                        .stderr(Stdio::null())
                        .spawn()
                        .unwrap();
                    let acks = BufReader::new(child.stdout.take().unwrap()).lines();
                    (child, acks)
                });
                _ = writeln!(child.stdin.as_mut().unwrap(), "{line}");
                let Some(ack) = acks.next() else {
                    writer.take().unwrap().0.wait().unwrap();
                    return None;
                };
                serde_json::from_str::<Value>(&ack.unwrap()).unwrap()["ts"]
                    .as_str()
                    .unwrap()
                    .parse()
                    .ok()
            });
            failures += tries - 1;
            settled.extend((tries == 1).then(|| key.clone()));
            self.0.push((ts, key.clone(), value));
            std::thread::sleep(Duration::from_millis(3));
        }
        writer.into_iter().for_each(|(mut child, _)| _ = child.wait().unwrap());
        failures
    }

    /// Writes while `meanwhile` runs. Gives the number of tries that failed.
    pub fn write_during(&mut self, dir: &Path, target: &str, meanwhile: impl FnOnce()) -> u32 {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let stop = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let (writer, stop) =
                (scope.spawn(|| self.write_until(dir, target, &stop)), Stop(&stop));
            meanwhile();
            drop(stop);
            writer.join().unwrap()
        })
    }
}
