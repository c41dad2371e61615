//! The file system, with POSIX's promises and no more: nothing is durable until it is synced, and
//! a name is durable only once its directory is.
//!
//! The methods are plain functions that return futures, so that `#[track_caller]` gives the
//! simulator the line behind each call. Dropping a future does not undo its call.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use bytes::Bytes;

/// Names and directories.
pub trait Fs: Clone + Send + Sync + 'static {
    /// An open file.
    type File: File;
    /// A held lock, released on drop or when the process dies.
    type Lock: Send + Sync + 'static;

    /// Opens a regular file.
    #[track_caller]
    fn open(
        &self,
        path: &Path,
        mode: OpenMode,
    ) -> impl Future<Output = io::Result<Self::File>> + Send;

    /// Creates one directory, whose parent must exist.
    #[track_caller]
    fn create_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes a file's name. Open handles keep working.
    #[track_caller]
    fn remove_file(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send;

    /// Removes an empty directory.
    #[track_caller]
    fn remove_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send;

    /// Moves a name, replacing `to`. After a crash `from` may linger as a second name of the
    /// same file, so never write through a temporary name that was found lying around.
    #[track_caller]
    fn rename(&self, from: &Path, to: &Path) -> impl Future<Output = io::Result<()>> + Send;

    /// A directory's entries, sorted by name.
    #[track_caller]
    fn list(&self, path: &Path) -> impl Future<Output = io::Result<Vec<DirEntry>>> + Send;

    /// Makes a directory's own entries durable.
    #[track_caller]
    fn sync_dir(&self, path: &Path) -> impl Future<Output = io::Result<()>> + Send;

    /// Takes an exclusive advisory lock on a file, creating it if need be. Fails with
    /// [`io::ErrorKind::WouldBlock`] while anyone else holds it.
    #[track_caller]
    fn lock(&self, path: &Path) -> impl Future<Output = io::Result<Self::Lock>> + Send;
}

/// An open file. Every call is positional, so a handle can be shared.
pub trait File: Send + Sync + 'static {
    /// The file's length in bytes.
    #[track_caller]
    fn size(&self) -> impl Future<Output = io::Result<u64>> + Send;

    /// Reads `len` bytes, or fewer only where the file ends.
    #[track_caller]
    fn read_at(&self, offset: u64, len: usize) -> impl Future<Output = io::Result<Bytes>> + Send;

    /// Writes a prefix of `data` and returns its length, as `pwrite` does.
    #[track_caller]
    fn write_at(&self, offset: u64, data: Bytes) -> impl Future<Output = io::Result<usize>> + Send;

    /// Writes all of `data`. After an error any prefix of it may have been written.
    #[track_caller]
    fn write_all_at(&self, offset: u64, data: Bytes)
    -> impl Future<Output = io::Result<()>> + Send;

    /// [`write_all_at`](Self::write_all_at), then [`sync`](Self::sync), for the price of one hop
    /// to a blocking thread.
    #[track_caller]
    fn write_and_sync(
        &self,
        offset: u64,
        data: Bytes,
    ) -> impl Future<Output = Result<(), CommitError>> + Send;

    /// Makes the data and length durable, as `fdatasync` does.
    ///
    /// A failure is final. The kernel may drop the unwritten pages while reads still show them,
    /// and a second sync then succeeds without writing them.
    #[track_caller]
    fn sync(&self) -> impl Future<Output = io::Result<()>> + Send;

    /// Truncates the file, or extends it with zeros.
    #[track_caller]
    fn set_len(&self, len: u64) -> impl Future<Output = io::Result<()>> + Send;

    /// Reserves space for the first `len` bytes, extending the file if it is shorter.
    #[track_caller]
    fn allocate(&self, len: u64) -> impl Future<Output = io::Result<()>> + Send;
}

/// How [`Fs::open`] treats the file. All but `Read` allow reading and writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OpenMode {
    /// The file must exist, and is only read.
    Read,
    /// The file must exist.
    Write,
    /// The file is created if it is absent.
    Create,
    /// The file must not exist.
    CreateNew,
    /// The file is created if it is absent, and emptied otherwise.
    Truncate,
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct DirEntry {
    /// The name, without its directory.
    pub name: OsString,
    /// Whether it names a directory.
    pub is_dir: bool,
}

impl DirEntry {
    /// An entry, for implementations of [`Fs::list`].
    pub fn new(name: OsString, is_dir: bool) -> Self {
        Self { name, is_dir }
    }
}

/// Which half of [`File::write_and_sync`] failed. Only a failed write can be repaired.
#[derive(Debug, thiserror::Error)]
pub enum CommitError {
    /// The write failed, and no sync was tried.
    #[error("write failed: {0}")]
    Write(io::Error),
    /// The write succeeded and the sync failed.
    #[error("sync failed: {0}")]
    Sync(io::Error),
}

impl From<CommitError> for io::Error {
    fn from(error: CommitError) -> Self {
        match error {
            CommitError::Write(error) | CommitError::Sync(error) => error,
        }
    }
}
