//! A simulated shared log: one topic of one partition, behind a [`Service`].

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use crashlab_disk::random::hash_of;
use crashlab_env::shared_log::{LogError, Offset, PRODUCE_SIZE_MAX, SharedLog};
use crashlab_harness::plan::{Fault, FaultKind};
use crashlab_harness::record::{Payload, Request};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{Access, Outgoing, Service, ServiceError};
use crate::{SimEnv, World};

/// A new leader lacks up to this many of the newest records.
const LAG_MAX: u32 = 4;

#[derive(Default)]
struct Topic {
    first: u64,
    records: VecDeque<Bytes>,
    fetched: u64,
}

impl Topic {
    fn bounds(&self) -> Range<Offset> {
        Offset(self.first)..Offset(self.first + self.records.len() as u64)
    }

    fn produce(&mut self, records: Vec<Bytes>, size_max: usize) -> Result<Offset, LogError> {
        let first = self.bounds().end;
        let size = records.iter().map(Bytes::len).sum::<usize>();
        if size > size_max {
            return Err(LogError::Refused(format!("{size} bytes is too large a message")));
        }
        self.records.extend(records);
        Ok(first)
    }

    /// A fetch gives none of the `hidden` newest records.
    fn fetch(
        &mut self,
        start: Offset,
        size: usize,
        hidden: u64,
    ) -> Result<Vec<(Offset, Bytes)>, LogError> {
        if !(self.first..=self.bounds().end.0).contains(&start.0) {
            return Err(LogError::OutOfRange(start));
        }
        let mut batch = Vec::new();
        let mut taken = 0;
        let records = self.records.range((start.0 - self.first) as usize..);
        for (offset, record) in (start.0..self.bounds().end.0.saturating_sub(hidden)).zip(records) {
            taken += record.len();
            if taken > size && !batch.is_empty() {
                break;
            }
            // Each is copied, so that what a reader keeps shows in its memory.
            batch.push((Offset(offset), Bytes::copy_from_slice(record)));
        }
        self.fetched += batch.len() as u64;
        Ok(batch)
    }

    fn delete_before(&mut self, offset: Offset) -> Result<(), LogError> {
        if offset > self.bounds().end {
            return Err(LogError::OutOfRange(offset));
        }
        self.records.drain(..offset.0.saturating_sub(self.first) as usize);
        self.first = self.first.max(offset.0);
        Ok(())
    }
}

/// A shared log in the simulated world. Faults whose target has its name strike it.
#[derive(Clone)]
pub struct SimLog {
    service: Service,
    topic: Arc<Mutex<Topic>>,
    size_max: usize,
}

impl fmt::Debug for SimLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimLog").field(&self.bounds()).finish()
    }
}

impl SimLog {
    /// An empty log.
    pub fn new(world: &World, name: &str) -> Self {
        let topic = Arc::<Mutex<Topic>>::default();
        let shared = topic.clone();
        let contents =
            move || shared.lock().records.iter().map(|data| (None, data.clone())).collect();
        Self {
            service: Service::new(world, name, Box::new(contents)),
            topic,
            size_max: PRODUCE_SIZE_MAX,
        }
    }

    /// Lowers the most bytes in one produce, and in one fetch.
    #[must_use]
    pub fn with_size_max(self, bytes: usize) -> Self {
        Self { size_max: bytes.min(PRODUCE_SIZE_MAX), ..self }
    }

    /// The log as the process of `env` reaches it.
    pub fn client(&self, env: &SimEnv) -> Arc<dyn SharedLog> {
        Arc::new(Client { log: self.clone(), env: env.clone() })
    }

    /// From its oldest record to where the next will go.
    pub fn bounds(&self) -> Range<Offset> {
        self.topic.lock().bounds()
    }

    /// How many records its fetches have returned.
    #[doc(hidden)]
    pub fn records_fetched(&self) -> u64 {
        self.topic.lock().fetched
    }

    /// Deletes the topic and creates it again, so that offsets start at 0.
    pub fn wipe(&self) {
        self.service.world.event(self.service.lane, 0, || Payload::Wiped(String::new()));
        *self.topic.lock() = Topic::default();
    }
}

struct Client {
    log: SimLog,
    env: SimEnv,
}

impl ServiceError for LogError {
    fn unavailable(why: String) -> Self {
        Self::Unavailable(why)
    }
}

type Answer<'a, T> = BoxFuture<'a, Result<T, LogError>>;

impl Client {
    /// Gives a function that takes a fault of this kind, if one is in force when it is called.
    fn fault(&self, wanted: FaultKind) -> impl FnOnce() -> Option<Fault> + Send + use<> {
        let service = self.log.service.clone();
        let caller = Some(self.env.process().lane);
        move || service.take_fault(caller, |kind, _| kind == wanted).map(|(fault, _)| fault)
    }

    fn call<T: Send + 'static>(
        &self,
        call: Outgoing,
        effect: impl FnOnce(&mut Topic) -> Result<T, LogError> + Send + 'static,
    ) -> Answer<'_, T> {
        let topic = self.log.topic.clone();
        self.log.service.call(&self.env, call, move |_| effect(&mut topic.lock())).boxed()
    }
}

// `async_trait` would lose the caller's line, so these are written as what it expands to.
impl SharedLog for Client {
    fn produce<'s: 'f, 'f>(&'s self, records: Vec<Bytes>) -> Answer<'f, Offset> {
        let request = || Request::Produce(records.clone());
        let call = self.log.service.request(Access::Writes(hash_of(&records)), request);
        let size_max = self.log.size_max;
        let retention = self.fault(FaultKind::LogRetention);
        self.call(call, move |topic| {
            if let Some(fault) = (!topic.records.is_empty()).then(retention).flatten() {
                let expired = 1 + u64::from(fault.seed) % topic.records.len() as u64;
                topic.delete_before(Offset(topic.first + expired))?;
            }
            topic.produce(records, size_max)
        })
    }

    fn produce_size_max(&self) -> usize {
        self.log.size_max
    }

    fn fetch<'s: 'f, 'f>(&'s self, start: Offset, size: usize) -> Answer<'f, Vec<(Offset, Bytes)>> {
        let call = self.log.service.request(Access::Reads(start.0), || Request::Fetch(start));
        let size = size.min(self.log.size_max);
        let lag = self.fault(FaultKind::LogLaggingLeader);
        let hidden = move || lag().map_or(0, |fault| 1 + fault.seed % LAG_MAX);
        self.call(call, move |topic| topic.fetch(start, size, hidden().into()))
    }

    fn bounds<'s: 'f, 'f>(&'s self) -> Answer<'f, Range<Offset>> {
        self.call(self.log.service.request(Access::Reads(0), || Request::Bounds), |topic| {
            Ok(topic.bounds())
        })
    }

    fn delete_before<'s: 'f, 'f>(&'s self, offset: Offset) -> Answer<'f, ()> {
        let call =
            self.log.service.request(Access::Writes(offset.0), || Request::DeleteBefore(offset));
        self.call(call, move |topic| topic.delete_before(offset))
    }
}
