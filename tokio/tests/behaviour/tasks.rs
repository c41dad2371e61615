use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use super::tokio::sync::{mpsc, oneshot};
use super::tokio::task::{self, JoinSet};
use super::tokio::{self, spawn, time};

tokio::task_local!(static NUMBER: u32);

cases! {
    async fn a_task_runs_on_without_its_handle() {
        let (sender, receiver) = oneshot::channel();
        drop(spawn(async { sender.send(7) }));
        assert_eq!(receiver.await, Ok(7));
    }

    async fn an_aborted_task_is_dropped_before_its_handle_resolves() {
        let (held, (started, has_started)) = (Arc::new(()), oneshot::channel());
        let task = spawn({
            let held = held.clone();
            async move {
                let _held = held;
                started.send(()).unwrap();
                pending::<()>().await;
            }
        });
        has_started.await.unwrap();
        task.abort();
        assert!(task.await.unwrap_err().is_cancelled());
        assert_eq!(Arc::strong_count(&held), 1);
    }

    async fn a_task_that_is_aborted_at_once_never_runs() {
        let (sender, receiver) = oneshot::channel();
        spawn(async { sender.send(()) }).abort();
        assert!(receiver.await.is_err());
    }

    async fn aborting_a_finished_task_keeps_its_output() {
        let task = spawn(async { task::id() });
        while !task.is_finished() {
            task::yield_now().await;
        }
        task.abort();
        assert_eq!(task.id(), task.await.unwrap());
    }

    async fn a_join_set_gives_results_as_they_come() {
        let mut set = JoinSet::new();
        for millis in [150, 1] {
            set.spawn(async move {
                time::sleep(Duration::from_millis(millis)).await;
                millis
            });
        }
        assert_eq!(set.len(), 2);
        assert_eq!(set.join_all().await, [1, 150]);
    }

    async fn dropping_a_join_set_aborts_its_tasks() {
        let (sender, receiver) = oneshot::channel::<()>();
        drop(JoinSet::from_iter([async move {
            let _sender = sender;
            pending::<()>().await;
        }]));
        assert!(receiver.await.is_err());
    }

    async fn a_blocking_closure_may_use_blocking_calls_and_spawn() {
        let (sender, mut receiver) = mpsc::channel(1);
        let closure = task::spawn_blocking(move || (sender.blocking_send(1), spawn(async { 2 })));
        let (sent, task) = closure.await.unwrap();
        assert_eq!((sent, receiver.recv().await, task.await.unwrap()), (Ok(()), Some(1), 2));
    }

    async fn task_locals_stay_with_their_task() {
        let inner = NUMBER.scope(1, async { (spawn(async { NUMBER.try_with(|n| *n).ok() }).await.unwrap(), NUMBER.get()) });
        assert_eq!(inner.await, (None, 1));
    }

    async fn a_task_that_only_yields_lets_timers_fire() {
        let spinner = spawn(async {
            loop {
                task::yield_now().await;
            }
        });
        time::sleep(Duration::from_millis(1)).await;
        spinner.abort();
        assert!(spinner.await.unwrap_err().is_cancelled());
    }
}
