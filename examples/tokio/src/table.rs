//! What a log says about a key.

use std::collections::HashSet;

use crate::proto::{Action, Entry};

pub fn value_of(key: &str, log: &[Entry]) -> Option<String> {
    let (mut value, mut applied) = (None::<String>, HashSet::new());
    let commands = log.iter().filter_map(|entry| entry.command.as_ref());
    // A client that tries again may have put one command into the log twice.
    for command in commands.filter(|command| command.key == key && applied.insert(command.id)) {
        match command.action() {
            Action::Get => {}
            Action::Put => value = Some(command.value.clone()),
            Action::Append => value.get_or_insert_default().push_str(&command.value),
            Action::Delete => value = None,
        }
    }
    value
}
