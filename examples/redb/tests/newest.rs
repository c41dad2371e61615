//! The newest redb survives every crash.

mod exploration;
mod key_value;

use redb::{self, BackendError};

#[test]
fn redb_survives_every_crash() {
    println!("{:?}", exploration::explorer("redb").run().unwrap());
}

#[test]
fn redb_survives_a_campaign() {
    println!("{:?}", key_value::campaign("redb-campaign").run().unwrap());
}
