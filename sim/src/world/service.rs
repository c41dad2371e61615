//! A remote service, and the unreliable way to it: latency, partitions, and the faults that any
//! request can meet.

use std::fmt;
use std::time::Duration;

use tokio::sync::oneshot;

use super::events::{EventKind, Lane};
use super::{SimEnv, World};
use crate::dice::Dice;
use crate::plan::{Fault, FaultKind};

/// What a fault does to a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mishap {
    Outage,
    Throttle,
    Slow,
    Error,
    Hang,
    LostReply,
    LateWrite,
    /// The service itself acts on it.
    Internal,
}

impl Mishap {
    pub(super) fn of(kind: FaultKind) -> Option<Self> {
        Some(match kind {
            FaultKind::StoreOutage | FaultKind::MetaOutage | FaultKind::LogOutage => Self::Outage,
            FaultKind::StoreThrottle => Self::Throttle,
            FaultKind::StoreSlow | FaultKind::MetaSlow | FaultKind::LogSlow => Self::Slow,
            FaultKind::StoreError => Self::Error,
            FaultKind::StoreHang | FaultKind::MetaHang | FaultKind::LogHang => Self::Hang,
            FaultKind::StoreLostReply | FaultKind::MetaLostReply | FaultKind::LogLostReply => {
                Self::LostReply
            }
            FaultKind::StoreLateWrite | FaultKind::MetaLateWrite | FaultKind::LogLateWrite => {
                Self::LateWrite
            }
            FaultKind::MetaCompaction | FaultKind::WatchLag => Self::Internal,
            _ => return None,
        })
    }
}

/// Whether a fault strikes every call until it ends, and not just one.
fn is_spell(kind: FaultKind) -> bool {
    kind.lasts() && Mishap::of(kind) != Some(Mishap::LateWrite)
}

/// What happens to one call.
#[derive(Default)]
struct Course {
    /// From the call to its effect, which it has only if this is `Some`.
    effect_after: Option<Duration>,
    /// The error that the caller gets at once instead of the result.
    error: Option<&'static str>,
    hangs: bool,
}

#[derive(Clone)]
pub(super) struct Service {
    pub(super) world: World,
    lane: Lane,
}

impl Service {
    pub(super) fn new(world: &World, name: &str) -> Self {
        Self { world: world.clone(), lane: world.lane(name) }
    }

    pub(super) fn log(&self, text: fmt::Arguments<'_>) {
        self.world.event(self.lane, EventKind::Remote, text);
    }

    /// The first fault in force that `applies`, with when it ends. It counts as having struck.
    pub(super) fn strike(
        &self,
        mut applies: impl FnMut(FaultKind, &mut Dice) -> bool,
    ) -> Option<(Fault, Duration)> {
        let (world, now) = (&self.world, self.world.now());
        let state = &mut *world.0.state.lock();
        let node = &mut state.nodes[self.lane.0];
        node.trouble.retain(|(fault, end)| !is_spell(fault.kind) || now < *end);
        let index =
            node.trouble.iter().position(|(fault, _)| applies(fault.kind, &mut node.dice))?;
        let (fault, end) = node.trouble[index].clone();
        if !is_spell(fault.kind) {
            node.trouble.remove(index);
        }
        state.injector.count(fault.kind);
        world.record_text(state, self.lane, EventKind::Fault, format_args!("{}", fault.kind));
        Some((fault, end))
    }

    fn course(&self, writes: bool) -> Course {
        self.world.on_call(self.lane);
        let latency = {
            let dice = &mut self.world.0.state.lock().nodes[self.lane.0].dice;
            let spread = if dice.chance(1, 20) { 8_000 } else { 800 };
            Duration::from_micros(200 + dice.below(spread))
        };
        let mut course = Course { effect_after: Some(latency), ..Course::default() };
        let strikes = self.strike(|kind, dice| match Mishap::of(kind) {
            Some(Mishap::Throttle) => dice.chance(1, 2),
            Some(Mishap::LostReply | Mishap::LateWrite) => writes,
            other => other != Some(Mishap::Internal),
        });
        let Some((fault, end)) = strikes else { return course };
        match Mishap::of(fault.kind) {
            Some(Mishap::Slow) => course.effect_after = Some(latency + (end - self.world.now())),
            Some(Mishap::Hang) => {
                course.hangs = true;
                course.effect_after.take_if(|_| fault.seed.is_multiple_of(2));
            }
            Some(Mishap::LostReply) => course.error = Some("the connection was reset"),
            Some(Mishap::LateWrite) => {
                course.error = Some("the request timed out");
                course.effect_after = Some(latency + 4 * Duration::from(fault.lasts));
            }
            Some(Mishap::Throttle) => {
                course = Course { error: Some("503 slow down"), ..Course::default() }
            }
            _ => course = Course { error: Some("500 internal error"), ..Course::default() },
        }
        course
    }

    /// Sends a request from the process of `env`. `effect` runs at the service, with the caller's
    /// name. An error says why the service was unavailable.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        env: &SimEnv,
        writes: bool,
        effect: impl FnOnce(&str) -> T + Send + 'static,
    ) -> Result<T, String> {
        let (process, world) = (env.process(), &self.world);
        if !process.is_alive() {
            return std::future::pending().await;
        }
        let Course { effect_after, error, hangs } = self.course(writes);
        let (reply, result) = oneshot::channel();
        if let Some(delay) = effect_after {
            // The request is on its way, and the sender's death no longer stops it.
            let from = world.0.state.lock().nodes[process.lane.0].name.clone();
            world.later(delay + world.held_back(process.lane, self.lane), move |_| {
                _ = reply.send(effect(&from))
            });
        }
        if hangs {
            return std::future::pending().await;
        }
        let result = match error {
            Some(error) => {
                world.sleep(Duration::from_micros(1_000)).await;
                Err(error.to_owned())
            }
            None => result.await.map_err(|_| "the service has gone".to_owned()),
        };
        self.reply_to(env).await;
        result
    }

    /// Waits as long as a message takes from the service to the process of `env`.
    pub(super) async fn reply_to(&self, env: &SimEnv) {
        self.world
            .sleep(Duration::from_micros(200) + self.world.held_back(self.lane, env.process().lane))
            .await;
    }
}
