//! Ten tasks, which sleep for 1 to 10 ms again and again.

use std::time::Duration;

use crashlab_env::Env;
use crashlab_sim::Script;
use moonpool_sim::{SimContext, SimulationBuilder, SimulationResult, TaskProvider, TimeProvider};

use crate::measure::{Result, Row, ensure, per_cpu_second};

const TASKS: u64 = 10;
const SLEEPS: u64 = 30_000;

/// It gives the simulated time that passed.
type Simulation = fn() -> Result<Duration>;

pub fn rows() -> Vec<Row> {
    let row = |name, target, peers: &[(&'static str, Simulation)]| Row {
        name,
        unit: "timers per CPU-second",
        target,
        needs_quiet: false,
        ours: Box::new(|| rate(ours)),
        peers: peers
            .iter()
            .map(|&(name, peer)| (name, Box::new(move || rate(peer)) as _))
            .collect(),
    };
    vec![
        row("timers", 3.0, &[("turmoil", turmoil), ("moonpool-sim", moonpool)]),
        row("timers-overhead", 0.75, &[("madsim", madsim)]),
    ]
}

fn rate(simulate: Simulation) -> Result<f64> {
    per_cpu_second(TASKS * SLEEPS, || ensure(simulate()? >= naps(0).sum(), "every sleep was slept"))
}

fn naps(task: u64) -> impl Iterator<Item = Duration> {
    (0..SLEEPS).map(move |nap| Duration::from_millis(1 + (nap * 7 + task * task) % 10))
}

fn ours() -> Result<Duration> {
    let sleepers = |env: crashlab_sim::SimEnv| async move {
        let tasks = (0..TASKS).map(|task| {
            let own = env.clone();
            env.spawn(async move {
                for nap in naps(task) {
                    own.sleep(nap).await;
                }
            })
        });
        futures_util::future::try_join_all(tasks).await
    };
    Script::new(1).run(move |world| async move {
        world.node("node").run(sleepers).await??;
        Ok(world.now())
    })?
}

fn madsim() -> Result<Duration> {
    let runtime = madsim::runtime::Runtime::new();
    let node = runtime.create_node().build();
    runtime.block_on(async move {
        let began = madsim::time::Instant::now();
        let tasks = (0..TASKS).map(|task| {
            node.spawn(async move {
                for nap in naps(task) {
                    madsim::time::sleep(nap).await;
                }
            })
        });
        futures_util::future::try_join_all(tasks).await?;
        Ok(began.elapsed())
    })
}

fn turmoil() -> Result<Duration> {
    let mut sim = turmoil::Builder::new().simulation_duration(Duration::from_secs(3_600)).build();
    sim.client("node", async {
        let tasks = (0..TASKS).map(|task| {
            tokio::spawn(async move {
                for nap in naps(task) {
                    tokio::time::sleep(nap).await;
                }
            })
        });
        futures_util::future::try_join_all(tasks).await?;
        Ok(())
    });
    sim.run().map_err(|error| error.to_string())?;
    Ok(sim.elapsed())
}

fn moonpool() -> Result<Duration> {
    let (sender, elapsed) = std::sync::mpsc::channel();
    SimulationBuilder::new().workload(Sleepers(sender)).set_iterations(1).run();
    Ok(elapsed.try_recv()?)
}

struct Sleepers(std::sync::mpsc::Sender<Duration>);

#[async_trait::async_trait]
impl moonpool_sim::Workload for Sleepers {
    fn name(&self) -> &str {
        "sleepers"
    }

    async fn run(&mut self, context: &SimContext) -> SimulationResult<()> {
        let tasks = (0..TASKS).map(|task| {
            let time = context.time().clone();
            context.task().spawn_task("sleeper", async move {
                for nap in naps(task) {
                    // A sleep that is cut short shows in the time that has passed.
                    _ = time.sleep(nap).await;
                }
            })
        });
        futures_util::future::join_all(tasks).await;
        _ = self.0.send(context.time().now());
        Ok(())
    }
}
