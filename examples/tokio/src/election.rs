//! Heartbeats, and the election that their absence starts.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rand::Rng;
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::member::{Member, Peer};
use crate::proto::{Ballot, Verdict};

const HEARTBEAT: Duration = Duration::from_millis(100);
const PATIENCE: Range<Duration> = Duration::from_millis(250)..Duration::from_millis(600);

impl Member {
    /// Runs until the disk fails. A heartbeat or an election that fails is simply followed by the next.
    pub async fn keep_a_leader(self: Arc<Self>) -> Result<(), Status> {
        loop {
            let state = self.lock().await?;
            let (is_leader, term) = (state.is_leader, state.wal.term);
            let due = state.heard_at + rand::thread_rng().gen_range(PATIENCE);
            drop(state);
            if is_leader {
                _ = tokio::join!(self.commit(term), sleep(HEARTBEAT));
            } else if due <= Instant::now() {
                _ = self.stand().await;
            } else {
                sleep(HEARTBEAT.min(due - Instant::now())).await;
            }
        }
    }

    async fn stand(&self) -> Result<(), Status> {
        let mut state = self.lock().await?;
        let (term, length) = (state.wal.term + 1, state.wal.log.len());
        state.wal.set_term(term, true).await?;
        state.heard_at = Instant::now();
        let ballot = Ballot {
            term,
            last_term: state.wal.term_before(length).unwrap_or_default(),
            log_length: length as u64,
        };
        drop(state);
        let ask = |peer: Arc<Peer>| {
            let ballot = ballot.clone();
            async move { Ok(peer.client.clone().vote(ballot).await?.into_inner()) }
        };
        self.ask_majority(ask).await?;
        let mut state = self.lock().await?;
        if state.wal.term == term {
            // Earlier entries count as committed only along with one of this term.
            state.push(None).await?;
            (state.is_leader, state.committed) = (true, 0);
        }
        Ok(())
    }

    pub async fn vote(self: Arc<Self>, ballot: Ballot) -> Result<Verdict, Status> {
        let mut state = self.lock().await?;
        let length = state.wal.log.len();
        let own_log = (state.wal.term_before(length).unwrap_or_default(), length as u64);
        let is_current = state.observe(ballot.term).await?;
        let agrees =
            is_current && !state.wal.has_voted && (ballot.last_term, ballot.log_length) >= own_log;
        if agrees {
            state.wal.set_term(ballot.term, true).await?;
            state.heard_at = Instant::now();
        }
        Ok(Verdict { term: state.wal.term, agrees })
    }
}
