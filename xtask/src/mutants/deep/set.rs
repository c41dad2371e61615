//! Reads the list of deep bugs. The file itself describes its format.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;

const FILE: &str = "bugs/deep.txt";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Half {
    /// The bugs on which tactics and rates are chosen
    Tuning,
    /// The bugs that only measure the result
    HeldOut,
}

/// The half of each bug, by its key.
pub(super) fn load() -> Result<BTreeMap<String, Half>> {
    parse(&crate::read(&crate::root().join(FILE))?).with_context(|| format!("cannot parse {FILE}"))
}

fn parse(text: &str) -> Result<BTreeMap<String, Half>> {
    let mut set = BTreeMap::new();
    let lines = text.lines().map(str::trim);
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (half, key) = line.split_once(' ').with_context(|| format!("`{line}` names no bug"))?;
        let half = Half::from_str(half, true)
            .map_err(|_| anyhow!("`{line}` must start with `tuning` or `held-out`"))?;
        ensure!(
            set.insert(key.trim().to_owned(), half).is_none(),
            "`{}` is listed twice",
            key.trim()
        );
    }
    Ok(set)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_a_half_and_a_key() {
        let set = parse("# Note\r\n\r\nTuning   a.rs: delete ! in f #2\r\nheld-out b\r\n").unwrap();
        let expected = [("a.rs: delete ! in f #2", Half::Tuning), ("b", Half::HeldOut)];
        assert_eq!(set, expected.map(|(key, half)| (key.to_owned(), half)).into());
        for text in ["tuning", "other a", "tuning a\nheld-out a"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_list_in_the_repository_has_both_halves() {
        let halves = Vec::from_iter(load().unwrap().into_values());
        assert!(halves.contains(&Half::Tuning) && halves.contains(&Half::HeldOut));
    }
}
