//! Keeps one node serving the workload. After a handover the former one runs on beside it.

use crashlab_env::Task;
use tokio::sync::Notify;

use super::plan::{Op, Settings};
use super::server::{Context, Exit};
use crate::prelude::*;

pub const NODES: [&str; 2] = ["node-1", "node-2"];
/// Longer than any call can be late.
const SETTLE: Duration = Duration::from_secs(1);

pub async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
    let context = Context::new(&world, settings);
    let (mut active, mut former) = (0, None::<Task<_>>);
    loop {
        let (node, handed_over) = (world.node(NODES[active]), Arc::new(Notify::new()));
        let serve = {
            let (context, workload, handed_over) =
                (context.clone(), workload.clone(), handed_over.clone());
            move |env| context.serve(env, workload, handed_over)
        };
        let mut process = world.spawn(async move { node.run(serve).await });
        let exit = tokio::select! {
            biased;
            () = handed_over.notified() => None,
            exit = &mut process => Some(exit.ok().and_then(Result::ok).unwrap_or(Ok(Exit::Restart))?),
        };
        if let Some(former) = former.take_if(|_| matches!(exit, None | Some(Exit::Wipe))) {
            former.cancel().await;
        }
        match exit {
            None => (active, former) = (1 - active, Some(process)),
            Some(Exit::Finished | Exit::Damaged) => return Ok(()),
            Some(Exit::Restart) => world.sleep(Duration::from_millis(1)).await,
            Some(Exit::Wipe) => {
                world.sleep(SETTLE).await;
                context.wipe();
            }
        }
    }
}
