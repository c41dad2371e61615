//! The seam, for real: [`crashlab_env::Env`] on tokio and the kernel's files and TCP (Unix).
//!
//! The four hooks keep their defaults here, so no probe counts and no bug can be planted. The features
//! `etcd`, `s3` and `kafka` add a client for each service.

mod cipher;
mod commit;
#[cfg(feature = "etcd")]
pub mod etcd;
mod fs;
#[cfg(feature = "kafka")]
pub mod kafka;
mod net;
#[cfg(feature = "s3")]
pub mod s3;

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crashlab_env::{Abort, Env, Instant};
use parking_lot::Mutex;
use rand_chacha::ChaCha20Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use tokio::runtime::Handle;

use fs::RealFs;
use net::RealNet;
pub use net::TOKEN_SIZE_MAX;

/// Further than any process lives, and near enough for the system clock's arithmetic.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// This process and its machine.
#[derive(Clone, Debug)]
pub struct RealEnv {
    runtime: Handle,
    fs: RealFs,
    net: RealNet,
    origin: tokio::time::Instant,
    random: Arc<Mutex<ChaCha20Rng>>,
}

impl RealEnv {
    /// An environment on the current tokio runtime, which needs its timer and I/O enabled.
    /// Fails outside a runtime, or if the system gives no randomness.
    pub fn new() -> io::Result<Self> {
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self {
            fs: RealFs::new(runtime.clone()),
            net: RealNet::default(),
            runtime,
            origin: tokio::time::Instant::now(),
            random: Arc::new(Mutex::new(ChaCha20Rng::from_seed(seed))),
        })
    }

    /// Makes its listeners take only peers with this token, and lets them use any address. The key of
    /// each connection comes from it, so it should be long and random. It has from 1 to [`TOKEN_SIZE_MAX`] bytes.
    pub fn with_token(self, token: &str) -> io::Result<Self> {
        if !(1..=TOKEN_SIZE_MAX).contains(&token.len()) {
            let reason = format!("a token has from 1 to {TOKEN_SIZE_MAX} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        Ok(Self { net: RealNet { token: token.into() }, ..self })
    }
}

impl Env for RealEnv {
    type Fs = RealFs;
    type Net = RealNet;

    fn net(&self) -> &RealNet {
        &self.net
    }

    fn fs(&self) -> &RealFs {
        &self.fs
    }

    fn now(&self) -> Instant {
        Instant::from_origin(self.origin.elapsed())
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }

    fn sleep_until(&self, deadline: Instant) -> impl Future<Output = ()> + Send + use<> {
        let _entered = self.runtime.enter();
        tokio::time::sleep_until(self.origin + deadline.since_origin().min(FOREVER))
    }

    fn launch<F: Future<Output = ()> + Send + 'static>(&self, future: F) -> Abort {
        let task = self.runtime.spawn(future);
        Abort::new(move || task.abort())
    }

    fn random(&self) -> u64 {
        self.random.lock().next_u64()
    }
}
