//! From a seed to a plan. Each seed is a swarm member: it first draws which fault kinds exist and
//! how the clients are paced, and only then the steps.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Anchor, Fault, FaultKind, Micros, Plan, Step, StepId, When, WorldSettings};
use crate::dice::derive;
use crate::disk::{Profile, Survival};
use crate::words::quoted;
use crate::{About, Error, Scenario, Target};

/// What `--faults` and `--set` hold fixed. It is part of what a seed number means.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Narrowing {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) faults: Option<Vec<FaultKind>>,
    #[serde(skip_serializing_if = "serde_json::Map::is_empty")]
    pub(crate) set: serde_json::Map<String, Value>,
}

impl Narrowing {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The command-line options that give this, each with a space before it.
    pub(crate) fn arguments(&self) -> String {
        let mut text = String::new();
        if let Some(kinds) = &self.faults {
            let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
            let names = if names.is_empty() { "none".to_owned() } else { names.join(",") };
            text += &format!(" --faults {names}");
        }
        for (key, value) in &self.set {
            text += &format!(" --set {}", quoted(&super::text::setting(key, value)));
        }
        text
    }

    /// Overwrites those fields of `settings` that are pinned.
    fn pin<T: Serialize + DeserializeOwned>(&self, mut settings: T) -> Result<T, Error> {
        for (key, value) in &self.set {
            let bad = |error| Error::Usage(format!("bad value for --set {key}: {error}"));
            let mut fields = serde_json::to_value(&settings).map_err(bad)?;
            if let Some(field) = fields.get_mut(key) {
                *field = value.clone();
                settings = serde_json::from_value(fields).map_err(bad)?;
            }
        }
        Ok(settings)
    }
}

/// One stream of draws. Settings, operations and faults each have their own, so that pinning one
/// leaves the others alone.
struct Source(TestRunner);

impl Source {
    fn new(seed: u64, stream: &str) -> Self {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&seed.to_le_bytes());
        key[8..16].copy_from_slice(&derive(0, stream).to_le_bytes());
        let config = Config { failure_persistence: None, ..Config::default() };
        Self(TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::ChaCha, &key)))
    }

    fn draw<S: Strategy>(&mut self, strategy: S) -> Result<S::Value, Error> {
        match strategy.new_tree(&mut self.0) {
            Ok(tree) => Ok(tree.current()),
            Err(reason) => Err(Error::Plan(format!("a strategy gave up: {reason}"))),
        }
    }

    fn percent(&mut self, percent: u32) -> Result<bool, Error> {
        Ok(self.draw(0..100_u32)? < percent)
    }

    fn one_of<'a, T>(&mut self, items: &'a [T]) -> Result<&'a T, Error> {
        Ok(&items[self.draw(0..items.len())?])
    }

    /// Usually about a tick, sometimes far less or far more.
    fn span(&mut self, about: &About) -> Result<Micros, Error> {
        let tenths = *self.one_of(&[1, 10, 10, 30, 30, 200])?;
        self.draw(0..=Micros::from(about.tick * tenths / 10).0).map(Micros)
    }
}

pub(crate) fn draw<S: Scenario>(
    about: &About,
    seed: u64,
    narrowing: &Narrowing,
) -> Result<Plan<S::Settings, S::Op>, Error> {
    let mut source = Source::new(seed, "settings");
    let world = narrowing.pin(WorldSettings {
        profile: *source.one_of(&[
            Profile::Posix,
            Profile::Posix,
            Profile::Ext4,
            Profile::Ordered,
        ])?,
        disk_latency: Micros(*source.one_of(&[50, 500, 500, 3_000])?),
        buggify_percent: *source.one_of(&[0, 5, 25])?,
        schedule: source.draw(any::<u32>())?,
        ..WorldSettings::default()
    })?;
    let settings = narrowing.pin(source.draw(S::settings())?)?;
    S::validate(&settings, &[]).map_err(Error::Plan)?;

    let mut source = Source::new(seed, "operations");
    let ops = source.draw(S::operations(&settings))?;
    let clients = *source.one_of(&[1, 2, 3, 4, 8_u8])?;
    let pausing = *source.one_of(&[0, 10, 50])?;
    let mut operations = Vec::with_capacity(ops.len());
    for (id, op) in (1..).map(StepId).zip(ops) {
        let pause = if source.percent(pausing)? { source.span(about)? } else { Micros(0) };
        operations.push(Step { id, client: source.draw(0..clients)?, pause, op });
    }

    let faults =
        Faults { source: Source::new(seed, "faults"), about, operations: operations.len() }
            .draw(&S::targets(&settings), narrowing)?;
    Ok(Plan { world, settings, operations, faults })
}

