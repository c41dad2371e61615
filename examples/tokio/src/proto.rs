//! The messages of the gRPC service, and the records of the write-ahead log.

use prost::{Enumeration, Message};

include!(concat!(env!("OUT_DIR"), "/kv.Kv.rs"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub enum Action {
    Get = 0,
    Put = 1,
    Append = 2,
    Delete = 3,
}

#[derive(Clone, PartialEq, Message)]
pub struct Command {
    /// It is the same in each attempt at one call.
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    #[prost(enumeration = "Action", tag = "2")]
    pub action: i32,
    #[prost(string, tag = "3")]
    pub key: String,
    #[prost(string, tag = "4")]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Value {
    #[prost(string, optional, tag = "1")]
    pub value: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(uint64, tag = "1")]
    pub term: u64,
    /// A leader's first entry has none.
    #[prost(message, optional, tag = "2")]
    pub command: Option<Command>,
}

/// A candidate asks for a vote.
#[derive(Clone, PartialEq, Message)]
pub struct Ballot {
    #[prost(uint64, tag = "1")]
    pub term: u64,
    #[prost(uint64, tag = "2")]
    pub last_term: u64,
    #[prost(uint64, tag = "3")]
    pub log_length: u64,
}

/// The leader's log from the index `start` on.
#[derive(Clone, PartialEq, Message)]
pub struct Entries {
    #[prost(uint64, tag = "1")]
    pub term: u64,
    #[prost(uint64, tag = "2")]
    pub start: u64,
    /// The term of the entry before `start`.
    #[prost(uint64, tag = "3")]
    pub previous_term: u64,
    #[prost(message, repeated, tag = "4")]
    pub entries: Vec<Entry>,
}

/// Whether a member has given its vote, or has stored the entries.
#[derive(Clone, PartialEq, Message)]
pub struct Verdict {
    #[prost(uint64, tag = "1")]
    pub term: u64,
    #[prost(bool, tag = "2")]
    pub agrees: bool,
}

/// Sets the term and the vote, and replaces the log from the index `start` on.
#[derive(Clone, PartialEq, Message)]
pub struct Record {
    #[prost(uint64, tag = "1")]
    pub term: u64,
    #[prost(bool, tag = "2")]
    pub has_voted: bool,
    #[prost(uint64, tag = "3")]
    pub start: u64,
    #[prost(message, repeated, tag = "4")]
    pub entries: Vec<Entry>,
}
