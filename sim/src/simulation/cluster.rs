//! The scenario behind a simulation: it starts the hosts, drives the client, heals the world and checks.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use proptest::prelude::{Just, Strategy};
use send_wrapper::SendWrapper;
use tokio::task::{JoinError, LocalSet};

use super::client::Client;
use super::{CHECK, Callback, NotApplied, Result};
use crate::{FaultKind, Reply, SimEnv, Target, Violation, Workload, World};
use crashlab_harness::words::time;
use crashlab_world::Definition;

pub(super) const CLIENT_NODE: &str = "client";

/// A call is abandoned after this many timeouts, since one to a machine without power may never end.
const TIMEOUTS_PER_CALL: u32 = 10;
/// The client waits for this share of the timeout before its first call, and after each one that fails.
/// Otherwise one short outage would refuse all of its calls.
const PAUSES_PER_TIMEOUT: u32 = 10;

pub(super) struct Hosts {
    pub(super) mains: Vec<(&'static str, Callback<&'static str>)>,
    pub(super) checks: Vec<Callback<()>>,
    pub(super) faults: Vec<FaultKind>,
    pub(super) timeout: Duration,
}

pub(super) struct Cluster<C> {
    pub(super) hosts: Hosts,
    pub(super) client: C,
}

/// An error of the user's, in a form that can be sent between tasks.
enum Failure {
    Violation(Violation),
    NotApplied,
    Other(String),
}

/// Makes the user's future when it is first polled, which is inside its node. It may call `spawn_local`.
async fn on_node<T: 'static>(
    make: impl FnOnce() -> LocalBoxFuture<'static, Result<T>>,
) -> Result<T, Failure> {
    let future = SendWrapper::new(async { LocalSet::new().run_until(make()).await });
    future.await.map_err(|error| match error.downcast::<Violation>() {
        Ok(violation) => Failure::Violation(*violation),
        Err(error) if error.is::<NotApplied>() => Failure::NotApplied,
        Err(error) => {
            let causes = std::iter::successors(Some(&*error), |error: &&(dyn Error + 'static)| {
                (*error).source()
            });
            // The number of a task differs from run to run, so it must not reach the digest.
            let text = |error: &(dyn Error + 'static)| {
                if error.is::<JoinError>() {
                    "a task was cancelled".to_owned()
                } else {
                    error.to_string()
                }
            };
            Failure::Other(Vec::from_iter(causes.map(text)).join(": "))
        }
    })
}

impl<C: Client> Cluster<C> {
    fn pause(&self) -> Duration {
        self.hosts.timeout / PAUSES_PER_TIMEOUT
    }

    fn start_hosts(&self, world: &World) {
        for (name, main) in self.hosts.mains.iter().cloned() {
            let boot = move |_| {
                let main = main.clone();
                async move {
                    on_node(|| main(name)).await.map_err::<Box<dyn Error + Send + Sync>, _>(
                        |failure| match failure {
                            Failure::Violation(violation) => violation.into(),
                            Failure::NotApplied => NotApplied.into(),
                            Failure::Other(text) => text.into(),
                        },
                    )
                }
            };
            let delay = self.pause() / PAUSES_PER_TIMEOUT;
            world.node(name).host(boot).restart_delay(delay).restart_backoff(self.hosts.timeout);
        }
    }

    async fn perform(
        self: Arc<Self>,
        world: World,
        shared: C::Shared,
        op: C::Op,
    ) -> Result<Reply, Violation> {
        let limit = self.hosts.timeout * TIMEOUTS_PER_CALL;
        let ended = tokio::select! {
            biased;
            ended = on_node(|| self.client.perform(&shared, op)) => ended,
            () = world.sleep(limit) => Err(Failure::Other(format!("no answer came in {}", time(limit)))),
        };
        match ended {
            Ok(reply) => Ok(reply),
            Err(Failure::Violation(violation)) => {
                // An explanation starts from the task that ends the run, which should be this one.
                world.fail(violation.clone());
                Err(violation)
            }
            Err(Failure::NotApplied) => Ok(Reply::Failed("it had no effect".to_owned())),
            Err(Failure::Other(text)) => {
                world.sleep(self.pause()).await;
                Ok(Reply::Unknown(text))
            }
        }
    }

    async fn run_client(
        self: Arc<Self>,
        env: SimEnv,
        workload: Workload<C::Op>,
    ) -> Result<(), Violation> {
        let world = env.world();
        let shared = C::Shared::default();
        let perform = |op| self.clone().perform(world.clone(), shared.clone(), op);
        world.sleep(self.pause()).await;
        workload.drive(&env, perform).await;
        world.heal().await;
        for op in C::last_operations() {
            loop {
                world.note_about(
                    C::subjects(&op).concat(),
                    format_args!("starts, after the faults: {op}"),
                );
                let reply = perform(op.clone()).await?;
                world.note(format_args!("{op}: {reply}"));
                if matches!(reply, Reply::Acknowledged(_)) {
                    break;
                }
                world.waiting_for(format_args!(
                    "an answer to {op}, whose last attempt ended as: {reply}"
                ));
                world.sleep(self.pause()).await;
            }
        }
        world.waiting_for("the check to end");
        for check in &self.hosts.checks {
            on_node(|| check(())).await.map_err(|failure| match failure {
                Failure::Violation(violation) => violation,
                Failure::NotApplied => CHECK.broken(NotApplied.to_string()),
                Failure::Other(text) => CHECK.broken(text),
            })?;
        }
        Ok(())
    }
}

impl<C: Client> Definition for Cluster<C> {
    type Settings = ();
    type Op = C::Op;

    fn settings(&self) -> impl Strategy<Value = ()> {
        Just(())
    }

    fn operations(&self, (): &()) -> impl Strategy<Value = Vec<C::Op>> {
        C::operations()
    }

    fn targets(&self, (): &()) -> Vec<Target> {
        let hosts = self.hosts.mains.iter().map(|(name, _)| Target::new(*name, &self.hosts.faults));
        hosts.chain([Target::new(CLIENT_NODE, &[])]).collect()
    }

    fn subjects(&self, op: &C::Op) -> Vec<String> {
        C::subjects(op)
    }

    async fn run(
        self: Arc<Self>,
        world: World,
        (): (),
        workload: Workload<C::Op>,
    ) -> Result<(), Violation> {
        self.start_hosts(&world);
        let ended = world.node(CLIENT_NODE).run(|env| self.run_client(env, workload)).await;
        ended.unwrap_or_else(|_| {
            Err(crate::Invariant::SIMULATED.broken("the client's node crashed"))
        })
    }
}
