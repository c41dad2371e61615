use example_engines::{KEYS, Result, VALUE, check_acknowledged, phase};

fn main() -> Result {
    let db = sled::open("db")?;
    match phase().as_str() {
        "run" => {
            for key in KEYS {
                db.insert(key, VALUE)?;
                db.flush()?;
                println!("{key}");
            }
        }
        "check" => check_acknowledged(|key| Ok(db.get(key)?.as_deref() == Some(VALUE)))?,
        _ => drop(db.flush()?),
    }
    Ok(())
}
