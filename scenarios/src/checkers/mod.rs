//! One invariant a file. A checker compares an observation with a model, and says what it expected
//! and what it found. Failures are grouped by the words before the first `;`.

pub mod acked_durable;
pub mod bounded;
pub mod checkpoint_covered;
pub mod converges;
pub mod damage_noticed;
pub mod durability_barrier;
pub mod files_immutable;
pub mod history_intact;
pub mod ids_increase;
mod invariants;
pub mod no_phantom;
pub mod recoverable;
pub mod redo_covers_watermark;
pub mod single_writer;
pub mod slot_safe;
pub mod table_order;
pub mod watermark_monotonic;
pub mod watermark_order;

use std::fmt::Arguments;

use crate::prelude::*;

pub use invariants::*;
pub use recoverable::unexplained;

fn require(holds: bool, invariant: Invariant, message: Arguments<'_>) -> Verdict {
    if holds { Ok(()) } else { Err(invariant.broken(message.to_string())) }
}

/// Like [`require`], with a message that goes on from "region N".
fn require_of(region: RegionId, holds: bool, invariant: Invariant, rest: Arguments<'_>) -> Verdict {
    let region = format_args!("region {region}");
    require(holds, invariant, format_args!("{region} {rest}")).map_err(about(region))
}

/// Gives a violation this subject, unless it has a narrower one.
pub fn about(subject: impl Display) -> impl FnOnce(Violation) -> Violation {
    |violation| if violation.subject.is_none() { violation.about(subject) } else { violation }
}

fn describe(value: Option<&Bytes>) -> String {
    value.map_or("no value".to_owned(), |value| format!("a value of {} B", value.len()))
}
