//! Where things are in the store.
//!
//! ```text
//! metadata
//! {schema}/[{table}/]meta/schema_{version}_{crc}.json
//! {schema}/{table}/{version}/[{partition id}/][{date}/]CDC{n}.{ext}
//! {schema}/{table}/{version}/[{partition id}/][{date}/]meta/CDC.index
//! ```

use std::time::{Duration, SystemTime};

use crashlab_env::{BadKey, ObjectKey};
use percent_encoding::percent_decode_str;

use super::{DateSeparator, Protocol, SinkOptions};
use crate::change::{TableName, TableTxn};
use crate::{TableId, Ts};

pub(super) const METADATA: &str = "metadata";

/// A database or table name as one path segment. Ordinary names stay as they are; whatever could
/// lead elsewhere, or be taken for part of the layout, is percent-encoded.
fn escape(name: &str) -> String {
    let reserved = name.starts_with('.') || name == "meta" || name == METADATA;
    let mut escaped = String::new();
    for (index, c) in name.char_indices() {
        if c.is_control() || "/\\%".contains(c) || (reserved && index == 0) {
            c.to_string().bytes().for_each(|byte| escaped += &format!("%{byte:02X}"));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

fn unescape(segment: &str) -> Option<String> {
    percent_decode_str(segment).decode_utf8().ok().map(Into::into)
}

/// A schema file's key, up to its checksum.
pub(super) fn schema_prefix(name: &TableName, version: Ts) -> String {
    let table = if name.table.is_empty() { String::new() } else { escape(&name.table) + "/" };
    format!("{}/{table}meta/schema_{version}_", escape(&name.schema))
}

pub(super) fn schema_key(name: &TableName, version: Ts, crc: u32) -> Result<ObjectKey, BadKey> {
    ObjectKey::new(&format!("{}{crc:010}.json", schema_prefix(name, version)))
}

/// The UTC date of `ts`, as far as `separator` wants it.
pub(super) fn date(ts: Ts, separator: DateSeparator) -> String {
    let len = match separator {
        DateSeparator::None => return String::new(),
        DateSeparator::Year => 4,
        DateSeparator::Month => 7,
        DateSeparator::Day => 10,
    };
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(ts.millis());
    humantime::format_rfc3339_seconds(time).to_string()[..len].to_owned()
}

/// One sequence of data files. The order is that in which a consumer reads them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Directory {
    pub(super) name: TableName,
    pub(super) version: Ts,
    pub(super) partition: Option<TableId>,
    pub(super) date: String,
}

impl Directory {
    pub(super) fn of(txn: &TableTxn, options: &SinkOptions) -> Self {
        Self {
            name: txn.schema.name.clone(),
            version: txn.schema.version,
            partition: txn.schema.partitioned.then_some(txn.table),
            date: date(txn.commit_ts, options.date_separator),
        }
    }

    pub(super) fn key(&self, file: &str) -> Result<ObjectKey, BadKey> {
        let mut key =
            format!("{}/{}/{}/", escape(&self.name.schema), escape(&self.name.table), self.version);
        self.partition.inspect(|partition| key += &format!("{partition}/"));
        if !self.date.is_empty() {
            key += &format!("{}/", self.date);
        }
        ObjectKey::new(&(key + file))
    }

    pub(super) fn index_key(&self) -> Result<ObjectKey, BadKey> {
        self.key("meta/CDC.index")
    }
}

fn extension(options: &SinkOptions) -> &'static str {
    match options.protocol {
        Protocol::Csv => ".csv",
        Protocol::CanalJson => ".json",
    }
}

pub(super) fn file_name(number: u64, options: &SinkOptions) -> String {
    let width =
        Some(options.file_index_digits).filter(|width| (6..=20).contains(width)).unwrap_or(20);
    format!("CDC{number:0width$}{}", extension(options))
}

pub(super) fn file_number(name: &str, options: &SinkOptions) -> Option<u64> {
    let digits = name.strip_prefix("CDC")?.strip_suffix(extension(options))?;
    digits.parse().ok().filter(|_| digits.len() >= 6 && !digits.starts_with('+'))
}

/// What a key is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Stored {
    Schema(TableName, Ts),
    /// A file of a directory, under this name, which need not be a data file's.
    File(Directory, String),
    Index(Directory),
}

pub(super) fn classify(key: &ObjectKey, options: &SinkOptions) -> Option<Stored> {
    let segments: Vec<&str> = key.as_str().split('/').collect();
    let name = |schema: &str, table: &str| {
        Some(TableName { schema: unescape(schema)?, table: unescape(table)? })
    };
    let version =
        |file: &str| Some(Ts(file.strip_prefix("schema_")?.split('_').next()?.parse().ok()?));
    let directory = |path: &[&str]| {
        let (date, path) = match options.date_separator {
            DateSeparator::None => (&"", path),
            _ => path.split_last()?,
        };
        let ([schema, table, version], partition) = path.split_first_chunk()?;
        let partition = match partition {
            [] => None,
            [id] => Some(TableId(id.parse().ok()?)),
            _ => return None,
        };
        Some(Directory {
            name: name(schema, table)?,
            version: Ts(version.parse().ok()?),
            partition,
            date: (*date).to_owned(),
        })
    };
    match segments.as_slice() {
        [schema, "meta", file] => Some(Stored::Schema(name(schema, "")?, version(file)?)),
        [schema, table, "meta", file] => Some(Stored::Schema(name(schema, table)?, version(file)?)),
        [path @ .., "meta", "CDC.index"] => directory(path).map(Stored::Index),
        [path @ .., file] => Some(Stored::File(directory(path)?, (*file).to_owned())),
        [] => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_ordinary_path() {
        let mut options = SinkOptions::new(Protocol::Csv);
        options.file_index_digits = 6;
        let date = date(Ts::from_millis(1_709_251_199_999), DateSeparator::Day);
        let dir = Directory {
            name: TableName::new("depot", "bins"),
            version: Ts(7),
            partition: Some(TableId(9)),
            date,
        };
        assert_eq!(
            dir.key(&file_name(12, &options)).unwrap().as_str(),
            "depot/bins/7/9/2024-02-29/CDC000012.csv"
        );
        let numbers = ["CDC000012.csv", "CDC00012.csv", "CDC000012.json", "CDC+00012.csv"]
            .map(|name| file_number(name, &options));
        assert_eq!(numbers, [Some(12), None, None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn any_name_stays_in_its_directory_and_reads_back(
            schema in r"meta|metadata|[./\\%a2F\n\u{85}é]{1,5}", table in r"meta|\.\./x|[./\\%a2F\n]{1,5}",
            partition: Option<u64>, ts: u64,
            separator in prop::sample::select(&[DateSeparator::None, DateSeparator::Year, DateSeparator::Day][..]),
        ) {
            let options = SinkOptions { date_separator: separator, ..SinkOptions::new(Protocol::Csv) };
            let (name, version) = (TableName::new(schema, table), Ts(ts));
            let dir = Directory { name: name.clone(), version, partition: partition.map(TableId), date: date(version, separator) };
            prop_assert_eq!(classify(&dir.key("f").unwrap(), &options), Some(Stored::File(dir.clone(), "f".into())));
            prop_assert_eq!(classify(&dir.index_key().unwrap(), &options), Some(Stored::Index(dir)));
            prop_assert_eq!(classify(&schema_key(&name, version, 1).unwrap(), &options), Some(Stored::Schema(name, version)));
        }
    }
}
