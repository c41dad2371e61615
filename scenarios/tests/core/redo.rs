//! What the `redo` scenario does not draw: limits, removal, several changefeeds and stored files.

use std::path::Path;
use std::sync::Arc;

use crashlab_core::Ts;
use crashlab_core::change::{Ddl, DdlKind, Replica, TableName, TableSchema, Value};
use crashlab_core::redo::{
    Changefeed, LogKind, Meta, MetaWriter, RedoError, RedoLog, RedoOptions, Storage, apply, purge,
    read_meta,
};
use crashlab_core::store::{DirStore, RetryPolicy};
use crashlab_env::{Condition, Env, ObjectKey, ObjectStore};
use crashlab_real::RealEnv;

use crate::{fixture, insert, simulated};

const WINDOW: Meta = Meta { checkpoint: Ts(10), resolved: Ts(40) };

fn feed(namespace: &str) -> Changefeed {
    Changefeed::new(namespace, "feed").unwrap()
}

async fn start(env: &impl Env, dir: &Path, feed: &Changefeed, kind: LogKind) -> RedoLog {
    let mut options = RedoOptions::default();
    options.max_log_size = 400;
    options.set_flush_interval_ms(50).unwrap();
    RedoLog::start(env.clone().into(), Storage::Local(dir.into()), "c7", feed, kind, options)
        .await
        .unwrap()
}

/// Rows at 10, 20, 30, 40 and 50, and a truncate at 25. The row log is left open.
/// `fixtures/redo-v1` was made by this.
async fn write_redo<E: Env>(env: &E, dir: &Path, feed: &Changefeed) -> Arc<DirStore> {
    let (rows, ddls) =
        (start(env, dir, feed, LogKind::Row).await, start(env, dir, feed, LogKind::Ddl).await);
    let stream = rows.stream(Ts(0));
    for ts in [10, 20, 30, 40, 50] {
        stream.append(&insert("bins", Ts(ts), ts as i64, "nut")).await.unwrap();
    }
    stream.resolve(Ts(50)).await.unwrap();
    assert_eq!(stream.durable_past(Ts(0)).await.unwrap(), Ts(50));
    let schema = TableSchema::new(
        TableName::new("depot", "bins"),
        Ts(25),
        insert("", Ts(0), 0, "").schema.columns.clone(),
    );
    let ddl = Ddl {
        kind: DdlKind::TruncateTable,
        query: "TRUNCATE bins".into(),
        start_ts: Ts(24),
        schema: schema.into(),
    };
    ddls.stream(Ts(0)).append_ddl(&ddl).await.unwrap();
    ddls.close().await.unwrap();
    let store = Arc::new(DirStore::open(env.clone().into(), dir.into()).await.unwrap());
    let meta = MetaWriter::start(
        env.clone().into(),
        store.clone(),
        RetryPolicy::default(),
        "c7",
        feed,
        Ts(10),
    )
    .await;
    meta.unwrap().publish(WINDOW).await.unwrap();
    store
}

async fn check_redo(store: &dyn ObjectStore, feed: &Changefeed) {
    let mut replica = Replica::default();
    assert_eq!(
        apply(store, feed, &mut replica, crashlab_core::redo::BUDGET).await.unwrap(),
        WINDOW
    );
    let rows = replica.tables()[&TableName::new("depot", "bins")].rows.values();
    assert_eq!(
        Vec::from_iter(rows.cloned()),
        [30, 40].map(|id| vec![Value::Int(id), Value::Text("nut".into())])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn logs_written_now_and_those_of_version_1_apply_alike() {
    let (env, dir) = (RealEnv::new().unwrap(), tempfile::tempdir().unwrap());
    check_redo(&*write_redo(&env, dir.path(), &feed("default")).await, &feed("default")).await;
    let dir = fixture("redo-v1");
    check_redo(&DirStore::open(env.into(), dir.path().into()).await.unwrap(), &feed("default"))
        .await;
}

#[test]
fn removing_a_changefeed_leaves_the_others_and_a_new_owner_finishes_it() {
    simulated(|env| async move {
        let (gone, kept) = (feed("default"), feed("shop"));
        write_redo(&env, Path::new("redo"), &kept).await;
        let store = write_redo(&env, Path::new("redo"), &gone).await;
        let before = store.list_all("").await.unwrap();
        assert!(
            before
                .iter()
                .all(|key| env.disk().inspect(format!("redo/{key}")).unwrap().sound.len() <= 400)
        );

        purge(&*store, &gone).await.unwrap();
        assert!(matches!(read_meta(&*store, &gone).await, Err(RedoError::NoMeta)));
        assert_eq!(store.get(&ObjectKey::new("delete_feed").unwrap()).await.unwrap().data, "D");
        store
            .put(&ObjectKey::new("c7_feed_row_99_u.log").unwrap(), "late".into(), Condition::Always)
            .await
            .unwrap();
        MetaWriter::start(
            env.clone().into(),
            store.clone(),
            RetryPolicy::default(),
            "c8",
            &gone,
            Ts(5),
        )
        .await
        .unwrap();
        assert_eq!(store.list_all("").await.unwrap().len(), before.len() / 2 + 1);
        check_redo(&*store, &kept).await;
    });
}

#[test]
fn an_oversized_event_stops_the_log_for_good() {
    simulated(|env| async move {
        let log = start(&env, Path::new("redo"), &feed("default"), LogKind::Row).await;
        let stream = log.stream(Ts(0));
        stream.append(&insert("bins", Ts(1), 1, "nut")).await.unwrap();
        stream.append(&insert("bins", Ts(2), 2, &"x".repeat(400))).await.unwrap();
        assert!(matches!(
            stream.durable_past(Ts(0)).await,
            Err(RedoError::TooLarge { limit: 400, .. })
        ));
        assert!(matches!(stream.resolve(Ts(2)).await, Err(RedoError::TooLarge { .. })));
        assert!(log.close().await.is_err());
        assert!(env.disk().files().iter().all(|(name, _)| !name.ends_with(".log")));
    });
}

#[test]
fn bad_settings_are_refused_at_the_start() {
    simulated(|env| async move {
        assert!(RedoOptions::default().set_flush_interval_ms(49).is_err());
        let storage = Storage::Local("redo".into());
        let log = RedoLog::start(
            env.into(),
            storage,
            "c_7",
            &feed("default"),
            LogKind::Row,
            RedoOptions::default(),
        )
        .await;
        assert!(log.unwrap_err().to_string().contains("the capture \"c_7\""));
    });
}

#[test]
fn a_second_log_is_refused_until_the_first_has_closed() {
    simulated(|env| async move {
        let first = start(&env, Path::new("redo"), &feed("default"), LogKind::Row).await;
        let storage = Storage::Local("redo".into());
        let second = RedoLog::start(
            env.clone().into(),
            storage,
            "c8",
            &feed("default"),
            LogKind::Row,
            RedoOptions::default(),
        )
        .await;
        assert!(matches!(second, Err(RedoError::Locked(_))));
        first.close().await.unwrap();
        start(&env, Path::new("redo"), &feed("default"), LogKind::Row).await;
    });
}
