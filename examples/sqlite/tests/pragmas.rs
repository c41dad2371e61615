//! What each of SQLite's settings promises, on a disk as harsh as its documentation allows: writes
//! in any order, garbage in appended space, and sectors torn at any byte.

use crashlab_sim::Invariant;
use crashlab_sim::explorer::{ExploreError, Explored, Explorer};
use example_sqlite::with_database;
use rusqlite::Connection;

const INTACT: Invariant = Invariant::new("intact", "The database holds whole commits, in order");
const DURABLE: Invariant = Invariant::new("durable", "Acknowledged commits are there");

/// Each commit adds a row of this many bytes, and counts it in a second table.
const SIZES: [i64; 6] = [10, 700, 3_000, 40, 1_500, 200];

fn rows(database: &Connection) -> Result<Vec<i64>, Box<dyn std::error::Error + Send + Sync>> {
    let integrity: String = database.query_row("PRAGMA integrity_check", [], |row| row.get(0))?;
    let mut query = database
        .prepare("SELECT size FROM rows WHERE body = printf('%.*c', size, 'x') ORDER BY id")?;
    let sizes = query.query_map([], |row| row.get(0))?.collect::<Result<Vec<i64>, _>>()?;
    let total: i64 = database.query_row("SELECT total FROM totals", [], |row| row.get(0))?;
    match integrity.as_str() {
        "ok" if total == sizes.iter().sum::<i64>() => Ok(sizes),
        "ok" => Err(format!("the total is {total}, and the rows are {sizes:?}").into()),
        _ => Err(integrity.into()),
    }
}

/// It fails if more than `may_lose` acknowledged commits are gone.
fn explore(journal: &str, synchronous: &str, may_lose: usize) -> Result<Explored, ExploreError> {
    let pragmas = format!(
        "PRAGMA page_size=1024; PRAGMA locking_mode={}; PRAGMA journal_mode={journal};
         PRAGMA synchronous={synchronous}; PRAGMA wal_autocheckpoint=8;",
        if journal == "WAL" { "EXCLUSIVE" } else { "NORMAL" }
    );
    let schema = "CREATE TABLE rows (id INTEGER PRIMARY KEY, size, body); CREATE INDEX by_size ON rows (size);
                  CREATE TABLE totals (total); INSERT INTO totals VALUES (0);";
    Explorer::new(
        format!("sqlite-{journal}-{synchronous}-{may_lose}"),
        SIZES,
        |disk, ops| {
            with_database(disk, |database| {
                database.execute_batch(&pragmas)?;
                ops.perform(|size| {
                    Ok(database.execute_batch(&format!(
                        "BEGIN; INSERT INTO rows VALUES (NULL, {size}, printf('%.*c', {size}, 'x'));
                         UPDATE totals SET total = total + {size}; COMMIT"
                    ))?)
                })
            })
        },
        |disk, history| {
            let found = with_database(disk, |database| {
                database.execute_batch(&pragmas)?;
                rows(database)
            });
            let found = found.map_err(|error| INTACT.broken(error.to_string()))?;
            let acknowledged = &history.acknowledged;
            if ![&acknowledged[..], &history.unknown].concat().starts_with(&found) {
                Err(INTACT.broken(format!("it has {found:?} after {history:?}")))?
            } else if found.len() + may_lose < acknowledged.len() {
                Err(DURABLE.broken(format!("it has {found:?} of {acknowledged:?}")))?
            }
            Ok(())
        },
    )
    .setup(|disk| {
        with_database(disk, |database| Ok(database.execute_batch(&(pragmas.clone() + schema))?))
    })
    .tear_sectors(true)
    .run()
    .inspect(|explored| println!("{journal}, {synchronous}: {explored:?}"))
}

fn broken(result: Result<Explored, ExploreError>) -> Invariant {
    let Err(ExploreError::Failed(finding)) = result else { panic!("{result:?}") };
    println!("{finding}");
    finding.violation.invariant
}

#[test]
fn full_is_clean() {
    for journal in ["WAL", "TRUNCATE", "PERSIST"] {
        explore(journal, "FULL", 0).unwrap();
    }
}

/// Deleting the journal is the commit, and only `EXTRA` syncs the directory after that.
#[test]
fn a_deleted_journal_needs_extra_for_its_last_commit() {
    explore("DELETE", "EXTRA", 0).unwrap();
    explore("DELETE", "FULL", 1).unwrap();
    assert_eq!(broken(explore("DELETE", "FULL", 0)), DURABLE);
}

#[test]
fn wal_with_normal_loses_commits_and_stays_intact() {
    assert_eq!(broken(explore("WAL", "NORMAL", 0)), DURABLE);
    explore("WAL", "NORMAL", SIZES.len()).unwrap();
}

#[test]
fn off_is_corrupted() {
    for journal in ["WAL", "DELETE"] {
        assert_eq!(broken(explore(journal, "OFF", SIZES.len())), INTACT);
    }
}
