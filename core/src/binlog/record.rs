//! What a reader delivers.

use crate::change::Row;
use crate::{NodeId, Ts};

/// What a record says of its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    /// `I`: it was inserted.
    Insert,
    /// `d`: it was deleted.
    Delete,
    /// `B`: it is the row before an update.
    Before,
    /// `U`: it is the row after an update, and follows its `B`.
    Update,
}

/// One row image. Its node, CSN and order identify it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// Its transaction's commit ts.
    pub csn: Ts,
    /// Its place in the transaction, whatever has been filtered out.
    pub order: u32,
    /// What it says.
    pub kind: RecordKind,
    /// The selected columns, or all that the table had at the commit.
    pub values: Row,
}

/// The next whole transactions of one data node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// The node.
    pub node: NodeId,
    /// By CSN, and then by order. There may be none.
    pub records: Vec<Record>,
    /// The node has nothing more up to here.
    pub through: Ts,
}
