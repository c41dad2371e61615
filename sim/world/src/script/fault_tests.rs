//! What single faults do to the services and the disk, and the evidence that they leave.

use std::time::Duration;

use bytes::Bytes;
use crashlab_env::shared_log::{LogError, Offset};
use crashlab_env::{Condition, Env, File, Fs, Limit, ObjectKey, OpenMode, StoreError};
use crashlab_harness::plan::{Anchor, Fault, FaultKind, StepId, When};
use futures_util::FutureExt;

use super::Script;
use crate::{SimLog, SimMeta, SimStore};

const SECOND: Duration = Duration::from_secs(1);

/// A script in which a fault strikes `service` at the start, for a second.
fn struck_by(kind: FaultKind) -> Script {
    let after = Anchor::Start;
    let when = When::AT_ONCE;
    let target = "service".to_owned();
    let fault = Fault {
        id: StepId(1),
        kind,
        target,
        after,
        when,
        lasts: SECOND.into(),
        seed: 1,
        survival: None,
    };
    Script { faults: vec![fault], ..Script::new(0) }
}

fn key(text: &str) -> ObjectKey {
    ObjectKey::new(text).unwrap()
}

#[test]
fn a_conflict_turns_down_one_conditional_put() {
    let results = struck_by(FaultKind::StoreConflict).run(|world| async move {
        let store = SimStore::new(&world, "service").client(&world.env());
        let tag = store.put(&key("k"), "1".into(), Condition::Always).await.unwrap();
        let swap =
            async || store.put(&key("k"), "2".into(), Condition::Matches(tag.clone())).await.err();
        [swap().await, swap().await]
    });
    assert_eq!(results, Ok([Some(StoreError::ConditionFailed), None]));
}

#[test]
fn a_refusal_keeps_to_one_prefix_and_outlasts_healing() {
    let refused = struck_by(FaultKind::StoreRefusal).run(|world| async move {
        let store = SimStore::new(&world, "service").client(&world.env());
        let is_refused = async |name| {
            let put = store.put(&key(name), "v".into(), Condition::Always).await;
            matches!(put, Err(StoreError::Refused(_)))
        };
        let first = is_refused("a/1").await;
        world.heal().await;
        [first, is_refused("b/1").await, is_refused("a/2").await]
    });
    assert_eq!(refused, Ok([true, false, true]));
}

#[test]
fn a_member_that_is_down_fails_some_calls_for_a_time() {
    let failures = struck_by(FaultKind::MetaMemberDown).run(|world| async move {
        let meta = SimMeta::new(&world, "service").client(&world.env());
        let mut failures = [0, 0];
        for failed in &mut failures {
            for _ in 0..60 {
                *failed += u32::from(meta.list("").await.is_err());
            }
            world.sleep(SECOND).await;
        }
        failures
    });
    assert!(matches!(failures, Ok([5..=35, 0])), "{failures:?}");
}

#[test]
fn a_lagging_leader_hides_the_newest_records_for_a_time() {
    let fetched = struck_by(FaultKind::LogLaggingLeader).run(|world| async move {
        let log = SimLog::new(&world, "service").client(&world.env());
        log.produce(vec!["r".into()]).await.unwrap();
        let during = log.fetch(Offset(0), 100).await.unwrap().len();
        world.sleep(SECOND).await;
        (during, log.fetch(Offset(0), 100).await.unwrap().len())
    });
    assert_eq!(fetched, Ok((0, 1)));
}

#[test]
fn a_dead_leader_hangs_every_call_until_it_is_replaced() {
    let answered = struck_by(FaultKind::LogDeadLeader).run(|world| async move {
        let env = world.env();
        let log = SimLog::new(&world, "service").client(&world.env());
        let answers = async || env.timeout(SECOND * 2 / 5, log.bounds()).await.is_ok();
        [answers().await, answers().await, answers().await, answers().await]
    });
    assert_eq!(answered, Ok([false, false, false, true]));
}

#[test]
fn retention_deletes_records_that_nobody_has_let_go() {
    let fetched = struck_by(FaultKind::LogRetention).run(|world| async move {
        let log = SimLog::new(&world, "service").client(&world.env());
        for record in ["old", "new"] {
            log.produce(vec![record.into()]).await.unwrap();
        }
        log.fetch(Offset(0), 100).await
    });
    assert_eq!(fetched, Ok(Err(LogError::OutOfRange(Offset(0)))));
}

#[test]
fn a_fault_is_evidence_only_for_the_call_that_it_struck() {
    let found = struck_by(FaultKind::StoreError).run(|world| async move {
        let store = SimStore::new(&world, "service");
        let get = move |env| async move { store.client(&env).get(&key("k")).await };
        assert!(matches!(world.node("caller").run(get).await, Ok(Err(StoreError::Unavailable(_)))));
        world.sleep(SECOND).await;
        let of = |node, since| world.find_fault(since, |fault| fault.caller == Some(node));
        [of("caller", Duration::ZERO), of("other", Duration::ZERO), of("caller", SECOND)]
    });
    assert_eq!(found, Ok([Some(FaultKind::StoreError), None, None]));
}

#[test]
fn a_write_that_is_dropped_still_lands() {
    let mut script = Script::new(0);
    script.world.late_effects = true;
    let sizes = script.run(|world| async move {
        let write = |env: crate::SimEnv| async move {
            let file = env.fs().open("f".as_ref(), OpenMode::CreateNew).await.unwrap();
            assert!(file.write_at(0, Bytes::from_static(b"late")).now_or_never().is_none());
            let at_once = env.disk().files();
            env.sleep(SECOND).await;
            [at_once, env.disk().files()].map(|files| files[0].1)
        };
        world.node("node-1").run(write).await
    });
    assert_eq!(sizes, Ok(Ok([0, 4])));
}

#[test]
fn small_limits_lie_between_the_least_and_the_usual_value() {
    const LIMIT: Limit = Limit::new("batch", 1_000, 3);
    let value = |seed, small_limits| {
        let mut script = Script::new(seed);
        script.world.small_limits = small_limits;
        script.run(|world| async move { world.env().limit(LIMIT) }).unwrap()
    };
    let values = std::collections::BTreeSet::from_iter((0..80).map(|seed| value(seed, true)));
    assert_eq!(Vec::from_iter(values), [3, 6, 12, 24, 1_000]);
    assert!((0..20).all(|seed| value(seed, false) == 1_000));
}
