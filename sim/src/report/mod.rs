//! What a user gets from a failure or a campaign: text, JSON, HTML, JUnit and saved cases.

#[cfg(feature = "cli")]
pub(crate) mod campaign;
mod case;
pub(crate) mod corpus;
mod failure;
mod findings;
mod html;
mod invocation;
mod reporter;
mod reproducer;
#[cfg(feature = "cli")]
mod search_corpus;
mod stored;
mod trace;

pub(crate) use case::{Case, digest_text};
pub(crate) use failure::Failure;
pub(crate) use findings::Findings;
pub(crate) use invocation::Invocation;
pub(crate) use reporter::Reporter;
pub(crate) use reproducer::{Reference, Reproducer, Source};
#[cfg(feature = "cli")]
pub(crate) use search_corpus::SearchCorpus;
pub(crate) use stored::lock_directory;
pub(crate) use trace::TraceFilter;
