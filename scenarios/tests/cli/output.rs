//! Results that cannot be written, and two runs that want one directory.

use crate::Shell;

#[test]
fn a_result_that_cannot_be_written_is_an_error_and_is_reported_once() {
    let shell = Shell::new();
    for arguments in
        ["run wal --seeds 2", "run wal --seeds 2 --json", "replay wal:3 --trace", "list", "--help"]
    {
        let ran = shell.run(&format!("{arguments} >/dev/full"));
        assert_eq!((ran.status, ran.errors.lines().count()), (2, 1), "{arguments}: {}", ran.errors);
        assert!(ran.errors.contains("cannot write to stdout"), "{}", ran.errors);
    }
    // A directory is in the way of the file.
    std::fs::create_dir_all(shell.dir().join("out/junit.xml")).unwrap();
    let ran = shell.run("run wal --seeds 2 --out out");
    assert_eq!((ran.status, ran.errors.lines().count()), (2, 1), "{}", ran.errors);
    // A failure still shows as one.
    assert_eq!(shell.run("run --bug wal-ack-before-sync --no-shrink >/dev/full").status, 1);
}

#[test]
fn a_second_run_or_merge_into_one_directory_is_refused() {
    let shell = Shell::new();
    shell.json(0, "run wal --seeds 2 --out shard");
    let ran = shell.line(
        "crashlab run wal --time 1h --jobs 1 >/dev/null 2>&1 &
         until [ -e reports/campaign.json ]; do sleep 0.1; done
         crashlab run wal --seeds 2 --out ./reports/; echo $?
         crashlab merge shard; echo $?
         kill $!; wait $!
         crashlab run wal --seeds 2 --out reports >/dev/null; echo $?",
    );
    assert_eq!(ran.out, "2\n2\n0\n", "{}", ran.errors);
    assert_eq!(ran.errors.matches("another run is writing its result there").count(), 2);
}
