//! A disk call as data, and the hook that sees each call before it takes effect.

use std::ops::Range;
use std::path::PathBuf;
use std::{fmt, io};

use parking_lot::MutexGuard;

use crate::random::hash_of;
use crate::{Site, path_pattern};

/// What a call does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[doc(hidden)]
pub enum Action {
    /// Opens a file that must exist.
    Open,
    /// Opens a file, and may create or truncate it.
    Create,
    CreateDir,
    RemoveFile,
    RemoveDir,
    RenameTo(PathBuf),
    ExchangeWith(PathBuf),
    /// Gives the file this further name.
    LinkAs(PathBuf),
    SymlinkTo(PathBuf),
    CreateUnnamed,
    SetMode(u32),
    SetTimes,
    Close,
    List,
    SyncDir,
    Lock,
    Size,
    Read(Range<u64>),
    Write(Range<u64>),
    Sync,
    SyncRange(Range<u64>),
    SyncEverything,
    SetLen(u64),
    Allocate(u64),
}

impl Action {
    pub fn open(mode: super::OpenMode) -> Self {
        use super::OpenMode::{Read, Write};
        if matches!(mode, Read | Write) { Self::Open } else { Self::Create }
    }

    pub fn read(offset: u64, len: usize) -> Self {
        Self::Read(offset..offset.saturating_add(len as u64))
    }

    pub fn write(offset: u64, len: usize) -> Self {
        Self::Write(offset..offset.saturating_add(len as u64))
    }

    pub fn is_sync(&self) -> bool {
        matches!(self, Self::Sync | Self::SyncDir | Self::SyncRange(_) | Self::SyncEverything)
    }

    /// Whether it leaves the disk as it was.
    pub fn only_reads(&self) -> bool {
        matches!(self, Self::Open | Self::List | Self::Size | Self::Read(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Call {
    pub action: Action,
    /// An open file goes by its latest name.
    pub path: String,
}

impl Call {
    /// A hash that calls share if they do the same kind of thing to the same kind of file.
    pub fn likeness(&self) -> u64 {
        hash_of((std::mem::discriminant(&self.action), path_pattern(&self.path)))
    }
}

/// Saved explorer cases hold these words, and compare them when they are replayed.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.path;
        match &self.action {
            Action::Open | Action::Create => write!(f, "open {path}"),
            Action::CreateDir => write!(f, "create_dir {path}"),
            Action::RemoveFile => write!(f, "remove_file {path}"),
            Action::RemoveDir => write!(f, "remove_dir {path}"),
            Action::RenameTo(to) => write!(f, "rename {path} to {}", to.display()),
            Action::ExchangeWith(other) => write!(f, "exchange {path} and {}", other.display()),
            Action::LinkAs(name) => write!(f, "link {path} as {}", name.display()),
            Action::SymlinkTo(target) => write!(f, "symlink {path} to {}", target.display()),
            Action::CreateUnnamed => write!(f, "create an unnamed file"),
            Action::SetMode(mode) => write!(f, "set_mode {path} {mode:o}"),
            Action::SetTimes => write!(f, "set_times {path}"),
            Action::Close => write!(f, "close {path}"),
            Action::SyncRange(range) => write!(f, "sync {path} {range:?}"),
            Action::SyncEverything => write!(f, "sync everything"),
            Action::List => write!(f, "list {path}"),
            Action::SyncDir => write!(f, "sync_dir {path}"),
            Action::Lock => write!(f, "lock {path}"),
            Action::Size => write!(f, "size of {path}"),
            Action::Read(range) if range.end == u64::MAX => write!(f, "read {path}"),
            Action::Read(range) => write!(f, "read {path} {range:?}"),
            Action::Write(range) => write!(f, "write {path} {range:?}"),
            Action::Sync => write!(f, "sync {path}"),
            Action::SetLen(len) => write!(f, "set_len {path} 0..{len}"),
            Action::Allocate(len) => write!(f, "allocate {path} 0..{len}"),
        }
    }
}

/// Held until a call has had its effect, so that the calls of threads do not overlap.
#[doc(hidden)]
pub type Turn<'a> = MutexGuard<'a, ()>;

/// Sees each blocking call of a process.
#[doc(hidden)]
pub trait Tap: Send + Sync {
    /// An error fails the call, which then has no effect.
    fn before(&self, call: Call, site: Site) -> io::Result<Turn<'_>>;
}
