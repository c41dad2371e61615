//! One folder a scenario: its plan and its driver. Drivers only pass observations to checkers.

/// Declares a scenario's `Settings`. Each has the default that a saved case may leave out, and after
/// the arrow the strategy that draws it.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr => $drawn:expr,)*) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Settings {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        pub fn settings() -> impl Strategy<Value = Settings> {
            let settings = Just(Settings::default()).boxed();
            $(
                let set = |(mut settings, value): (Settings, $type)| {
                    settings.$name = value;
                    settings
                };
                let settings = (settings, $drawn).prop_map(set).boxed();
            )*
            settings
        }
    };
}

/// The items of `Scenario` that a folder's `plan` module supplies.
macro_rules! from_plan {
    () => {
        type Settings = Settings;
        type Op = Op;

        fn settings() -> impl Strategy<Value = Settings> {
            plan::settings()
        }

        fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> {
            plan::operations(settings)
        }

        fn subjects(op: &Op) -> Vec<String> {
            plan::subjects(op)
        }

        fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
            plan::validate(settings, operations)
        }
    };
}

pub mod binlog;
pub mod faulty_files;
pub mod local;
#[cfg(test)]
mod options_drawn;
pub mod pipeline;
pub mod redo;
pub mod scheduler;
pub mod sink;
pub mod swarm;
pub mod wal;

use crate::prelude::*;

/// Performs a workload's wait. Whether it would ever end is checked only once faults have stopped.
async fn await_within(
    world: &World,
    limit: Duration,
    reached: impl Future<Output = ()> + Send,
) -> Reply {
    match world.env().timeout(limit, reached).await {
        Ok(()) => Reply::Acknowledged(String::new()),
        Err(timeout) => Reply::Failed(timeout.to_string()),
    }
}
