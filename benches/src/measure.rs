//! A row of the table, and how its contenders are run and compared.

use std::error::Error;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use crate::load::Others;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Does the row's work once, checks that it was done, and gives its rate.
pub type Contender = Box<dyn Fn() -> Result<f64>>;

/// How often a round is tried while other programs disturb it.
const ATTEMPTS: usize = 3;

pub struct Row {
    pub name: &'static str,
    pub unit: &'static str,
    pub target: f64,
    /// Whether it is measured by the wall clock, and so needs the machine to itself.
    pub needs_quiet: bool,
    pub ours: Contender,
    /// The fastest of these is the one that counts.
    pub peers: Vec<(&'static str, Contender)>,
}

#[derive(Serialize)]
pub struct Outcome {
    pub name: &'static str,
    pub ours: f64,
    pub peer: f64,
    pub ratio: f64,
    /// The lowest and the highest ratio of a single round.
    pub range: [f64; 2],
    pub target: f64,
    pub against: &'static str,
    pub unit: &'static str,
    pub busy: bool,
}

impl Row {
    pub fn measure(&self, rounds: NonZeroUsize) -> Result<Outcome> {
        let (mut all, mut busy) = (Vec::new(), false);
        for round in 0..rounds.get() {
            for attempt in 1..=ATTEMPTS {
                let others = Others::watch()?;
                let rates = self.round(round)?;
                let disturbed = self.needs_quiet && others.were_busy()?;
                if !disturbed || attempt == ATTEMPTS || busy {
                    busy |= disturbed;
                    all.push(rates);
                    break;
                }
            }
        }
        let median_of = |index: usize| median(all.iter().map(|rates| rates[index]).collect());
        let peers =
            self.peers.iter().zip(1..).map(|((name, _), index)| (*name, median_of(index), index));
        let (against, peer, index) =
            peers.max_by(|a, b| a.1.total_cmp(&b.1)).ok_or("it has no peer")?;
        let ratios = || all.iter().map(|rates| rates[0] / rates[index]);
        let range = [ratios().fold(f64::INFINITY, f64::min), ratios().fold(0.0, f64::max)];
        let (Self { name, unit, target, .. }, ours) = (self, median_of(0));
        Ok(Outcome {
            name,
            ours,
            peer,
            ratio: ours / peer,
            range,
            target: *target,
            against,
            unit,
            busy,
        })
    }

    /// Our rate, then the peers'. They take turns to go first.
    fn round(&self, round: usize) -> Result<Vec<f64>> {
        let peers = self.peers.iter().map(|(_, peer)| peer);
        let contenders: Vec<_> = std::iter::once(&self.ours).chain(peers).collect();
        let mut rates = vec![0.0; contenders.len()];
        for turn in 0..contenders.len() {
            let index = (turn + round) % contenders.len();
            rates[index] = contenders[index]()?;
        }
        Ok(rates)
    }
}

fn median(mut rates: Vec<f64>) -> f64 {
    rates.sort_by(f64::total_cmp);
    (rates[(rates.len() - 1) / 2] + rates[rates.len() / 2]) / 2.0
}

/// The CPU time of this process, with all its threads, during `work`.
pub fn cpu_time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let now = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let began = now()?;
    work()?;
    Ok(now()? - began)
}

/// Runs `work` on a fresh thread, as a simulation needs.
pub fn per_cpu_second(count: u64, work: impl FnOnce() -> Result<()> + Send) -> Result<f64> {
    let alone = || std::thread::scope(|scope| scope.spawn(work).join());
    Ok(count as f64 / cpu_time(|| alone().map_err(|_| "it panicked")?)?.as_secs_f64())
}

pub fn per_second(count: u64, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    work()?;
    Ok(count as f64 / began.elapsed().as_secs_f64())
}

/// Fails a contender whose work went wrong, since its speed would then mean nothing.
pub fn ensure(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(format!("it is not so that {what}").into()) }
}
