//! A scenario as a value. A [`Scenario`] is a type, but a `Simulation` is put together at run time.

use std::fmt::{Debug, Display};
use std::marker::PhantomData;
use std::sync::Arc;

use crashlab_harness::Violation;
use crashlab_harness::plan::Target;
use crashlab_harness::trial::AnyScenario;
use proptest::strategy::Strategy;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Scenario, erase};
use crate::{Workload, World};

/// Each item means what it does in [`Scenario`].
#[doc(hidden)]
pub trait Definition: Send + Sync + 'static {
    type Settings: Clone + Debug + Default + Serialize + DeserializeOwned + Send + Sync;
    type Op: Clone + Debug + Display + Serialize + DeserializeOwned + Send + Sync;

    fn settings(&self) -> impl Strategy<Value = Self::Settings>;
    fn operations(&self, settings: &Self::Settings) -> impl Strategy<Value = Vec<Self::Op>>;
    fn targets(&self, settings: &Self::Settings) -> Vec<Target>;
    fn subjects(&self, op: &Self::Op) -> Vec<String>;

    fn decode(_name: &str, _data: &[u8]) -> Option<String> {
        None
    }

    fn validate(
        &self,
        _settings: &Self::Settings,
        _operations: &[&Self::Op],
    ) -> Result<(), String> {
        Ok(())
    }

    fn run(
        self: Arc<Self>,
        world: World,
        settings: Self::Settings,
        workload: Workload<Self::Op>,
    ) -> impl Future<Output = Result<(), Violation>> + Send + 'static;
}

struct OfType<S>(PhantomData<fn() -> S>);

/// The scenario `S` in the form that a suite holds.
#[doc(hidden)]
pub fn erase_type<S: Scenario>() -> Arc<dyn AnyScenario> {
    erase(S::about(), OfType::<S>(PhantomData))
}

impl<S: Scenario> Definition for OfType<S> {
    type Settings = S::Settings;
    type Op = S::Op;

    fn settings(&self) -> impl Strategy<Value = S::Settings> {
        S::settings()
    }

    fn operations(&self, settings: &S::Settings) -> impl Strategy<Value = Vec<S::Op>> {
        S::operations(settings)
    }

    fn targets(&self, settings: &S::Settings) -> Vec<Target> {
        S::targets(settings)
    }

    fn subjects(&self, op: &S::Op) -> Vec<String> {
        S::subjects(op)
    }

    fn decode(name: &str, data: &[u8]) -> Option<String> {
        S::decode(name, data)
    }

    fn validate(&self, settings: &S::Settings, operations: &[&S::Op]) -> Result<(), String> {
        S::validate(settings, operations)
    }

    fn run(
        self: Arc<Self>,
        world: World,
        settings: S::Settings,
        workload: Workload<S::Op>,
    ) -> impl Future<Output = Result<(), Violation>> + Send + 'static {
        S::run(world, settings, workload)
    }
}
