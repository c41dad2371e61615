use std::sync::Arc;

use proptest::prelude::*;

use super::*;

const SOUND: Planted<'static> = &|_| false;

fn marks(checkpoint: u64, resolved: u64) -> Watermarks {
    Watermarks { checkpoint: Ts(checkpoint), resolved: Ts(resolved) }
}

/// A changefeed whose captures 0, 1, ... run these numbers of tables.
fn running(loads: &[usize]) -> (FeedState, Demand) {
    let mut state = FeedState {
        info: Some(FeedInfo::new(Ts(500), None)),
        job: Some(marks(500, 500)),
        ..FeedState::default()
    };
    let mut tables = (0..).map(TableId);
    for (capture, load) in (0..).map(CaptureId).zip(loads) {
        let tables = tables.by_ref().take(*load).map(|table| (table, Ts(500))).collect();
        state.captures.insert(capture);
        state.statuses.insert(capture, Arc::new(TaskStatus { tables, ..TaskStatus::default() }));
    }
    let tables = state.statuses.values().flat_map(|status| status.held()).collect();
    (state, Demand { tables, barrier: Some(Ts(900)) })
}

/// Ticks until nothing changes, with captures that finish each operation at once. Gives the number
/// of removals.
fn settle(scheduler: &mut Scheduler, state: &mut FeedState, demand: &Demand) -> usize {
    let mut removals = 0;
    for _ in 0..10 {
        let patches = scheduler.tick(state, demand, SOUND).unwrap();
        if patches.is_empty() {
            return removals;
        }
        removals += patches.iter().filter(|patch| matches!(patch, Patch::Remove(..))).count();
        patches.iter().for_each(|patch| state.apply(*patch, SOUND));
        let once = state.clone();
        patches.iter().for_each(|patch| state.apply(*patch, SOUND));
        assert_eq!(*state, once, "patches are idempotent");
        let operations = state
            .statuses
            .values_mut()
            .flat_map(|status| Arc::make_mut(status).operations.values_mut());
        operations.for_each(|operation| operation.stage = Stage::Finished);
    }
    panic!("the schedule does not settle");
}

#[test]
fn watermarks_are_the_lowest_of_the_barrier_the_positions_and_the_boundaries() {
    let (mut state, demand) = running(&[1, 1]);
    state.positions = [(CaptureId(0), marks(610, 800)), (CaptureId(1), marks(640, 700))].into();
    let tick = |state: &FeedState| Scheduler::default().tick(state, &demand, SOUND).unwrap();
    assert_eq!(tick(&state), [Patch::Publish(marks(610, 700))]);
    state.apply(Patch::Remove(CaptureId(0), TableId(0), Ts(600)), SOUND);
    assert_eq!(tick(&state), [Patch::Publish(marks(600, 600))]);
    state.apply(Patch::Add(CaptureId(1), TableId(0), Ts(600)), SOUND);
    assert_eq!(Scheduler::default().tick(&state, &demand, SOUND), Err(TwoHolders(TableId(0))));
}

#[test]
fn a_move_reaches_its_target_and_bad_ones_are_dropped() {
    let ((mut state, demand), mut scheduler) = (running(&[2, 2]), Scheduler::default());
    scheduler.request_move(TableId(0), CaptureId(1));
    scheduler.request_move(TableId(1), CaptureId(9));
    scheduler.request_move(TableId(9), CaptureId(1));
    assert_eq!(settle(&mut scheduler, &mut state, &demand), 1);
    assert_eq!(Vec::from_iter(state.statuses[&CaptureId(1)].held()), [0, 2, 3].map(TableId));
}

#[test]
fn a_new_table_goes_to_the_least_total_workload_and_a_rebalance_counts_tables() {
    let ((mut state, mut demand), mut scheduler) = (running(&[2, 3]), Scheduler::default());
    let counts = |state: &FeedState| {
        Vec::from_iter(state.statuses.values().map(|status| status.tables.len()))
    };
    state.apply(Patch::Workload(CaptureId(0), TableId(0), 9), SOUND);
    settle(&mut scheduler, &mut state, &demand);
    demand.tables.extend([5, 6, 7].map(TableId));
    settle(&mut scheduler, &mut state, &demand);
    assert_eq!(counts(&state), [2, 6]);
    scheduler.request_rebalance();
    settle(&mut scheduler, &mut state, &demand);
    assert_eq!(counts(&state), [4, 4]);
    state.apply(Patch::Workload(CaptureId(0), TableId(0), 1), SOUND);
    assert!(state.workloads.is_empty());
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn a_rebalance_moves_the_fewest_tables_that_even_the_loads(loads in prop::collection::vec(0..12_usize, 1..6)) {
        let (mut state, demand) = running(&loads);
        let removals = settle(&mut Scheduler::default(), &mut state, &demand);
        let after: Vec<usize> = state.statuses.values().map(|status| status.tables.len()).collect();
        prop_assert!(after.iter().max().unwrap() - after.iter().min().unwrap() <= 1);
        prop_assert_eq!(after.iter().sum::<usize>(), demand.tables.len());

        // The reference takes one table at a time from the heaviest to the lightest.
        let (mut loads, mut fewest) = (loads, 0);
        while { loads.sort_unstable(); loads[loads.len() - 1] - loads[0] > 1 } {
            (*loads.last_mut().unwrap(), loads[0], fewest) = (loads[loads.len() - 1] - 1, loads[0] + 1, fewest + 1);
        }
        prop_assert_eq!(removals, fewest);
    }
}
