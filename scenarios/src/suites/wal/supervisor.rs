//! Keeps one node serving the workload. After a handover the former one runs on beside it.

use crashlab_env::Task;
use tokio::sync::Notify;

use super::plan::{Op, Settings};
use super::server::{Context, Exit};
use crate::fixtures::{RESTART_DELAY_MAX, STANDSTILL};
use crate::prelude::*;

pub const NODES: [&str; 2] = ["node-1", "node-2"];
const RIVAL_NODE: &str = "node-3";
const RESTART_DELAY_MIN: Duration = Duration::from_millis(1);
/// Longer than any call can be late.
const SETTLE: Duration = Duration::from_secs(30);

pub async fn run(world: World, settings: Settings, workload: Workload<Op>) -> Verdict {
    let mut rival_opens = if settings.is_shared() { settings.rival_opens } else { 0 };
    let standstill = STANDSTILL + settings.tuning().retry_policy().deadline;
    let context = Context::new(&world, settings);
    world.track_progress(standstill, context.progress());
    let (mut active, mut former, mut rival) = (0, None::<Task<_>>, None::<Task<_>>);
    let mut delay = RESTART_DELAY_MIN;
    loop {
        let (node, handed_over) = (world.node(NODES[active]), Arc::new(Notify::new()));
        let serve = {
            let (context, workload, handed_over) =
                (context.clone(), workload.clone(), handed_over.clone());
            move |env| context.serve(env, workload, handed_over)
        };
        if rival_opens > 0 && !world.is_healed() {
            let (node, context) = (world.node(RIVAL_NODE), context.clone());
            let open = async move { _ = node.run(|env| context.open_as_rival(env)).await };
            (rival, rival_opens) = (Some(world.spawn(open)), rival_opens - 1);
        }
        let mut process = world.spawn(async move { node.run(serve).await });
        let exit = tokio::select! {
            biased;
            () = handed_over.notified() => None,
            exit = &mut process => Some(exit.ok().and_then(Result::ok).unwrap_or(Ok(Exit::Restart))?),
        };
        if let Some(former) = former.take_if(|_| matches!(exit, None | Some(Exit::Wipe))) {
            former.cancel().await;
        }
        delay = match exit {
            Some(Exit::Failed) => RESTART_DELAY_MAX.min(2 * delay),
            _ => RESTART_DELAY_MIN,
        };
        match exit {
            None => (active, former) = (1 - active, Some(process)),
            Some(Exit::Finished | Exit::Damaged) => return Ok(()),
            Some(Exit::Restart | Exit::Failed) => world.sleep(delay).await,
            Some(Exit::Wipe) => {
                drop(rival.take());
                world.sleep(SETTLE).await;
                context.wipe(world.now());
            }
        }
    }
}
