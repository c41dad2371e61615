//! The scenario's settings and operations, and how they are drawn.

use crashlab_core::region::RegionOptions;
use proptest::prelude::*;

use crate::fixtures::storage::{Backend, Tuning};
use crate::models::within;
use crate::prelude::*;
use crate::suites::swarm::{self, one_of};

/// With more, converging on the slowest disk would not fit the scenario's limit.
const REGIONS_MAX: u8 = 16;
const VALUE_SIZE_MAX: u32 = 1 << 20;
const SYNC_INTERVAL_MAX_MS: u32 = 10_000;

settings! {
    /// Operations are drawn over regions 1 to this.
    regions: u8 = 4,
    /// The region with the Noop provider, or 0.
    noop_region: u8 = 0,
    provider: Backend = Backend::Local,
    early_ack: bool = false,
    sync_interval_ms: u32 = 5_000,
    segment_size: u64 = 1 << 20,
    size_limit: u64 = 1 << 20,
    spare_segments: u8 = 0,
    preallocate: u16 = 0,
    queue_depth: u16 = 64,
    memtable_size: u32 = 1 << 20,
    retries: u8 = 0,
}

impl Settings {
    pub fn provider(&self, region: RegionId) -> Provider {
        if region.0 == u64::from(self.noop_region) {
            Provider::Noop
        } else {
            self.provider.provider()
        }
    }

    pub fn is_logged(&self, region: RegionId) -> bool {
        self.provider(region) != Provider::Noop
    }

    pub fn sync_interval(&self) -> Duration {
        Duration::from_millis(self.sync_interval_ms.into())
    }

    pub fn is_shared(&self) -> bool {
        self.provider != Backend::Local
    }

    /// Whether an acknowledged write is not yet a promise. A broker has no such mode.
    pub fn acks_early(&self) -> bool {
        self.early_ack && self.provider != Backend::Broker
    }

    pub fn tuning(&self) -> Tuning {
        let Self { provider, early_ack, segment_size, size_limit, retries, .. } = *self;
        let (spare_segments, queue_depth) = (self.spare_segments.into(), self.queue_depth.into());
        let sync_interval = self.sync_interval();
        Tuning {
            provider,
            early_ack,
            sync_interval,
            segment_size,
            size_limit,
            spare_segments,
            preallocate: self.preallocate.into(),
            queue_depth,
            retries,
        }
    }

    pub fn region_options(&self) -> RegionOptions {
        let mut options = RegionOptions::default();
        options.memtable_size = self.memtable_size as usize;
        options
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
            | Self::WaitDurable { region }
            | Self::Read { region, .. }
            | Self::Scan { region, .. }
            | Self::Reopen { region }
            | Self::Drop { region } => std::slice::from_ref(region),
            Self::FlushDue | Self::Restart | Self::Handover { .. } | Self::Wipe => &[],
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
            Self::FlushDue => f.write_str("flush the regions that are due")?,
            Self::WaitDurable { region } => write!(f, "wait until region {region} is durable")?,
            Self::Read { region, key } => write!(f, "read region {region}, then k{key}")?,
            Self::Scan { region, back } => {
                write!(f, "scan the log of region {region} from {back} back")?
            }
            Self::Reopen { region } => write!(f, "reopen region {region}")?,
            Self::Drop { region } => write!(f, "drop region {region}")?,
            Self::Restart => f.write_str("restart cleanly")?,
            Self::Handover { writes } => {
                write!(f, "the other node takes over, while this one writes {writes} more times")?
            }
            Self::Wipe => f.write_str("wipe the log store")?,
        }
        match self {
            Self::Write { abandon: true, .. } | Self::Flush { abandon: true, .. } => {
                f.write_str(", giving up early")
            }
            _ => Ok(()),
        }
    }
}

