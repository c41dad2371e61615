//! Errors of a capture's sink and pipeline, and of an operator's calls.

use crashlab_core::capture::CaptureError;
use crashlab_core::pipeline::PipelineError;
use crashlab_env::meta_store::MetaError;
use crashlab_sim::disk::is_injected;

use super::{excuse_not_retained, is_store_outage};
use crate::checkers::unexplained;
use crate::models::SourceModel;
use crate::prelude::*;

/// How an operator's call ended.
pub fn admin_reply(result: Result<(), CaptureError>) -> Verdict<Reply> {
    match result {
        Ok(()) => Ok(Reply::Acknowledged(String::new())),
        Err(CaptureError::Refused(why)) => Ok(Reply::Failed(why)),
        Err(error @ (CaptureError::TimedOut | CaptureError::Meta(MetaError::Unavailable(_)))) => {
            Ok(Reply::Unknown(error.to_string()))
        }
        Err(error) => Err(unexplained(error)),
    }
}

pub fn excuse_sink_error(error: &SinkError) -> Verdict {
    match error {
        SinkError::Object(cause) if is_store_outage(&cause.source) => Ok(()),
        _ => Err(unexplained(error)),
    }
}

pub fn excuse_pipeline_error(disk: &Disk, model: &SourceModel, error: &PipelineError) -> Verdict {
    let explained = match error {
        PipelineError::Sink(SinkError::Object(cause))
        | PipelineError::Redo(RedoError::Object(cause)) => is_store_outage(&cause.source),
        PipelineError::Redo(RedoError::File(FileError::Io { source, .. })) => is_injected(source),
        // A staged file is only a copy, so starting again mends it.
        PipelineError::Redo(RedoError::File(FileError::Damaged { .. })) => disk.was_damaged(),
        PipelineError::Source(error @ SourceError::NotRetained { after, .. }) => {
            return excuse_not_retained(model, *after, error);
        }
        PipelineError::Source(SourceError::NoSlot(slot)) => {
            !model.slots.contains_key(&slot.to_string())
        }
        PipelineError::Source(error) => error.is_outage(),
        _ => false,
    };
    if explained { Ok(()) } else { Err(unexplained(error)) }
}
