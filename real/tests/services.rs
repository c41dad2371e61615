//! The contract suites against real servers. `.ci/real` starts those, and says where they are.
#![allow(clippy::unwrap_used)]

use std::io::Write as _;
use std::process::{Command, Stdio};

use crashlab_env::meta_store::{MetaError, MetaStore, Txn, Write};
use crashlab_env::shared_log::{LogError, Offset, SharedLog};
use crashlab_env::{Condition, ObjectKey, ObjectStore, StoreError, contract};
use crashlab_real::RealEnv;
use crashlab_real::etcd::Etcd;
use crashlab_real::kafka::Kafka;
use crashlab_real::s3::{S3, S3Options};
use futures_util::FutureExt;
use rskafka::client::partition::UnknownTopicHandling;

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
async fn etcd_without_authentication_refuses_a_login() {
    let login = Some(("root".to_owned(), "secret".to_owned()));
    let refusal = Etcd::connect(&[variable("TEST_ETCD")], login).await.unwrap_err();
    assert!(
        matches!(&refusal, MetaError::Refused(text) if text.contains("without a user")),
        "{refusal}"
    );
}

/// This server gives JSON web tokens, each of which is void after any change to the users.
#[tokio::test]
async fn etcd_logs_in_again_when_its_token_is_old() {
    let endpoints = [variable("TEST_ETCD_WITH_TOKENS")];
    let mut admin = etcd_client::Client::connect(&endpoints, None).await.unwrap();
    admin.user_add("root", "secret", None).await.unwrap();
    admin.user_grant_role("root", "root").await.unwrap();
    admin.auth_enable().await.unwrap();
    let login = |password: &str| Some(("root".to_owned(), password.to_owned()));
    let store = Etcd::connect(&endpoints, login("secret")).await.unwrap();
    let put =
        || Txn { compares: Vec::new(), writes: vec![Write::Put("a".into(), "".into(), None)] };
    store.commit(put()).await.unwrap();

    let as_root = etcd_client::ConnectOptions::new().with_user("root", "secret");
    let mut admin = etcd_client::Client::connect(&endpoints, Some(as_root)).await.unwrap();
    admin.user_add("other", "secret", None).await.unwrap();
    let stale = admin.put("a", "", None).await.unwrap_err().to_string();
    assert!(stale.contains("is old"), "{stale}");
    store.commit(put()).await.unwrap();

    let refusal = Etcd::connect(&endpoints, login("wrong")).await.unwrap_err();
    assert!(matches!(refusal, MetaError::Refused(_)), "{refusal}");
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

    let mut reader = S3Options::new("readerkey", "readersecret");
    reader.endpoint.clone_from(&options.endpoint);
    let refusal = S3::new("test/pages", &reader).unwrap().delete(&keys[0]).await.unwrap_err();
    assert!(matches!(refusal, StoreError::Refused(_)), "{refusal}");

    options.secret = "not-the-secret".to_owned();
    let refusal = S3::new("test", &options).unwrap().get(&keys[0]).await.unwrap_err();
    assert!(
        matches!(&refusal, StoreError::Refused(text) if !text.contains(&options.key_id)),
        "{refusal}"
    );
}

async fn new_topic(topic: &str) -> Kafka {
    let brokers = [variable("TEST_KAFKA")];
    let client = rskafka::client::ClientBuilder::new(brokers.to_vec()).build().await.unwrap();
    if variable("TEST_KAFKA_KIND") == "mock" {
        // The mock creates a topic when it is first asked for.
        client.partition_client(topic, 0, UnknownTopicHandling::Retry).await.unwrap();
    } else {
        client.controller_client().unwrap().create_topic(topic, 1, 1, 5_000).await.unwrap();
    }
    Kafka::connect(&brokers, topic).await.unwrap()
}

#[tokio::test]
async fn kafka_does_not_create_a_missing_topic() {
    for _ in 0..2 {
        let refusal = Kafka::connect(&[variable("TEST_KAFKA")], "missing").await.unwrap_err();
        assert!(
            matches!(&refusal, LogError::Refused(text) if text.contains("no topic")),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn kafka_passes_over_bootstrap_brokers_that_never_answer() {
    new_topic("bootstrap").await;
    let silent = [(); 3].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = silent.iter().map(|listener| listener.local_addr().unwrap().to_string());
    let brokers = Vec::from_iter(addresses.chain([variable("TEST_KAFKA")]));
    let log = Kafka::connect(&brokers, "bootstrap").await.unwrap();
    assert_eq!(log.produce(vec!["first".into()]).await, Ok(Offset(0)));
}

#[tokio::test]
async fn kafka_reads_compressed_batches() {
    let (log, record) = (new_topic("compressed").await, "x".repeat(10_000));
    for (offset, codec) in (0..).zip(["gzip", "snappy", "lz4", "zstd"]) {
        let words = ["-P", "-t", "compressed", "-p", "0", "-b", &variable("TEST_KAFKA"), "-X"];
        let mut kcat = Command::new("kcat");
        let kcat = kcat.args(words).arg(format!("compression.codec={codec}")).stdin(Stdio::piped());
        let mut kcat = kcat.spawn().unwrap();
        writeln!(kcat.stdin.take().unwrap(), "{record}").unwrap();
        assert!(kcat.wait().unwrap().success());
        let fetched = log.fetch(Offset(offset), 1 << 20).await;
        assert_eq!(fetched, Ok(vec![(Offset(offset), record.clone().into())]), "{codec}");
    }
}

#[tokio::test]
async fn kafka_connects_again_after_an_abandoned_call() {
    let log = new_topic("abandoned").await;
    assert_eq!(log.produce(vec!["first".into()]).await, Ok(Offset(0)));
    assert!(log.bounds().now_or_never().is_none(), "the call is dropped after it was sent");
    assert_eq!(log.produce(vec!["second".into()]).await, Ok(Offset(1)));
}

#[tokio::test]
async fn kafka() {
    let log = new_topic("contract").await;
    // The mock deletes nothing.
    if variable("TEST_KAFKA_KIND") == "mock" {
        return contract::shared_log_appends(&log).await;
    } else if variable("TEST_KAFKA_KIND") != "tansu" {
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
