//! A scenario as a value. A [`Scenario`] is a type, but a `Simulation` is put together at run time.

use std::fmt::{Debug, Display};
use std::marker::PhantomData;
use std::sync::Arc;

use proptest::strategy::Strategy;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Scenario;
use crate::Violation;
use crate::plan::Target;
use crate::world::{Workload, World};

/// Each item means what it does in [`Scenario`].
pub(crate) trait Definition: Send + Sync + 'static {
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

pub(super) struct OfType<S>(pub(super) PhantomData<fn() -> S>);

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
