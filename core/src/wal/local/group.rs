//! What the writer is asked to do, and the gathering of appends into one commit.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::Poll;

use crashlab_env::{Bug, DynEnv, Limit, Probe};
use tokio::sync::{mpsc, oneshot};

use super::Acknowledge;
use super::format::Record;
use super::writer::Writer;
use crate::wal::WalError;
use crate::{EntryId, RegionId};

/// Planted in the group commit.
pub const ACK_BEFORE_SYNC: Bug =
    Bug::new("wal-ack-before-sync", "A durable append is acknowledged before its fsync");

pub(super) const GROUPED: Probe = Probe::new("wal-group-commit");
pub(super) const CUT_SHORT: Probe = Probe::new("wal-group-cut-short");

/// A group stops growing at this size, which bounds the wait of its first member.
const SIZE_MAX: Limit = Limit::new("wal-group-size", 4 << 20, 128);

type Reply = oneshot::Sender<Result<(), WalError>>;

pub(super) enum Command {
    /// Entries, as one frame.
    Append(Vec<Record>),
    Sync,
    /// A change of namespace.
    Control(Record),
    Obsolete(RegionId, EntryId),
    Shrink,
    Close,
}

pub(super) struct Request {
    pub(super) command: Command,
    pub(super) reply: Reply,
}

#[derive(Default)]
pub(super) struct Group {
    members: Vec<(Vec<Record>, Reply)>,
    size: usize,
    pub(super) sync: bool,
    /// Each region's last id, counting this group.
    last: BTreeMap<RegionId, EntryId>,
    /// How many members the group before had.
    answered: usize,
}

impl Group {
    pub(super) fn frames(&self, env: &DynEnv) -> Vec<&[Record]> {
        let frames = self.members.iter().map(|(records, _)| records.as_slice());
        let frames: Vec<_> = frames.filter(|records| !records.is_empty()).collect();
        if frames.len() > 1 {
            env.probe(GROUPED);
        }
        frames
    }

    /// Tells every member, and starts the next group.
    pub(super) fn answer(&mut self, result: &Result<(), WalError>) {
        (self.size, self.sync, self.answered) = (0, false, self.members.len());
        self.last.clear();
        for (_, reply) in self.members.drain(..) {
            // A caller that has gone needs no answer.
            _ = reply.send(result.clone());
        }
    }
}

impl Writer {
    /// Fills `group` from the queue. Returns the first request that cannot join it.
    pub(super) async fn gather(
        &self,
        group: &mut Group,
        first: Request,
        requests: &mut mpsc::Receiver<Request>,
    ) -> Option<Request> {
        let durable = self.options.acknowledge == Acknowledge::Durable;
        let expected = group.answered + requests.len();
        let mut next = Some(first);
        while let Some(Request { command, reply }) = next {
            match command {
                Command::Sync => {
                    group.sync = true;
                    group.members.push((Vec::new(), reply));
                }
                Command::Append(records) => match self.check_sequence(&records, &mut group.last) {
                    Ok(()) => {
                        group.sync |= durable && !self.env.planted(ACK_BEFORE_SYNC);
                        group.size += records.iter().map(Record::size).sum::<usize>();
                        group.members.push((records, reply));
                    }
                    Err(error) => _ = reply.send(Err(error)),
                },
                command => return Some(Request { command, reply }),
            }
            if group.size >= self.env.limit(SIZE_MAX) || self.env.buggify(CUT_SHORT) {
                break;
            }
            // Those who have just been answered may be about to append again. Without a turn for
            // them, writers split into two groups that wait for each other's syncs.
            if group.sync && group.members.len() < expected && requests.is_empty() {
                let_others_run().await;
            }
            next = requests.try_recv().ok();
        }
        None
    }

    /// Refuses gaps and overwrites. `last` advances only if every record is accepted.
    fn check_sequence(
        &self,
        records: &[Record],
        last: &mut BTreeMap<RegionId, EntryId>,
    ) -> Result<(), WalError> {
        let index = self.index.lock();
        let mut advanced = BTreeMap::new();
        for record in records {
            let Record::Entry(entry) = record else { continue };
            let region = entry.region;
            let before = advanced.get(&region).or(last.get(&region)).copied();
            let before = before.unwrap_or_else(|| index.last(region));
            if before.0.checked_add(1) != Some(entry.id.0) {
                return Err(WalError::OutOfSequence {
                    region,
                    proposed: entry.id,
                    expected: before.next(),
                });
            }
            // A lone record is accepted by now.
            if records.len() == 1 { &mut *last } else { &mut advanced }.insert(region, entry.id);
        }
        last.extend(advanced);
        Ok(())
    }
}

async fn let_others_run() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
