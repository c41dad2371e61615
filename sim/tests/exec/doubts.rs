//! The ways in which a pass could mean nothing. Each must end as "cannot tell".

use crate::Home;

fn doubt(home: &Home, commands: [&str; 3]) -> String {
    let ran = home.exec(3, commands, &["--out", "out", "--allow", "new", "--allow", "folder"]);
    assert!(std::fs::read_to_string(home.path("out/junit.xml")).unwrap().contains("<error"));
    ran.json["cannot_tell"].as_str().unwrap().to_owned()
}

#[test]
fn a_workload_or_a_check_that_proves_nothing_is_named() {
    let home = Home::new();
    std::fs::write(home.path("original"), "x").unwrap();
    for (commands, reason) in [
        (["touch f", "cat f", "test -f f"], "changed nothing"),
        (["", "touch f; echo oops >&2; exit 7", "test -f f"], "status 7\n  | oops"),
        (["", "touch f", "test -f g"], "with no crash at all"),
        (["", "touch f", "true"], "passes in an empty folder"),
        (["", "touch f", "test -f $OUT/original"], "passes in an empty folder"),
        (["touch other", "touch f", ""], "default check cannot fail"),
    ] {
        let found = doubt(&home, commands);
        assert!(found.contains(reason), "{found}");
    }
}

#[test]
fn a_change_that_was_not_recorded_is_noticed() {
    let home = Home::new();
    let run =
        "touch f; pwd > $OUT/new; mv $OUT/new $OUT/folder; until test -s f; do sleep 0.01; done";
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !home.path("folder").exists() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            let folder = std::fs::read_to_string(home.path("folder")).unwrap();
            std::fs::write(format!("{}/f", folder.trim()), "from outside").unwrap();
        });
        assert!(
            doubt(&home, ["", run, "test -f f"])
                .contains(r#"does not account for what became of "f""#)
        );
    });
}

#[test]
fn acknowledgements_that_come_through_a_pipe_prove_nothing() {
    let home = Home::new();
    let check = r#"test -f log && test "$(grep -ac row log)" -ge "$(grep -c ok "$CRASHLAB_ACKS")""#;
    let unsynced = "sh -c 'echo row >> log; echo ok; sync log'";
    home.exec(1, ["touch log", unsynced, check], &[]);
    let found = doubt(&home, ["touch log", &format!("echo starting; {unsynced} | tac"), check]);
    assert!(found.contains("goes through a pipe"), "{found}");
    // A workload that acknowledges only at its end is not in doubt.
    assert_eq!(
        home.exec(0, ["touch log", "echo row >> log; sync log; echo ok", check], &[]).errors,
        ""
    );
}

#[test]
fn a_check_that_passes_in_an_empty_folder_can_still_find_a_bug() {
    Home::new().exec(1, ["", "echo whole > f", "! test -e f || grep -q whole f"], &[]);
}
