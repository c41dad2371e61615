//! The traits of the seam again, in a form that can stand behind `dyn`: each future is boxed.
//!
//! Every implementation of a public trait gets its twin here, and [`DynEnv`](crate::DynEnv) holds
//! those. Their methods can be called without an import. Do not import them beside the public traits,
//! since the names would be ambiguous.
#![allow(missing_docs, reason = "each method is documented in the public trait of the same name")]
#![allow(clippy::needless_lifetimes, reason = "the macro gives every method the same lifetime")]

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::{
    Abort, Bug, CommitError, DirEntry, DynConnection, DynFile, DynFs, DynListener, DynLock,
    Instant, Limit, OpenMode, Probe,
};

type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;
type Call<'a, T = ()> = BoxFuture<'a, io::Result<T>>;

/// Declares a twin, and implements it for each type `T` with the public trait. In a body, `$this` is
/// that `T`. A body runs before its future is first polled, while the caller's line is still known.
macro_rules! twin {
    ($name:ident for $this:ident: $public:path {
        $(fn $method:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*
    }) => {
        pub trait $name: Send + Sync {
            $(#[track_caller] fn $method<'a>(&'a self, $($argument: $type),*) $(-> $output)?;)*
        }

        impl<T: $public> $name for T {
            $(fn $method<'a>(&'a self, $($argument: $type),*) $(-> $output)? {
                let $this = self;
                $body
            })*
        }
    };
}

twin!(Env for env: crate::Env {
    fn fs() -> &'a DynFs { crate::Env::fs(env) }
    fn net() -> &'a dyn Net { crate::Env::net(env) }
    fn now() -> Instant { crate::Env::now(env) }
    fn wall_clock() -> SystemTime { crate::Env::wall_clock(env) }
    fn sleep(duration: Duration) -> BoxFuture<'static, ()> {
        Box::pin(crate::Env::sleep(env, duration))
    }
    fn sleep_until(deadline: Instant) -> BoxFuture<'static, ()> {
        Box::pin(crate::Env::sleep_until(env, deadline))
    }
    fn launch(future: BoxFuture<'static, ()>) -> Abort { crate::Env::launch(env, future) }
    fn random() -> u64 { crate::Env::random(env) }
    fn probe(probe: Probe) { crate::Env::probe(env, probe) }
    fn buggify(probe: Probe) -> bool { crate::Env::buggify(env, probe) }
    fn limit(limit: Limit) -> usize { crate::Env::limit(env, limit) }
    fn planted(bug: Bug) -> bool { crate::Env::planted(env, bug) }
});

twin!(Fs for fs: crate::Fs {
    fn open(path: &'a Path, mode: OpenMode) -> Call<'a, DynFile> {
        let open = crate::Fs::open(fs, path, mode);
        Box::pin(async { Ok(Box::new(open.await?) as DynFile) })
    }
    fn create_dir(path: &'a Path) -> Call<'a> { Box::pin(crate::Fs::create_dir(fs, path)) }
    fn remove_file(path: &'a Path) -> Call<'a> { Box::pin(crate::Fs::remove_file(fs, path)) }
    fn remove_dir(path: &'a Path) -> Call<'a> { Box::pin(crate::Fs::remove_dir(fs, path)) }
    fn rename(from: &'a Path, to: &'a Path) -> Call<'a> { Box::pin(crate::Fs::rename(fs, from, to)) }
    fn list(path: &'a Path) -> Call<'a, Vec<DirEntry>> { Box::pin(crate::Fs::list(fs, path)) }
    fn sync_dir(path: &'a Path) -> Call<'a> { Box::pin(crate::Fs::sync_dir(fs, path)) }
    fn lock(path: &'a Path) -> Call<'a, DynLock> {
        let lock = crate::Fs::lock(fs, path);
        Box::pin(async { Ok(Box::new(lock.await?) as DynLock) })
    }
});

twin!(File for file: crate::File {
    fn size() -> Call<'a, u64> { Box::pin(crate::File::size(file)) }
    fn read_at(offset: u64, len: usize) -> Call<'a, Bytes> {
        Box::pin(crate::File::read_at(file, offset, len))
    }
    fn write_at(offset: u64, data: Bytes) -> Call<'a, usize> {
        Box::pin(crate::File::write_at(file, offset, data))
    }
    fn write_all_at(offset: u64, data: Bytes) -> Call<'a> {
        Box::pin(crate::File::write_all_at(file, offset, data))
    }
    fn write_and_sync(offset: u64, data: Bytes) -> BoxFuture<'a, Result<(), CommitError>> {
        Box::pin(crate::File::write_and_sync(file, offset, data))
    }
    fn sync() -> Call<'a> { Box::pin(crate::File::sync(file)) }
    fn set_len(len: u64) -> Call<'a> { Box::pin(crate::File::set_len(file, len)) }
    fn allocate(len: u64) -> Call<'a> { Box::pin(crate::File::allocate(file, len)) }
});

twin!(Net for net: crate::Net {
    fn listen(address: &'a str) -> Call<'a, DynListener> {
        Box::pin(async { Ok(Box::new(crate::Net::listen(net, address).await?) as DynListener) })
    }
    fn connect(address: &'a str) -> Call<'a, DynConnection> {
        Box::pin(async { Ok(Box::new(crate::Net::connect(net, address).await?) as DynConnection) })
    }
});

twin!(Connection for connection: crate::Connection {
    fn send(frame: Bytes) -> Call<'a> { Box::pin(crate::Connection::send(connection, frame)) }
    fn receive() -> Call<'a, Option<Bytes>> { Box::pin(crate::Connection::receive(connection)) }
});

// `accept` takes `&mut self`, so this twin is written out.
pub trait Listener: Send + Sync {
    fn address(&self) -> &str;
    fn accept(&mut self) -> Call<'_, DynConnection>;
}

impl<T: crate::Listener<Connection: crate::Connection>> Listener for T {
    fn address(&self) -> &str {
        crate::Listener::address(self)
    }

    fn accept(&mut self) -> Call<'_, DynConnection> {
        Box::pin(async { Ok(Box::new(crate::Listener::accept(self).await?) as DynConnection) })
    }
}
