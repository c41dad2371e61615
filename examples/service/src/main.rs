//! The ticket service's scenario, and a program with crashlab's whole command line:
//! `cargo run -p example-service -- run --bug grant-unsynced`.

mod tickets;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crashlab_sim::{
    About, FaultKind, Invariant, Reply, Scenario, Suite, Target, Violation, Workload, World,
};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

const UNIQUE: Invariant = Invariant::new("unique", "No ticket is issued twice");
const FAULTS: &[FaultKind] = &[
    FaultKind::Kill,
    FaultKind::PowerLoss,
    FaultKind::SyncError,
    FaultKind::WriteError,
    FaultKind::Partition,
    FaultKind::Pause,
];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Settings {
    five_keepers: bool,
}

impl Settings {
    fn nodes(&self) -> impl Iterator<Item = String> + use<> {
        (1..=if self.five_keepers { 5 } else { 3 }).map(|number| format!("keeper-{number}"))
    }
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
            .tick(Duration::from_millis(5))
    }

    fn settings() -> impl Strategy<Value = Settings> {
        prop::bool::weighted(0.25).prop_map(|five_keepers| Settings { five_keepers })
    }

    fn operations(_: &Settings) -> impl Strategy<Value = Vec<String>> {
        prop::collection::vec(Just("take a ticket".to_owned()), 2..20)
    }

    fn targets(settings: &Settings) -> Vec<Target> {
        settings.nodes().map(|node| Target::new(node, FAULTS)).collect()
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<String>,
    ) -> Result<(), Violation> {
        let keepers: Arc<[String]> = settings.nodes().map(|node| format!("{node}:1")).collect();
        for (node, address) in settings.nodes().zip(keepers.to_vec()) {
            let node = world.node(&node);
            let restart_for_ever = async move {
                loop {
                    _ = node
                        .run(|env| {
                            let address = address.clone();
                            async move { tickets::keep(env, &address).await }
                        })
                        .await;
                }
            };
            world.spawn(restart_for_ever).detach();
        }

        let issued = Arc::new(Mutex::new(BTreeSet::new()));
        let take = || {
            let (env, keepers, issued) = (world.env(), keepers.clone(), issued.clone());
            async move {
                match tickets::take(&env, &keepers).await {
                    Some(ticket) if issued.lock().unwrap().insert(ticket) => {
                        Ok(Reply::Acknowledged(format!("ticket {ticket}")))
                    }
                    Some(ticket) => Err(UNIQUE.broken(format!("ticket {ticket} was issued twice"))),
                    None => Ok(Reply::Failed("no majority".to_owned())),
                }
            }
        };
        workload.drive(&world.env(), |_| take()).await;
        world.heal().await;
        world.waiting_for("one more ticket");
        while !matches!(take().await?, Reply::Acknowledged(_)) {}
        Ok(())
    }
}

fn suite() -> Suite {
    Suite::new("tickets", env!("CARGO_PKG_VERSION")).with::<Tickets>()
}

fn main() -> ExitCode {
    suite().main()
}

#[test]
fn tickets() {
    suite().test("tickets");
}
