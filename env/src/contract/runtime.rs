use std::collections::BTreeSet;
use std::future::pending;
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;

use crate::Env;

const SHORT: Duration = Duration::from_millis(5);

pub(super) async fn check<E: Env>(env: &E) {
    clock(env).await;
    tasks(env).await;
    let draws: BTreeSet<u64> = (0..32).map(|_| env.clone().random()).collect();
    assert_eq!(draws.len(), 32, "clones draw from one stream");
}

async fn clock<E: Env>(env: &E) {
    let start = env.now();
    env.sleep(SHORT).await;
    assert!(env.now() - start >= SHORT, "a sleep never ends early");
    env.sleep_until(start).await;
    assert!(env.wall_clock() > SystemTime::UNIX_EPOCH + Duration::from_secs(1_600_000_000));

    assert!(env.timeout(SHORT, pending::<()>()).await.is_err());
    assert_eq!(env.timeout(Duration::ZERO, async { 7 }).await, Ok(7));
    assert_eq!(env.timeout(Duration::MAX, env.sleep(SHORT)).await, Ok(()));
}

async fn tasks<E: Env>(env: &E) {
    assert_eq!(env.spawn(async { 7 }).await, Ok(7));

    let hold = |sender: oneshot::Sender<()>| async move {
        let _held = sender;
        pending::<()>().await;
    };
    let (sender, receiver) = oneshot::channel();
    drop(env.spawn(hold(sender)));
    assert!(receiver.await.is_err(), "dropping the handle drops the task");

    let (sender, mut receiver) = oneshot::channel();
    let task = env.spawn(hold(sender));
    env.sleep(SHORT).await;
    task.cancel().await;
    assert_eq!(receiver.try_recv(), Err(oneshot::error::TryRecvError::Closed));

    let (sender, receiver) = oneshot::channel();
    let nap = env.sleep(SHORT);
    env.spawn(async move {
        nap.await;
        sender.send(7)
    })
    .detach();
    assert_eq!(receiver.await, Ok(7), "a detached task runs on");
}
