//! The object store, on S3 or a service like it that has conditional puts.

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::{Condition, ETag, Object, ObjectKey, ObjectStore, Page, StoreError};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{
    ClientOptions, Error, ObjectStore as _, ObjectStoreExt, PutMode, RetryConfig, UpdateVersion,
};

/// Where a service is, and who we are to it. Credentials are looked up elsewhere only with
/// [`with_role`](Self::with_role).
#[derive(Clone)]
#[non_exhaustive]
pub struct S3Options {
    /// The access key's id.
    pub key_id: String,
    /// Its secret.
    pub secret: String,
    /// The session token of temporary credentials.
    pub session_token: Option<String>,
    /// `us-east-1` by default.
    pub region: String,
    /// A URL, for a service other than Amazon's.
    pub endpoint: Option<String>,
    /// With a role, the settings that say where its credentials come from.
    role: Option<Vec<(AmazonS3ConfigKey, String)>>,
}

/// The codes of errors that no retry mends. The client gives all those of a listing as one kind.
const LASTING: [&str; 11] = [
    "AccessDenied",
    "AllAccessDisabled",
    "AuthorizationHeaderMalformed",
    "InvalidAccessKeyId",
    "InvalidArgument",
    "InvalidBucketName",
    "InvalidRequest",
    "NoSuchBucket",
    "NotImplemented",
    "PermanentRedirect",
    "SignatureDoesNotMatch",
];

/// The environment variables that say where a role's credentials come from.
const ROLE_VARIABLES: [&str; 8] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_ROLE_ARN",
    "AWS_ROLE_SESSION_NAME",
    "AWS_ENDPOINT_URL_STS",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_METADATA_ENDPOINT",
];

impl S3Options {
    /// Amazon's service, with these credentials.
    pub fn new(key_id: impl Into<String>, secret: impl Into<String>) -> Self {
        let (key_id, secret, region) = (key_id.into(), secret.into(), "us-east-1".to_owned());
        Self { key_id, secret, session_token: None, region, endpoint: None, role: None }
    }

    /// Amazon's service, with the temporary credentials of the role that this machine or container
    /// has. They are fetched when first needed, and again before they expire. `variable` reads an
    /// environment variable. AWS's usual ones select a web identity or a container's endpoint, and
    /// without those the instance's metadata service is asked.
    pub fn with_role(variable: impl Fn(&str) -> Option<String>) -> Self {
        let setting =
            |name: &&str| Some((name.to_ascii_lowercase().parse().ok()?, variable(name)?));
        Self {
            role: Some(ROLE_VARIABLES.iter().filter_map(setting).collect()),
            ..Self::new("", "")
        }
    }
}

impl fmt::Debug for S3Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("S3Options").field("region", &self.region).finish_non_exhaustive()
    }
}

/// The objects under one prefix of a bucket.
#[derive(Clone)]
pub struct S3 {
    client: AmazonS3,
    /// Empty, or with a slash at its end.
    prefix: String,
    /// The id of a fixed key, which is kept out of messages.
    key_id: Option<String>,
}

impl fmt::Debug for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("S3").field(&self.prefix).finish()
    }
}

