//! The one place that decides whether a fault, or the workload, explains an error of the core. An
//! error that nothing explains is a violation.
//!
//! An error's type is never enough. [`Call`] looks in the record for the fault or the rival behind
//! it, and [`catalog`] names each kind of evidence, so that a search can count them.

mod call;
mod capture;
mod catalog;
mod damage;
mod redo;
mod region;
mod source;

pub use self::{call::*, capture::*, catalog::*, damage::*, redo::*, region::*, source::*};

/// Whether an error that has been excused will go away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// It will, once faults stop.
    Passes,
    /// What was damaged or refused stays so.
    Lasts,
}
