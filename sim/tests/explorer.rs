//! The explorer, on a small log with one mistake at a time.
#![allow(clippy::unwrap_used)]

use std::io::{Read, Seek, SeekFrom, Write};
use std::process::Command;

use crashlab_sim::disk::{Disk, Mount, OpenMode, Profile, is_injected};
use crashlab_sim::explorer::{ExploreError, Explorer, Finding, History, Ops, Verdict};

#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    None,
    NoSync,
    RetriesSync,
    IgnoresShortWrite,
    PanicsOnError,
    RecoveryRewritesInPlace,
    TrustsSectors,
}

/// Each slot is one sector. An entry is its value twice, the second time inverted.
fn append(disk: &Mount, ops: &mut Ops<'_, u8>, mistake: Mistake) -> Verdict {
    let file = disk.open("log", OpenMode::Write)?;
    ops.perform(|value| {
        let (offset, entry) = (512 * u64::from(*value), [*value, !value]);
        // From another thread, as an engine's writer would.
        let write = || match mistake {
            Mistake::IgnoresShortWrite => file.write_at(offset, &entry).map(drop),
            _ => file.write_all_at(offset, &entry),
        };
        std::thread::scope(|scope| scope.spawn(write).join().unwrap())?;
        match mistake {
            Mistake::NoSync => {}
            Mistake::RetriesSync => file.sync().or_else(|_| file.sync())?,
            Mistake::PanicsOnError => assert!(!file.sync().is_err_and(|e| is_injected(&e))),
            _ => file.sync()?,
        }
        Ok(())
    })
}

fn check(disk: &Mount, history: &History<u8>, mistake: Mistake) -> Verdict {
    let log = disk.read("log")?;
    if mistake == Mistake::RecoveryRewritesInPlace {
        disk.open("log", OpenMode::Truncate)?.write_all(&log)?;
    }
    for (value, slot) in (0_u8..).zip(log.chunks(512)) {
        let trusted = mistake == Mistake::TrustsSectors && slot[0] != 0;
        if trusted || history.acknowledged.contains(&value) {
            assert_eq!(slot[..2], [value, !value]);
        }
    }
    if log.len() == 4096 { Ok(()) } else { Err("the log is cut short".into()) }
}

fn explorer(mistake: Mistake) -> Explorer<'static, u8> {
    Explorer::new(
        "log",
        1..6,
        move |d, ops| append(d, ops, mistake),
        move |d, h| check(d, h, mistake),
    )
    .setup(|disk| Ok(disk.open("log", OpenMode::Create)?.set_len(4096)?))
}

fn finding(explorer: Explorer<'_, impl Clone + std::fmt::Debug>) -> Finding {
    let out = tempfile::tempdir().unwrap();
    let Err(ExploreError::Failed(finding)) = explorer.out(out.path()).run() else {
        panic!("it passed")
    };
    assert!(finding.case.as_ref().unwrap().exists() && finding.report.as_ref().unwrap().exists());
    assert!(!finding.cause.contains("may not replay"), "{finding}");
    *finding
}

#[test]
fn sound_code_passes_under_every_setting() {
    for profile in Profile::ALL {
        let sound = explorer(Mistake::None).profile(*profile).tear_sectors(true).fail_calls(true);
        let explored = sound.run().unwrap();
        assert_eq!((explored.calls, explored.crash_points, explored.failed_calls), (11, 11, 31));
    }
}

#[test]
fn a_missing_sync_is_traced_to_its_write() {
    let found = finding(explorer(Mistake::NoSync));
    assert_eq!(found.violation.invariant.name(), "recoverable");
    assert_eq!(found.steps, ["1", "power loss after the last call, losing everything unsynced"]);
    assert!(found.cause.contains("bytes 512..514 of log was lost"), "{found}");
    assert!(found.cause.contains("written at sim/tests/explorer.rs:"), "{found}");
}

#[test]
fn mistakes_in_handling_errors_need_failed_calls() {
    for (mistake, invariant, words) in [
        (Mistake::RetriesSync, "recoverable", "That marked its pages clean"),
        (Mistake::IgnoresShortWrite, "recoverable", "takes only a prefix"),
        (Mistake::PanicsOnError, "no-panic", "only the failed call"),
    ] {
        explorer(mistake).run().unwrap();
        let found = finding(explorer(mistake).fail_calls(true));
        assert_eq!(found.violation.invariant.name(), invariant);
        assert!(
            found.to_string().split_whitespace().collect::<Vec<_>>().join(" ").contains(words),
            "{found}"
        );
    }
}

#[test]
fn a_crash_can_fall_between_two_operations_that_make_no_call() {
    // The second operation undoes the first, and the check asks only about the last one.
    let buffered = Explorer::new(
        "buffered",
        ["put", "delete"],
        |disk, ops| {
            ops.perform(|_| Ok(()))?;
            Ok(disk.sync_dir("/")?)
        },
        |disk, history| match history.acknowledged.last() {
            Some(&"put") => Ok(disk.read("key").map(drop)?),
            _ => Ok(disk.list("/").map(drop)?),
        },
    );
    assert_eq!(finding(buffered).steps, ["\"put\"", "kill before call 1 (sync_dir /)"]);
}

#[test]
fn a_check_that_fails_only_once_still_gives_its_finding() {
    let checks = std::cell::Cell::new(0);
    let check = |disk: &Mount, _: &History<u8>| -> Verdict {
        disk.read("log")?;
        if checks.replace(checks.get() + 1) == 3 { Err("a rare race".into()) } else { Ok(()) }
    };
    let out = tempfile::tempdir().unwrap();
    let flaky = Explorer::new("flaky", 1..3, |disk, ops| append(disk, ops, Mistake::None), check)
        .setup(|disk| Ok(disk.open("log", OpenMode::Create).map(drop)?));
    let text = flaky.out(out.path()).run().unwrap_err().to_string();
    assert!(text.contains("a rare race") && text.contains("may not replay"), "{text}");
}

