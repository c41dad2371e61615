//! Errors of regions and their logs.

use crashlab_core::store::ObjectError;
use crashlab_env::shared_log::LogError;

use super::*;
use crate::checkers::{acked_durable, durability_barrier, unexplained};
use crate::models::{RegionModel, WalModel, record_end};
use crate::prelude::*;

/// Why an operation did not succeed.
#[derive(Debug)]
pub enum CallError {
    /// The call was turned down, and nothing happened.
    Refused(String),
    /// A passing fault struck. The outcome is unknown.
    Fault(String),
    /// The log has stopped or been closed, and the process must restart.
    LogDown(String),
    /// Damage, which is excused.
    Damaged(String),
    /// The region refuses to open on a wiped log, as it must.
    Wiped(String),
    /// The region refuses to open with another provider than its own, as it must.
    OtherProvider(String),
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
            | Self::Wiped(why)
            | Self::OtherProvider(why) => Ok(why),
            Self::Broken(violation) => Err(violation),
        }
    }
}

impl From<Violation> for CallError {
    fn from(violation: Violation) -> Self {
        Self::Broken(violation)
    }
}

/// A process's use of a log and its regions.
#[derive(Clone)]
pub struct LogUse {
    /// When the process started.
    pub started: Duration,
    /// The names of the object store and the topic that it would use.
    pub services: [String; 2],
    pub stall_limit: Duration,
    /// The longest wait between two tries of an upload.
    pub backoff_max: Duration,
}

impl LogUse {
    pub fn has_rival(&self, env: &SimEnv) -> bool {
        self.services.iter().any(|service| env.had_rival(service, self.started))
    }

    /// What explains an error of the devices and services under a region.
    pub fn explain(&self, call: &Call, error: &RegionError) -> Option<Excuse> {
        use {RegionError as Region, WalError as Wal};
        match error {
            Region::File(cause) | Region::Wal(Wal::File(cause) | Wal::Stopped(cause)) => {
                explain_file_error(call.env.disk(), "", cause, record_end)
            }
            Region::Object(ObjectError { source, .. })
            | Region::Wal(Wal::Object(ObjectError { source, .. })) => call.store_error(source),
            Region::Wal(Wal::Stalled) => {
                let stall = Call { deadline: self.stall_limit, ..call.earlier(self.stall_limit) };
                // The uploader may still be backing off from the store's last failure.
                let backing_off = || call.earlier(self.backoff_max).failure_of(Service::Store);
                stall.timeout_of(Service::Store).or_else(backing_off)
            }
            Region::Wal(Wal::Topic(LogError::Unavailable(_))) => call.timeout_of(Service::Log),
            Region::Replaced(_) | Region::Wal(Wal::Replaced | Wal::Fenced(_)) => {
                self.has_rival(&call.env).then_some(RIVAL)
            }
            Region::Wal(Wal::Incomplete(_)) => {
                let expired =
                    |fault: crashlab_sim::Disruption<'_>| fault.kind == FaultKind::LogRetention;
                call.world().find_fault(Duration::ZERO, expired).map(|_| RETENTION)
            }
            _ => None,
        }
    }
}

/// Classifies an error of the `wal` scenarios. `about` is the region that the call was for, if any.
pub fn classify_region_error(
    (call, log): (&Call, &LogUse),
    model: &WalModel,
    about: Option<RegionId>,
    error: &RegionError,
) -> CallError {
    use {RegionError as Region, WalError as Wal};
    type Class = fn(String) -> CallError;
    let region = about.and_then(|id| Some((id, model.regions.get(&id)?)));
    let is_so = |holds: fn(&RegionModel) -> bool| region.is_some_and(|(_, model)| holds(model));
    let was_closed = |id| model.closed_at.get(id).is_some_and(|at| *at >= call.since);
    let (excuse, class): (_, Class) = match error {
        Region::Closed(id) | Region::NeedsReopen(id) if was_closed(id) => {
            (Some(ASKED_FOR), CallError::Refused)
        }
        Region::NeedsReopen(id) => {
            (model.may_be_in_doubt(*id).then_some(IN_DOUBT), CallError::Refused)
        }
        Region::Wal(Wal::Closed) => (
            model.log_closed_at.filter(|at| *at >= log.started).map(|_| ASKED_FOR),
            CallError::LogDown,
        ),
        Region::Wal(Wal::OtherStore { .. }) if is_so(|model| model.wiped) => {
            (Some(WIPED_LOG), CallError::Wiped)
        }
        Region::Wal(Wal::Incomplete(_))
            if model.wiped_at.is_some_and(|at| call.env.had_rival(&log.services[0], at)) =>
        {
            (Some(WIPED_LOG), CallError::Damaged)
        }
        Region::Wal(Wal::WrongProvider { wanted, found, .. }) => {
            let is_right = |model: &RegionModel| model.provider == Some(*wanted) && wanted != found;
            (
                region.filter(|(_, model)| is_right(model)).map(|_| ASKED_FOR),
                CallError::OtherProvider,
            )
        }
        Region::Wal(Wal::HistoryShort { last, .. })
            if region.is_some_and(|(_, model)| rot_took_tail(model, *last)) =>
        {
            (Some(ROTTEN_TAIL), CallError::Damaged)
        }
        Region::Wal(Wal::Stopped(_) | Wal::Replaced) => {
            (log.explain(call, error), CallError::LogDown)
        }
        _ => match log.explain(call, error) {
            lasting @ Some(DAMAGED_FILE | RETENTION) => (lasting, CallError::Damaged),
            passing => (passing, CallError::Fault),
        },
    };
    match (call.accept(excuse, error), region) {
        (Ok(()), _) => class(error.to_string()),
        (Err(_), Some((id, model))) => broken_promise(id, model, error).into(),
        (Err(violation), None) => violation.into(),
    }
}

/// An error without an excuse may show that a more telling promise has been broken.
fn broken_promise(id: RegionId, model: &RegionModel, error: &RegionError) -> Violation {
    let verdict = match error {
        RegionError::Wal(WalError::HistoryShort { watermark, last, .. }) => {
            durability_barrier::check(id, *watermark, *last)
        }
        RegionError::Wal(WalError::OtherStore { .. } | WalError::Trimmed { .. }) => {
            acked_durable::check_log_gone(id, model)
        }
        _ => Ok(()),
    };
    verdict.err().unwrap_or_else(|| unexplained(error).about(format_args!("region {id}")))
}
