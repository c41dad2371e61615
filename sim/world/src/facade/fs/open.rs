//! An open file or directory as the kernel sees it, with the position that all clones of a handle share.

use std::io::{self, ErrorKind, SeekFrom};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::{Buf, Bytes};
use crashlab_disk::{Site, SyncKind};
use crashlab_env::OpenMode;
use crashlab_harness::record::Stack;

use super::{Metadata, OpenOptions};
use crate::fs::{SimFile, SimFs};

#[derive(Debug)]
pub(super) struct Open {
    pub(super) fs: SimFs,
    path: PathBuf,
    /// It is `None` for a directory.
    file: Option<SimFile>,
    options: OpenOptions,
    position: AtomicU64,
}

impl Open {
    pub(super) async fn new(
        fs: SimFs,
        site: Site,
        path: PathBuf,
        options: &OpenOptions,
    ) -> io::Result<Self> {
        let mode = options.open_mode()?;
        // Opening a directory is how a program syncs it, so that must not be recorded as a failed call.
        let is_dir = mode == OpenMode::Read && fs.0.mount.is_dir(&path);
        let file = if is_dir { None } else { Some(fs.open_from(site, &path, mode).await?) };
        let open = Self { fs, path, file, options: options.clone(), position: 0.into() };
        if options.truncate && mode == OpenMode::Write {
            open.set_len(site, 0).await?;
        }
        Ok(open)
    }

    /// The file, if it was opened with the access that is needed.
    fn file(&self, is_allowed: bool) -> io::Result<&SimFile> {
        if !is_allowed {
            return Err(io::Error::from_raw_os_error(libc::EBADF));
        }
        Ok(self.file.as_ref().ok_or(ErrorKind::IsADirectory)?)
    }

    fn is_writable(&self) -> bool {
        self.options.write || self.options.append
    }

    pub(super) fn position(&self) -> u64 {
        self.position.load(Ordering::Relaxed)
    }

    pub(super) fn advance(&self, count: usize) {
        self.position.fetch_add(count as u64, Ordering::Relaxed);
    }

    /// Leaves the position where it is, since the caller may never take the bytes.
    pub(super) async fn read(&self, site: Site, len: usize) -> io::Result<Bytes> {
        self.file(self.options.read)?.read_from(site, self.position(), len).await
    }

    pub(super) async fn write_all(
        &self,
        origin: (Site, Option<Stack>),
        mut data: Bytes,
    ) -> io::Result<()> {
        while !data.is_empty() {
            let offset = (!self.options.append).then(|| self.position());
            let written = self
                .file(self.is_writable())?
                .write_for(origin.clone(), offset, data.clone())
                .await?;
            self.position.store(written.end, Ordering::Relaxed);
            data.advance((written.end - written.start) as usize);
        }
        Ok(())
    }

    pub(super) async fn seek(&self, site: Site, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(by) => self.position().checked_add_signed(by),
            SeekFrom::End(by) => self.metadata(site).await?.len().checked_add_signed(by),
        };
        let position =
            position.filter(|at| i64::try_from(*at).is_ok()).ok_or(ErrorKind::InvalidInput)?;
        self.position.store(position, Ordering::Relaxed);
        Ok(position)
    }

    pub(super) async fn sync(&self, site: Site, kind: SyncKind) -> io::Result<()> {
        match &self.file {
            Some(file) => file.sync_from(site, kind).await,
            None => self.fs.sync_dir_from(site, &self.path).await,
        }
    }

    pub(super) async fn set_len(&self, site: Site, len: u64) -> io::Result<()> {
        self.file(self.is_writable())
            .map_err(|_| ErrorKind::InvalidInput)?
            .set_len_from(site, len)
            .await
    }

    pub(super) async fn metadata(&self, site: Site) -> io::Result<Metadata> {
        Ok(Metadata::simulated(match &self.file {
            Some(file) => Some(file.size_from(site).await?),
            None => None,
        }))
    }
}
