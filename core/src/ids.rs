//! Numbers that must not be mistaken for one another.

use std::fmt;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

ids! {
    /// A region: one single-writer shard.
    RegionId;
    /// A position in one region's log. Entries count from 1, so 0 means "before any".
    EntryId;
    /// Drawn at random when a log store is first written, to tell it from its replacement.
    StoreId;
    /// One incarnation of a capture. It is the number of its lease, so it is never reused.
    CaptureId;
    /// A data node. The numbers need not be consecutive.
    NodeId;
    /// A physical table. Each partition of a partitioned table is one.
    TableId;
    /// A commit timestamp: Unix milliseconds shifted left by 18 bits, plus a counter.
    Ts;
}

impl Ts {
    /// After every commit.
    pub const MAX: Self = Self(u64::MAX);

    /// The first timestamp of a millisecond.
    pub const fn from_millis(unix_millis: u64) -> Self {
        Self(unix_millis << 18)
    }

    /// Its time, in Unix milliseconds.
    pub const fn millis(self) -> u64 {
        self.0 >> 18
    }

    /// The timestamp just before this one.
    pub const fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

impl EntryId {
    /// After every entry.
    pub const MAX: Self = Self(u64::MAX);

    /// The id after this one.
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}
