//! Tests that what ships is what is searched: some scenario draws each option of the core, at its
//! default and at another value.

use std::path::Path;

use crashlab_core::binlog::{NodeOptions, ReaderOptions, SourceOptions};
use crashlab_core::capture::CaptureOptions;
use crashlab_core::pipeline::PipelineOptions;
use crashlab_core::region::RegionOptions;
use crashlab_core::sink::Protocol;
use crashlab_core::wal::{broker::BrokerOptions, local::LocalOptions, object::ObjectOptions};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::{binlog, local, pipeline, redo, scheduler, sink, wal};
use crate::prelude::*;

/// The options that have one value in every run, and why.
const FIXED: &[(&str, &str)] = &[
    ("CaptureOptions.address", "it is only published, and the checkers know a capture by it"),
    ("CsvOptions.include_commit_ts", "no consumer can drop duplicates without it"),
    ("CanalOptions.tidb_extension", "no consumer can drop duplicates without it"),
];

/// For each `Struct.field`, the values that it has had.
#[derive(Default)]
struct Values(BTreeMap<String, BTreeSet<String>>);

impl Values {
    /// Reads a struct, and those inside it, from what `Debug` prints.
    fn add(&mut self, options: impl fmt::Debug) {
        let text = format!("{options:#?}");
        let lines = Vec::from_iter(
            text.lines().map(|line| (line.len() - line.trim_start().len(), line.trim())),
        );
        for (index, (depth, line)) in lines.iter().enumerate() {
            let Some((field, start)) = line.split_once(": ") else { continue };
            let Some((_, parent)) = lines[..index].iter().rfind(|(outer, _)| outer < depth) else {
                continue;
            };
            let name = parent.trim_end_matches(" {").rsplit(' ').next().unwrap();
            let rest = lines[index + 1..].iter().take_while(|(inner, _)| inner > depth);
            let value = rest.fold(start.to_owned(), |value, (_, line)| value + line);
            self.0.entry(format!("{name}.{field}")).or_default().insert(value);
        }
    }
}

fn draws<T>(strategy: impl Strategy<Value = T>) -> impl Iterator<Item = T> {
    let mut runner = TestRunner::deterministic();
    (0..300).map(move |_| strategy.new_tree(&mut runner).unwrap().current())
}

fn drawn() -> Values {
    let mut values = Values::default();
    for settings in draws(wal::plan::settings()) {
        values.add((settings.tuning().local(), settings.region_options()));
    }
    for settings in draws(wal::plan::shared_settings()) {
        values.add((
            settings.tuning().object(),
            settings.tuning().broker(),
            settings.region_options(),
        ));
    }
    draws(redo::plan::settings()).for_each(|settings| values.add(settings.options()));
    draws(sink::plan::settings()).for_each(|settings| values.add(settings.options()));
    draws(scheduler::plan::settings()).for_each(|settings| values.add(settings.options()));
    for settings in draws(binlog::plan::settings()) {
        values.add((settings.reader(), settings.topology().source(), settings.topology().node(1)));
    }
    draws(pipeline::plan::settings()).for_each(|settings| values.add(settings.pipeline()));
    values.add([false, true].map(local::running::node_options));
    values
}

fn defaults() -> Values {
    let mut values = Values::default();
    values
        .add(<(LocalOptions, ObjectOptions, BrokerOptions, RegionOptions, RedoOptions)>::default());
    values.add(
        <(CaptureOptions, PipelineOptions, SourceOptions, NodeOptions, ReaderOptions)>::default(),
    );
    values.add(SinkOptions::new(Protocol::Csv));
    values
}

/// Each public field of each struct of options in these sources.
fn declared(dir: &Path) -> Vec<String> {
    let mut fields = Vec::new();
    for path in std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            fields.extend(declared(&path));
            continue;
        }
        for item in std::fs::read_to_string(path).unwrap().split("\npub struct ").skip(1) {
            let name = item.split([' ', '<', '(', ';']).next().unwrap();
            let body = item.lines().take_while(|line| *line != "}");
            let names =
                body.filter_map(|line| Some(line.strip_prefix("    pub ")?.split_once(':')?.0));
            if name.ends_with("Options") || name == "RetryPolicy" {
                fields.extend(names.map(|field| format!("{name}.{field}")));
            }
        }
    }
    fields
}

#[test]
fn every_option_of_the_core_is_drawn_at_its_default_and_at_another_value() {
    let options = declared(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../core/src"));
    assert!(options.iter().any(|option| option == "LocalOptions.segment_size"), "{options:?}");
    let (Values(drawn), Values(defaults)) = (drawn(), defaults());
    let is_searched = |option: &String| match drawn.get(option).zip(defaults.get(option)) {
        // A struct inside another has its default once each of its own fields has.
        Some((values, default)) => {
            values.len() > 1
                && (default.is_subset(values)
                    || default.iter().all(|value| value.contains("Options {")))
        }
        None => false,
    };
    let mut unsearched = Vec::from_iter(options.iter().filter(|option| !is_searched(option)));
    let mut fixed = Vec::from_iter(FIXED.iter().map(|(option, _)| *option));
    unsearched.sort();
    fixed.sort();
    assert_eq!(unsearched, fixed, "draw a new option in a scenario's plan");
}
