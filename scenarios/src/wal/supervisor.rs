//! Keeps one node serving the workload. After a handover the former one runs on beside it.

use std::sync::Arc;
use std::time::Duration;

use crashlab_env::Task;
use crashlab_sim::{Violation, Workload, World};
use tokio::sync::Notify;

use super::plan::{Op, Settings};
use super::server::{Exit, Judge};

pub(super) const NODES: [&str; 2] = ["node-1", "node-2"];
/// Longer than any call can be late.
const SETTLE: Duration = Duration::from_secs(1);

pub(super) async fn run(
    world: World,
    settings: Settings,
    workload: Workload<Op>,
) -> Result<(), Violation> {
    let judge = Judge::new(&world, settings);
    let (mut active, mut former) = (0, None::<Task<_>>);
    loop {
        let (node, handed_over) = (world.node(NODES[active]), Arc::new(Notify::new()));
        let serve = {
            let (judge, workload, handed_over) =
                (judge.clone(), workload.clone(), handed_over.clone());
            move |env| judge.serve(env, workload, handed_over)
        };
        let mut life = world.spawn(async move { node.run(serve).await });
        let exit = tokio::select! {
            biased;
            () = handed_over.notified() => None,
            exit = &mut life => Some(exit.ok().and_then(Result::ok).unwrap_or(Ok(Exit::Restart))?),
        };
        if let Some(former) = former.take_if(|_| matches!(exit, None | Some(Exit::Wipe))) {
            former.cancel().await;
        }
        match exit {
            None => (active, former) = (1 - active, Some(life)),
            Some(Exit::Finished | Exit::Damaged) => return Ok(()),
            Some(Exit::Restart) => world.sleep(Duration::from_millis(1)).await,
            Some(Exit::Wipe) => {
                world.sleep(SETTLE).await;
                judge.wipe();
            }
        }
    }
}
