//! Whether other programs are using the machine.

use std::time::Instant;

use crate::measure::Result;

/// Linux shows CPU time in hundredths of a second.
const TICKS_PER_SECOND: f64 = 100.0;
/// Others may use this share of one core.
const QUIET: f64 = 0.15;

pub struct Others {
    began: Instant,
    ticks: f64,
}

impl Others {
    pub fn watch() -> Result<Self> {
        Ok(Self { began: Instant::now(), ticks: others_ticks()? })
    }

    pub fn were_busy(&self) -> Result<bool> {
        let seconds = (others_ticks()? - self.ticks) / TICKS_PER_SECOND;
        Ok(seconds > QUIET * self.began.elapsed().as_secs_f64())
    }
}

/// User time only, since kernel threads do part of our own disk work.
fn others_ticks() -> Result<f64> {
    let sum = |text: &str, fields: [usize; 2]| -> Result<f64> {
        let field = |index| text.split_whitespace().nth(index).ok_or("/proc lacks a field");
        Ok(field(fields[0])?.parse::<f64>()? + field(fields[1])?.parse::<f64>()?)
    };
    let (all, own) =
        (std::fs::read_to_string("/proc/stat")?, std::fs::read_to_string("/proc/self/stat")?);
    let own = own.rsplit(')').next().unwrap_or_default();
    // `user` and `nice`, less `utime` and `cutime`.
    Ok(sum(&all, [1, 2])? - sum(own, [11, 13])?)
}
