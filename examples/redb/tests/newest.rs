//! The newest redb survives every crash.

mod exploration;

use redb::{self, BackendError};

#[test]
fn redb_survives_every_crash() {
    println!("{:?}", exploration::explorer("redb").run().unwrap());
}
