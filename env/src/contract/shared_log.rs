use bytes::Bytes;

use crate::shared_log::{LogError, Offset, PRODUCE_SIZE_MAX, SharedLog};

/// Checks a [`SharedLog`] that has never had a record.
pub async fn shared_log(log: &dyn SharedLog) {
    shared_log_appends(log).await;
    deletions(log).await;
}

/// The part of [`shared_log`] that deletes nothing, for a test server that cannot.
pub async fn shared_log_appends(log: &dyn SharedLog) {
    assert_eq!(log.bounds().await, Ok(Offset(0)..Offset(0)));
    assert_eq!(log.fetch(Offset(0), 100).await, Ok(vec![]));
    let records = ["a", "", "a", "a longer one"].map(Bytes::from);
    assert_eq!(log.produce(records[..3].to_vec()).await, Ok(Offset(0)));
    assert_eq!(log.produce(records[3..].to_vec()).await, Ok(Offset(3)));
    let oversized = log.produce(vec![vec![0; 2 * PRODUCE_SIZE_MAX].into()]).await;
    assert!(matches!(oversized, Err(LogError::Refused(_))));

    for size in [1, 1 << 20] {
        let mut read = Vec::new();
        while read.len() < records.len() {
            let batch = log.fetch(Offset(read.len() as u64), size).await.unwrap();
            assert!(!batch.is_empty(), "a fetch gives a record however small its limit");
            read.extend(batch);
        }
        assert_eq!(read, Vec::from_iter((0..).map(Offset).zip(records.clone())));
    }
    assert_eq!(log.fetch(Offset(5), 100).await, Err(LogError::OutOfRange(Offset(5))));
}

async fn deletions(log: &dyn SharedLog) {
    for offset in [2, 1, 2] {
        log.delete_before(Offset(offset)).await.unwrap();
    }
    assert_eq!(log.bounds().await, Ok(Offset(2)..Offset(4)), "a deletion is never undone");
    assert_eq!(log.fetch(Offset(1), 100).await, Err(LogError::OutOfRange(Offset(1))));
    assert_eq!(log.delete_before(Offset(5)).await, Err(LogError::OutOfRange(Offset(5))));
    log.delete_before(Offset(4)).await.unwrap();
    let largest = vec![vec![7; PRODUCE_SIZE_MAX].into()];
    assert_eq!(log.produce(largest).await, Ok(Offset(4)), "offsets are never issued again");
}
