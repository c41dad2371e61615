//! Passes a million rows through `crashlab-cdc local`, and then copies them to a second sink under steady
//! writes and kills. It fails if the memory grows with the rows, or if the two sinks differ.

use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::process;

const ROWS: u64 = 1_000_000;
const STAGES: u64 = 5;
const ROWS_PER_LINE: u64 = 1_000;
const KILLS: u64 = 10;
const TABLE: &str = "big.rows";
/// The last two stages lie 600,000 rows after the first two. A row has over 70 bytes, so those would add 42 MB if kept.
const GROWTH_MB_MAX: u64 = 9;
/// This is loose, because the peak depends on how full the buffers happen to get.
const PEAK_MB_MAX: u64 = 128;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A release build of `crashlab-cdc`
    program: PathBuf,
}

/// A running `crashlab-cdc local`, which is killed when this is dropped.
struct Server<'a> {
    program: &'a Path,
    dir: &'a Path,
    child: Child,
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Server<'_> {
    fn client(&self, words: &[&str]) -> Command {
        let mut command = Command::new(self.program);
        command.args(words).arg("--dir").arg(self.dir);
        command
    }

    fn megabytes(&self, field: &str) -> Result<u64> {
        Ok(process::kilobytes(self.child.id(), field)? / 1024)
    }

    fn status(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&process::stdout(&mut self.client(&["status", "--json"]))?)?)
    }

    /// Commits the lines, and gives the timestamp of the last.
    fn commit(&self, lines: impl IntoIterator<Item = Value>) -> Result<u64> {
        let mut input = BufWriter::new(tempfile::tempfile()?);
        for line in lines {
            writeln!(input, "{line}")?;
        }
        input.rewind()?;
        let acks = process::stdout(self.client(&["write", "--acks"]).stdin(input.into_inner()?))?;
        let last = serde_json::Deserializer::from_slice(&acks).into_iter::<Value>().last();
        timestamp(&last.context("nothing was acknowledged")??["ts"])
    }

    /// Waits until every changefeed's checkpoint has reached a timestamp.
    fn await_checkpoints(&self, ts: u64) -> Result<()> {
        loop {
            let status = self.status()?;
            let feeds = status["changefeeds"].as_array().context("status lists no changefeeds")?;
            let checkpoints = feeds.iter().map(|feed| timestamp(&feed["checkpoint_ts"]));
            if checkpoints.collect::<Result<Vec<_>>>()?.into_iter().min() >= Some(ts) {
                return Ok(());
            }
            sleep(Duration::from_millis(200));
        }
    }

    fn write(&self, lines: impl IntoIterator<Item = Value>) -> Result<()> {
        self.await_checkpoints(self.commit(lines)?)
    }
}

/// Timestamps are printed as strings, because they do not fit in a double.
fn timestamp(value: &Value) -> Result<u64> {
    let ts = value.as_str().and_then(|text| text.parse().ok());
    ts.with_context(|| format!("{value} is not a timestamp"))
}

/// One transaction. Its keys are scattered, so that every data file spans them all.
fn put(first: u64) -> Value {
    let row = |number| json!({ "id": number * 7919 % ROWS, "v": format!("{number:064}") });
    json!({ "table": TABLE, "put": Vec::from_iter((first..first + ROWS_PER_LINE).map(row)) })
}

pub(crate) fn run(Args { program }: &Args) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let child = Command::new(program).arg("local").arg(scratch.path()).spawn();
    let child = child.with_context(|| format!("cannot run {}", program.display()))?;
    let mut server = Server { program, dir: scratch.path(), child };
    let columns = json!([{ "name": "id", "type": "bigint", "key": true }, { "name": "v", "type": "varchar(99)" }]);
    server.write([json!({ "table": TABLE, "create": columns })])?;

    let mut writing = Duration::ZERO;
    let mut at_rest = [0; STAGES as usize];
    for (stage, megabytes) in (0..).zip(&mut at_rest) {
        let rows = stage * ROWS / STAGES..(stage + 1) * ROWS / STAGES;
        let began = Instant::now();
        server.write(rows.step_by(ROWS_PER_LINE as usize).map(put))?;
        writing += began.elapsed();
        // The server gives its free memory back once a second.
        sleep(Duration::from_secs(2));
        *megabytes = server.megabytes("VmRSS")?;
    }
    println!(
        "{:.0} rows/s; {at_rest:?} MB after each fifth, and a peak of {} MB",
        ROWS as f64 / writing.as_secs_f64(),
        server.megabytes("VmHWM")?
    );

    let consumed = process::stdout(&mut server.client(&["consume"]))?;
    let consumed = consumed.iter().filter(|&&byte| byte == b'\n').count() as u64;
    ensure!(consumed == ROWS, "the sink holds {consumed} rows, not {ROWS}");
    // One reading varies by several megabytes.
    let first = u64::midpoint(at_rest[0], at_rest[1]);
    let last = u64::midpoint(at_rest[3], at_rest[4]);
    ensure!(last < first + GROWTH_MB_MAX, "its memory at rest grows from {first} to {last} MB");
    let peak = server.megabytes("VmHWM")?;
    ensure!(peak < PEAK_MB_MAX, "its memory peaks at {peak} MB, and must stay under {PEAK_MB_MAX}");
    copy_under_kills(&mut server)
}

/// The bytes of all the files below a folder. A file may go while they are counted.
fn size_of_folder(folder: &Path) -> u64 {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let size = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(file) if file.is_file() => file.len(),
        _ => size_of_folder(&entry.path()),
    };
    entries.map(size).sum()
}

/// The server takes transactions all the time, and is killed whenever it has copied another share of the rows.
/// So the copy meets every kill, however fast the machine is.
fn copy_under_kills(server: &mut Server<'_>) -> Result<()> {
    let share = size_of_folder(&server.dir.join("out/sink")) / (2 * KILLS);
    let copy = server.dir.join("out/copy");
    let create = ["changefeed", "create", "later", "--sink", "local://copy"];
    process::stdout(&mut server.client(&create))?;
    let mut peak = 0;
    let mut kills = 0;
    let mut changes = (0..).map(|line: u64| {
        let first = line * 7 * ROWS_PER_LINE;
        let row = |number| json!({ "id": number * 7919 % ROWS, "v": format!("line {line}") });
        let rows = Vec::from_iter((first..first + ROWS_PER_LINE).map(row));
        json!({ "table": TABLE, "put": rows, "delete": { "id": first % ROWS } })
    });
    let mut next_kill = share;
    let mut last = 0;
    while server.status()?["changefeeds"][1]["copying"] == true {
        last = server.commit(changes.by_ref().take(1))?;
        sleep(Duration::from_millis(100));
        peak = peak.max(server.megabytes("VmHWM")?);
        let copied = size_of_folder(&copy);
        if kills < KILLS && copied >= next_kill {
            server.child.kill()?;
            server.child.wait()?;
            server.child = Command::new(server.program).arg("local").arg(server.dir).spawn()?;
            kills += 1;
            next_kill += share;
        }
    }
    server.await_checkpoints(last)?;
    ensure!(kills == KILLS, "the copy ended after {kills} kills");
    println!("the copy met {kills} kills, with a peak of {peak} MB");
    let followed = process::stdout(&mut server.client(&["consume"]))?;
    let copied = process::stdout(&mut server.client(&["consume", "--sink", "local://copy"]))?;
    ensure!(copied == followed, "the copy differs from the sink that has followed every change");
    ensure!(peak < PEAK_MB_MAX, "its memory peaks at {peak} MB, and must stay under {PEAK_MB_MAX}");
    Ok(())
}
