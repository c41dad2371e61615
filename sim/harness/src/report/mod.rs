//! What a user gets from a failure: text, JSON, HTML and saved cases.

mod case;
pub mod corpus;
mod failure;
mod html;
mod invocation;
mod reporter;
mod reproducer;
pub mod stored;
mod trace;

pub use case::{Case, digest_text};
pub use failure::Failure;
pub use invocation::Invocation;
pub use reporter::Reporter;
pub use reproducer::{Reference, Reproducer, ScenarioRun, Source};
pub use trace::TraceFilter;

/// The style sheet of every HTML page.
pub const STYLE: &str = include_str!("../../templates/report.css");
