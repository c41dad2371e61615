//! A changefeed's definition: where it writes, and the slot that retains what it has yet to write.

use super::PipelineError;
use crate::Ts;
use crate::binlog::{SlotName, Source, SourceError};
use crate::boxed;
use crate::capture::{Admin, CaptureError, FeedName};
use crate::redo::Changefeed;
use crate::scheduler::FeedInfo;

const LOSS_ACCEPTED_AT: &str = "loss-accepted-at";

/// What a new changefeed does. It replicates every table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FeedSpec {
    /// The sink's URI, which no other changefeed may share.
    pub sink: String,
    /// The redo log's URI, if it keeps one.
    pub redo: Option<String>,
    /// It replicates what commits after this, or by default after its creation.
    pub start_ts: Option<Ts>,
    /// It finishes here, or by default never.
    pub target_ts: Option<Ts>,
}

impl FeedSpec {
    /// A changefeed to this sink, with no redo log.
    pub fn new(sink: impl Into<String>) -> Self {
        Self { sink: sink.into(), redo: None, start_ts: None, target_ts: None }
    }
}

/// Creates a changefeed and its slot in one transaction, and gives its definition. After an
/// [outage](SourceError::is_outage) both may exist, or neither.
///
/// It gets a random `id`, so that nothing of it can be taken for a later one of the same name. Its
/// slot is `feed-{id}`, and its redo logs are in the namespace `{id}`.
#[boxed]
pub async fn create_feed(
    source: &Source,
    admin: &Admin,
    name: &FeedName,
    spec: &FeedSpec,
) -> Result<FeedInfo, SourceError> {
    let id = format!("{:016x}", source.env().random());
    let fields = [("id", Some(&id)), ("sink", Some(&spec.sink)), ("redo", spec.redo.as_ref())];
    let info = |start_ts| FeedInfo {
        config: fields
            .iter()
            .filter_map(|(key, value)| Some(((*key).into(), (*value)?.clone())))
            .collect(),
        ..FeedInfo::new(start_ts, spec.target_ts)
    };
    let creation = |start_ts: Ts| async move {
        let refused = |why| SourceError::Refused(format!("changefeed {name} {why}"));
        if spec.target_ts.is_some_and(|target| target < start_ts) {
            return Err(refused("would end before it starts"));
        }
        admin.creation(name, &info(start_ts)).await?.ok_or_else(|| refused("exists"))
    };
    let slot = SlotName::new(&format!("feed-{id}"))?;
    source.register_slot_with(&slot, None, spec.start_ts, creation).await.map(info)
}

/// Lets a changefeed go on from its checkpoint, although its sink or its redo log is
/// [not as it left them](PipelineError::Mismatch). What they have lost stays lost. A sink that
/// another changefeed has written is never accepted.
#[boxed]
pub async fn accept_loss(admin: &Admin, name: &FeedName) -> Result<(), CaptureError> {
    let job = admin.status().await?.feeds.get(name).and_then(|feed| feed.job);
    let checkpoint = job.map_or(Ts(0), |job| job.checkpoint);
    admin.configure(name, (LOSS_ACCEPTED_AT, &checkpoint.to_string())).await
}

pub(super) struct Config {
    pub(super) id: String,
    /// An owner that starts at this checkpoint does not check the destinations.
    pub(super) loss_accepted_at: Option<Ts>,
    pub(super) sink: String,
    pub(super) redo: Option<String>,
    pub(super) slot: SlotName,
    pub(super) redo_name: Changefeed,
}

impl Config {
    pub(super) fn of(name: &FeedName, info: &FeedInfo) -> Result<Self, PipelineError> {
        let field =
            |key| info.config.get(key).ok_or(PipelineError::Config(format!("it has no {key}")));
        let id = field("id")?;
        Ok(Self {
            id: id.clone(),
            loss_accepted_at: field(LOSS_ACCEPTED_AT).ok().and_then(|ts| ts.parse().ok().map(Ts)),
            sink: field("sink")?.clone(),
            redo: field("redo").ok().cloned(),
            slot: SlotName::new(&format!("feed-{id}"))?,
            redo_name: Changefeed::new(id, &name.to_string())?,
        })
    }
}
