//! redb 4.2.0 has mended the bug of 4.1.0.

#[path = "../../redb/tests/exploration/mod.rs"]
mod exploration;
#[path = "../../redb/tests/key_value/mod.rs"]
mod key_value;

use std::io::Error as BackendError;

#[allow(clippy::single_component_path_imports)]
use redb;

#[test]
fn redb_survives_every_crash() {
    println!("{:?}", exploration::explorer("redb-4-2").run().unwrap());
}

#[test]
fn redb_survives_a_campaign() {
    println!("{:?}", key_value::campaign("redb-4-2-campaign").run().unwrap());
}
