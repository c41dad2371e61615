//! tokio's `File`, with its traps. A write returns at once and is made in the background. Its error comes
//! from the next write or flush, and never from `sync_all`.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind, SeekFrom};
use std::panic::Location;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use crashlab_disk::{Site, SyncKind};
use crashlab_env::Env;
use crashlab_harness::record::Stack;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncSeek, AsyncWrite, ReadBuf};
use tokio::sync::{Mutex, oneshot};

use super::{Metadata, OnThread, Open, OpenOptions};
use crate::SimEnv;

/// The most that tokio reads or writes in one call.
const CALL_SIZE_MAX: usize = 2 << 20;

pub struct File(Kind);

enum Kind {
    Real(tokio::fs::File),
    Simulated(Arc<Open>, Mutex<Calls>),
}

/// The calls of one handle that are under way.
#[derive(Default)]
struct Calls {
    write: Option<oneshot::Receiver<io::Result<()>>>,
    /// The error of a write that has ended, if nobody has been told.
    write_error: Option<io::Error>,
    read: Option<BoxFuture<'static, io::Result<Bytes>>>,
    seek: Option<BoxFuture<'static, io::Result<u64>>>,
}

impl Calls {
    fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(write) = &mut self.write {
            self.write_error =
                ready!(write.poll_unpin(cx)).unwrap_or(Err(ErrorKind::Other.into())).err();
            self.write = None;
        }
        Poll::Ready(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_written(cx).map(|()| self.write_error.take().map_or(Ok(()), Err))
    }

    /// Gives the new position, if there was a seek.
    fn poll_seek(&mut self, cx: &mut Context<'_>) -> Poll<Option<io::Result<u64>>> {
        ready!(self.poll_written(cx));
        let Some(seek) = &mut self.seek else { return Poll::Ready(None) };
        let position = ready!(seek.poll_unpin(cx));
        self.seek = None;
        Poll::Ready(Some(position))
    }
}

/// Makes a call once the handle's write has ended.
async fn after_write<T, F>(
    open: &Arc<Open>,
    calls: &Mutex<Calls>,
    call: impl FnOnce(Arc<Open>) -> F,
) -> T
where
    T: 'static,
    F: Future<Output = T> + Send + 'static,
{
    let mut calls = calls.lock().await;
    poll_fn(|cx| calls.poll_written(cx)).await;
    calls.read = None;
    OnThread::new(open.fs.clone(), call(open.clone())).await
}

impl File {
    pub(super) fn simulated(open: Open) -> Self {
        Self(Kind::Simulated(open.into(), Mutex::default()))
    }

    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> impl Future<Output = io::Result<Self>> {
        Self::options().read(true).open(path)
    }

    #[track_caller]
    pub fn create(path: impl AsRef<Path>) -> impl Future<Output = io::Result<Self>> {
        Self::options().write(true).create(true).truncate(true).open(path)
    }

    #[track_caller]
    pub fn create_new(path: impl AsRef<Path>) -> impl Future<Output = io::Result<Self>> {
        Self::options().read(true).write(true).create_new(true).open(path)
    }

    pub fn options() -> OpenOptions {
        OpenOptions::new()
    }

    pub fn from_std(file: std::fs::File) -> Self {
        tokio::fs::File::from_std(file).into()
    }

    #[track_caller]
    pub fn sync_all(&self) -> impl Future<Output = io::Result<()>> {
        self.sync(Location::caller(), SyncKind::All)
    }

    #[track_caller]
    pub fn sync_data(&self) -> impl Future<Output = io::Result<()>> {
        self.sync(Location::caller(), SyncKind::Data)
    }

    async fn sync(&self, site: Site, kind: SyncKind) -> io::Result<()> {
        match &self.0 {
            Kind::Real(file) if kind == SyncKind::All => file.sync_all().await,
            Kind::Real(file) => file.sync_data().await,
            Kind::Simulated(open, calls) => {
                after_write(open, calls, |open| async move { open.sync(site, kind).await }).await
            }
        }
    }

