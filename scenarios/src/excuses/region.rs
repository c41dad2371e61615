//! Errors of regions and their logs.

use crashlab_core::store::ObjectError;
use crashlab_env::shared_log::LogError;

use super::{Excuse, explain_file_error, is_store_outage, rot_took_tail};
use crate::checkers::{acked_durable, durability_barrier, unexplained};
use crate::models::{RegionModel, record_end};
use crate::prelude::*;

/// Why an operation did not succeed.
#[derive(Debug)]
pub enum CallError {
    /// The region was closed or in doubt, and nothing happened.
    Refused(String),
    /// A passing fault struck. The outcome is unknown.
    Fault(String),
    /// The log has stopped or been closed, and the process must restart.
    LogDown(String),
    /// Damage, which is excused.
    Damaged(String),
    /// The region refuses to open on a wiped log, as it must.
    Wiped(String),
    /// Nothing explains it, or a checker has failed.
    Broken(Violation),
}

impl CallError {
    /// The error's text if it is excused, and otherwise the violation.
    pub fn excused(self) -> Verdict<String> {
        match self {
            Self::Refused(why)
            | Self::Fault(why)
            | Self::LogDown(why)
            | Self::Damaged(why)
            | Self::Wiped(why) => Ok(why),
            Self::Broken(violation) => Err(violation),
        }
    }
}

impl From<Violation> for CallError {
    fn from(violation: Violation) -> Self {
        Self::Broken(violation)
    }
}

/// `about` is the region that the call was for, if any.
pub fn classify_region_error(
    env: &SimEnv,
    error: RegionError,
    about: Option<(RegionId, &RegionModel)>,
) -> CallError {
    let text = error.to_string();
    let explain = |cause| explain_file_error(env.disk(), "", cause, record_end);
    match (&error, about) {
        (RegionError::Closed(_) | RegionError::NeedsReopen(_), _) => {
            return CallError::Refused(text);
        }
        (RegionError::Wal(WalError::OtherStore { .. }), Some((_, model))) if model.wiped => {
            env.world().excuse(&text);
            return CallError::Wiped(text);
        }
        _ if is_outage(&error) => return CallError::Fault(text),
        (RegionError::Wal(WalError::Closed | WalError::Replaced), _) => {
            return CallError::LogDown(text);
        }
        _ if is_takeover(&error) => return CallError::Fault(text),
        (RegionError::Wal(WalError::Stopped(cause)), _) if explain(cause).is_some() => {
            return CallError::LogDown(text);
        }
        (RegionError::File(cause) | RegionError::Wal(WalError::File(cause)), _) => {
            match explain(cause) {
                Some(Excuse::Transient) => return CallError::Fault(text),
                Some(Excuse::Damage) => {
                    env.world().excuse(&text);
                    return CallError::Damaged(text);
                }
                None => {}
            }
        }
        (
            RegionError::Wal(WalError::HistoryShort { watermark, last, .. }),
            Some((region, model)),
        ) => {
            if rot_took_tail(model, *last) {
                env.world().excuse(format_args!("rot took the log's tail: {text}"));
                return CallError::Damaged(text);
            }
            if let Err(violation) = durability_barrier::check(region, *watermark, *last) {
                return violation.into();
            }
        }
        (
            RegionError::Wal(WalError::OtherStore { .. } | WalError::Trimmed { .. }),
            Some((region, model)),
        ) => {
            if let Err(violation) = acked_durable::check_log_gone(region, model) {
                return violation.into();
            }
        }
        _ => {}
    }
    let violation = unexplained(text);
    match about {
        Some((region, _)) => violation.about(format_args!("region {region}")).into(),
        None => violation.into(),
    }
}

/// Whether a fault of a service explains an error.
pub fn is_outage(error: &RegionError) -> bool {
    match error {
        RegionError::Object(ObjectError { source, .. })
        | RegionError::Wal(WalError::Object(ObjectError { source, .. })) => is_store_outage(source),
        other => matches!(
            other,
            RegionError::Wal(WalError::Stalled | WalError::Topic(LogError::Unavailable(_)))
        ),
    }
}

/// Whether another node's open explains an error. A late call of a dead process counts too.
pub fn is_takeover(error: &RegionError) -> bool {
    matches!(
        error,
        RegionError::Replaced(_) | RegionError::Wal(WalError::Replaced | WalError::Fenced(_))
    )
}
