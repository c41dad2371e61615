//! Marks, by which a changefeed notices that a backup has been copied over newer files.
//!
//! A mark is an object that is named after a ts which the meta store already knows. A backup has no
//! file of that name to overwrite it with, and the backup's meta store does not know the ts.

use bytes::Bytes;
use crashlab_env::ObjectKey;

use super::{SinkError, SinkOwner};
use crate::Ts;

#[derive(Clone, Copy)]
pub(crate) enum Mark {
    /// The metadata has reached this ts.
    Checkpoint,
    /// There may be rows, and new tables, up to this ts.
    Rows,
}

impl Mark {
    fn folder(self) -> &'static str {
        match self {
            Self::Checkpoint => "meta/v1/checkpoints/",
            Self::Rows => "meta/v1/rows/",
        }
    }

    fn key(self, ts: Ts) -> Result<ObjectKey, SinkError> {
        Ok(ObjectKey::new(&format!("{}{ts}", self.folder()))?)
    }
}

impl SinkOwner {
    async fn marks(&self, mark: Mark) -> Result<Vec<Ts>, SinkError> {
        let keys = self.objects().list(mark.folder()).await?;
        let ts_of = |key: &ObjectKey| key.as_str().strip_prefix(mark.folder())?.parse().ok();
        Ok(keys.iter().filter_map(ts_of).map(Ts).collect())
    }

    pub(crate) async fn newest_mark(&self, mark: Mark) -> Result<Ts, SinkError> {
        Ok(self.marks(mark).await?.into_iter().max().unwrap_or_default())
    }

    /// Leaves a mark, and deletes the `previous` one of its kind, or else all earlier ones.
    pub(crate) async fn mark(
        &self,
        mark: Mark,
        ts: Ts,
        previous: Option<Ts>,
    ) -> Result<(), SinkError> {
        self.objects().put(&mark.key(ts)?, Bytes::from_static(b"M")).await?;
        let earlier = match previous {
            Some(previous) => vec![previous],
            None => self.marks(mark).await?,
        };
        for earlier in earlier.into_iter().filter(|earlier| *earlier < ts) {
            self.objects().delete(&mark.key(earlier)?).await?;
        }
        Ok(())
    }
}
