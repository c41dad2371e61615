//! The shared log, on partition 0 of a Kafka topic.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use crashlab_env::shared_log::{LogError, Offset, PRODUCE_SIZE_MAX, SharedLog};
use rskafka::BackoffConfig;
use rskafka::chrono::DateTime;
use rskafka::client::ClientBuilder;
use rskafka::client::error::{Error, ProtocolError};
use rskafka::client::partition::{Compression, OffsetAt, PartitionClient, UnknownTopicHandling};
use rskafka::record::Record;

/// The client would otherwise retry for ever.
const RETRY_DEADLINE: Duration = Duration::from_secs(5);
const SERVER_TIMEOUT_MS: i32 = 10_000;

/// A client of one topic, without TLS or SASL. The topic needs unlimited retention and no
/// compaction, and no transactional producer may write to it. A produce waits for all replicas.
pub struct Kafka(PartitionClient);

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kafka").field(&self.0.topic()).finish()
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
        let backoff = BackoffConfig { deadline: Some(RETRY_DEADLINE), ..BackoffConfig::default() };
        let connect = async {
            let client =
                ClientBuilder::new(brokers.to_vec()).backoff_config(backoff).build().await?;
            client.partition_client(topic, 0, UnknownTopicHandling::Retry).await
        };
        connect.await.map(Self).map_err(failure(Offset(0)))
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
        match self
            .0
            .produce(records, Compression::NoCompression)
            .await
            .map_err(failure(Offset(0)))?
            .first()
        {
            Some(first) => Ok(Offset(*first as u64)),
            None => Ok(self.bounds().await?.end),
        }
    }

    async fn fetch(&self, from: Offset, size: usize) -> Result<Vec<(Offset, Bytes)>, LogError> {
        let limit = size.clamp(1, 64 << 20) as i32;
        let (found, end) =
            self.0.fetch_records(signed(from)?, 1..limit + 1, 0).await.map_err(failure(from))?;
        let records = found
            .into_iter()
            .map(|r| (Offset(r.offset as u64), r.record.value.unwrap_or_default().into()));
        let records: Vec<(Offset, Bytes)> = records.collect();
        let is_whole =
            records.iter().zip(from.0..).all(|((offset, _), expected)| offset.0 == expected);
        match records.first() {
            None if signed(from)? > end => Err(LogError::OutOfRange(from)),
            None if signed(from)? < end => {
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
        let at = async |at| self.0.get_offset(at).await.map(|offset| Offset(offset as u64));
        let (start, end) = (at(OffsetAt::Earliest).await, at(OffsetAt::Latest).await);
        Ok(start.map_err(failure(Offset(0)))?..end.map_err(failure(Offset(0)))?)
    }

    async fn delete_before(&self, offset: Offset) -> Result<(), LogError> {
        self.0.delete_records(signed(offset)?, SERVER_TIMEOUT_MS).await.map_err(failure(offset))
    }
}
