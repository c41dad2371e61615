//! A directory's index, which names its newest data file. TiCDC's consumer reads no file beyond it,
//! so it never falls, and it covers a file before that file's rows count as stored.

use crashlab_env::Condition;

use super::layout::{Directory, file_name, file_number};
use super::{SinkError, SinkOptions};
use crate::store::Objects;

/// An index as it was last seen.
#[derive(Clone, Debug)]
pub(super) struct Index {
    /// The number of the file that it names, or 0 if there is no index.
    pub(super) number: u64,
    unchanged: Condition,
}

impl Index {
    pub(super) async fn read(
        store: Objects<'_>,
        directory: &Directory,
        options: &SinkOptions,
    ) -> Result<Self, SinkError> {
        let key = directory.index_key()?;
        let (data, unchanged) = store.current(&key).await?;
        let Some(data) = data else { return Ok(Self { number: 0, unchanged }) };
        let number =
            str::from_utf8(&data).ok().and_then(|name| file_number(name.trim_end(), options));
        match number.filter(|number| *number < u64::MAX / 2) {
            Some(number) => Ok(Self { number, unchanged }),
            None => {
                Err(SinkError::malformed(&key, "it does not name a data file of this protocol"))
            }
        }
    }

    /// Makes it name at least this file. A former writer may be raising it too.
    pub(super) async fn raise(
        mut self,
        store: Objects<'_>,
        (directory, number): (&Directory, u64),
        options: &SinkOptions,
    ) -> Result<Self, SinkError> {
        let key = directory.index_key()?;
        while self.number < number {
            let name = file_name(number, options) + "\n";
            self = match store.swap(&key, name.into(), self.unchanged).await? {
                Some(unchanged) => Self { number, unchanged },
                None => Self::read(store, directory, options).await?,
            };
        }
        Ok(self)
    }
}
