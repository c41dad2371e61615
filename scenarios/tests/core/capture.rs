//! What the `scheduler` scenario does not draw: stored keys, and an operator's mistakes.

use std::sync::Arc;
use std::time::Duration;

use crashlab_core::capture::{
    Admin, Capture, CaptureOptions, Catalog, Driver, DriverError, FeedName, OwnerTasks,
    TablePipeline, Tables,
};
use crashlab_core::scheduler::{FeedInfo, Watermarks};
use crashlab_core::{CaptureId, TableId, Ts};
use crashlab_env::Env;
use crashlab_env::meta_store::{Txn, Write};
use crashlab_sim::SimMeta;
use parking_lot::Mutex;

use crate::simulated;

/// Two idle tables, which note where they were started.
#[derive(Clone, Default)]
struct Idle(Arc<Mutex<Vec<(TableId, Ts)>>>);

impl Driver for Idle {
    fn own(
        &self,
        _: CaptureId,
        _: &FeedName,
        _: &FeedInfo,
        _: Ts,
    ) -> Result<Box<dyn OwnerTasks>, DriverError> {
        Ok(Box::new(self.clone()))
    }

    fn process(
        &self,
        _: CaptureId,
        _: &FeedName,
        _: &FeedInfo,
    ) -> Result<Box<dyn Tables>, DriverError> {
        Ok(Box::new(self.clone()))
    }
}

impl OwnerTasks for Idle {
    fn catalog(&mut self, _: Ts) -> Catalog {
        Catalog { tables: [1, 2].map(TableId).into(), next_ddl: None, resolved: Ts(100) }
    }

    fn execute_ddl(&mut self, _: Ts) -> bool {
        unreachable!("there is no DDL")
    }
}

impl Tables for Idle {
    fn start_table(&mut self, table: TableId, start: Ts) -> Box<dyn TablePipeline> {
        self.0.lock().push((table, start));
        Box::new(Reached(start))
    }
}

struct Reached(Ts);

impl TablePipeline for Reached {
    fn advance(&mut self, limit: Ts) -> Result<Watermarks, DriverError> {
        self.0 = self.0.max(limit);
        Ok(Watermarks { checkpoint: self.0, resolved: Ts(100) })
    }

    fn stop(&mut self) -> Option<Ts> {
        Some(self.0)
    }
}

#[test]
fn a_capture_takes_over_from_keys_of_version_1() {
    simulated(|env| async move {
        let (meta, driver) = (SimMeta::new(env.world(), "meta"), Arc::new(Idle::default()));
        let store = meta.client(&env);
        let lease = store.grant(Duration::from_secs(5)).await.unwrap();
        let keys = include_str!("../fixtures/meta-v1.txt")
            .lines()
            .map(|line| line.split_once(' ').unwrap());
        let writes = keys.map(|(key, value)| {
            Write::Put(key.into(), value.into(), key.contains("/7").then_some(lease))
        });
        store.commit(Txn { compares: vec![], writes: writes.collect() }).await.unwrap();

        let capture =
            Capture::start(env.clone().into(), store, driver.clone(), CaptureOptions::default());
        env.sleep(Duration::from_secs(4)).await;
        assert_eq!(*driver.0.lock(), [], "the former capture's lease still holds");
        env.sleep(Duration::from_secs(4)).await;
        assert_eq!(*driver.0.lock(), [(TableId(1), Ts(40)), (TableId(2), Ts(40))]);
        capture.stop().await;
        let values: Vec<_> =
            meta.inspect(|state| state.under("").map(|(_, stored)| stored.value.clone()).collect());
        assert_eq!(
            values,
            [
                r#"{"start-ts":10,"target-ts":90,"phase":"finished"}"#,
                r#"{"checkpoint-ts":90,"resolved-ts":90}"#
            ]
        );
    });
}

#[test]
fn an_operators_mistakes_are_named() {
    simulated(|env| async move {
        let admin = Admin::new(
            env.clone().into(),
            SimMeta::new(env.world(), "meta").client(&env),
            &CaptureOptions::default(),
        );
        let (name, longer) = (FeedName::new("a").unwrap(), FeedName::new("ab").unwrap());
        admin.create(&longer, FeedInfo::new(Ts(5), None)).await.unwrap();
        assert_eq!(
            admin.pause(&name).await.unwrap_err().to_string(),
            "changefeed a does not exist"
        );
        assert!(admin.create(&name, FeedInfo::new(Ts(5), Some(Ts(4)))).await.is_err());
        assert_eq!(
            admin.create(&longer, FeedInfo::new(Ts(6), None)).await.unwrap_err().to_string(),
            "changefeed ab exists"
        );
        admin.remove(&longer).await.unwrap();
        assert_eq!(admin.resume(&longer).await.unwrap_err().to_string(), "changefeed ab has ended");
        assert!(FeedName::new("a/b").is_err());
    });
}
