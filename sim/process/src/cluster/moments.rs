//! The moments at which a fault can be aimed, and how often a run without faults has each.
//!
//! A plan names them as probes. Beside those named here, each kind of call on each kind of file is one, such as
//! `sync of wal/#.log`, so that a rare call can be as likely a target as a common one.

use std::collections::BTreeMap;
use std::time::Duration;

use crashlab_disk::{Action, Call, path_pattern};

use super::spec::{Client, Spec};

/// The client has been told that something is done. It counts for every node.
pub(super) const ACKNOWLEDGEMENT: &str = "acknowledgement";
/// The same, while any node has unsynced data.
pub(super) const UNSYNCED_ACKNOWLEDGEMENT: &str = "acknowledgement with unsynced data";
/// The node has sent something to the client's machine.
pub(super) const REPLY: &str = "reply to the client";
pub(super) const UNSYNCED_REPLY: &str = "reply to the client with unsynced data";
/// The node has sent something to another.
pub(super) const UNSYNCED_MESSAGE: &str = "message with unsynced data";
pub(super) const SYNC_START: &str = "start of a sync";
pub(super) const DISK_CALL: &str = "disk call";

pub(super) fn of_call(call: &Call) -> String {
    let noun = match call.action {
        Action::Write(_) => "write",
        Action::Create
        | Action::CreateDir
        | Action::CreateUnnamed
        | Action::LinkAs(_)
        | Action::SymlinkTo(_) => "creation",
        Action::RenameTo(_) | Action::ExchangeWith(_) => "rename",
        Action::RemoveFile | Action::RemoveDir => "removal",
        Action::SetLen(_) | Action::Allocate(_) => "resizing",
        _ if call.action.is_sync() => "sync",
        _ => "change",
    };
    format!("{noun} of {}", path_pattern(&call.path))
}

/// What a run has done while faults could have struck.
#[derive(Default)]
pub(super) struct Survey {
    /// How long the client ran.
    pub(super) length: Duration,
    /// How often each node, by its number, has had each moment.
    pub(super) moments: BTreeMap<usize, BTreeMap<String, u32>>,
    pub(super) acknowledgements: u32,
    /// How long the client has waited before it began.
    pub(super) warm_up: Duration,
    /// If most of its operations were over before any was answered, how long that first answer took.
    pub(super) late_first_answer: Option<Duration>,
    pub(super) has_read_acks: bool,
    pub(super) has_datagrams: bool,
    /// The nodes whose threads can be stalled between their calls.
    pub(super) with_switch_points: Vec<usize>,
    /// Whether any node has ever changed its disk or sent anything.
    pub(super) has_activity: bool,
    /// Whether the client's machine has ever reached a node.
    pub(super) has_contact: bool,
    /// Whether something was stopped from changing a file outside its folder.
    pub(super) was_stopped: bool,
}

impl Survey {
    /// Why no run could fail for what faults do, if that is so.
    pub(super) fn doubt(&self, spec: &Spec) -> Option<String> {
        let is_script = matches!(spec.client, Client::Script(_));
        // A guest can fail by its own assertions.
        let doubt = if !(self.has_contact || self.has_activity && spec.client.is_guest()) {
            "neither the client nor the check reaches a node, so no fault could make them fail"
        } else if is_script && self.has_read_acks && self.acknowledgements == 0 {
            "the client prints nothing, so $CRASHLAB_ACKS would always be empty. If the nodes start slowly, give them a `ready`"
        } else if !is_script && self.acknowledgements == 0 {
            "none of the client's calls is answered before faults would stop, so no fault could take anything"
        } else {
            return None;
        };
        Some(format!("with no fault at all, {doubt}"))
    }
}
