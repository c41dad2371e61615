//! The shared log, on partition 0 of a Kafka topic.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::shared_log::{LogError, Offset, PRODUCE_SIZE_MAX, SharedLog};
use futures_util::future::select_ok;
use parking_lot::Mutex;
use rskafka::BackoffConfig;
use rskafka::chrono::DateTime;
use rskafka::client::ClientBuilder;
use rskafka::client::error::{Error, ProtocolError};
use rskafka::client::partition::{Compression, OffsetAt, PartitionClient, UnknownTopicHandling};
use rskafka::record::Record;

/// The client would otherwise retry for ever.
const RETRY_DEADLINE: Duration = Duration::from_secs(5);
const SERVER_TIMEOUT_MS: i32 = 10_000;
/// The client has no timeout of its own. A broker may take 30 s over a produce.
const CALL_DEADLINE: Duration = Duration::from_secs(40);

/// A client of one topic, without TLS or SASL. A produce waits for all in-sync replicas.
///
/// The topic must exist, because a broker would create it with one replica and a week's retention.
/// This client cannot read a topic's settings, so these are up to you: `retention.ms=-1`,
/// `cleanup.policy=delete`, at least three replicas with `min.insync.replicas=2`, no unclean leader
/// election, and no transactional producer. Give the client no produce quota: a throttled produce
/// is sent again although it was appended.
pub struct Kafka {
    brokers: Vec<String>,
    topic: String,
    /// Absent after a call that failed or was abandoned.
    connection: Mutex<Option<Arc<PartitionClient>>>,
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kafka").field(&self.topic).finish()
    }
}

/// Gives up a connection when it is dropped, unless the broker has answered. The client would keep
/// a connection whose other end has gone silent.
struct Call<'a> {
    kafka: &'a Kafka,
    client: Arc<PartitionClient>,
    is_answered: bool,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let is_ours = |client: &mut _| !self.is_answered && Arc::ptr_eq(client, &self.client);
        self.kafka.connection.lock().take_if(is_ours);
    }
}

/// `offset` is the one that the call was about.
fn failure(offset: Offset) -> impl Fn(Error) -> LogError {
    use ProtocolError::{
        MessageTooLarge, OffsetOutOfRange, PolicyViolation, TopicAuthorizationFailed,
    };
    move |error| match error {
        Error::ServerError { protocol_error: OffsetOutOfRange, .. } => LogError::OutOfRange(offset),
        Error::ServerError {
            protocol_error: MessageTooLarge | PolicyViolation | TopicAuthorizationFailed,
            ..
        } => LogError::Refused(error.to_string()),
        _ => LogError::Unavailable(error.to_string()),
    }
}

fn signed(offset: Offset) -> Result<i64, LogError> {
    offset.0.try_into().map_err(|_| LogError::OutOfRange(offset))
}

impl Kafka {
    /// A client of an existing topic, through brokers given as `host:port`.
    pub async fn connect(brokers: &[String], topic: &str) -> Result<Self, LogError> {
        let kafka = Self {
            brokers: brokers.to_vec(),
            topic: topic.to_owned(),
            connection: Mutex::new(None),
        };
        kafka.call(Offset(0), |_| async { Ok(()) }).await.map(|()| kafka)
    }

    async fn client(&self) -> Result<Arc<PartitionClient>, LogError> {
        if let Some(client) = self.connection.lock().clone() {
            return Ok(client);
        }
        if self.brokers.is_empty() {
            return Err(LogError::Refused("no broker was given".to_owned()));
        }
        // The client would try the brokers in turn, and wait for ever for one whose machine is off.
        let attempts = self.brokers.iter().map(|broker| Box::pin(self.connect_through(broker)));
        let (partition, _) = select_ok(attempts).await?;
        let partition = Arc::new(partition?);
        Ok(self.connection.lock().insert(partition).clone())
    }

