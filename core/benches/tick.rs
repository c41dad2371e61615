//! How a scheduler tick grows with the number of tables: `cargo bench -p crashlab-core`.
//! Ten times the tables should cost at most 15 times as much.
#![allow(clippy::disallowed_methods, reason = "a benchmark reads the real clock")]

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use crashlab_core::scheduler::{Demand, FeedInfo, FeedState, Scheduler, Watermarks};
use crashlab_core::{CaptureId, TableId, Ts};

const RATIO_MAX: f64 = 15.0;

/// Five captures, with the tables still to place or already running.
fn changefeed(tables: u64, placed: bool) -> (FeedState, Demand) {
    let mut state = FeedState::default();
    (state.info, state.job) = (Some(FeedInfo::new(Ts(1), None)), Some(Watermarks::at(Ts(1))));
    state.captures = (1..=5).map(CaptureId).collect();
    for table in (0..tables).filter(|_| placed) {
        let status = state.statuses.entry(CaptureId(1 + table % 5)).or_default();
        std::sync::Arc::make_mut(status).tables.insert(TableId(table), Ts(1));
    }
    (state, Demand { tables: (0..tables).map(TableId).collect(), barrier: Some(Ts(2)) })
}

fn main() -> ExitCode {
    let mut met = true;
    for (name, placed) in [("steady", true), ("placing every table", false)] {
        let sizes = [1_000, 10_000].map(|tables| changefeed(tables, placed));
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..301 {
            for ((state, demand), samples) in sizes.iter().zip(&mut samples) {
                let began = Instant::now();
                _ = black_box(Scheduler::default().tick(black_box(state), demand, &|_| false));
                samples.push(began.elapsed());
            }
        }
        let [small, large] = samples.map(|mut samples| *samples.select_nth_unstable(150).1);
        let ratio = large.as_secs_f64() / small.as_secs_f64();
        println!("{name}: {small:?} for 1,000 tables, {large:?} for 10,000, ratio {ratio:.1}");
        met &= ratio <= RATIO_MAX;
    }
    if met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
