//! The explorer's campaigns, on a small key-value store with some mistakes to choose from.
#![allow(clippy::unwrap_used)]

use std::error::Error;
use std::process::Command;
use std::time::Duration;

use crashlab_sim::disk::{Mount, OpenMode};
use crashlab_sim::explorer::{
    Batch, Contents, ExploreError, Explorer, Finding, KeyValue, Ops, Verdict,
};

/// It writes all of its contents to a new file for each commit, as lengths and bytes.
struct Store<const SYNCS_FILE: bool, const SYNCS_DIR: bool>(Mount);

impl<const SYNCS_FILE: bool, const SYNCS_DIR: bool> KeyValue for Store<SYNCS_FILE, SYNCS_DIR> {
    fn open(disk: &Mount) -> Result<Self, Box<dyn Error + Send + Sync>> {
        disk.open("store", OpenMode::Create)?;
        Ok(Self(disk.clone()))
    }

    fn commit(&mut self, batch: &Batch) -> Verdict {
        let mut contents = self.contents()?;
        for (key, value) in batch.writes() {
            contents.remove(&key);
            contents.extend(value.map(|value| (key, value)));
        }
        let fields = contents.into_iter().flat_map(|(key, value)| [key, value]);
        let sized = fields.map(|field| [&field.len().to_le_bytes()[..], &field].concat());
        let file = self.0.open("new", OpenMode::Truncate)?;
        file.write_all_at(0, &sized.collect::<Vec<_>>().concat())?;
        if SYNCS_FILE {
            file.sync()?;
        }
        self.0.rename("new", "store")?;
        if SYNCS_DIR {
            self.0.sync_dir("/")?;
        }
        Ok(())
    }

    fn contents(&mut self) -> Result<Contents, Box<dyn Error + Send + Sync>> {
        let bytes = self.0.read("store")?;
        let mut rest = &bytes[..];
        let mut field = || {
            let (len, after) = rest.split_first_chunk()?;
            let (field, after) = after.split_at_checked(usize::from_le_bytes(*len))?;
            rest = after;
            Some(field.to_vec())
        };
        Ok(std::iter::from_fn(|| field().zip(field())).collect())
    }
}

fn finding(explorer: Explorer<'_, Batch>) -> Finding {
    let out = tempfile::tempdir().unwrap();
    match explorer.out(out.path()).run() {
        Err(ExploreError::Failed(finding)) => *finding,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_sound_store_passes_and_a_seed_decides_what_is_tried() {
    let explore = |seed| {
        Explorer::key_value::<Store<true, true>>("sound").seed(seed).images(4).run().unwrap()
    };
    let first = explore(1);
    assert!(first.images > 100, "{first:?}");
    assert_eq!(first, explore(1));
    assert_ne!(first, explore(100));
}

#[test]
fn a_campaign_reports_each_cause_once() {
    let explorer = || Explorer::key_value::<Store<false, false>>("careless").images(4);
    assert!(finding(explorer()).others.is_empty());

    let found = finding(explorer().keep_going(true));
    let text = found.to_string();
    assert_eq!(text.matches("FAILED").count(), 2, "{text}");
    let causes = format!("{} {}", found.cause, found.others[0].cause);
    assert!(
        causes.contains("the root directory was not") && causes.contains("the file store was not"),
        "{text}"
    );
    assert_eq!(found.violation.invariant.name(), "acked-durable");

    let rest = finding(explorer().keep_going(true).accept("the root directory"));
    assert!(rest.others.is_empty() && rest.cause.contains("the file store"), "{rest}");
    assert_eq!(
        explorer().accept("the root directory").accept("the file store").run().unwrap().accepted,
        2
    );
}

#[test]
fn a_fixed_workload_ends_before_its_time_once_it_has_nothing_new() {
    let explorer = Explorer::new(
        "marker",
        ["a"],
        |disk, ops| ops.perform(|name| Ok(disk.create_dir(name)?)),
        |disk, _| Ok(disk.list("/").map(drop)?),
    );
    assert!(explorer.time(Duration::from_secs(3_600)).run().unwrap().images >= 3);
}

/// The test below runs this in a process of its own.
#[test]
#[ignore = "it is run by another test"]
fn subject() {
    let out = std::env::var("OUT").unwrap();
    if std::env::var_os("HANG").is_none() {
        Explorer::key_value::<Store<true, false>>("drawn").seed(7).out(out).run().unwrap();
        return;
    }
    let check = |disk: &Mount, _: &_| {
        while disk.list("/")?.is_empty() {
            std::thread::park();
        }
        Ok(())
    };
    let workload =
        |disk: &Mount, ops: &mut Ops<'_, _>| ops.perform(|name| Ok(disk.create_dir(name)?));
    Explorer::new("hangs", ["a"], workload, check).out(out).run().unwrap();
}

#[test]
fn a_drawn_workload_and_a_hang_both_replay_from_their_cases() {
    for (variable, status, words) in
        [("DRAW", 101, "root directory"), ("HANG", 3, "a check after a crash has not returned")]
    {
        let out = tempfile::tempdir().unwrap();
        let run = |case: &str| {
            let mut test = Command::new(std::env::current_exe().unwrap());
            test.args(["subject", "--ignored", "--nocapture"])
                .env(variable, "1")
                .env("OUT", out.path());
            let watchdog = if variable == "HANG" { "300ms" } else { "1m" };
            let output = test
                .env("CRASHLAB_WATCHDOG", watchdog)
                .env("CRASHLAB_CASE", case)
                .output()
                .unwrap();
            let errors = String::from_utf8(output.stderr).unwrap();
            assert!(output.status.code() == Some(status) && errors.contains(words), "{errors}");
            errors
        };
        let first = run("");
        run(first.split_once("CRASHLAB_CASE=").unwrap().1.split_once(' ').unwrap().0);
    }
}

/// This program does not have the counting allocator.
#[test]
fn a_bound_on_memory_that_cannot_be_measured_is_no_pass() {
    let checked = crashlab_sim::Script::new(0).run(|world| async move {
        let limits = crashlab_sim::RestLimits::default().memory(1);
        world.node("node-1").check_at_rest(std::time::Duration::from_secs(1), limits).await
    });
    assert_eq!(checked.unwrap().unwrap_err().invariant.name(), "simulated");
}
