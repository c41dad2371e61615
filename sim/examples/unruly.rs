//! Scenarios that misbehave on purpose, to show what the harness makes of each:
//! `cargo run -p crashlab-sim --example unruly -- run hang`.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};

use crashlab_env::{Env, File, Fs, OpenMode};
use crashlab_sim::{
    About, FaultKind, Invariant, Reply, Scenario, SimEnv, Suite, Violation, Workload, World,
};
use proptest::prelude::*;
use serde::{Deserialize, Serialize};

const MARKUP: &str = "<img src=x onerror=\"document.title='injected'\"><!--<script>";
const KEPT: Invariant = Invariant::new("kept", "A written file is there after a crash");

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Settings {
    /// Only some seeds misbehave.
    unruly: bool,
}

const NAMES: [(&str, &str); 4] = [
    ("counter", "Reads a process-wide counter"),
    ("hang", "Loops without yielding"),
    ("abort", "Aborts the process"),
    ("markup", "Loses a file, with markup in every text and 100,000 events"),
];

struct Unruly<const WHICH: usize>;

impl<const WHICH: usize> Scenario for Unruly<WHICH> {
    type Settings = Settings;
    type Op = String;

    fn about() -> About {
        About::new(NAMES[WHICH].0, NAMES[WHICH].1)
            .invariants(&[KEPT])
            .faults(&[FaultKind::PowerLoss])
    }

    fn settings() -> impl Strategy<Value = Settings> {
        prop::bool::weighted(0.2).prop_map(|unruly| Settings { unruly })
    }

    fn operations(_: &Settings) -> impl Strategy<Value = Vec<String>> {
        Just(vec!["</script><b>x".to_owned()])
    }

    async fn run(
        world: World,
        settings: Settings,
        workload: Workload<String>,
    ) -> Result<(), Violation> {
        static COUNTER: AtomicU64 = AtomicU64::new(0);
        world.note("the same in every run");
        match NAMES[WHICH].0 {
            "counter" => {
                world.note(format_args!("counter is {}", COUNTER.fetch_add(1, Ordering::Relaxed)))
            }
            _ if !settings.unruly => {}
            "hang" => loop {
                std::hint::spin_loop();
            },
            "abort" => std::process::abort(),
            _ => return lose_a_file(world, workload).await,
        }
        Ok(())
    }
}

async fn lose_a_file(world: World, workload: Workload<String>) -> Result<(), Violation> {
    let node = world.node("node-1");
    let write = |env: SimEnv| async move {
        let write = async {
            let file = env.fs().open(MARKUP.as_ref(), OpenMode::Create).await?;
            for offset in 0..100_000 {
                file.read_at(offset, 1).await?;
            }
            file.write_all_at(0, MARKUP.into()).await
        };
        env.world().publish(MARKUP, u64::MAX);
        Ok(write.await.map_or_else(
            |error| Reply::Unknown(error.to_string()),
            |()| Reply::Acknowledged(MARKUP.into()),
        ))
    };
    let ran = node.run(|env| async move {
        workload.drive(&env, |_| write(env.clone())).await;
        env.disk().files().len()
    });
    let files = ran.await.unwrap_or(0);
    world.heal().await;
    node.power_loss(&crashlab_sim::disk::Survival::Nothing);
    match node.disk().files().len() < files {
        true => Err(KEPT.broken(format!("{MARKUP} is gone</script>"))),
        false => Ok(()),
    }
}

fn main() -> ExitCode {
    let suite = Suite::new("unruly", env!("CARGO_PKG_VERSION"));
    suite.with::<Unruly<0>>().with::<Unruly<1>>().with::<Unruly<2>>().with::<Unruly<3>>().main()
}
