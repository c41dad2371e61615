//! The one place that decides whether a fault, or the workload, explains an error of the core. An
//! error that nothing explains is a violation.

mod capture;
mod damage;
mod redo;
mod region;
mod source;

use crate::prelude::*;

pub use self::{capture::*, damage::*, redo::*, region::*, source::*};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    /// The error will pass once faults stop.
    Transient,
    /// The file is damaged for good.
    Damage,
}

fn is_store_outage(error: &StoreError) -> bool {
    matches!(error, StoreError::Unavailable(_) | StoreError::TimedOut)
}
