use example_engines::{KEYS, Result, VALUE, check_acknowledged, phase};
use fjall::{Database, KeyspaceCreateOptions, PersistMode};

fn main() -> Result {
    let db = Database::builder("db").worker_threads(1).open()?;
    let keyspace = db.keyspace("k", KeyspaceCreateOptions::default)?;
    match phase().as_str() {
        "run" => {
            for key in KEYS {
                keyspace.insert(key, VALUE)?;
                db.persist(PersistMode::SyncAll)?;
                println!("{key}");
                if key == "b" {
                    keyspace.rotate_memtable_and_wait()?;
                }
            }
        }
        "check" => check_acknowledged(|key| Ok(keyspace.get(key)?.as_deref() == Some(VALUE)))?,
        _ => {}
    }
    Ok(())
}
