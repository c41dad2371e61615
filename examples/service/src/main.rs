//! The ticket service's scenario. Try `cargo run -p example-service -- run --bug grant-unsynced`.

mod tickets;

use std::collections::BTreeSet;

use crashlab_sim::FaultKind::{Kill, Partition, Pause, PowerLoss, SyncError, WriteError};
use crashlab_sim::*;
use proptest::prelude::*;

const UNIQUE: Invariant = Invariant::new("unique", "No ticket is issued twice");
const FAULTS: &[FaultKind] = &[Kill, PowerLoss, SyncError, WriteError, Partition, Pause];
const KEEPERS: &[&str] = &["keeper-1", "keeper-2", "keeper-3", "keeper-4", "keeper-5"];

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
struct Settings {
    five_keepers: bool,
}

fn keepers(settings: &Settings) -> &'static [&'static str] {
    &KEEPERS[..if settings.five_keepers { 5 } else { 3 }]
}

struct Tickets;

impl Scenario for Tickets {
    type Settings = Settings;
    type Op = String;

    fn about() -> About {
        About::new("tickets", "Keepers that grant each ticket once, by majority")
            .invariants(&[UNIQUE])
            .faults(FAULTS)
            .probes(&[tickets::GRANTING, tickets::OUTBID])
            .bug(tickets::GRANT_UNSYNCED, UNIQUE)
            .bug(tickets::ONE_GRANT, UNIQUE)
            .tick(std::time::Duration::from_millis(5))
    }

    fn settings() -> impl Strategy<Value = Settings> {
        prop::bool::weighted(0.25).prop_map(|five_keepers| Settings { five_keepers })
    }

    fn operations(_: &Settings) -> impl Strategy<Value = Vec<String>> {
        prop::collection::vec(Just("take a ticket".to_owned()), 2..20)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        keepers(settings).iter().map(|keeper| Target::new(*keeper, FAULTS)).collect()
    }

    async fn run(world: World, settings: Settings, ops: Workload<String>) -> Result<(), Violation> {
        for keeper in keepers(&settings) {
            world.node(keeper).host(|env| tickets::keep(env, keeper));
        }
        let issued = SharedState::new(BTreeSet::new());
        let take = || take_ticket(world.env(), keepers(&settings), issued.clone());
        ops.drive(&world.env(), |_| take()).await;
        world.heal().await;
        world.waiting_for("one more ticket");
        while !matches!(take().await?, Reply::Acknowledged(_)) {}
        Ok(())
    }
}

type Issued = SharedState<BTreeSet<u64>>;

async fn take_ticket(env: SimEnv, keepers: &[&str], issued: Issued) -> Result<Reply, Violation> {
    match tickets::take(&env, keepers).await {
        Some(n) if issued.lock().insert(n) => Ok(Reply::Acknowledged(format!("ticket {n}"))),
        Some(n) => Err(UNIQUE.broken(format!("ticket {n} was issued twice"))),
        None => Ok(Reply::Failed("no majority".to_owned())),
    }
}

fn suite() -> Suite {
    Suite::new("tickets", env!("CARGO_PKG_VERSION")).with::<Tickets>()
}

fn main() -> std::process::ExitCode {
    suite().main()
}

#[test]
fn tickets() {
    suite().test("tickets");
}
