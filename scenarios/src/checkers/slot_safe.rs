//! Checks that a slot passes only what is downstream, and that the source keeps what a slot needs.
//! That anything is ever dropped is left to `converges`.

use super::{SLOT_SAFE, require};
use crate::models::{KeyChange, SourceModel};
use crate::prelude::*;

/// Slot `name` is at `ts`, and the change `missing` is not downstream.
pub fn check_change(model: &SourceModel, missing: KeyChange, name: &str, ts: Ts) -> Verdict {
    if ts < missing.ts {
        return Ok(());
    }
    let detail = format!("{name} is at {}, past {}", model.at(ts), model.describe(missing));
    let message = format!("a slot has passed a change that is not downstream; {detail}");
    Err(SLOT_SAFE.broken(message).about(model.subject(missing.table)))
}

pub fn check_floor(model: &SourceModel) -> Verdict {
    let Some((passed, name)) = model.slowest_slot() else { return Ok(()) };
    let (floor, passed) = (model.at(model.floor), model.at(passed));
    let message =
        format_args!("the floor has passed a slot; it is {floor}, and {name} is at {passed}");
    require(floor <= passed, SLOT_SAFE, message)
}

/// A data node may remove a slot only once it has expired, by a clock that may run a quarter fast.
pub fn check_expiry(name: &str, idle: Duration, ttl: Duration) -> Verdict {
    let message = format_args!("a slot expired early; {name} was idle for {idle:?} of {ttl:?}");
    require(idle * 5 / 4 >= ttl, SLOT_SAFE, message)
}

/// An error says that a record above the floor is gone.
pub fn dropped(error: impl Display) -> Violation {
    SLOT_SAFE.broken(format!("a record above the floor is gone; {error}"))
}
