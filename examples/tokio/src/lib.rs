//! A replicated key-value service. Its members elect a leader, which copies its log to the others, as in
//! Raft. Members and clients talk gRPC, and each member also answers over HTTP.

mod client;
mod election;
mod http;
mod member;
mod proto;
mod server;
mod table;
mod wal;

pub use client::Client;
pub use http::find_leader;
pub use server::serve;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
