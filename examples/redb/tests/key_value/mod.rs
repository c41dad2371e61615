//! redb as a key-value store, for every version. That is all that a campaign needs.

use std::error::Error;

use crashlab_sim::disk::Mount;
use crashlab_sim::explorer::{Batch, Contents, Explorer, KeyValue, Verdict};

use super::exploration::open;
use super::redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};

const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");

struct Store(Database);

impl KeyValue for Store {
    fn open(disk: &Mount) -> Result<Self, Box<dyn Error + Send + Sync>> {
        open(disk).map(Self)
    }

    fn commit(&mut self, batch: &Batch) -> Verdict {
        let transaction = self.0.begin_write()?;
        let mut table = transaction.open_table(TABLE)?;
        for (key, value) in batch.writes() {
            match value {
                Some(value) => table.insert(&*key, &*value)?,
                None => table.remove(&*key)?,
            };
        }
        drop(table);
        Ok(transaction.commit()?)
    }

    fn contents(&mut self) -> Result<Contents, Box<dyn Error + Send + Sync>> {
        let table = match self.0.begin_read()?.open_table(TABLE) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(Contents::new()),
            table => table?,
        };
        let rows = table
            .iter()?
            .map(|row| row.map(|(key, value)| (key.value().to_vec(), value.value().to_vec())));
        Ok(rows.collect::<Result<_, _>>()?)
    }
}

/// `CRASHLAB_TIME=5m` makes it longer, and `CRASHLAB_START=random` makes it new.
pub fn campaign(name: &str) -> Explorer<'static, Batch> {
    Explorer::key_value::<Store>(name).tear_sectors(true).time(std::time::Duration::from_secs(60))
}