impl S3 {
    /// A store at `BUCKET` or `BUCKET/PREFIX`. It connects when it first needs to.
    pub fn new(location: &str, options: &S3Options) -> Result<Self, StoreError> {
        let refused = |error: &dyn fmt::Display| StoreError::Refused(error.to_string());
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let prefix = match prefix.trim_end_matches('/') {
            "" => String::new(),
            prefix => format!("{}/", ObjectKey::new(prefix).map_err(|error| refused(&error))?),
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        let credentials = [&options.key_id, &options.secret, &options.region]
            .into_iter()
            .chain(&options.session_token);
        if bucket.is_empty() || !bucket.chars().all(is_plain) {
            return Err(refused(&"a bucket's name takes letters, digits, dots and hyphens"));
        } else if credentials.flat_map(|text| text.chars()).any(|c| !c.is_ascii_graphic()) {
            return Err(refused(
                &"a credential or the region has a space or a character that is not ASCII",
            ));
        }
        let is_set = |key| options.role.iter().flatten().any(|(set, _)| *set == key);
        if is_set(AmazonS3ConfigKey::ContainerCredentialsFullUri)
            && !is_set(AmazonS3ConfigKey::ContainerAuthorizationTokenFile)
            && !is_set(AmazonS3ConfigKey::ContainerCredentialsRelativeUri)
            && !is_set(AmazonS3ConfigKey::WebIdentityTokenFile)
        {
            // The client would take the instance's role, and say nothing.
            return Err(refused(
                &"AWS_CONTAINER_CREDENTIALS_FULL_URI needs AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE, a file that holds its token",
            ));
        }
        // Callers have deadlines and retries of their own, and must know of every try.
        let mut builder = AmazonS3Builder::new()
            .with_client_options(ClientOptions::new().with_timeout(Duration::from_secs(600)))
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_bucket_name(bucket)
            .with_region(&options.region)
            // The bulk call reports a refusal inside a successful reply, where it reads as an outage.
            .with_disable_bulk_delete(true);
        builder = match &options.role {
            Some(settings) => settings
                .iter()
                .fold(builder, |builder, (key, value)| builder.with_config(*key, value)),
            None => {
                builder.with_access_key_id(&options.key_id).with_secret_access_key(&options.secret)
            }
        };
        if let Some(token) = &options.session_token {
            builder = builder.with_token(token);
        }
        if let Some(endpoint) = &options.endpoint {
            let host = endpoint.strip_prefix("http://").or(endpoint.strip_prefix("https://"));
            if host.is_none_or(|host| {
                host.is_empty() || !host.chars().all(|c| is_plain(c) || ":/[]".contains(c))
            }) {
                return Err(refused(&"an endpoint is http://HOST[:PORT] or https://HOST[:PORT]"));
            }
            builder =
                builder.with_endpoint(endpoint).with_allow_http(endpoint.starts_with("http://"));
        }
        let client = builder.build().map_err(|error| refused(&error))?;
        Ok(Self { client, prefix, key_id: options.role.is_none().then(|| options.key_id.clone()) })
    }

    fn path(&self, key: &ObjectKey) -> Result<Path, StoreError> {
        Path::parse([&self.prefix, key.as_str()].concat())
            .map_err(|e| StoreError::Refused(e.to_string()))
    }

    fn failure(&self, error: Error) -> StoreError {
        // A service's reply to a bad signature repeats the request, with its credentials.
        let text = error.to_string();
        let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
        let (code, start) =
            (code.map_or("", |(code, _)| code), text.split('<').next().unwrap_or_default());
        let brief =
            self.key_id.as_ref().map_or(start.to_owned(), |id| start.replace(id, "…")) + code;
        match error {
            _ if LASTING.contains(&code) || text.contains("redirect without LOCATION") => {
                StoreError::Refused(brief)
            }
            // A role's next token may do, but a fixed one has expired for good.
            _ if code == "ExpiredToken" && self.key_id.is_some() => StoreError::Refused(brief),
            Error::NotFound { .. } => StoreError::NotFound,
            Error::Precondition { .. } => StoreError::ConditionFailed,
            // This wraps the failed precondition of a create. Otherwise it stands for status 409:
            // another request was under way, and nothing is known of the object.
            Error::AlreadyExists { source, .. } if source.is::<Error>() => {
                StoreError::ConditionFailed
            }
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => {
                StoreError::Refused(brief)
            }
            _ => StoreError::Unavailable(brief),
        }
    }
}

fn tag(etag: Option<String>) -> Result<ETag, StoreError> {
    etag.map(ETag).ok_or_else(|| StoreError::Refused("the service gives no ETag".to_owned()))
}

#[async_trait]
impl ObjectStore for S3 {
    async fn put(
        &self,
        key: &ObjectKey,
        data: Bytes,
        condition: Condition,
    ) -> Result<ETag, StoreError> {
        let mode = match condition {
            Condition::Always => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Matches(ETag(tag)) => {
                PutMode::Update(UpdateVersion { e_tag: Some(tag), version: None })
            }
        };
        let put = self.client.put_opts(&self.path(key)?, data.into(), mode.into()).await;
        tag(put.map_err(|error| self.failure(error))?.e_tag)
    }

    async fn get(&self, key: &ObjectKey) -> Result<Object, StoreError> {
        let found = self.client.get(&self.path(key)?).await.map_err(|error| self.failure(error))?;
        let etag = tag(found.meta.e_tag.clone())?;
        // SeaweedFS serves a prefix as an empty object, which it alone leaves without a tag.
        if found.meta.size == 0 && etag.0.trim_matches('"').is_empty() {
            return Err(StoreError::NotFound);
        }
        Ok(Object { data: found.bytes().await.map_err(|error| self.failure(error))?, etag })
    }

    async fn delete(&self, key: &ObjectKey) -> Result<(), StoreError> {
        match self.client.delete(&self.path(key)?).await.map_err(|error| self.failure(error)) {
            Err(StoreError::NotFound) => Ok(()),
            result => result,
        }
    }

    async fn list(&self, prefix: &str, page: Option<&str>) -> Result<Page, StoreError> {
        // No key has such a name, and some services take it for a path.
        if prefix.split('/').any(|name| name.starts_with('.')) {
            return Ok(Page::default());
        }
        let options =
            PaginatedListOptions { page_token: page.map(str::to_owned), ..Default::default() };
        let listed =
            self.client.list_paginated(Some(&[&self.prefix, prefix].concat()), options).await;
        let listed = listed.map_err(|error| self.failure(error))?;
        let paths = listed.result.objects.iter().map(|object| object.location.as_ref());
        let keys = paths.filter_map(|path| ObjectKey::new(path.strip_prefix(&self.prefix)?).ok());
        Ok(Page { keys: keys.collect(), next: listed.page_token })
    }
}
