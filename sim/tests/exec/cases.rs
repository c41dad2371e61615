//! The cases that `exec` saves.

use crate::Home;

#[test]
fn a_case_replays_without_its_workload_and_leaves_its_image() {
    let home = Home::new();
    let commands = [
        "echo old > f",
        "echo ran >> ~/runs; echo '<b>' > new; mv new f; echo done",
        "grep -q . f",
    ];
    let found = home.exec(1, commands, &["--out", "out"]);
    let report = std::fs::read_to_string(home.path(found.each("report")[0])).unwrap();
    assert!(report.contains("the file f was not synced"));
    assert!(std::fs::read_to_string(home.path("out/junit.xml")).unwrap().contains("<failure"));

    std::fs::rename(home.path(found.each("case")[0]), home.path("case.json")).unwrap();
    let replayed = home.run(&["replay", "case.json", "--keep", "image"]);
    assert_eq!((replayed.status, replayed.each("message")), (1, found.each("message")));
    assert_eq!(std::fs::read(home.path("image/f")).unwrap(), b"");
    assert_eq!(std::fs::read(home.path("runs")).unwrap(), b"ran\n");

    let refused = home.run(&["replay", "case.json", "--keep", "image"]);
    assert!(refused.status == 2 && refused.errors.contains("not empty"), "{}", refused.errors);
}

#[test]
fn a_case_of_the_default_check_replays() {
    let home = Home::new();
    let found = home.exec(1, ["seq 9 > f", "seq 99 > f", ""], &[]);
    assert_eq!(home.run(&["replay", found.each("case")[0]]).each("invariant"), ["old-or-new"]);
}

#[test]
fn version_1_replays() {
    let case = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/program-case-v1.json");
    let home = Home::new();
    let replayed = home.run(&["replay", case, "--keep", "image"]);
    assert!(replayed.each("message")[0].contains("ending with \"100%\""), "{:#}", replayed.json);
    assert_eq!(std::fs::read(home.path("image/link")).unwrap(), b"1\n2\n3\n");
    assert_eq!(std::fs::read(home.path("image/twin")).unwrap(), b"1\n2\n3\n");
}
