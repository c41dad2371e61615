//! What each file system promises across a power loss. `docs/model.md` has the same table in words.

use serde::{Deserialize, Serialize};

/// What a file system promises across a power loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Profile {
    /// Only what POSIX promises: unsynced changes persist in any order, and a file's length can
    /// run ahead of its data and show garbage.
    Posix,
    /// Whatever ext4, XFS, btrfs or ZFS can do. Missing data reads as zeros, and the sync of a new file
    /// saves its name.
    #[default]
    Linux,
    /// ext4 with its default options. Directory operations keep their order, and an append can read as zeros.
    Ext4,
    /// XFS. A file's length waits for its last block, and the sync of an unchanged directory saves nothing.
    Xfs,
    /// btrfs. A sync saves the names that it needs, and no others.
    Btrfs,
    /// ZFS. Each file's changes keep their order, and a rename takes its file's data along.
    Zfs,
    /// Everything persists in program order, and any sync saves all that came before.
    Ordered,
}

impl Profile {
    /// A range of profiles, weakest first. Each permits every outcome of those after it.
    pub const ALL: &[Self] = &[Self::Posix, Self::Linux, Self::Ext4, Self::Ordered];
    /// The profiles of single file systems. Each lies between `Linux` and `Ordered`.
    pub const FILE_SYSTEMS: &[Self] = &[Self::Ext4, Self::Xfs, Self::Btrfs, Self::Zfs];

    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::Posix => "posix",
            Self::Linux => "linux",
            Self::Ext4 => "ext4",
            Self::Xfs => "xfs",
            Self::Btrfs => "btrfs",
            Self::Zfs => "zfs",
            Self::Ordered => "ordered",
        }
    }

    pub(crate) fn rules(self, edition: Edition) -> Rules {
        let linux = Rules {
            data: DataOrder::Any,
            names: NameOrder::Related,
            skips_passing_files: true,
            append: Append::Zeros,
            journals_lengths: false,
            cut_zeroes_tail: true,
            failed_sync_shows_garbage: false,
            file_sync: FileSync::OwnName,
            data_sync_saves_a_rename: false,
            dir_sync: DirSync::OwnEntries,
        };
        let ext4 = Rules {
            names: NameOrder::Program,
            journals_lengths: true,
            file_sync: FileSync::ThroughLastChange,
            dir_sync: DirSync::AllNames,
            ..linux
        };
        let latest = match self {
            Self::Posix => Rules {
                names: NameOrder::Any,
                append: Append::Garbage,
                failed_sync_shows_garbage: true,
                file_sync: FileSync::NoName,
                ..linux
            },
            Self::Linux => linux,
            Self::Ext4 => ext4,
            Self::Xfs => Rules {
                append: Append::LastBlockFirst,
                data_sync_saves_a_rename: true,
                dir_sync: DirSync::ThroughLastChange,
                ..ext4
            },
            Self::Btrfs => Rules {
                append: Append::LastBlockFirst,
                cut_zeroes_tail: false,
                data_sync_saves_a_rename: true,
                ..linux
            },
            Self::Zfs => Rules {
                data: DataOrder::WithinFile,
                journals_lengths: false,
                file_sync: FileSync::AllNames,
                ..ext4
            },
            Self::Ordered => Rules { data: DataOrder::Program, journals_lengths: false, ..ext4 },
        };
        let first = Rules {
            skips_passing_files: false,
            journals_lengths: false,
            cut_zeroes_tail: false,
            failed_sync_shows_garbage: true,
            ..latest
        };
        match (edition, self) {
            (Edition::First, Self::Ext4) => {
                Rules { append: Append::Prefix, file_sync: FileSync::ThroughAnyMove, ..first }
            }
            (Edition::First, Self::Posix | Self::Ordered) => first,
            _ => latest,
        }
    }
}

/// A version of the profiles' rules. A saved case names its images by the choices that those rules offer,
/// so it is always run under the edition that it was saved with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[doc(hidden)]
pub enum Edition {
    /// The edition of a case that names none.
    #[default]
    First,
    Second,
}

impl Edition {
    pub const LATEST: Self = Self::Second;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) data: DataOrder,
    pub(crate) names: NameOrder,
    /// Whether a name can persist without a file that was created under it and moved away in the meantime.
    pub(crate) skips_passing_files: bool,
    pub(crate) append: Append,
    /// Whether `set_len` and `allocate` persist in order with the directory operations.
    pub(crate) journals_lengths: bool,
    /// Whether a truncation can zero the rest of its last block, while the old length stays.
    pub(crate) cut_zeroes_tail: bool,
    pub(crate) failed_sync_shows_garbage: bool,
    pub(crate) file_sync: FileSync,
    /// Whether `fdatasync` saves a rename or a link of its file, as `fsync` does.
    pub(crate) data_sync_saves_a_rename: bool,
    pub(crate) dir_sync: DirSync,
}

/// The order in which the edits of files persist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DataOrder {
    Any,
    /// Each file keeps a prefix of its edits, with all of those that came before a rename which persists.
    WithinFile,
    /// The whole disk keeps a prefix of its changes, and any sync saves all that came before.
    Program,
}

/// The order in which directory operations persist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NameOrder {
    /// Only the changes of one name keep their order.
    Any,
    /// As `Any`, but within a directory a rename is atomic and removals keep their order. A name takes its
    /// new directory along.
    Related,
    Program,
}

/// What a file can show where its length has persisted and the appended data has not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Append {
    Garbage,
    Zeros,
    /// Zeros, but never in the last block.
    LastBlockFirst,
    /// Zeros, but only in a block that the file already had.
    Prefix,
}

/// The directory operations that a file's sync saves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileSync {
    NoName,
    OwnName,
    /// All of them up to the last change of the file's name or length.
    ThroughLastChange,
    /// All of them up to the file's last change of name, or the last move of any directory.
    ThroughAnyMove,
    AllNames,
}

/// The directory operations that a directory's sync saves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DirSync {
    OwnEntries,
    /// All of them up to the last one that touched this directory.
    ThroughLastChange,
    AllNames,
}
