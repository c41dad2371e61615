//! What a user writes to test async code: a scenario.

mod definition;
mod erased;

pub use definition::{Definition, erase_type};
pub use erased::erase;

use std::fmt::{Debug, Display};

use crashlab_harness::Violation;
use crashlab_harness::plan::{About, FaultKind, Target};
use proptest::strategy::{Just, Strategy};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Workload, World};

/// A workload with its checkers. The harness adds the faults, searches, shrinks and explains.
///
/// This one appends to a file, and checks at each start that the file has every acknowledged byte.
///
/// ```
/// use crashlab_env::{Env, File, Fs, OpenMode};
/// use crashlab_sim::*;
/// use proptest::prelude::*;
///
/// const KEPT: Invariant = Invariant::new("kept", "An acknowledged byte survives any crash");
///
/// struct Appends;
///
/// impl Scenario for Appends {
///     type Settings = ();
///     type Op = u8;
///
///     fn about() -> About {
///         let about = About::new("appends", "Bytes are appended to one file");
///         about.invariants(&[KEPT]).faults(&[FaultKind::PowerLoss]).test_seeds(50)
///     }
///
///     fn operations(_: &()) -> impl Strategy<Value = Vec<u8>> {
///         prop::collection::vec(any::<u8>(), 1..10)
///     }
///
///     async fn run(world: World, _: (), workload: Workload<u8>) -> Result<(), Violation> {
///         let log = SharedState::new(Log::default());
///         let shared = log.clone();
///         world.node("node-1").host(move |env| append(env, shared.clone()));
///         workload.drive(&world.env(), |byte| send(log.clone(), byte)).await;
///         world.heal().await;
///         Ok(())
///     }
/// }
///
/// /// What the clients have sent, and how much of it the node has acknowledged.
/// #[derive(Default)]
/// struct Log {
///     sent: Vec<u8>,
///     acknowledged: usize,
/// }
///
/// async fn send(log: SharedState<Log>, byte: u8) -> Result<Reply, Violation> {
///     log.update(|log| log.sent.push(byte));
///     let length = log.lock().sent.len();
///     log.until(|log| (log.acknowledged >= length).then_some(())).await;
///     Ok(Reply::Acknowledged(format!("as byte {length}")))
/// }
///
/// type AnyError = Box<dyn std::error::Error + Send + Sync>;
///
/// async fn append(env: SimEnv, log: SharedState<Log>) -> Result<(), AnyError> {
///     let file = env.fs().open("log".as_ref(), OpenMode::Create).await?;
///     env.fs().sync_dir("/".as_ref()).await?;
///     let (found, acknowledged) = (file.size().await?, log.lock().acknowledged);
///     if found < acknowledged as u64 {
///         Err(KEPT.broken(format!("{acknowledged} bytes were acknowledged, and {found} are left")))?;
///     }
///     for offset in acknowledged.. {
///         let byte = log.until(|log| log.sent.get(offset).copied()).await;
///         file.write_and_sync(offset as u64, vec![byte].into()).await?;
///         log.update(|log| log.acknowledged += 1);
///     }
///     Ok(())
/// }
///
/// Suite::new("example", "1.0").with::<Appends>().test("appends");
/// ```
pub trait Scenario: 'static {
    /// What varies from seed to seed, as a struct with named fields. `--set` pins a field, and
    /// shrinking moves each to its default, or to a lower number that another seed draws.
    type Settings: Clone + Debug + Default + Serialize + DeserializeOwned + Send + Sync;
    /// One operation. It must make sense whichever others are deleted. Shrinking also lowers its
    /// numbers, clears its flags and shortens its lists.
    type Op: Clone + Debug + Display + Serialize + DeserializeOwned + Send + Sync;

    /// The name, invariants, faults, probes and planted bugs.
    fn about() -> About;

    /// Draws the settings. By default every seed has the default ones.
    fn settings() -> impl Strategy<Value = Self::Settings> {
        Just(Self::Settings::default())
    }

    /// Draws the operations.
    fn operations(settings: &Self::Settings) -> impl Strategy<Value = Vec<Self::Op>>;

    /// What faults can strike. By default one node, `node-1`, and its disk.
    fn targets(_settings: &Self::Settings) -> Vec<Target> {
        vec![Target::new("node-1", &[FaultKind::NODE_AND_DISK, FaultKind::TIME].concat())]
    }

    /// What an operation is about, in the names that violations [use](Violation::about), such as
    /// `region 2`. An explanation shows the operations that share a subject with its violation.
    fn subjects(_op: &Self::Op) -> Vec<String> {
        Vec::new()
    }

    /// Says in a few words what stored or sent bytes mean, for traces and explanations. `name` is
    /// their key in an object store or a meta store, or else the node or shared log that receives
    /// them. Without an answer, text is shown as it is, and other bytes by their size.
    fn decode(_name: &str, _data: &[u8]) -> Option<String> {
        None
    }

    /// Refuses values that the strategies never draw and [`run`](Self::run) cannot take, and settings
    /// that do not go together. They come from `--set`, edited cases and shrinking.
    fn validate(_settings: &Self::Settings, _operations: &[&Self::Op]) -> Result<(), String> {
        Ok(())
    }

    /// Runs the workload and judges it. This task is outside every node, so it outlives crashes.
    fn run(
        world: World,
        settings: Self::Settings,
        workload: Workload<Self::Op>,
    ) -> impl Future<Output = Result<(), Violation>> + Send + 'static;
}
