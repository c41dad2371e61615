//! Reads line counts in the lcov format, and describes the lines that never ran.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

/// Whether each line of code in a file ran, by its number from 1.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Lines(BTreeMap<usize, bool>);

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) run: usize,
    pub(super) all: usize,
}

/// Returns the lines of each file by its path. A line ran if any record says so.
pub(super) fn parse_lcov(text: &str) -> Result<BTreeMap<&str, Lines>> {
    let (mut files, mut file) = (BTreeMap::<_, Lines>::new(), None);
    for record in text.lines() {
        if let Some(path) = record.strip_prefix("SF:") {
            file = Some(path);
        } else if let Some(fields) = record.strip_prefix("DA:") {
            let mut numbers = fields.split(',').map(|field| field.parse::<u64>().ok());
            let ((path, line), count) = (file.zip(numbers.next().flatten()))
                .zip(numbers.next().flatten())
                .with_context(|| format!("cannot parse the lcov record {record:?}"))?;
            *files.entry(path).or_default().0.entry(line.try_into()?).or_default() |= count > 0;
        }
    }
    Ok(files)
}

impl Lines {
    /// Forgets the items under `#[cfg(test)]`. rustfmt ends an item at the indentation at which it
    /// began, with a brace or a semicolon.
    pub(super) fn remove_tests(&mut self, source: &str) {
        let mut test_indent = None;
        for (number, line) in (1..).zip(source.lines()) {
            let indent = line.len() - line.trim_start().len();
            if test_indent.is_none() && line.trim() == "#[cfg(test)]" {
                test_indent = Some(indent);
            }
            if test_indent.is_some() {
                self.0.remove(&number);
            }
            if test_indent == Some(indent) && line.ends_with(['}', ';']) {
                test_indent = None;
            }
        }
    }

    /// Lists the lines that never ran, such as `3, 7-12`. Only a line that ran ends a range.
    pub(super) fn never_run(&self) -> String {
        let lines = Vec::from_iter(&self.0);
        let ranges = lines.split(|(_, ran)| **ran).filter_map(|range| match range {
            [] => None,
            [(only, _)] => Some(only.to_string()),
            [(first, _), .., (last, _)] => Some(format!("{first}-{last}")),
        });
        Vec::from_iter(ranges).join(", ")
    }
}

impl Tally {
    pub(super) fn add(&mut self, Lines(lines): &Lines) {
        self.run += lines.values().filter(|ran| **ran).count();
        self.all += lines.len();
    }

    pub(super) fn percent(self) -> f64 {
        100.0 * self.run as f64 / self.all.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_ran_if_any_record_says_so() {
        let text = "SF:/a.rs\nFN:1,f\nDA:1,5\nDA:2,0\nend_of_record\nSF:/b.rs\nDA:9,0,sum\n\
                    end_of_record\nSF:/a.rs\nDA:1,0\nend_of_record\n";
        let files = parse_lcov(text).unwrap();
        assert_eq!(files["/a.rs"], Lines([(1, true), (2, false)].into()));
        assert_eq!(files["/b.rs"], Lines([(9, false)].into()));
    }

    #[test]
    fn a_malformed_record_is_refused() {
        for text in ["DA:1,1\n", "SF:a\nDA:1\n", "SF:a\nDA:one,1\n"] {
            assert!(parse_lcov(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_range_spans_the_lines_that_hold_no_code() {
        let lines = [(1, false), (2, true), (3, true), (4, false), (7, false), (8, false)];
        assert_eq!(Lines(lines.into()).never_run(), "1, 4-8");
        assert_eq!(Lines([(1, true)].into()).never_run(), "");
    }

    #[test]
    fn test_items_are_left_out_and_the_code_after_them_is_not() {
        let source = "#[cfg(test)]\nmod a;\nfn f() {}\n#[cfg(test)]\nmod b {\n    fn g() {}\n\n}\nfn h() {}\n";
        let mut lines = Lines((1..=9).map(|line| (line, false)).collect());
        lines.remove_tests(source);
        assert_eq!(Vec::from_iter(lines.0.into_keys()), [3, 9]);
    }
}
