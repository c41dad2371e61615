//! The operations that change the modelled source, and how they are drawn.

use proptest::prelude::*;

use super::validate_table;
use crate::prelude::*;

/// With this, the largest row fits the smallest redo log.
const TEXT_SIZE_MAX: u16 = 300;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum MockOp {
    /// One transaction on one physical table.
    Commit {
        table: u8,
        edits: Vec<MockEdit>,
    },
    Ddl {
        table: u8,
        statement: MockDdl,
    },
    /// Time passes with no commit.
    Idle {
        next_day: bool,
    },
}

/// Inserts or updates a row, unless it deletes it or moves it to another key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MockEdit {
    pub key: u8,
    pub size: u16,
    pub delete: bool,
    pub shift: u8,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MockDdl {
    AddColumn,
    DropColumn,
    Truncate,
    DropAndCreate,
}

impl fmt::Display for MockOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Commit { table, edits } => {
                write!(f, "commit to table {table}")?;
                edits.iter().try_for_each(|MockEdit { key, size, delete, shift }| {
                    match (delete, shift) {
                        (true, _) => write!(f, ", delete k{key}"),
                        (_, 0) => write!(f, ", k{key} = {size} B"),
                        _ => write!(f, ", move k{key} up by {shift}"),
                    }
                })
            }
            Self::Ddl { table, statement } => match statement {
                MockDdl::AddColumn => write!(f, "add a column to table {table}"),
                MockDdl::DropColumn => write!(f, "drop a column of table {table}"),
                MockDdl::Truncate => write!(f, "truncate table {table}"),
                MockDdl::DropAndCreate => write!(f, "drop and create table {table}"),
            },
            Self::Idle { next_day: true } => f.write_str("a day passes"),
            Self::Idle { next_day: false } => f.write_str("the source's resolved ts advances"),
        }
    }
}

impl MockOp {
    /// The kinds of change with their weights, over the first `tables` tables. Commits come first.
    pub fn kinds(tables: u8) -> Vec<(u32, BoxedStrategy<Self>)> {
        let size = prop_oneof![0..20_u16, 0..=TEXT_SIZE_MAX];
        let edit = (0..5_u8, size, 0..8_u8).prop_map(|(key, size, kind)| MockEdit {
            key,
            size,
            delete: kind == 0,
            shift: u8::from(kind == 1),
        });
        let commit = |edits: RangeInclusive<usize>| {
            let parts = (1..=tables, prop::collection::vec(edit.clone(), edits));
            parts.prop_map(|(table, edits)| Self::Commit { table, edits }).boxed()
        };
        let statements =
            &[MockDdl::AddColumn, MockDdl::DropColumn, MockDdl::Truncate, MockDdl::DropAndCreate];
        let ddl = (1..=tables, prop::sample::select(statements));
        vec![
            (30, commit(1..=1)),
            (10, commit(0..=6)),
            (2, ddl.prop_map(|(table, statement)| Self::Ddl { table, statement }).boxed()),
            (2, any::<bool>().prop_map(|next_day| Self::Idle { next_day }).boxed()),
        ]
    }

    pub fn subjects(&self) -> Vec<String> {
        match self {
            Self::Commit { table, .. } | Self::Ddl { table, .. } => vec![format!("table {table}")],
            Self::Idle { .. } => Vec::new(),
        }
    }

    pub fn validate(&self) -> Result<(), String> {
        match self {
            Self::Commit { edits, .. } if edits.iter().any(|edit| edit.size > TEXT_SIZE_MAX) => {
                Err(format!("a size is above {TEXT_SIZE_MAX}"))
            }
            Self::Commit { table, .. } | Self::Ddl { table, .. } => validate_table(*table),
            Self::Idle { .. } => Ok(()),
        }
    }
}
