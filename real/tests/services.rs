//! The contract suites against real servers. `.ci/real` starts those, and says where they are.
#![allow(clippy::unwrap_used)]

use crashlab_env::meta_store::{MetaError, MetaStore, Txn, Write};
use crashlab_env::shared_log::{Offset, SharedLog};
use crashlab_env::{Condition, ObjectKey, ObjectStore, StoreError, contract};
use crashlab_real::RealEnv;
use crashlab_real::etcd::Etcd;
use crashlab_real::kafka::Kafka;
use crashlab_real::s3::{S3, S3Options};

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run .ci/real"))
}

#[tokio::test]
async fn etcd() {
    let endpoints = [variable("TEST_ETCD")];
    let store = Etcd::connect(&endpoints, None).await.unwrap();
    contract::meta_store(&RealEnv::new().unwrap(), &store).await;

    let commit = |write| store.commit(Txn { compares: Vec::new(), writes: vec![write] });
    let put = commit(Write::Put("c/a".into(), "".into(), None)).await.unwrap();
    let deleted = commit(Write::Delete("c/a".into())).await.unwrap();
    let mut client = etcd_client::Client::connect(endpoints, None).await.unwrap();
    client.compact(deleted.0 as i64, None).await.unwrap();
    let mut watch = store.watch("c/", put).await.unwrap();
    assert_eq!(watch.next().await, Err(MetaError::Compacted), "a deletion is never missed");
}

#[tokio::test]
async fn s3() {
    let mut options =
        S3Options::new(variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"));
    options.endpoint = Some(variable("AWS_ENDPOINT_URL"));
    contract::object_store(&S3::new("test/contract", &options).unwrap()).await;

    let store = S3::new("test/pages", &options).unwrap();
    let keys: Vec<_> =
        (0..1_010).map(|n| ObjectKey::new(&format!("{}/{n:04}", n / 400)).unwrap()).collect();
    for key in &keys {
        store.put(key, "x".into(), Condition::Absent).await.unwrap();
    }
    assert!(store.list("", None).await.unwrap().next.is_some());
    assert_eq!(store.list_all("").await.unwrap(), keys);

    options.secret = "not-the-secret".to_owned();
    let refusal = S3::new("test", &options).unwrap().get(&keys[0]).await.unwrap_err();
    assert!(
        matches!(&refusal, StoreError::Refused(text) if !text.contains(&options.key_id)),
        "{refusal}"
    );
}

#[tokio::test]
async fn kafka() {
    let brokers = [variable("TEST_KAFKA")];
    // The mock creates a topic on first use, and deletes nothing.
    if variable("TEST_KAFKA_KIND") == "mock" {
        return contract::shared_log_appends(&Kafka::connect(&brokers, "contract").await.unwrap())
            .await;
    }
    let client = rskafka::client::ClientBuilder::new(brokers.to_vec()).build().await.unwrap();
    client.controller_client().unwrap().create_topic("contract", 1, 1, 5_000).await.unwrap();
    let log = Kafka::connect(&brokers, "contract").await.unwrap();
    if variable("TEST_KAFKA_KIND") != "tansu" {
        return contract::shared_log(&log).await;
    }
    // tansu deletes only whole batches. The contract's appends leave two, at 0 and at 3.
    contract::shared_log_appends(&log).await;
    log.delete_before(Offset(3)).await.unwrap();
    assert_eq!(log.bounds().await, Ok(Offset(3)..Offset(4)));
    assert_eq!(log.fetch(Offset(3), 100).await.unwrap().len(), 1);
    assert!(log.fetch(Offset(1), 100).await.is_err(), "nothing stands in for a deleted record");
    assert_eq!(log.produce(vec!["next".into()]).await, Ok(Offset(4)));
}
