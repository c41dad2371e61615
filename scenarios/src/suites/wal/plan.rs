//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::region::RegionOptions;
use proptest::prelude::*;

use crate::fixtures::storage::{Backend, ServiceLimits, Tuning};
use crate::fixtures::{millis, retry_policy};
use crate::models::within;
use crate::prelude::*;
use crate::suites::swarm::{self, one_in, one_of};

const REGIONS_MAX: u8 = 16;
/// A little more than one entry may hold.
const VALUE_SIZE_MAX: u32 = 65 << 20;
/// Sizes round those at which real logs change course. The last must be refused.
const REAL_SIZES: &[u32] =
    &[300 << 10, 1_100 << 10, 5 << 20, 11 << 20, 17 << 20, 33 << 20, 63 << 20, VALUE_SIZE_MAX];
const SYNC_INTERVAL_MAX_MS: u32 = 10_000;

settings! {
    /// Operations are drawn over regions 1 to this.
    regions: u8 = 4 => 1..=4_u8,
    /// The region that is to have the Noop provider, or 0.
    noop_region: u8 = 0 => one_of(&[0, 0, 0, 0, 1, 2]),
    provider: Backend = Backend::Local => Just(Backend::Local),
    /// The log and the regions have their default options, and not those below.
    shipped: bool = false => swarm::shipped(),
    early_ack: bool = false => any::<bool>(),
    /// The local log refuses a torn tail. The operator then opens it again without this.
    absolute: bool = false => one_in(8),
    sync_interval_ms: u32 = 5_000 => one_of(&[1, 10, 5_000]),
    segment_size: u64 = 1 << 20 => one_of(&[512, 512, 2_048, 8_192, 65_536]),
    size_limit: u64 = 1 << 20 => one_of(&[1_024, 8_192, 1 << 20]),
    spare_segments: u8 = 0 => 0..=2_u8,
    preallocate: u16 = 0 => one_of(&[0, 0, 1_024, 8_192]),
    queue_depth: u16 = 64 => one_of(&[1, 2, 64]),
    memtable_size: u32 = 1 << 20 => one_of(&[1, 1_024, 1 << 20]),
    /// At the end, regions that have nothing to flush get no write. They must not hold the log back.
    leaves_idle: bool = false => any::<bool>(),
    /// This and the rest concern only the shared providers.
    retries: u8 = 0 => one_of(&[0, 1, 4]),
    store_deadline_s: u16 = 1 => swarm::store_deadline_s(),
    stall_limit_ms: u16 = 500 => one_of(&[500, 500, 2_000, 8_000]),
    store_latency_ms: u8 = 0 => swarm::store_latency_ms(),
    /// The most bytes that the topic takes in one produce.
    produce_size: u32 = 1 << 20 => one_of(&[600, 2_000, 1 << 20]),
    accept_missing_history: bool = false => one_in(3),
    /// At this many starts of a process, a third node opens the log and the regions too.
    rival_opens: u8 = 0 => one_of(&[0, 0, 2, 6]),
}

impl Settings {
    /// The provider that a region is configured with. One that exists keeps its own.
    pub fn provider(&self, region: RegionId) -> Provider {
        if region.0 == u64::from(self.noop_region) {
            Provider::Noop
        } else {
            self.provider.provider()
        }
    }

    pub fn sync_interval(&self) -> Duration {
        millis(self.sync_interval_ms)
    }

    pub fn is_shared(&self) -> bool {
        self.provider != Backend::Local
    }

    /// Whether an acknowledged write is not yet a promise. A broker has no such mode.
    pub fn acks_early(&self) -> bool {
        self.early_ack && !self.shipped && self.provider != Backend::Broker
    }

    pub fn tuning(&self) -> Tuning {
        Tuning {
            provider: self.provider,
            shipped: self.shipped,
            early_ack: self.early_ack,
            absolute: self.absolute && !self.shipped && !self.is_shared(),
            sync_interval: self.sync_interval(),
            segment_size: self.segment_size,
            size_limit: self.size_limit,
            spare_segments: self.spare_segments.into(),
            preallocate: self.preallocate.into(),
            queue_depth: self.queue_depth.into(),
            stall_limit: millis(self.stall_limit_ms),
            retry_policy: retry_policy(self.retries, self.store_deadline_s),
        }
    }

    pub fn service_limits(&self) -> ServiceLimits {
        let produce_size = if self.shipped { usize::MAX } else { self.produce_size as usize };
        ServiceLimits { store_latency: millis(self.store_latency_ms), produce_size }
    }

    pub fn region_options(&self) -> RegionOptions {
        let mut options = RegionOptions::default();
        if !self.shipped {
            options.memtable_size = self.memtable_size as usize;
            options.accept_missing_history = self.accept_missing_history && self.is_shared();
        }
        options
    }

