//! The short form of a test for tokio code: hosts, a client and a check.

mod client;
mod cluster;

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::disk::Profile;
use crate::history::{LINEARIZABLE, Model};
use crate::{About, FaultKind, Invariant, Suite};
use client::{Client, ModelCalls, Requests};
use cluster::{CLIENT_NODE, Cluster, Hosts};
use crashlab_harness::trial::AnyScenario;
use crashlab_world::erase;

/// What hosts, clients and checks return. An error that is a [`Violation`](crate::Violation) ends the run.
pub type Result<T = (), E = Box<dyn Error>> = std::result::Result<T, E>;

/// The error of a call that certainly had no effect, such as one that the service does not offer. After any
/// other error, the call's outcome is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the call had no effect")]
pub struct NotApplied;

const CHECK: Invariant =
    Invariant::new("check", "The test's check passes once faults have stopped");

/// What any service has to survive. Errors of the disk are left out, since many services stop at one on purpose.
const USUAL_FAULTS: [&[FaultKind]; 3] = [
    &[FaultKind::Kill, FaultKind::PowerLoss, FaultKind::SlowDisk, FaultKind::ShortWrite],
    FaultKind::NETWORK,
    FaultKind::TIME,
];
const USUAL_TIMEOUT: Duration = Duration::from_secs(1);
/// Short faults, and the gaps between calls, are scaled to this share of the timeout.
const TICKS_PER_TIMEOUT: u32 = 100;
/// Once faults stop, the service has this many timeouts to answer.
const TIMEOUTS_TO_RECOVER: u32 = 120;
/// The time that the calls may take together, for each timeout.
const TIMEOUTS_PER_RUN: u32 = 36_000;

/// An async function of the user's. Its future need not be `Send`, since a run has one thread.
type Callback<A, T = ()> = Arc<dyn Fn(A) -> LocalBoxFuture<'static, Result<T>> + Send + Sync>;