struct Faults<'a> {
    source: Source,
    about: &'a About,
    operations: usize,
}

impl Faults<'_> {
    fn draw(mut self, targets: &[Target], narrowing: &Narrowing) -> Result<Vec<Fault>, Error> {
        let menu = self.menu(targets, narrowing)?;
        let mut faults: Vec<Fault> = Vec::new();
        if menu.is_empty() {
            return Ok(faults);
        }
        let spacing = *self.source.one_of(&[3, 8, 20])?;
        for index in 0..self.source.draw(1..=2 + self.operations / spacing)? {
            let (kind, targets) = self.source.one_of(&menu)?;
            let mut target = *self.source.one_of(targets)?;
            // Trouble comes in bursts: a crash soon after an error, or a fault during recovery.
            let follows = self.source.percent(30)?;
            let (after, when) = match faults.last().filter(|_| follows) {
                Some(previous) => {
                    target = targets
                        .iter()
                        .find(|known| known.name == previous.target)
                        .unwrap_or(&target);
                    let calls = if previous.kind.is_crash() { 40 } else { 12 };
                    (Anchor::Step(previous.id), self.when(target, calls)?)
                }
                None => self.trigger(target, *kind)?,
            };
            let survival = match (kind, self.source.draw(0..8)?) {
                (FaultKind::PowerLoss, 0) => Some(Survival::Nothing),
                (FaultKind::PowerLoss, 1) => Some(Survival::NamesOnly),
                _ => None,
            };
            faults.push(Fault {
                id: StepId((self.operations + index + 1) as u32),
                kind: *kind,
                target: target.name.clone(),
                after,
                when,
                lasts: self.duration(*kind)?,
                seed: self.source.draw(any::<u32>())?,
                survival,
            });
        }
        Ok(faults)
    }

    /// The kinds that exist in this seed, each with the targets that take it.
    fn menu<'t>(
        &mut self,
        targets: &'t [Target],
        narrowing: &Narrowing,
    ) -> Result<Vec<(FaultKind, Vec<&'t Target>)>, Error> {
        let mut menu = Vec::new();
        for kind in &self.about.faults {
            let drawn = self.source.percent(kind.swarm_percent())?;
            let takers = targets.iter().filter(|target| target.kinds.contains(kind));
            let takers: Vec<&Target> = takers.collect();
            if narrowing.faults.as_ref().map_or(drawn, |only| only.contains(kind))
                && !takers.is_empty()
            {
                menu.push((*kind, takers));
            }
        }
        Ok(menu)
    }

    fn duration(&mut self, kind: FaultKind) -> Result<Micros, Error> {
        // A pause does harm only if the others give the process up for dead.
        let percent = if kind == FaultKind::Pause { 60 } else { 12 };
        match self.about.timeout {
            _ if !kind.lasts() => Ok(Micros(0)),
            Some(timeout) if self.source.percent(percent)? => self
                .source
                .draw(Micros::from(timeout).0..=Micros::from(timeout * 3 / 2).0)
                .map(Micros),
            _ => self.source.span(self.about),
        }
    }

    fn trigger(&mut self, target: &Target, kind: FaultKind) -> Result<(Anchor, When), Error> {
        Ok(match self.source.draw(0..20)? {
            0 | 1 if kind.is_crash() => (Anchor::End, When::AT_ONCE),
            3.. if self.operations > 0 => {
                let op = self.source.draw(1..=self.operations as u32)?;
                (Anchor::Step(StepId(op)), self.when(target, 8)?)
            }
            _ => (Anchor::Start, self.when(target, 30)?),
        })
    }

    fn when(&mut self, target: &Target, calls: u32) -> Result<When, Error> {
        let probes = if target.probes.is_empty() { &self.about.probes } else { &target.probes };
        Ok(match self.source.draw(0..10)? {
            0 | 1 => When::Time(self.source.span(self.about)?),
            2..=5 if !probes.is_empty() => When::Probe {
                name: self.source.one_of(probes)?.name().to_owned(),
                hit: *self.source.one_of(&[1, 1, 1, 2])?,
            },
            _ => When::Call(self.source.draw(1..=calls)?),
        })
    }
}