    pub fn changed(&self, change: &Reconfiguration) -> Self {
        let Reconfiguration {
            noop_region,
            early_ack,
            absolute,
            segment_size,
            spare_segments,
            preallocate,
        } = *change;
        Self {
            noop_region,
            early_ack,
            absolute,
            segment_size,
            spare_segments,
            preallocate,
            ..self.clone()
        }
    }
}

/// New values for the settings of the same names.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reconfiguration {
    noop_region: u8,
    early_ack: bool,
    absolute: bool,
    segment_size: u64,
    spare_segments: u8,
    preallocate: u16,
}

impl From<Settings> for Reconfiguration {
    fn from(settings: Settings) -> Self {
        let Settings {
            noop_region,
            early_ack,
            absolute,
            segment_size,
            spare_segments,
            preallocate,
            ..
        } = settings;
        Self { noop_region, early_ack, absolute, segment_size, spare_segments, preallocate }
    }
}

/// A region is opened, or created, by the first operation that needs it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Op {
    /// The same rows to each region, in one batch. An abandoned call is cancelled if it is slow.
    Write {
        regions: Vec<u8>,
        rows: Vec<RowWrite>,
        abandon: bool,
    },
    Flush {
        region: u8,
        abandon: bool,
    },
    /// Takes one step of a compaction, so that other operations can fall between two steps.
    Compact {
        region: u8,
        abandon: bool,
    },
    /// Flushes the regions that say they are due.
    FlushDue,
    WaitDurable {
        region: u8,
    },
    Read {
        region: u8,
        key: u8,
    },
    /// Reads the log from this many entries before its end.
    Scan {
        region: u8,
        back: u8,
    },
    Reopen {
        region: u8,
    },
    Drop {
        region: u8,
    },
    /// Closes the log and starts the process again.
    Restart,
    /// Changes the settings, which the process reads when it next starts.
    Reconfigure(Reconfiguration),
    /// The other node opens every region, while this one goes on writing to each this many times.
    Handover {
        writes: u8,
    },
    /// An operator stops both nodes and deletes the log.
    Wipe,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RowWrite {
    pub key: u8,
    pub size: u32,
    pub delete: bool,
}

impl Op {
    pub fn regions(&self) -> &[u8] {
        match self {
            Self::Write { regions, .. } => regions,
            Self::Flush { region, .. }
            | Self::Compact { region, .. }
            | Self::WaitDurable { region }
            | Self::Read { region, .. }
            | Self::Scan { region, .. }
            | Self::Reopen { region }
            | Self::Drop { region } => std::slice::from_ref(region),
            _ => &[],
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { regions, rows, .. } => {
                for (index, region) in regions.iter().enumerate() {
                    write!(f, "{} region {region}", if index == 0 { "write" } else { " and" })?;
                }
                for RowWrite { key, size, delete } in rows {
                    match delete {
                        true => write!(f, ", delete k{key}")?,
                        false => write!(f, ", k{key} = {size} B")?,
                    }
                }
                if rows.is_empty() {
                    f.write_str(", no rows")?;
                }
            }
            Self::Flush { region, .. } => write!(f, "flush region {region}")?,
            Self::Compact { region, .. } => write!(f, "compact region {region} by one step")?,
            Self::FlushDue => f.write_str("flush the regions that are due")?,
            Self::WaitDurable { region } => write!(f, "wait until region {region} is durable")?,
            Self::Read { region, key } => write!(f, "read region {region}, then k{key}")?,
            Self::Scan { region, back } => {
                write!(f, "scan the log of region {region} from {back} back")?
            }
            Self::Reopen { region } => write!(f, "reopen region {region}")?,
            Self::Drop { region } => write!(f, "drop region {region}")?,
            Self::Restart => f.write_str("restart cleanly")?,
            Self::Reconfigure(change) => {
                let settings = serde_json::to_string(change).unwrap_or_default().replace('"', "");
                write!(f, "set {settings} for the next start")?
            }
            Self::Handover { writes } => {
                write!(f, "the other node takes over, while this one writes {writes} more times")?
            }
            Self::Wipe => f.write_str("wipe the log store")?,
        }
        match self {
            Self::Write { abandon: true, .. }
            | Self::Flush { abandon: true, .. }
            | Self::Compact { abandon: true, .. } => f.write_str(", giving up early"),
            _ => Ok(()),
        }
    }
}

pub fn shared_settings() -> impl Strategy<Value = Settings> {
    (settings(), one_of(&[Backend::Object, Backend::Broker]))
        .prop_map(|(settings, provider)| Settings { provider, ..settings })
}

/// Those of `wal`, with handovers among them. A wipe is excused, so only one run in 16 has one.
pub fn shared_operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let handovers = prop::collection::vec((any::<prop::sample::Index>(), 0..8_u8), 0..4);
    (operations(settings), handovers, 0..16, any::<prop::sample::Index>()).prop_map(
        |(mut ops, handovers, wipes, at)| {
            let handovers = handovers.into_iter().map(|(at, writes)| (at, Op::Handover { writes }));
            for (at, op) in handovers.chain((wipes == 0).then_some((at, Op::Wipe))) {
                ops.insert(at.index(ops.len() + 1), op);
            }
            ops
        },
    )
}

