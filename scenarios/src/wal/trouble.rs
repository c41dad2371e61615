//! Judges the errors that the core returns. Each must be explained by a fault or by the workload.

use crashlab_core::RegionId;
use crashlab_core::region::RegionError;
use crashlab_core::wal::WalError;
use crashlab_sim::{SimEnv, Violation};

use super::checks::broken;
use super::model::RegionModel;
use crate::damage::{Explained, explain};
use crate::invariants::{ACKED_DURABLE, DURABILITY_BARRIER, RECOVERABLE};
use crate::storage::{is_outage, is_takeover};
use crate::tail_rot::record_end;

/// Why an operation did not succeed.
#[derive(Debug)]
pub(super) enum Trouble {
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
    Broken(Violation),
}

impl From<Violation> for Trouble {
    fn from(violation: Violation) -> Self {
        Self::Broken(violation)
    }
}

/// `about` is the region that the call was for, if any.
pub(super) fn judge(
    env: &SimEnv,
    error: RegionError,
    about: Option<(RegionId, &RegionModel)>,
) -> Trouble {
    let text = error.to_string();
    let explain = |cause| explain(env.disk(), "", cause, record_end);
    match (&error, about) {
        (RegionError::Closed(_) | RegionError::NeedsReopen(_), _) => return Trouble::Refused(text),
        (RegionError::Wal(WalError::OtherStore { .. }), Some((_, model))) if model.wiped => {
            env.world().excuse(&text);
            return Trouble::Wiped(text);
        }
        _ if is_outage(&error) => return Trouble::Fault(text),
        (RegionError::Wal(WalError::Closed | WalError::Replaced), _) => {
            return Trouble::LogDown(text);
        }
        _ if is_takeover(&error) => return Trouble::Fault(text),
        (RegionError::Wal(WalError::Stopped(cause)), _) if explain(cause).is_some() => {
            return Trouble::LogDown(text);
        }
        (RegionError::File(cause) | RegionError::Wal(WalError::File(cause)), _) => {
            match explain(cause) {
                Some(Explained::Passing) => return Trouble::Fault(text),
                Some(Explained::Damaged) => {
                    env.world().excuse(&text);
                    return Trouble::Damaged(text);
                }
                None => {}
            }
        }
        (
            RegionError::Wal(WalError::HistoryShort { watermark, last, .. }),
            Some((region, model)),
        ) => {
            if model.rotten_from.is_some_and(|rotten| rotten <= last.next()) {
                env.world().excuse(format_args!("rot took the log's tail: {text}"));
                return Trouble::Damaged(text);
            }
            let rest = format_args!(
                "has watermark {watermark} in its manifest, and its log ends at {last}"
            );
            return broken(DURABILITY_BARRIER, region, rest).into();
        }
        (
            RegionError::Wal(WalError::OtherStore { .. } | WalError::Trimmed { .. }),
            Some((region, model)),
        ) if model.promised > model.watermark => {
            let rest = format_args!(
                "acknowledged entry {} as durable, and the log no longer has it",
                model.promised
            );
            return broken(ACKED_DURABLE, region, rest).into();
        }
        _ => {}
    }
    let violation = RECOVERABLE.broken(format!("unexpected error: {text}"));
    match about {
        Some((region, _)) => violation.about(format_args!("region {region}")).into(),
        None => violation.into(),
    }
}