fn callback<A, T, F>(function: impl Fn(A) -> F + Send + Sync + 'static) -> Callback<A, T>
where
    F: Future<Output = Result<T>> + 'static,
{
    Arc::new(move |argument| function(argument).boxed_local())
}

type MakeScenario = Box<dyn FnOnce(About, Hosts) -> Arc<dyn AnyScenario>>;

/// A test of a service that is written for tokio, and depends on crashlab-tokio in its place.
///
/// Each seed starts the hosts, and then makes up to 40 calls from a node named `client`, up to 8 at a time.
/// Meanwhile the hosts are killed, lose power, are partitioned and paused, and have their clocks disturbed.
/// Then faults stop, the service must answer again, and the checks run.
///
/// ```
/// use crashlab_sim::Simulation;
/// # mod tokio { pub use ::tokio::io; pub use crashlab_sim::facade::net; }
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
/// use tokio::net::{TcpListener, TcpStream};
///
/// Simulation::new("echo")
///     .host("server", || async {
///         let listener = TcpListener::bind("0.0.0.0:7").await?;
///         loop {
///             let (mut stream, _) = listener.accept().await?;
///             let number = stream.read_u64().await?;
///             stream.write_u64(number).await?;
///         }
///     })
///     .client(|number| async move {
///         let mut stream = TcpStream::connect("server:7").await?;
///         stream.write_u64(number).await?;
///         assert_eq!(stream.read_u64().await?, number);
///         Ok(())
///     })
///     .seeds(20)
///     .test();
/// ```
#[must_use]
pub struct Simulation {
    about: About,
    hosts: Hosts,
    client: Option<MakeScenario>,
}

impl Simulation {
    /// A simulation with a lower-case kebab-case name, which is the start of its seed IDs.
    #[track_caller]
    pub fn new(name: &'static str) -> Self {
        let about = About::new(name, "Hosts that run tokio code, and their client");
        let mut about = about.tokio();
        about.profile = Some(Profile::default());
        let hosts = Hosts {
            mains: Vec::new(),
            checks: Vec::new(),
            faults: USUAL_FAULTS.concat(),
            timeout: USUAL_TIMEOUT,
        };
        Self { about, hosts, client: None }
    }

    /// Adds a node with its own disk, which others reach by this name. `main` is started again whenever it
    /// crashes or returns.
    pub fn host<F>(self, name: &'static str, main: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result> + 'static,
    {
        self.hosts([name], move |_| main())
    }

    /// Adds several hosts that run the same program. `main` is given its host's name.
    pub fn hosts<F>(
        mut self,
        names: impl IntoIterator<Item = &'static str>,
        main: impl Fn(&'static str) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result> + 'static,
    {
        let main = callback(main);
        self.hosts.mains.extend(names.into_iter().map(|name| (name, main.clone())));
        self
    }

    /// Sets a client that judges the answers itself, with `assert!`. Each call of `request` is given a new
    /// number, from 1. An error means that the outcome is unknown, which faults are allowed to cause.
    pub fn client<F>(self, request: impl Fn(u64) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result> + 'static,
    {
        self.with_client(Requests(callback(request)))
    }

    /// Sets a client whose answers must be [linearizable](crate::history). `call` makes one of the model's
    /// calls on the service. An error means that its outcome is unknown, unless it is [`NotApplied`].
    pub fn linearizable<M: Model, F>(
        mut self,
        _model: M,
        call: impl Fn(M::Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<M::Answer>> + 'static,
    {
        self.about = self.about.invariants(&[LINEARIZABLE]);
        self.with_client(ModelCalls::<M>(callback(call)))
    }

    fn with_client(self, client: impl Client) -> Self {
        let make = |about, hosts| erase(about, Cluster { hosts, client });
        Self { client: Some(Box::new(make)), ..self }
    }

    /// Adds a check, which runs on the client's node at the end. An error or a panic fails the run.
    pub fn check<F>(mut self, check: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result> + 'static,
    {
        self.hosts.checks.push(callback(move |()| check()));
        self
    }

    /// Adds kinds of fault to the usual ones, such as [`SyncError`](FaultKind::SyncError).
    pub fn faults(mut self, kinds: &[FaultKind]) -> Self {
        self.hosts.faults.extend(kinds);
        self
    }

    /// Leaves out kinds of fault that the service does not claim to survive.
    pub fn without_faults(mut self, kinds: &[FaultKind]) -> Self {
        self.hosts.faults.retain(|kind| !kinds.contains(kind));
        self
    }

    /// The longest that the service waits before it gives a peer up, which is one second by default. Some
    /// faults outlast it, and the client abandons a call after ten times as long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.hosts.timeout = timeout;
        self
    }

    /// What the hosts' file systems promise. By default it is [`Profile::Linux`].
    pub fn profile(mut self, profile: Profile) -> Self {
        self.about.profile = Some(profile);
        self
    }

    /// How many seeds [`test`](Self::test) runs. 500 by default.
    pub fn seeds(self, seeds: u64) -> Self {
        Self { about: self.about.test_seeds(seeds), ..self }
    }

    /// Runs it as the body of a `#[test]`. [`Suite::test`] lists the variables that choose its seeds.
    ///
    /// # Panics
    ///
    /// With the explained failure, if an invariant is broken. Also as [`suite`](Self::suite) does.
    #[track_caller]
    pub fn test(self) {
        let name = self.about.name;
        self.suite().test(name);
    }

    /// It as a suite of one scenario, whose `main` is crashlab's whole command line.
    ///
    /// # Panics
    ///
    /// If it has no client or no host, if two nodes have one name, or if its timeout is out of range.
    #[track_caller]
    pub fn suite(self) -> Suite {
        let Self { about, mut hosts, client } = self;
        let Some(make_scenario) = client else {
            panic!("the simulation has no client: call `client` or `linearizable`")
        };
        assert!(!hosts.mains.is_empty(), "the simulation has no host: call `host`");
        let mut names = vec![CLIENT_NODE, "localhost", "oracle", "scenario"];
        for (name, _) in &hosts.mains {
            assert!(
                !names.iter().any(|other| other.eq_ignore_ascii_case(name)),
                "the name {name:?} is taken"
            );
            names.push(name);
        }
        let timeout = hosts.timeout;
        let range = Duration::from_millis(1)..=Duration::from_secs(600);
        assert!(
            range.contains(&timeout),
            "the timeout is {timeout:?}, and must lie within {range:?}"
        );

        hosts.faults.sort();
        hosts.faults.dedup();
        let about = about
            .invariants(&[CHECK][..hosts.checks.len().min(1)])
            .faults(&hosts.faults)
            .timeout(timeout)
            .tick(timeout / TICKS_PER_TIMEOUT)
            .time_limits(timeout * TIMEOUTS_PER_RUN, timeout * TIMEOUTS_TO_RECOVER);
        let mut suite = Suite::new(about.name, "the working tree");
        suite.0.scenarios.push(make_scenario(about, hosts));
        suite
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Simulation").field(&self.about.name).finish()
    }
}
