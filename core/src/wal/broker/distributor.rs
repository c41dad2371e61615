//! Reads the topic once for many regions, and routes each one's entries to its receiver.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::BytesMut;
use crashlab_env::shared_log::LogError;
use crashlab_env::{Limit, Probe};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use super::format::Record;
use super::ledger::{Ledger, Place};
use super::topic::Topic;
use crate::wal::{Entries, Entry, ScanFrom, WalError};
use crate::{EntryId, RegionId};

pub(super) const SHARED_PASS: Probe = Probe::new("broker-regions-share-a-pass");
pub(super) const REASSEMBLED: Probe = Probe::new("broker-entry-reassembled");

/// How many entries may wait for one receiver. A full one stalls them all.
const BUFFERED: Limit = Limit::new("broker-entries-buffered", 2048, 1);

/// `None` is the end. A pass that dies without it is an error, never an end.
type Item = Result<Option<Entry>, WalError>;

struct Route {
    from: ScanFrom,
    /// Every entry below this has been sent.
    sent_below: EntryId,
    /// The parts so far of the entry in progress, if its first was seen.
    parts: Option<BytesMut>,
    output: mpsc::Sender<Item>,
}

impl Route {
    /// Fails if entries that it has yet to send have been let go.
    fn check(&self, region: RegionId, ledger: &Ledger) -> Result<(), WalError> {
        let first =
            ledger.streams.get(&region).map(|stream| stream.mark).unwrap_or_default().next();
        match self.from {
            ScanFrom::Id(_) if self.sent_below < first => {
                Err(WalError::Trimmed { region, wanted: self.sent_below, first })
            }
            _ => Ok(()),
        }
    }

    /// Where its next entry begins, if the ledger has it yet.
    fn needs(&self, region: RegionId, ledger: &Ledger) -> Option<u64> {
        let places = &ledger.streams.get(&region)?.places;
        let at = places.partition_point(|place| place.offset < self.sent_below.0);
        places.get(at)?;
        places.range(..=at).rev().find(|place| place.first).map(|place| place.offset)
    }
}

pub(super) fn distribute(
    topic: &Arc<Topic>,
    starts: &[(RegionId, ScanFrom)],
) -> Vec<Result<Entries, WalError>> {
    let mut routes = BTreeMap::new();
    let mut route = |(region, from): &(RegionId, ScanFrom)| {
        let sent_below = if let ScanFrom::Id(id) = from { *id } else { EntryId(0) }.max(EntryId(1));
        let (output, input) = mpsc::channel(topic.env.limit(BUFFERED));
        let route = Route { from: *from, sent_below, parts: None, output };
        route.check(*region, &topic.ledger.lock())?;
        routes.insert(*region, route);
        let next = |mut input: mpsc::Receiver<Item>| async move {
            let entry = input.recv().await.unwrap_or(Err(WalError::Closed))?;
            Ok(entry.map(|entry| (entry, input)))
        };
        Ok(stream::try_unfold(input, next).boxed())
    };
    let receivers = starts.iter().map(&mut route).collect();
    if routes.len() > 1 {
        topic.env.probe(SHARED_PASS);
    }
    // The tail is beyond this node's claims, which it may not have read yet.
    let claimed =
        topic.claims.lock().values().map(|claim| claim.epoch + 1).max().unwrap_or_default();
    let (end, pass) = (topic.ledger.lock().next.max(claimed), topic.clone());
    let run = async move {
        let result = pass.pass(&mut routes, end).await;
        let close = |(region, route): (RegionId, Route)| {
            let last =
                result.clone().and_then(|()| pass.still_whole(region, &route)).map(|()| None);
            async move { route.output.send(last).await }
        };
        futures_util::future::join_all(routes.into_iter().map(close)).await;
    };
    // It ends by itself once every receiver has been dropped.
    topic.env.spawn(run).detach();
    receivers
}

impl Topic {
    /// A mark that the pass has met may have removed entries before they could be routed.
    fn still_whole(&self, region: RegionId, route: &Route) -> Result<(), WalError> {
        route.check(region, &self.ledger.lock())
    }

    async fn pass(&self, routes: &mut BTreeMap<RegionId, Route>, end: u64) -> Result<(), WalError> {
        let mut position = 0;
        loop {
            routes.retain(|_, route| !route.output.is_closed());
            position = {
                let ledger = self.ledger.lock();
                let needed =
                    routes.iter().filter_map(|(region, route)| route.needs(*region, &ledger));
                needed.min().unwrap_or(ledger.next).max(position)
            };
            if position >= end || routes.is_empty() {
                return Ok(());
            }
            let abandoned = async {
                for route in routes.values() {
                    route.output.closed().await;
                }
            };
            let fetched = tokio::select! {
                biased;
                fetched = self.fetch(position) => fetched,
                () = abandoned => return Ok(()),
            };
            let records = match fetched {
                Err(WalError::Topic(LogError::OutOfRange(_))) => {
                    self.skip_deleted(position).await?;
                    position += 1;
                    continue;
                }
                result => result?,
            };
            for (offset, record) in records.into_iter().take_while(|(offset, _)| *offset < end) {
                position = offset + 1;
                let Record::Part(region, part) = record else { continue };
                let Some(route) = routes.get_mut(&region) else { continue };
                let Some(Place { first, last, .. }) = self.place(region, offset) else { continue };
                let parts = if first {
                    Some(route.parts.insert(BytesMut::new()))
                } else {
                    route.parts.as_mut()
                };
                parts.into_iter().for_each(|parts| parts.extend_from_slice(&part.payload));
                let id = EntryId(offset);
                let Some(payload) =
                    route.parts.take_if(|_| last).filter(|_| id >= route.sent_below)
                else {
                    continue;
                };
                if !first {
                    self.env.probe(REASSEMBLED);
                }
                let item = self
                    .still_whole(region, route)
                    .map(|()| Some(Entry { region, id, payload: payload.freeze() }));
                route.sent_below = id.next();
                // A receiver that has been dropped is skipped.
                _ = route.output.send(item).await;
            }
        }
    }

    fn place(&self, region: RegionId, offset: u64) -> Option<Place> {
        let ledger = self.ledger.lock();
        let places = &ledger.streams.get(&region)?.places;
        places.get(places.binary_search_by_key(&offset, |place| place.offset).ok()?).copied()
    }
}
