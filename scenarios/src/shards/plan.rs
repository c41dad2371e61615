//! What clients do to the real source, and how that is drawn.

use std::fmt;

use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use crate::storage::Kind;

pub(crate) const DATA_NODES_MAX: u8 = 3;
pub(crate) const TABLES_MAX: u8 = 6;
/// With this, an update fits the smallest redo log.
const TEXT_SIZE_MAX: u16 = 200;

/// Tables are named `t1`, `t2` and so on. One that is created again gets a new id.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) enum SourceOp {
    /// One transaction for each data node that has some of the keys.
    Write {
        table: u8,
        edits: Vec<RowEdit>,
    },
    /// Creates the table on one data node, or drops it if it exists.
    CreateOrDrop {
        table: u8,
    },
    AddColumn {
        table: u8,
    },
    /// Adds the next data node, if the table lacks one.
    AddNode {
        table: u8,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RowEdit {
    pub(super) key: u8,
    pub(super) size: u16,
    pub(super) delete: bool,
}

impl fmt::Display for SourceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { table, edits } => {
                write!(f, "write to table t{table}")?;
                edits.iter().try_for_each(|RowEdit { key, size, delete }| match delete {
                    true => write!(f, ", delete k{key}"),
                    false => write!(f, ", k{key} = {size} B"),
                })
            }
            Self::CreateOrDrop { table } => write!(f, "create or drop table t{table}"),
            Self::AddColumn { table } => write!(f, "add a column to table t{table}"),
            Self::AddNode { table } => write!(f, "add a data node to table t{table}"),
        }
    }
}

impl SourceOp {
    /// The kinds of operation with their weights, over the first `tables` tables. Writes come first.
    pub(crate) fn kinds(tables: u8) -> Vec<(u32, BoxedStrategy<Self>)> {
        let (key, size) =
            (prop_oneof![0..3_u8, 0..12_u8], prop_oneof![0..20_u16, 0..=TEXT_SIZE_MAX]);
        let edit = (key, size, 0..6_u8).prop_map(|(key, size, kind)| RowEdit {
            key,
            size,
            delete: kind == 0,
        });
        let write = |edits: std::ops::RangeInclusive<usize>| {
            let parts = (1..=tables, prop::collection::vec(edit.clone(), edits));
            parts.prop_map(|(table, edits)| Self::Write { table, edits }).boxed()
        };
        vec![
            (30, write(1..=1)),
            (10, write(0..=6)),
            (1, (1..=tables + 1).prop_map(|table| Self::CreateOrDrop { table }).boxed()),
            (2, (1..=tables).prop_map(|table| Self::AddColumn { table }).boxed()),
            (2, (1..=tables).prop_map(|table| Self::AddNode { table }).boxed()),
        ]
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        match self {
            Self::Write { edits, .. } if edits.iter().any(|edit| edit.size > TEXT_SIZE_MAX) => {
                Err(format!("a size is above {TEXT_SIZE_MAX}"))
            }
            _ => Ok(()),
        }
    }
}

/// The settings of the source.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) data_nodes: u8,
    /// The tables that exist at the start. The first is on one data node, the second on two, and so
    /// on, unless `spread` puts each on all.
    pub(crate) tables: u8,
    pub(crate) spread: bool,
    pub(crate) provider: Kind,
    pub(crate) early_ack: bool,
    /// Segments and memtables are so small that the log is rotated and trimmed all the time.
    pub(crate) tiny_log: bool,
    pub(crate) slot_ttl_s: u16,
}

impl Shape {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let sound = (1..=DATA_NODES_MAX).contains(&self.data_nodes)
            && (1..=TABLES_MAX).contains(&self.tables)
            && self.slot_ttl_s >= 3;
        sound.then_some(()).ok_or(format!(
            "data_nodes must be from 1 to {DATA_NODES_MAX}, tables from 1 to {TABLES_MAX}, and slot_ttl_s at least 3"
        ))
    }
}
