use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use super::tokio::time::{self, Instant, MissedTickBehavior};
use super::tokio::{self, spawn};

const MS: Duration = Duration::from_millis(1);

cases! {
    async fn a_sleep_never_ends_early_by_any_clock() {
        let (start, std_start, date) = (Instant::now(), std::time::Instant::now(), std::time::SystemTime::now());
        spawn(time::sleep(MS * 20)).await.unwrap();
        for elapsed in [start.elapsed(), std_start.elapsed(), date.elapsed().unwrap()] {
            assert!(elapsed >= MS * 20, "{elapsed:?}");
        }
    }

    async fn a_sleep_can_be_moved_both_ways() {
        let (start, mut sleep) = (Instant::now(), pin!(time::sleep(MS * 3_600_000)));
        assert!(time::timeout(MS, &mut sleep).await.is_err());
        sleep.as_mut().reset(start + MS * 10);
        time::timeout(MS * 60_000, &mut sleep).await.unwrap();
        assert!(sleep.is_elapsed());
        sleep.as_mut().reset(start + MS * 40);
        sleep.await;
        assert!(start.elapsed() >= MS * 40);
    }

    async fn a_timeout_polls_its_future_first() {
        assert_eq!(time::timeout(Duration::ZERO, async { 1 }).await, Ok(1));
        let elapsed = time::timeout(MS, pending::<()>()).await.unwrap_err();
        assert_eq!(std::io::Error::from(elapsed).kind(), std::io::ErrorKind::TimedOut);
    }

    async fn the_longest_sleep_does_not_overflow() {
        let woke = tokio::select! {
            () = time::sleep(Duration::MAX) => "never",
            () = time::sleep(MS) => "soon",
        };
        assert_eq!(woke, "soon");
    }

    async fn an_interval_starts_at_once_and_makes_up_for_missed_ticks() {
        let mut interval = time::interval(MS * 10);
        let first = interval.tick().await;
        time::sleep(MS * 45).await;
        for tick in 1..=4 {
            assert_eq!(interval.tick().await, first + MS * 10 * tick);
        }
    }

    async fn an_interval_can_skip_missed_ticks() {
        let mut interval = time::interval(MS * 10);
        interval.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let first = interval.tick().await;
        time::sleep(MS * 45).await;
        interval.tick().await;
        assert!(interval.tick().await >= first + MS * 50);
    }
}
