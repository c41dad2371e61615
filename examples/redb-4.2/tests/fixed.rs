//! redb 4.2.0 has mended the bug of 4.1.0.

#[path = "../../redb/tests/exploration/mod.rs"]
mod exploration;

use std::io::Error as BackendError;

#[allow(clippy::single_component_path_imports)]
use redb;

#[test]
fn redb_survives_every_crash() {
    println!("{:?}", exploration::explorer("redb-4-2").run().unwrap());
}
