//! redb 4.1.0 has a published bug, cberner/redb#1276: its header can persist while the growth of
//! the file is lost. The exploration knows nothing of it.

mod exploration;
mod key_value;

use std::io::Error as BackendError;

use crashlab_sim::explorer::ExploreError;
use redb_4_1 as redb;

#[test]
fn the_lost_length_is_found() {
    let result = exploration::explorer("redb-4-1").run();
    let Err(ExploreError::Failed(finding)) = result else { panic!("{result:?}") };
    println!("{finding}");
    assert_eq!(finding.violation.invariant.name(), "no-panic");
    assert!(finding.cause.starts_with("the change of the length of db from"));
    // The adapter made the call, and the cause names the engine's line that asked for it.
    let engine_line = finding.cause.split("(through ").next().unwrap();
    assert!(engine_line.contains("redb-4.1.0/src/"), "{}", finding.cause);
}

#[test]
fn a_campaign_finds_three_causes() {
    let result = key_value::campaign("redb-4-1-campaign").run();
    let Err(ExploreError::Failed(finding)) = result else { panic!("{result:?}") };
    println!("{finding}");
    assert!(finding.others.len() >= 2);
}
