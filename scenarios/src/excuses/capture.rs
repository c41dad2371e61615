//! Errors of a capture's sink and pipeline, the loss of its lease, and errors of an operator's calls.

use crashlab_core::capture::CaptureError;
use crashlab_core::pipeline::{Mismatch, PipelineError};
use crashlab_core::store::ObjectError;
use crashlab_env::meta_store::MetaError;
use crashlab_sim::Disruption;

use super::*;
use crate::checkers::unexplained;
use crate::models::{DataNodeStatus, SourceModel};
use crate::prelude::*;

/// A capture gives up on a commit after three leases, and its lease may then take one more to expire.
const LEASES_TO_NOTICE: u32 = 5;

/// How an operator's call that was not acknowledged ended. `asked_for` says whether the model shows
/// that it may be refused, and `meta_host` is the node that holds the meta store, if one does.
pub fn admin_reply(
    call: &Call,
    meta_host: Option<&DataNodeStatus>,
    asked_for: bool,
    error: &CaptureError,
) -> Verdict<Reply> {
    match error {
        CaptureError::Refused(why) => {
            call.accept(asked_for.then_some(ASKED_FOR), error).map(|()| Reply::Failed(why.clone()))
        }
        CaptureError::TimedOut | CaptureError::Meta(MetaError::Unavailable(_)) => {
            let excuse = call.timeout_of(Service::Meta).or_else(|| explain_peer(call, meta_host?));
            call.accept(excuse, error).map(|()| Reply::Unknown(error.to_string()))
        }
        _ => Err(unexplained(error)),
    }
}

/// A capture on `node` has lost its lease, or given it up. `told_at` is the last time that the
/// workload told it to leave or to fail. `hosts_meta` says whether the meta store is on its own disk.
pub fn excuse_lost_lease(
    world: &World,
    (node, hosts_meta): (&str, bool),
    lease: Duration,
    told_at: Option<Duration>,
) -> Verdict {
    let since = world.now().saturating_sub(lease * LEASES_TO_NOTICE);
    let can_end_a_lease = |fault: Disruption<'_>| {
        use FaultKind::*;
        let of_node =
            matches!(fault.kind, Kill | PowerLoss | DiskLoss | Pause | Stall | Partition | Clog);
        of_node || fault.target == "meta" || hosts_meta && fault.kind == SlowDisk
    };
    let what = format_args!("the capture on {node} has lost its lease");
    if told_at < Some(since) && !struck(world, node, since, can_end_a_lease) {
        return Err(unexplained(what));
    }
    world.accept(LEASE_LOST, what);
    Ok(())
}

pub fn excuse_sink_error(call: &Call, error: &SinkError) -> Verdict {
    match error {
        SinkError::Object(cause) => call.accept(call.store_error(&cause.source), error),
        _ => Err(unexplained(error)),
    }
}

/// Judges an error of a changefeed. `call` has the deadline of its destinations, and `refused` says
/// whether the store refuses its sink, and its redo log.
pub fn excuse_pipeline_error(
    call: &Call,
    (model, source_deadline): (&SourceModel, Duration),
    [sink_refused, redo_refused]: [bool; 2],
    error: &PipelineError,
) -> Verdict {
    use PipelineError::{Redo, Sink, Source};
    let excuse = match error {
        Sink(SinkError::Object(ObjectError { source: StoreError::Refused(_), .. })) => {
            sink_refused.then_some(REFUSED_DESTINATION)
        }
        Redo(RedoError::Object(ObjectError { source: StoreError::Refused(_), .. })) => {
            redo_refused.then_some(REFUSED_DESTINATION)
        }
        // An owner that has not yet learnt of its successor finds that one's checkpoint in the sink.
        PipelineError::Mismatch { reason: Mismatch::Ahead(_), .. } => {
            call.env.had_rival("store", call.since).then_some(RIVAL)
        }
        Sink(error) => return excuse_sink_error(call, error),
        Redo(error) => explain_redo_error(call, false, error),
        Source(error @ SourceError::NotRetained { after, .. }) => {
            return excuse_not_retained(call, model, *after, error);
        }
        Source(SourceError::NoSlot(slot)) => {
            (!model.slots.contains_key(&slot.to_string())).then_some(SLOT_PASSED)
        }
        Source(error) => {
            explain_outage(&Call { deadline: source_deadline, ..call.clone() }, model, error)
        }
        _ => None,
    };
    call.accept(excuse, error)
}
