//! `tokio::fs` on the node's disk. Relative paths start at its root.
//!
//! These are plain functions that return futures, so that each call knows its caller's line.

mod dir;
mod file;
mod open;
mod options;

use std::io::{self, ErrorKind};
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use crashlab_disk::Site;
use crashlab_env::{Env, OpenMode};
use futures_util::future::BoxFuture;

use super::running;
use crate::{SimEnv, SimFs};
use open::Open;

pub use dir::{DirEntry, FileType, Metadata, ReadDir, read_dir};
pub use file::File;
pub use options::OpenOptions;

/// Work that tokio does on another thread. Once it has begun, it goes on even if it is dropped.
struct OnThread<T: 'static> {
    fs: SimFs,
    work: Option<BoxFuture<'static, T>>,
    has_begun: bool,
}

impl<T> OnThread<T> {
    fn new(fs: SimFs, work: impl Future<Output = T> + Send + 'static) -> Self {
        Self { fs, work: Some(Box::pin(work)), has_begun: false }
    }
}

impl<T> Future for OnThread<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.has_begun = true;
        let polled = self.work.as_mut().map_or(Poll::Pending, |work| work.as_mut().poll(cx));
        self.work.take_if(|_| polled.is_ready());
        polled
    }
}

impl<T> Drop for OnThread<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take().filter(|_| self.has_begun && self.fs.0.is_alive()) {
            SimEnv::new(self.fs.0.clone()).launch(async move { drop(work.await) });
        }
    }
}

/// Makes a call on the node's disk, or on the real one outside a simulation.
#[track_caller]
fn call<A: Send, T: Send + 'static, R, S>(
    arguments: A,
    real: impl FnOnce(A) -> R + Send,
    simulated: impl FnOnce(SimFs, Site, A) -> S + Send,
) -> impl Future<Output = io::Result<T>> + Send
where
    R: Future<Output = io::Result<T>> + Send,
    S: Future<Output = io::Result<T>> + Send + 'static,
{
    let site = Location::caller();
    async move {
        match running().map(SimFs) {
            Some(fs) => OnThread::new(fs.clone(), simulated(fs, site, arguments)).await,
            None => real(arguments).await,
        }
    }
}

fn owned(path: impl AsRef<Path>) -> PathBuf {
    path.as_ref().to_owned()
}

async fn read_whole(fs: SimFs, site: Site, path: PathBuf) -> io::Result<Vec<u8>> {
    let file = fs.open_from(site, &path, OpenMode::Read).await?;
    let size = file.size_from(site).await?;
    Ok(file.read_from(site, 0, size as usize).await?.into())
}

async fn write_whole(fs: SimFs, site: Site, (path, contents): (PathBuf, Bytes)) -> io::Result<()> {
    let file = fs.open_from(site, &path, OpenMode::Truncate).await?;
    file.write_all_from(site, 0, contents).await
}

async fn metadata_of(fs: SimFs, site: Site, path: PathBuf) -> io::Result<Metadata> {
    Open::new(fs, site, path, OpenOptions::new().read(true)).await?.metadata(site).await
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> impl Future<Output = io::Result<Vec<u8>>> {
    call(owned(path), tokio::fs::read, read_whole)
}

#[track_caller]
pub fn read_to_string(path: impl AsRef<Path>) -> impl Future<Output = io::Result<String>> {
    call(owned(path), tokio::fs::read_to_string, async |fs, site, path| {
        io::read_to_string(&*read_whole(fs, site, path).await?)
    })
}

#[track_caller]
pub fn write(
    path: impl AsRef<Path>,
    contents: impl AsRef<[u8]>,
) -> impl Future<Output = io::Result<()>> {
    let arguments = (owned(path), Bytes::copy_from_slice(contents.as_ref()));
    call(arguments, |(path, contents)| tokio::fs::write(path, contents), write_whole)
}

#[track_caller]
pub fn copy(from: impl AsRef<Path>, to: impl AsRef<Path>) -> impl Future<Output = io::Result<u64>> {
    call(
        (owned(from), owned(to)),
        |(from, to)| tokio::fs::copy(from, to),
        async |fs: SimFs, site, (from, to)| {
            let contents = Bytes::from(read_whole(fs.clone(), site, from).await?);
            write_whole(fs, site, (to, contents.clone())).await.map(|()| contents.len() as u64)
        },
    )
}

#[track_caller]
pub fn rename(
    from: impl AsRef<Path>,
    to: impl AsRef<Path>,
) -> impl Future<Output = io::Result<()>> {
    call(
        (owned(from), owned(to)),
        |(from, to)| tokio::fs::rename(from, to),
        |fs, site, (from, to)| async move { fs.rename_from(site, &from, &to).await },
    )
}

#[track_caller]
pub fn metadata(path: impl AsRef<Path>) -> impl Future<Output = io::Result<Metadata>> {
    call(
        owned(path),
        |path| async { tokio::fs::metadata(path).await.map(Metadata::real) },
        metadata_of,
    )
}

#[track_caller]
pub fn try_exists(path: impl AsRef<Path>) -> impl Future<Output = io::Result<bool>> {
    call(owned(path), tokio::fs::try_exists, |fs, site, path| async move {
        match metadata_of(fs, site, path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    })
}

#[track_caller]
pub fn remove_file(path: impl AsRef<Path>) -> impl Future<Output = io::Result<()>> {
    call(owned(path), tokio::fs::remove_file, |fs, site, path| async move {
        fs.remove_from(site, &path, false).await
    })
}

#[track_caller]
pub fn create_dir(path: impl AsRef<Path>) -> impl Future<Output = io::Result<()>> {
    call(owned(path), tokio::fs::create_dir, |fs, site, path| async move {
        fs.create_dir_from(site, &path).await
    })
}

#[track_caller]
pub fn create_dir_all(path: impl AsRef<Path>) -> impl Future<Output = io::Result<()>> {
    call(owned(path), tokio::fs::create_dir_all, dir::create_all)
}

#[track_caller]
pub fn remove_dir(path: impl AsRef<Path>) -> impl Future<Output = io::Result<()>> {
    call(owned(path), tokio::fs::remove_dir, |fs, site, path| async move {
        fs.remove_from(site, &path, true).await
    })
}

#[track_caller]
pub fn remove_dir_all(path: impl AsRef<Path>) -> impl Future<Output = io::Result<()>> {
    call(owned(path), tokio::fs::remove_dir_all, dir::remove_all)
}