/// With the default options, one run in 30 has a write of a real size among the usual ones.
pub fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let (shipped, parts) =
        (settings.shipped, (one_in(30), one_of(REAL_SIZES), any::<prop::sample::Index>()));
    (usual_operations(settings.regions), parts).prop_map(move |(mut ops, (is_real, size, at))| {
        if shipped && is_real {
            // What comes after a large write reads it many times over, so little does.
            ops.truncate(20);
            let rows = vec![RowWrite { key: 0, size, delete: false }];
            ops.insert(
                at.index(ops.len() + 1),
                Op::Write { regions: vec![1], rows, abandon: false },
            );
        }
        ops
    })
}

fn usual_operations(regions: u8) -> impl Strategy<Value = Vec<Op>> {
    (one_of(&[1_u8, 4, 40]), one_of(&[20_u32, 700, 700, 9_000]), one_in(3)).prop_flat_map(
        move |(keys, size_max, one_size)| {
            let region = move || 1..=regions;
            // The product of two draws: mostly small, sometimes empty, now and then above a segment.
            // With records of one size, what a crash leaves behind lines up with what comes next.
            let parts = (0..keys, 0..=size_max, 0..=4_u32, 0..6_u8);
            let row = parts.prop_map(move |(key, size, scale, kind)| match one_size {
                true => RowWrite { key: key % 10, size: size_max, delete: false },
                false => RowWrite { key, size: size * scale / 4, delete: kind == 0 },
            });
            let write = |regions: RangeInclusive<usize>, rows: RangeInclusive<usize>, abandon| {
                (prop::collection::vec(region(), regions), prop::collection::vec(row.clone(), rows))
                    .prop_map(move |(mut regions, rows)| {
                        regions.sort_unstable();
                        regions.dedup();
                        Op::Write { regions, rows, abandon }
                    })
                    .boxed()
            };
            let scan = (region(), 0..12_u8).prop_map(|(region, back)| Op::Scan { region, back });
            let compact =
                (region(), one_in(8)).prop_map(|(region, abandon)| Op::Compact { region, abandon });
            swarm::operations(vec![
                (40, write(1..=1, 1..=1, false)),
                (10, write(1..=3, 0..=4, false)),
                (2, write(1..=2, 1..=2, true)),
                (8, region().prop_map(|region| Op::Flush { region, abandon: false }).boxed()),
                (1, region().prop_map(|region| Op::Flush { region, abandon: true }).boxed()),
                (3, Just(Op::FlushDue).boxed()),
                (4, compact.boxed()),
                (5, region().prop_map(|region| Op::WaitDurable { region }).boxed()),
                (3, (region(), 0..keys).prop_map(|(region, key)| Op::Read { region, key }).boxed()),
                (3, scan.boxed()),
                (2, region().prop_map(|region| Op::Reopen { region }).boxed()),
                (1, region().prop_map(|region| Op::Drop { region }).boxed()),
                (1, Just(Op::Restart).boxed()),
                (1, settings().prop_map(|other| Op::Reconfigure(other.into())).boxed()),
            ])
        },
    )
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    within("regions", settings.regions, 1..=REGIONS_MAX)?;
    within("queue_depth", settings.queue_depth, 1..=u16::MAX)?;
    within("sync_interval_ms", settings.sync_interval_ms, 0..=SYNC_INTERVAL_MAX_MS)?;
    within("store_deadline_s", settings.store_deadline_s, 1..=600)?;
    within("stall_limit_ms", settings.stall_limit_ms, 500..=u16::MAX)?;
    within("store_latency_ms", settings.store_latency_ms, 0..=100)?;
    within("produce_size", settings.produce_size, 600..=u32::MAX)?;
    for op in operations {
        let regions = match op {
            Op::Write { rows, .. }
                if rows.iter().map(|row| u64::from(row.size)).sum::<u64>()
                    > VALUE_SIZE_MAX.into() =>
            {
                return Err(format!("a write is above {VALUE_SIZE_MAX} bytes"));
            }
            Op::Handover { .. } | Op::Wipe if !settings.is_shared() => {
                return Err("a handover or a wipe needs a shared provider".to_owned());
            }
            Op::FlushDue | Op::Restart | Op::Reconfigure(_) | Op::Handover { .. } | Op::Wipe => {
                continue;
            }
            _ => op.regions(),
        };
        let known = regions.iter().all(|region| (1..=REGIONS_MAX).contains(region));
        if regions.is_empty() || !known || !regions.is_sorted_by(|a, b| a < b) {
            return Err(format!("regions must be from 1 to {REGIONS_MAX}, and ascend"));
        }
    }
    Ok(())
}