    #[track_caller]
    pub fn set_len(&self, len: u64) -> impl Future<Output = io::Result<()>> {
        let site = Location::caller();
        async move {
            match &self.0 {
                Kind::Real(file) => file.set_len(len).await,
                Kind::Simulated(open, calls) => {
                    after_write(open, calls, |open| async move { open.set_len(site, len).await })
                        .await
                }
            }
        }
    }

    /// As in tokio, it does not wait for a write that is under way.
    #[track_caller]
    pub fn metadata(&self) -> impl Future<Output = io::Result<Metadata>> {
        let site = Location::caller();
        async move {
            match &self.0 {
                Kind::Real(file) => file.metadata().await.map(Metadata::real),
                Kind::Simulated(open, _) => open.metadata(site).await,
            }
        }
    }

    pub async fn try_clone(&self) -> io::Result<Self> {
        match &self.0 {
            Kind::Real(file) => file.try_clone().await.map(Self::from),
            Kind::Simulated(open, calls) => {
                after_write(open, calls, |open| async {
                    Ok(Self(Kind::Simulated(open, Mutex::default())))
                })
                .await
            }
        }
    }
}

impl From<tokio::fs::File> for File {
    fn from(file: tokio::fs::File) -> Self {
        Self(Kind::Real(file))
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("File").finish_non_exhaustive()
    }
}

impl AsyncRead for File {
    #[track_caller]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (open, calls) = match &mut self.0 {
            Kind::Real(file) => return Pin::new(file).poll_read(cx, buffer),
            Kind::Simulated(open, calls) => (open, calls.get_mut()),
        };
        ready!(calls.poll_seek(cx));
        let (site, len) = (Location::caller(), buffer.remaining().min(CALL_SIZE_MAX));
        let read = calls.read.get_or_insert_with(|| {
            let open = open.clone();
            Box::pin(async move { open.read(site, len).await })
        });
        let data = ready!(read.poll_unpin(cx));
        calls.read = None;
        Poll::Ready(data.map(|data| {
            let count = data.len().min(len);
            buffer.put_slice(&data[..count]);
            open.advance(count);
        }))
    }
}

impl AsyncWrite for File {
    #[track_caller]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let (open, calls) = match &mut self.0 {
            Kind::Real(file) => return Pin::new(file).poll_write(cx, data),
            Kind::Simulated(open, calls) => (open.clone(), calls.get_mut()),
        };
        ready!(calls.poll_seek(cx));
        ready!(calls.poll_flush(cx))?;
        let (env, data) = (
            SimEnv::new(open.fs.0.clone()),
            Bytes::copy_from_slice(&data[..data.len().min(CALL_SIZE_MAX)]),
        );
        // The caller is one of tokio's adapters, so only the stack leads to the user's line.
        let origin = (Location::caller(), env.world().is_recording().then(Stack::capture));
        let (count, (sender, receiver)) = (data.len(), oneshot::channel());
        (calls.read, calls.write) = (None, Some(receiver));
        env.launch(async move { _ = sender.send(open.write_all(origin, data).await) });
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.0 {
            Kind::Real(file) => Pin::new(file).poll_flush(cx),
            Kind::Simulated(_, calls) => calls.get_mut().poll_flush(cx),
        }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl AsyncSeek for File {
    #[track_caller]
    fn start_seek(mut self: Pin<&mut Self>, to: SeekFrom) -> io::Result<()> {
        let (open, calls) = match &mut self.0 {
            Kind::Real(file) => return Pin::new(file).start_seek(to),
            Kind::Simulated(open, calls) => (open.clone(), calls.get_mut()),
        };
        if calls.write.is_some() || calls.seek.is_some() {
            return Err(io::Error::other("another operation on the file is under way"));
        }
        let site = Location::caller();
        calls.read = None;
        calls.seek = Some(Box::pin(async move { open.seek(site, to).await }));
        Ok(())
    }

    fn poll_complete(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        match &mut self.0 {
            Kind::Real(file) => Pin::new(file).poll_complete(cx),
            Kind::Simulated(open, calls) => {
                calls.get_mut().poll_seek(cx).map(|seek| seek.unwrap_or(Ok(open.position())))
            }
        }
    }
}
