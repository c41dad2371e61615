//! One exploration for every version of redb. The test names the version and its backend's error.

use crashlab_sim::disk::{DiskFile, Mount, OpenMode};
use crashlab_sim::explorer::{Explorer, History, Ops, Verdict};

use super::BackendError;
use super::redb::{self, Database, ReadableDatabase, ReadableTable, TableDefinition};

const TABLE: TableDefinition<u64, &[u8]> = TableDefinition::new("rows");

#[derive(Debug)]
struct Backend(DiskFile);

// One of the versions has no error type of its own.
#[allow(clippy::needless_question_mark)]
impl redb::StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let bytes = self.0.read_at(offset, out.len())?;
        Ok(std::io::Read::read_exact(&mut &bytes[..], out)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.set_len(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.sync()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_all_at(offset, data)?)
    }
}

/// One commit of one row.
#[derive(Clone, Debug, PartialEq)]
pub struct Put {
    key: u64,
    size: usize,
}

pub fn open(disk: &Mount) -> Result<Database, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Database::builder().create_with_backend(Backend(disk.open("db", OpenMode::Create)?))?)
}

fn create(disk: &Mount) -> Verdict {
    let database = open(disk)?;
    let transaction = database.begin_write()?;
    transaction.open_table(TABLE)?;
    Ok(transaction.commit()?)
}

fn workload(disk: &Mount, ops: &mut Ops<'_, Put>) -> Verdict {
    let database = open(disk)?;
    ops.perform(|Put { key, size }| {
        let transaction = database.begin_write()?;
        transaction.open_table(TABLE)?.insert(key, &*vec![*key as u8; *size])?;
        Ok(transaction.commit()?)
    })
}

fn check(disk: &Mount, history: &History<Put>) -> Verdict {
    let database = open(disk)?;
    let mut found = Vec::new();
    for row in database.begin_read()?.open_table(TABLE)?.iter()? {
        let (key, value) = row.map(|(key, value)| (key.value(), value.value().to_vec()))?;
        assert!(value.iter().all(|byte| *byte == key as u8), "row {key} has wrong bytes");
        found.push(Put { key, size: value.len() });
    }
    found.retain(|put| !history.unknown.contains(put));
    assert_eq!(found, history.acknowledged);
    Ok(())
}

/// Rows from a few bytes to a good many pages.
pub fn explorer(name: &str) -> Explorer<'static, Put> {
    let puts = (1..).zip([10, 3_000, 200, 40_000, 300_000]).map(|(key, size)| Put { key, size });
    Explorer::new(name, puts, workload, check).setup(create)
}
