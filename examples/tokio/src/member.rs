//! One member's state, and the copying of the leader's log to the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tonic::Status;
use tonic::transport::Channel;

use crate::proto::kv_client::KvClient;
use crate::proto::{Action, Command, Entries, Entry, Value, Verdict};
use crate::table::value_of;
use crate::wal::Wal;

const PEER_TIMEOUT: Duration = Duration::from_millis(200);

pub struct Peer {
    pub client: KvClient<Channel>,
    /// How much of the log it probably has.
    pub copied: AtomicUsize,
}

pub struct State {
    pub wal: Wal,
    pub is_leader: bool,
    /// How much of the log a majority is known to have. It is 0 until this leader has learnt that.
    pub committed: usize,
    /// When it last heard from a leader, or gave a vote.
    pub heard_at: Instant,
}

impl State {
    /// Follows a later term. Says whether `term` is now the member's own.
    pub async fn observe(&mut self, term: u64) -> Result<bool, Status> {
        if term > self.wal.term {
            self.is_leader = false;
            self.wal.set_term(term, false).await?;
        }
        Ok(term == self.wal.term)
    }

    pub async fn push(&mut self, command: Option<Command>) -> Result<(), Status> {
        let entry = Entry { term: self.wal.term, command };
        Ok(self.wal.append(self.wal.log.len(), vec![entry]).await?)
    }

    fn check_leads(&self, term: u64) -> Result<(), Status> {
        let leads = self.is_leader && self.wal.term == term;
        if leads { Ok(()) } else { Err(Status::unavailable("this member is not the leader")) }
    }
}

pub struct Member {
    state: Mutex<State>,
    peers: Vec<Arc<Peer>>,
}

impl Member {
    pub fn new(wal: Wal, peers: Vec<Arc<Peer>>) -> Arc<Self> {
        let state = State { wal, is_leader: false, committed: 0, heard_at: Instant::now() };
        Arc::new(Self { state: Mutex::new(state), peers })
    }

    pub async fn lock(&self) -> Result<MutexGuard<'_, State>, Status> {
        let state = self.state.lock().await;
        if state.wal.has_failed { Err(Status::internal("the disk has failed")) } else { Ok(state) }
    }

    /// Runs a client's command. A read waits for a majority too, which proves that this is still the leader.
    pub async fn execute(self: Arc<Self>, command: Command) -> Result<Value, Status> {
        let mut state = self.lock().await?;
        let term = state.wal.term;
        state.check_leads(term)?;
        if command.action() != Action::Get {
            state.push(Some(command.clone())).await?;
        }
        drop(state);
        self.commit(term).await?;
        let state = self.lock().await?;
        state.check_leads(term)?;
        Ok(Value { value: value_of(&command.key, &state.wal.log[..state.committed]) })
    }

    /// Copies the log as it is now to a majority.
    pub async fn commit(self: &Arc<Self>, term: u64) -> Result<(), Status> {
        let length = self.lock().await?.wal.log.len();
        self.ask_majority(|peer| self.clone().copy_log(peer, term)).await?;
        let mut state = self.lock().await?;
        state.check_leads(term)?;
        state.committed = state.committed.max(length);
        Ok(())
    }

    /// Asks all the peers, and returns once enough of them agree.
    pub async fn ask_majority<F>(&self, ask: impl Fn(Arc<Peer>) -> F) -> Result<(), Status>
    where
        F: Future<Output = Result<Verdict, Status>> + Send + 'static,
    {
        let mut calls = JoinSet::new();
        for peer in &self.peers {
            calls.spawn(timeout(PEER_TIMEOUT, ask(peer.clone())));
        }
        let mut needed = self.peers.len().div_ceil(2);
        while needed > 0 {
            match calls
                .join_next()
                .await
                .ok_or_else(|| Status::unavailable("no majority agrees"))?
            {
                Ok(Ok(Ok(verdict))) if verdict.agrees => needed -= 1,
                Ok(Ok(Ok(verdict))) => _ = self.lock().await?.observe(verdict.term).await?,
                _ => {}
            }
        }
        calls.detach_all();
        Ok(())
    }

    /// Sends what the peer probably lacks. If that does not fit its log, it gets the whole log.
    async fn copy_log(self: Arc<Self>, peer: Arc<Peer>, term: u64) -> Result<Verdict, Status> {
        let mut guess = peer.copied.load(Ordering::Relaxed);
        loop {
            let state = self.lock().await?;
            state.check_leads(term)?;
            let (length, start) = (state.wal.log.len(), guess.min(state.wal.log.len()));
            let previous_term = state.wal.term_before(start).unwrap_or_default();
            let request = Entries {
                term,
                start: start as u64,
                previous_term,
                entries: state.wal.log[start..].to_vec(),
            };
            drop(state);
            let verdict = peer.client.clone().replicate(request).await?.into_inner();
            if verdict.agrees {
                peer.copied.store(length, Ordering::Relaxed);
            }
            if verdict.agrees || verdict.term > term || start == 0 {
                return Ok(verdict);
            }
            guess = 0;
        }
    }

    /// Stores the leader's entries, as one of its backups.
    pub async fn store(self: Arc<Self>, request: Entries) -> Result<Verdict, Status> {
        let mut state = self.lock().await?;
        if !state.observe(request.term).await? {
            return Ok(Verdict { term: state.wal.term, agrees: false });
        }
        state.heard_at = Instant::now();
        let (start, mut entries) = (request.start as usize, request.entries);
        let agrees = state.wal.term_before(start) == Some(request.previous_term);
        if agrees {
            // A request that was held up must not cut off entries that came after it.
            let known = entries
                .iter()
                .zip(&state.wal.log[start..])
                .take_while(|(new, old)| new.term == old.term)
                .count();
            if known < entries.len() {
                state.wal.append(start + known, entries.split_off(known)).await?;
            }
        }
        Ok(Verdict { term: request.term, agrees })
    }
}
