//! The seam's contract on the real machine.

use crashlab_real::RealEnv;

#[tokio::test(flavor = "multi_thread")]
async fn real_env_keeps_the_contract() {
    let dir = tempfile::tempdir().unwrap();
    crashlab_env::contract::env(&RealEnv::new().unwrap(), dir.path()).await;
}

#[test]
fn outside_a_runtime_is_an_error() {
    assert!(RealEnv::new().unwrap_err().to_string().contains("Tokio"));
}
