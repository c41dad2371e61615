//! The scenario's settings and operations, and how they are drawn. The core's options are those that
//! the program sets.

use crashlab_core::sink::Protocol;
use proptest::prelude::*;

use super::copies::CopyUse;
use crate::fixtures::source::Topology;
use crate::fixtures::source::plan::{SourceOp, TABLES_MAX};
use crate::fixtures::stored_state::{Harm, Part};
use crate::models::within;
use crate::prelude::*;
use crate::suites::swarm::{self, one_in, one_of};

/// The parameters that a user may give a sink.
pub const PARAMETERS: &[&str] = &[
    "",
    "?protocol=csv&worker-count=1&transaction-atomicity=table",
    "?Protocol=Canal-JSON&only-output-updated-columns=true&enable-tidb-extension=true&file-size=1",
    "?protocol=csv&flush-interval=1s&worker-count=2&transaction-atomicity=none",
];

/// The format that the manual promises for a sink with one of those URIs.
pub fn format_of(uri: &str) -> SinkOptions {
    let is_csv = uri.contains("protocol=csv");
    let mut options = SinkOptions::new(if is_csv { Protocol::Csv } else { Protocol::CanalJson });
    (options.csv.include_commit_ts, options.canal.tidb_extension) = (true, true);
    options.canal.only_updated_columns = uri.contains("only-output-updated-columns=true");
    options
}

settings! {
    tables: u8 = 1 => 1..=3_u8,
    /// The run starts on the files that a released build has left, and the other settings do not count.
    released: bool = false => one_in(8),
    /// At the end every changefeed is removed, and must leave nothing behind.
    teardown: bool = false => one_in(3),
    /// Otherwise the run can end with a start on a copy of the files, in which this part is harmed.
    harmed: Part = Part::Nothing => prop_oneof![Just(Part::Nothing), one_of(PARTS)],
    harm: Harm = Harm::Missing => one_of(&[Harm::Missing, Harm::Older, Harm::CutShort, Harm::Changed, Harm::Foreign]),
    /// With no part harmed, the run can end with this use of a copy.
    copy: Option<CopyUse> = None => one_of(&[Some(CopyUse::Strained), Some(CopyUse::Restored), Some(CopyUse::Restored), Some(CopyUse::Twinned), Some(CopyUse::Filtered), Some(CopyUse::Aged)]),
}

const PARTS: &[Part] = {
    use Part::*;
    &[
        MetaStore,
        Node,
        Log,
        Table,
        Manifest,
        Output,
        Sink,
        SinkMetadata,
        SinkTable,
        SinkRows,
        SchemaFile,
        DataFile,
        RedoLog,
    ]
};

impl Settings {
    pub fn topology(&self) -> Topology {
        Topology {
            data_nodes: 1,
            tables: self.tables,
            is_local: true,
            shipped: true,
            ..Topology::default()
        }
    }
}

/// The changefeed `default` exists from the start. Where an operation says `other`, it is for a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Op {
    Source(SourceOp),
    /// Waits a while for the running changefeeds to reach the last commit.
    Await,
    /// Recovers each changefeed's tables from what a power loss would leave.
    Consume,
    /// Stops the process cleanly, and starts it again.
    Restart,
    /// Creates the second changefeed, with the sink's parameters of this number. It finishes after
    /// `target` tenths of a second if that is not 0.
    Create {
        parameters: u8,
        redo: bool,
        target: u8,
        /// It first copies the rows that exist.
        #[serde(default)]
        snapshot: bool,
    },
    Pause {
        other: bool,
    },
    Resume {
        other: bool,
    },
    Remove {
        other: bool,
    },
    /// Asks the owner, through its port, to rebalance and to move a table to where it is.
    Request {
        table: u8,
    },
    /// Tries names and settings on both sides of their limits.
    TryLimits,
    /// Copies the files as a power loss would leave them. The first copy is made before any row exists.
    BackUp,
}

pub fn feed(other: bool) -> &'static str {
    if other { "other" } else { "default" }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Source(op) => write!(f, "{op}"),
            Self::Await => f.write_str("wait for the checkpoint"),
            Self::Consume => f.write_str("recover the tables from the sink and the redo log"),
            Self::TryLimits => f.write_str("try names and settings at their limits"),
            Self::BackUp => f.write_str("back the files up"),
            Self::Restart => f.write_str("restart cleanly"),
            Self::Create { target: 0, .. } => f.write_str("create the changefeed other"),
            Self::Create { target, .. } => {
                write!(f, "create the changefeed other, to finish after {target}00 ms")
            }
            Self::Pause { other } => write!(f, "pause the changefeed {}", feed(*other)),
            Self::Resume { other } => write!(f, "resume the changefeed {}", feed(*other)),
            Self::Remove { other } => write!(f, "remove the changefeed {}", feed(*other)),
            Self::Request { table } => {
                write!(f, "ask the owner to rebalance, and to move table t{table}")
            }
        }
    }
}

pub fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let source = swarm::wrapped(SourceOp::kinds(settings.tables), Op::Source);
    let creations = (
        0..PARAMETERS.len() as u8,
        any::<bool>(),
        one_of(&[0, 0, 3, 20]),
        one_of(&[true, true, false]),
    );
    let phases = prop_oneof![
        3 => any::<bool>().prop_map(|other| Op::Pause { other }),
        6 => any::<bool>().prop_map(|other| Op::Resume { other }),
        1 => any::<bool>().prop_map(|other| Op::Remove { other }),
    ];
    let others = [
        (3, Just(Op::Await).boxed()),
        (2, Just(Op::Consume).boxed()),
        (1, Just(Op::Restart).boxed()),
        (1, Just(Op::TryLimits).boxed()),
        (2, Just(Op::BackUp).boxed()),
        (
            2,
            creations
                .prop_map(|(parameters, redo, target, snapshot)| Op::Create {
                    parameters,
                    redo,
                    target,
                    snapshot,
                })
                .boxed(),
        ),
        (2, phases.boxed()),
        (1, (1..=settings.tables).prop_map(|table| Op::Request { table }).boxed()),
    ];
    // One wait in the middle of every run, so that faults meet a pipeline with rows all along it.
    swarm::operations_up_to(&[10, 20, 40], source.chain(others).collect()).prop_map(|mut ops| {
        ops.insert(ops.len() / 2, Op::Await);
        ops
    })
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    within("tables", settings.tables, 1..=TABLES_MAX)?;
    operations.iter().try_for_each(|op| match op {
        Op::Source(op) => op.validate(),
        Op::Create { parameters, .. } => {
            within("parameters", usize::from(*parameters), 0..=PARAMETERS.len() - 1)
        }
        _ => Ok(()),
    })
}

pub fn subjects(op: &Op) -> Vec<String> {
    match op {
        Op::Source(op) => vec![op.subject()],
        Op::Create { .. } => vec![feed(true).to_owned()],
        Op::Pause { other } | Op::Resume { other } | Op::Remove { other } => {
            vec![feed(*other).to_owned()]
        }
        Op::Await | Op::Consume | Op::Restart | Op::Request { .. } | Op::TryLimits | Op::BackUp => {
            Vec::new()
        }
    }
}
