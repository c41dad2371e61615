//! Finds the log among the objects that former writers have left.

use std::collections::BTreeMap;

use crashlab_env::Probe;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::UPLOADS_MAX;
use super::bucket::Bucket;
use super::format::{Header, Link, Owner, SEQUENCE_MAX};
use super::state::{State, Stream};
use crate::wal::WalError;
use crate::{EntryId, RegionId};

pub(super) const OFF_CHAIN: Probe = Probe::new("object-log-off-chain-ignored");

/// Each object's header, and each region's last id in it.
type Found = BTreeMap<u64, (Header, BTreeMap<RegionId, EntryId>)>;

/// The sequences from `head` down to its boundary, if every link holds.
fn chain(found: &Found, head: &Header) -> Option<Vec<u64>> {
    let (mut chain, mut header) = (vec![head.link.sequence], head);
    while header.link.sequence > head.boundary {
        let wanted = header.previous;
        header =
            found.get(&wanted.sequence).map(|(header, _)| header).filter(|h| h.link == wanted)?;
        chain.push(wanted.sequence);
    }
    Some(chain)
}

/// The marker must have been advanced, so that whatever a former writer has confirmed is listed.
pub(super) async fn recover(bucket: &Bucket, owner: Owner) -> Result<State, WalError> {
    let (listed, mut found) = (bucket.sequences().await?, Found::new());
    let mut reads = stream::iter(listed.clone()).map(|sequence| bucket.read(sequence)).buffered(4);
    while let Some(object) = reads.try_next().await? {
        // One that has gone since the listing was below a boundary.
        if let Some((header, entries)) = object {
            let ids = entries.iter().map(|entry| (entry.region, entry.id)).collect();
            found.insert(header.link.sequence, (header, ids));
        }
    }
    let mut heads: Vec<&Header> = found.values().map(|(header, _)| header).collect();
    heads.sort_by_key(|header| std::cmp::Reverse(header.link));
    let ours = heads.iter().filter(|head| head.store == owner.store);
    let adopted = ours.copied().find_map(|head| Some((head, chain(&found, head)?)));

    // A former writer's uploads may still land, within its window of the newest that is listed.
    let sequence =
        listed.iter().max().map_or(1, |newest| newest.saturating_add(2 * UPLOADS_MAX as u64 + 1));
    let (store, open) = (owner.store, Link { epoch: owner.epoch, sequence });
    let mut state = State { store, open, stored: listed.into_iter().collect(), ..State::default() };
    let (head, chain) = match adopted {
        _ if sequence > SEQUENCE_MAX / 2 => {
            return Err(WalError::Options("the log has run out of sequences"));
        }
        None if heads.is_empty() => return Ok(state),
        Some((head, chain))
            if head.link.epoch < owner.epoch
                && heads.iter().all(|h| h.link <= head.link || h.durable <= head.link.sequence) =>
        {
            (head, chain)
        }
        _ => {
            // A successor's objects, and its pruning, look the same.
            bucket.confirm(owner).await?;
            let prefix = &bucket.prefix;
            return Err(WalError::Incomplete(format!(
                "objects or the owner's marker are missing under {prefix}/"
            )));
        }
    };
    if heads[0].link != head.link {
        bucket.env.probe(OFF_CHAIN);
    }
    (state.sealed, state.durable) = (head.link, head.link.sequence);
    let stream = |(region, mark): (&RegionId, &EntryId)| {
        (*region, Stream { mark: *mark, ..Stream::default() })
    };
    state.streams = head.marks.iter().map(stream).collect();
    for (region, id) in chain.iter().rev().flat_map(|sequence| &found[sequence].1) {
        if let Some(stream) = state.streams.get_mut(region).filter(|stream| *id > stream.mark) {
            stream.push(*id);
        }
    }
    Ok(state)
}
