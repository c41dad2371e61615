//! The write-ahead log. Each frame is a length, a checksum and a record.

use std::io::{self, ErrorKind};
use std::path::Path;

use prost::Message;
use tokio::fs::{self, File};
use tokio::io::AsyncWriteExt;

use crate::proto::{Entry, Record};

pub struct Wal {
    file: File,
    /// After a failed write or sync, nobody knows what the file holds.
    pub has_failed: bool,
    pub term: u64,
    pub has_voted: bool,
    pub log: Vec<Entry>,
}

impl Wal {
    /// Reads the log up to its first damaged frame, and writes that to a new file. What an earlier process
    /// wrote may be readable and yet never reach the disk.
    pub async fn open(folder: &Path) -> io::Result<Self> {
        let (path, next) =
            (folder.join("wal"), folder.join(format!("wal.{}", rand::random::<u64>())));
        let bytes = match fs::read(&path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            bytes => bytes?,
        };
        let file = File::create_new(&next).await?;
        let mut wal = Self { file, has_failed: false, term: 0, has_voted: false, log: Vec::new() };
        let mut rest = bytes.as_slice();
        while let Some(record) = take_record(&mut rest) {
            wal.apply(record);
        }
        wal.append(0, wal.log.clone()).await?;
        fs::rename(&next, &path).await?;
        File::open(folder).await?.sync_all().await?;
        Ok(wal)
    }

    pub async fn set_term(&mut self, term: u64, has_voted: bool) -> io::Result<()> {
        self.write(Record { term, has_voted, start: self.log.len() as u64, entries: Vec::new() })
            .await?;
        self.sync().await
    }

    /// Replaces the log from `start` on, durably.
    pub async fn append(&mut self, start: usize, entries: Vec<Entry>) -> io::Result<()> {
        self.write(Record {
            term: self.term,
            has_voted: self.has_voted,
            start: start as u64,
            entries,
        })
        .await?;
        self.sync().await
    }

    /// The term of the entry before `index`.
    pub fn term_before(&self, index: usize) -> Option<u64> {
        index
            .checked_sub(1)
            .map_or(Some(0), |previous| self.log.get(previous).map(|entry| entry.term))
    }

    async fn write(&mut self, record: Record) -> io::Result<()> {
        let body = record.encode_to_vec();
        let frame = [&(body.len() as u32).to_le_bytes()[..], &checksum(&body).to_le_bytes(), &body]
            .concat();
        self.has_failed = true;
        self.file.write_all(&frame).await?;
        // tokio reports a write's error here, and not in the sync.
        self.file.flush().await?;
        self.has_failed = false;
        self.apply(record);
        Ok(())
    }

    async fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data().await.inspect_err(|_| self.has_failed = true)
    }

    fn apply(&mut self, record: Record) {
        (self.term, self.has_voted) = (record.term, record.has_voted);
        self.log.truncate(record.start as usize);
        self.log.extend(record.entries);
    }
}

/// It is not zero for an empty body, so a stretch of zeros is no frame.
fn checksum(body: &[u8]) -> u32 {
    !crc32fast::hash(body)
}

fn take_record(bytes: &mut &[u8]) -> Option<Record> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *bytes = rest;
    Record::decode(body).ok().filter(|_| checksum(body) == u32::from_le_bytes(*sum))
}
