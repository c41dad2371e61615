//! Reads the list of mutants that do not change behaviour. The file itself describes its format.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

pub(super) const FILE: &str = "xtask/equivalent-mutants.txt";

/// The reason for each entry, by the mutant's key.
pub(super) type Equivalents = BTreeMap<String, String>;

pub(super) fn load() -> Result<Equivalents> {
    parse(&crate::read(&crate::root().join(FILE))?).with_context(|| format!("cannot parse {FILE}"))
}

fn parse(text: &str) -> Result<Equivalents> {
    let mut entries = Vec::<(&str, Vec<&str>)>::new();
    for line in text.lines().map(str::trim_end) {
        if line.starts_with(char::is_whitespace) {
            let (_, reason) = entries.last_mut().context("a reason comes before the first key")?;
            reason.push(line.trim_start());
        } else if !line.is_empty() && !line.starts_with('#') {
            entries.push((line, Vec::new()));
        }
    }
    let mut equivalents = Equivalents::new();
    for (key, reason) in entries {
        ensure!(key.contains(".rs: "), "`{key}` is not `FILE: CHANGE`, without a line or column");
        ensure!(!reason.is_empty(), "`{key}` needs an indented reason on the next line");
        let earlier = equivalents.insert(key.to_owned(), reason.join(" "));
        ensure!(earlier.is_none(), "`{key}` is listed twice");
    }
    Ok(equivalents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_a_key_and_its_indented_reason() {
        let parsed = parse("# Note\r\n\r\na.rs: delete ! in f #2\r\n  It is\r\n\tdead.\r\n");
        let entry = ("a.rs: delete ! in f #2".to_owned(), "It is dead.".to_owned());
        assert_eq!(parsed.unwrap(), [entry].into());
    }

    #[test]
    fn malformed_entries_are_refused() {
        for text in ["  why", "a.rs: x", "a.rs:1:2: x\n  why", "a.rs: x\n  why\na.rs: x\n  why"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_list_in_the_repository_parses() {
        load().unwrap();
    }
}
