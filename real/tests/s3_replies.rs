//! Replies that Amazon documents and that the test server never gives, from a stand-in on loopback.
#![allow(clippy::unwrap_used)]

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crashlab_env::{Condition, ETag, ObjectKey, ObjectStore, StoreError};
use crashlab_real::s3::{S3, S3Options};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

/// Answers each request with a status and a body. Gives the server's URL.
async fn serve(
    reply: impl Fn(&Request<Incoming>) -> (u16, String) + Send + Sync + 'static,
) -> String {
    let (listener, reply) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(reply));
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let reply = reply.clone();
            let service = service_fn(move |request| {
                let (status, body) = reply(&request);
                let response = Response::builder().status(status).header("etag", "\"tag\"");
                async move { Ok::<_, Infallible>(response.body(body).unwrap()) }
            });
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    url
}

async fn put(store: &S3, condition: Condition) -> Result<ETag, StoreError> {
    store.put(&ObjectKey::new("key").unwrap(), "".into(), condition).await
}

async fn failing_with(status: u16, code: &'static str) -> S3 {
    let mut options = S3Options::new("testkey", "testsecret");
    let body = format!("<Error><Code>{code}</Code></Error>");
    options.endpoint = Some(serve(move |_| (status, body.clone())).await);
    S3::new("bucket", &options).unwrap()
}

#[tokio::test]
async fn a_conflict_is_not_a_failed_condition() {
    for condition in [Condition::Absent, Condition::Matches(ETag("tag".to_owned()))] {
        let conflict =
            put(&failing_with(409, "ConditionalRequestConflict").await, condition.clone()).await;
        assert!(matches!(conflict, Err(StoreError::Unavailable(_))), "{conflict:?}");
        let failed = put(&failing_with(412, "PreconditionFailed").await, condition).await;
        assert_eq!(failed, Err(StoreError::ConditionFailed));
    }
}

#[tokio::test]
async fn a_fixed_token_that_has_expired_is_a_refusal() {
    let expired = put(&failing_with(400, "ExpiredToken").await, Condition::Always).await;
    assert!(
        matches!(&expired, Err(StoreError::Refused(text)) if text.ends_with("ExpiredToken")),
        "{expired:?}"
    );
}

#[tokio::test]
async fn the_credentials_of_a_role_are_fetched_again_when_they_expire() {
    let issued = Arc::new(AtomicU32::new(0));
    let issuer = serve({
        let issued = issued.clone();
        move |_| {
            let number = issued.fetch_add(1, Ordering::Relaxed) + 1;
            let year = if number == 1 { 2000 } else { 2200 };
            let key = r#""AccessKeyId":"key","SecretAccessKey":"secret""#;
            (
                200,
                format!(
                    r#"{{{key},"Token":"token-{number}","Expiration":"{year}-01-01T00:00:00Z"}}"#
                ),
            )
        }
    });
    let (issuer, token_file) = (issuer.await, tempfile::NamedTempFile::new().unwrap());
    // Every source of credentials that could be tried is the stand-in.
    let mut options = S3Options::with_role(|name| match name {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI" | "AWS_METADATA_ENDPOINT" => Some(issuer.clone()),
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE" => Some(token_file.path().display().to_string()),
        _ => None,
    });
    let service = serve(|request| match request.headers()["x-amz-security-token"] == "token-2" {
        true => (200, String::new()),
        false => (400, "<Error><Code>ExpiredToken</Code></Error>".to_owned()),
    });
    options.endpoint = Some(service.await);
    let store = S3::new("bucket", &options).unwrap();
    assert!(matches!(put(&store, Condition::Always).await, Err(StoreError::Unavailable(_))));
    for _ in 0..2 {
        put(&store, Condition::Always).await.unwrap();
    }
    assert_eq!(issued.load(Ordering::Relaxed), 2);
}

#[test]
fn a_container_endpoint_without_a_token_file_is_refused() {
    let endpoint = |name: &str| name.ends_with("FULL_URI").then(|| "http://127.0.0.1:1".to_owned());
    let refusal = S3::new("bucket", &S3Options::with_role(endpoint)).unwrap_err();
    assert!(refusal.to_string().contains("TOKEN_FILE"), "{refusal}");
}

#[tokio::test]
async fn a_listing_that_can_never_succeed_is_a_refusal() {
    for (status, code) in
        [(403, "AccessDenied"), (301, "PermanentRedirect"), (501, "NotImplemented")]
    {
        let listed = failing_with(status, code).await.list("", None).await;
        assert!(matches!(listed, Err(StoreError::Refused(_))), "{listed:?}");
    }
    let listed = failing_with(503, "SlowDown").await.list("", None).await;
    assert!(matches!(listed, Err(StoreError::Unavailable(_))), "{listed:?}");
}