    /// The outer error is an outage, which another broker may not have. The inner one is a refusal.
    async fn connect_through(
        &self,
        broker: &str,
    ) -> Result<Result<PartitionClient, LogError>, LogError> {
        let backoff = BackoffConfig { deadline: Some(RETRY_DEADLINE), ..BackoffConfig::default() };
        let (builder, failure) = (ClientBuilder::new(vec![broker.to_owned()]), failure(Offset(0)));
        let client = builder.backoff_config(backoff).build().await.map_err(&failure)?;
        // Asking for the topic by name would create it.
        let topics = client.list_topics().await.map_err(&failure)?;
        if !topics.iter().any(|topic| topic.name == self.topic) {
            return Ok(Err(LogError::Refused(format!(
                "there is no topic {:?}; create it with retention.ms=-1, three replicas and min.insync.replicas=2",
                self.topic
            ))));
        }
        let partition = client.partition_client(&self.topic, 0, UnknownTopicHandling::Retry);
        partition.await.map(Ok).map_err(&failure)
    }

    /// Makes a call that is about `offset`, and connects first if need be.
    async fn call<T, F>(
        &self,
        offset: Offset,
        send: impl FnOnce(Arc<PartitionClient>) -> F,
    ) -> Result<T, LogError>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let call = async {
            let mut call = Call { kafka: self, client: self.client().await?, is_answered: false };
            let result = send(call.client.clone()).await.map_err(failure(offset));
            call.is_answered = !matches!(result, Err(LogError::Unavailable(_)));
            result
        };
        let silent = |_| LogError::Unavailable("the broker does not answer".to_owned());
        tokio::time::timeout(CALL_DEADLINE, call).await.map_err(silent)?
    }

    async fn offset(&self, at: OffsetAt) -> Result<Offset, LogError> {
        let found = self.call(Offset(0), |client| async move { client.get_offset(at).await });
        Ok(Offset(found.await? as u64))
    }
}

#[async_trait]
impl SharedLog for Kafka {
    async fn produce(&self, records: Vec<Bytes>) -> Result<Offset, LogError> {
        let size: usize = records.iter().map(Bytes::len).sum();
        if size > PRODUCE_SIZE_MAX {
            return Err(LogError::Refused(format!("{size} bytes is too large a message")));
        }
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let timestamp = DateTime::from_timestamp_millis(now.as_millis() as i64).unwrap_or_default();
        let record = |value: Bytes| Record {
            key: None,
            value: Some(value.into()),
            headers: Default::default(),
            timestamp,
        };
        let records = records.into_iter().map(record).collect();
        let produced = self.call(Offset(0), |client| async move {
            client.produce(records, Compression::NoCompression).await
        });
        match produced.await?.first() {
            Some(first) => Ok(Offset(*first as u64)),
            None => Ok(self.bounds().await?.end),
        }
    }

    async fn fetch(&self, from: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError> {
        let limit = size.clamp(1, 64 << 20) as i32;
        let start = signed(from)?;
        let fetched = self
            .call(from, |client| async move { client.fetch_records(start, 1..limit + 1, 0).await });
        let (found, high_watermark) = fetched.await?;
        let records = found
            .into_iter()
            .map(|r| (Offset(r.offset as u64), r.record.value.unwrap_or_default().into()));
        let records: Vec<(Offset, Bytes)> = records.collect();
        let is_whole =
            records.iter().zip(from.0..).all(|((offset, _), expected)| offset.0 == expected);
        match records.first() {
            // A new leader's high watermark can lag. Until it has caught up, that leader does not say
            // where the log ends, so an end that it does give is true.
            None if start > high_watermark && from > self.offset(OffsetAt::Latest).await? => {
                Err(LogError::OutOfRange(from))
            }
            None if start != high_watermark => {
                Err(LogError::Unavailable(format!("offset {} was not served", from.0)))
            }
            _ if is_whole => Ok(records),
            _ => Err(LogError::Refused(format!(
                "the offsets from {} on have a gap or a repeat",
                from.0
            ))),
        }
    }

    async fn bounds(&self) -> Result<Range<Offset>, LogError> {
        Ok(self.offset(OffsetAt::Earliest).await?..self.offset(OffsetAt::Latest).await?)
    }

    async fn delete_before(&self, offset: Offset) -> Result<(), LogError> {
        let end = signed(offset)?;
        self.call(
            offset,
            |client| async move { client.delete_records(end, SERVER_TIMEOUT_MS).await },
        )
        .await
    }
}
