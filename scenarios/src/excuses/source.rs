//! Errors of the source's data nodes, clients and readers.

use super::{Excuse, explain_file_error, is_outage, is_takeover};
use crate::checkers::{slot_safe, unexplained};
use crate::models::{SourceModel, record_end};
use crate::prelude::*;

/// How a call that was not acknowledged ended.
pub fn source_reply(error: SourceError) -> Verdict<Reply> {
    match error {
        SourceError::Refused(_) | SourceError::Moved(_) => Ok(Reply::Failed(error.to_string())),
        _ if error.is_outage() => Ok(Reply::Unknown(error.to_string())),
        _ => Err(unexplained(error)),
    }
}

pub fn explain_data_node_error(disk: &Disk, error: &SourceError) -> Verdict<Excuse> {
    use {RegionError as Region, WalError as Wal};
    let excuse = match error {
        SourceError::Region(region) => match region {
            Region::File(cause) | Region::Wal(Wal::File(cause) | Wal::Stopped(cause)) => {
                explain_file_error(disk, "", cause, record_end)
            }
            Region::Closed(_) | Region::NeedsReopen(_) | Region::Wal(Wal::Closed) => {
                Some(Excuse::Transient)
            }
            Region::Wal(Wal::Trimmed { .. }) => return Err(slot_safe::dropped(error)),
            _ => (is_outage(region) || is_takeover(region)).then_some(Excuse::Transient),
        },
        _ => error.is_outage().then_some(Excuse::Transient),
    };
    excuse.ok_or_else(|| unexplained(error))
}

pub fn excuse_reader_error(model: &SourceModel, slot: &str, error: &SourceError) -> Verdict {
    match error {
        SourceError::NoSlot(_) | SourceError::NotRetained { .. }
            if !model.slots.contains_key(slot) =>
        {
            Ok(())
        }
        SourceError::NotRetained { after, .. } => excuse_not_retained(model, *after, error),
        SourceError::TooFewTasks { .. } | SourceError::Redistributed(_) => Ok(()),
        _ if error.is_outage() => Ok(()),
        _ => Err(unexplained(error)),
    }
}

/// A reader may be below the floor, which is itself checked against the slots: its slot may have
/// expired, or a former reader's confirmation may have landed late.
pub fn excuse_not_retained(model: &SourceModel, after: Ts, error: &SourceError) -> Verdict {
    if after < model.floor { Ok(()) } else { Err(slot_safe::dropped(error)) }
}