prop_compose! {
    pub fn settings()(
        regions in 1..=4_u8,
        noop_region in one_of(&[0, 0, 0, 0, 1, 2]),
        early_ack in any::<bool>(),
        sync_interval_ms in one_of(&[1, 10, 5_000]),
        segment_size in one_of(&[512, 512, 2_048, 8_192, 65_536]),
        size_limit in one_of(&[1_024, 8_192, 1 << 20]),
        spare_segments in 0..=2_u8,
        queue_depth in one_of(&[1, 2, 64]),
        memtable_size in one_of(&[1, 1_024, 1 << 20]),
        preallocate in one_of(&[0, 0, 1_024, 8_192]),
    ) -> Settings {
        Settings {
            regions,
            noop_region,
            early_ack,
            sync_interval_ms,
            segment_size,
            size_limit,
            spare_segments,
            queue_depth,
            memtable_size,
            preallocate,
            ..Settings::default()
        }
    }
}

pub fn shared_settings() -> impl Strategy<Value = Settings> {
    (settings(), one_of(&[Backend::Object, Backend::Broker]), one_of(&[0, 1, 4]))
        .prop_map(|(settings, provider, retries)| Settings { provider, retries, ..settings })
}

/// Those of `wal`, with handovers among them. A wipe is excused, so only one run in 12 has one.
pub fn shared_operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let handovers = prop::collection::vec((any::<prop::sample::Index>(), 0..8_u8), 0..4);
    (operations(settings), handovers, 0..12, any::<prop::sample::Index>()).prop_map(
        |(mut ops, handovers, wipes, at)| {
            let handovers = handovers.into_iter().map(|(at, writes)| (at, Op::Handover { writes }));
            for (at, op) in handovers.chain((wipes == 0).then_some((at, Op::Wipe))) {
                ops.insert(at.index(ops.len() + 1), op);
            }
            ops
        },
    )
}

pub fn operations(settings: &Settings) -> impl Strategy<Value = Vec<Op>> + use<> {
    let regions = settings.regions;
    (one_of(&[1_u8, 4, 40]), one_of(&[20_u32, 700, 700, 9_000])).prop_flat_map(
        move |(keys, size_max)| {
            let region = move || 1..=regions;
            // The product of two draws: mostly small, sometimes empty, now and then above a segment.
            let row =
                (0..keys, 0..=size_max, 0..=4_u32, 0..6_u8).prop_map(|(key, size, scale, kind)| {
                    RowWrite { key, size: size * scale / 4, delete: kind == 0 }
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
            swarm::operations(vec![
                (40, write(1..=1, 1..=1, false)),
                (10, write(1..=3, 0..=4, false)),
                (2, write(1..=2, 1..=2, true)),
                (8, region().prop_map(|region| Op::Flush { region, abandon: false }).boxed()),
                (1, region().prop_map(|region| Op::Flush { region, abandon: true }).boxed()),
                (3, Just(Op::FlushDue).boxed()),
                (5, region().prop_map(|region| Op::WaitDurable { region }).boxed()),
                (3, (region(), 0..keys).prop_map(|(region, key)| Op::Read { region, key }).boxed()),
                (3, scan.boxed()),
                (2, region().prop_map(|region| Op::Reopen { region }).boxed()),
                (1, region().prop_map(|region| Op::Drop { region }).boxed()),
                (1, Just(Op::Restart).boxed()),
            ])
        },
    )
}

pub fn validate(settings: &Settings, operations: &[&Op]) -> Result<(), String> {
    within("regions", settings.regions, 1..=REGIONS_MAX)?;
    within("queue_depth", settings.queue_depth, 1..=u16::MAX)?;
    within("sync_interval_ms", settings.sync_interval_ms, 0..=SYNC_INTERVAL_MAX_MS)?;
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
            Op::FlushDue | Op::Restart | Op::Handover { .. } | Op::Wipe => continue,
            _ => op.regions(),
        };
        let known = regions.iter().all(|region| (1..=REGIONS_MAX).contains(region));
        if regions.is_empty() || !known || !regions.is_sorted_by(|a, b| a < b) {
            return Err(format!("regions must be from 1 to {REGIONS_MAX}, and ascend"));
        }
    }
    Ok(())
}
