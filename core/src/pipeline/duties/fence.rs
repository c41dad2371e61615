//! Keeps a changefeed and its copy in another installation from sharing a sink. A claim that this meta
//! store does not know is the copy's, and a mark that it does not know was left after the copy was made.

use super::{Work, mismatch};
use crate::binlog::Slot;
use crate::pipeline::{Mismatch, PipelineError};
use crate::sink::{Claim, Mark, SinkError, SinkOwner};

impl Work {
    /// Fails if the sink has been written further than this meta store has ever allowed.
    pub(super) async fn check_marks(&self, sink: &SinkOwner) -> Result<(), PipelineError> {
        let (source, config) = (&self.job.source, &self.job.config);
        let checkpoint = sink.newest_mark(Mark::Checkpoint).await?;
        if checkpoint > self.inherited {
            return Err(mismatch(&config.sink, Mismatch::Ahead(checkpoint)));
        }
        let rows = sink.newest_mark(Mark::Rows).await?;
        if rows > self.inherited && rows > source.announced(&config.slot).await? {
            // An announcement goes with its slot.
            source.slot(&config.slot).await?;
            return Err(mismatch(&config.sink, Mismatch::Ahead(rows)));
        }
        Ok(())
    }

    /// Checks the sink's newest claim, and lays the next one.
    pub(super) async fn claim_sink(&self, sink: &SinkOwner) -> Result<u64, PipelineError> {
        let (source, config) = (&self.job.source, &self.job.config);
        let Slot { copied, claims, .. } = source.slot(&config.slot).await?;
        let was_copying = !copied.is_empty();
        let mut last = sink.last_claim().await?;
        if last == 0 && was_copying {
            return Err(mismatch(&config.sink, Mismatch::Behind(self.job.origin())));
        }
        loop {
            // Until this changefeed has laid one, a damaged claim or another's is its predecessor's.
            let has_laid = claims.iter().any(|(number, _)| *number < last);
            match sink.claim(last).await {
                Ok(Some(claim)) if has_laid || claim.changefeed_id == config.id => {
                    self.check_claim(last, &claim).await?;
                }
                Err(SinkError::Malformed { .. }) if claims.is_empty() => {}
                other => _ = other?,
            }
            let token = source.env().random();
            let announce = |slot: &mut Slot| {
                slot.claims.retain(|(number, _)| *number >= last);
                slot.claims.push((last + 1, token));
            };
            source.edit_slot(&config.slot, announce).await?;
            last += 1;
            if sink.lay_claim(last, &Claim { changefeed_id: config.id.clone(), token }).await? {
                return Ok(last);
            }
        }
    }

    /// Fails if somebody other than an owner of this changefeed has claimed the sink since this one did.
    pub(super) async fn check_later_claims(&self, sink: &SinkOwner) -> Result<(), PipelineError> {
        let mut last = self.state.borrow().claim.unwrap_or_default();
        while let Some(claim) = sink.claim(last + 1).await? {
            last += 1;
            self.check_claim(last, &claim).await?;
            self.state.send_modify(|state| state.claim = Some(last));
        }
        Ok(())
    }

    async fn check_claim(&self, number: u64, claim: &Claim) -> Result<(), PipelineError> {
        let config = &self.job.config;
        let known = self.job.source.slot(&config.slot).await?.claims;
        // The slot forgets a claim only once it has seen a later one.
        let is_past = known.iter().map(|(number, _)| *number).min() > Some(number);
        if claim.changefeed_id != config.id {
            Err(mismatch(&config.sink, Mismatch::Foreign))
        } else if is_past || known.contains(&(number, claim.token)) {
            Ok(())
        } else {
            Err(mismatch(&config.sink, Mismatch::Copy))
        }
    }
}