#[test]
fn recovery_is_crashed_too() {
    let found = finding(explorer(Mistake::RecoveryRewritesInPlace));
    assert!(found.steps.len() == 2 && found.steps[1].contains("in recovery"), "{found}");
}

#[test]
fn sectors_tear_only_if_asked_to() {
    for profile in Profile::ALL {
        explorer(Mistake::TrustsSectors).profile(*profile).run().unwrap();
        let found = finding(explorer(Mistake::TrustsSectors).profile(*profile).tear_sectors(true));
        assert!(found.cause.contains("torn, leaving 512..513"), "{found}");
    }
}

#[test]
fn a_workload_that_cannot_be_explored_is_refused() {
    let idle = Explorer::new("idle", [1], |_, _| Ok(()), |_, _| Ok(())).run();
    assert!(idle.unwrap_err().to_string().contains("no call to the disk"));
    let list = |disk: &Mount| Ok(disk.list("/").map(drop)?);
    let blind =
        Explorer::new("blind", [1], |disk, ops| ops.perform(|_| list(disk)), |_, _| Ok(())).run();
    assert!(blind.unwrap_err().to_string().contains("the check made no call"));
    let lazy = Explorer::new("lazy", [1], |disk, _| list(disk), |disk, _| list(disk)).run();
    assert!(lazy.unwrap_err().to_string().contains("none of its operations"));
    let endless = Explorer::new("endless", 0.., |_, _| Ok(()), |_, _| Ok(())).run();
    assert!(endless.unwrap_err().to_string().contains("more than 10000"));
}

#[test]
fn a_case_of_either_version_replays() {
    let rerun = |test: &str, case: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args([test, "--exact"]).env("CRASHLAB_CASE", case).output().unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    for case in ["tests/fixtures/explorer-case-v1.json", "tests/fixtures/explorer-case-v2.json"] {
        // An exploration would have shrunk it to the operation `1`.
        let (passed, out) = rerun("a_missing_sync_is_traced_to_its_write", case);
        assert!(!passed && out.contains(r#"left: ["4", "power loss"#), "{out}");
    }
    let (passed, out) =
        rerun("sound_code_passes_under_every_setting", "tests/fixtures/explorer-case-v1.json");
    assert!(!passed && out.contains("or settings have changed"), "{out}");
    let (passed, out) = rerun("sound_code_passes_under_every_setting", "nowhere.json");
    assert!(!passed && out.contains("CRASHLAB_CASE: cannot read"), "{out}");
}

#[test]
fn a_file_is_a_stream() {
    let mut file = Disk::new(Profile::Posix).mount().open("f", OpenMode::Create).unwrap();
    write!(file, "one {:>4}", 2).unwrap();
    file.seek(SeekFrom::End(-4)).unwrap();
    (&file).write_all(b"two").unwrap();
    assert_eq!(file.stream_position().unwrap(), 7);
    assert!(file.seek(SeekFrom::Current(-8)).is_err());
    file.rewind().unwrap();
    let mut text = String::new();
    file.read_to_string(&mut text).unwrap();
    assert_eq!(text, "one two2");
}

#[test]
fn a_search_that_has_no_time_cannot_tell_and_an_empty_text_accepts_nothing() {
    let out = tempfile::tempdir().unwrap();
    let unsynced = || {
        let workload = |disk: &Mount, ops: &mut Ops<'_, &str>| {
            ops.perform(|name| Ok(disk.open(name, OpenMode::Create).map(drop)?))
        };
        let check = |disk: &Mount, history: &History<&str>| {
            history.acknowledged.iter().try_for_each(|name| Ok(disk.read(name).map(drop)?))
        };
        Explorer::new("unsynced", ["a"], workload, check).out(out.path())
    };
    assert!(matches!(unsynced().run(), Err(ExploreError::Failed(_))));
    let hurried = unsynced().time(std::time::Duration::ZERO).run();
    assert!(matches!(hurried, Err(ExploreError::CannotTell(_))), "{hurried:?}");
    assert!(matches!(unsynced().accept("").run(), Err(ExploreError::Usage(_))));

    let explored = unsynced().accept("was lost").accept("long mended").run().unwrap();
    assert_eq!(explored.notes, ["no finding matched the accepted text \"long mended\""]);
}

#[test]
fn a_finding_names_only_the_file_systems_on_which_a_search_finds_it_too() {
    let counted = |profile| {
        let append = |disk: &Mount, ops: &mut Ops<'_, u8>| {
            let data = disk.open("data", OpenMode::Write)?;
            let count = disk.open("count", OpenMode::Write)?;
            ops.perform(|value| {
                data.write_all_at(0, &[*value])?;
                count.write_all_at(0, &[1])?;
                count.sync()?;
                Ok(data.sync()?)
            })
        };
        let check = |disk: &Mount, _: &History<u8>| {
            assert!(disk.read("count")? == [0] || disk.read("data")? == [7]);
            Ok(())
        };
        let create = |disk: &Mount, name| disk.open(name, OpenMode::Create)?.set_len(1);
        Explorer::new("counted", [7], append, check)
            .setup(move |disk| Ok(create(disk, "data").and(create(disk, "count"))?))
            .profile(profile)
    };
    counted(Profile::Ordered).run().unwrap();
    let cause = finding(counted(Profile::Linux)).cause;
    assert!(cause.contains("It happens on ext4, XFS, btrfs and ZFS."), "{cause}");
    let cause = finding(explorer(Mistake::NoSync)).cause;
    assert!(cause.contains("It happens on any file system"), "{cause}");
}
