//! A terminal for a workload's stdout. Programs buffer what they print to a pipe until they end, and
//! would then acknowledge nothing before a crash.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};

const POLL_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

pub(super) struct Terminal {
    pub(super) path: PathBuf,
    /// The side that the workload writes to.
    pub(super) program_side: File,
    own_side: File,
}

impl Terminal {
    pub(super) fn open() -> io::Result<Self> {
        let own_side = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        grantpt(&own_side).and_then(|()| unlockpt(&own_side))?;
        let path = PathBuf::from(std::ffi::OsString::from_vec(
            ptsname(&own_side, Vec::new())?.into_bytes(),
        ));
        let program_side = File::options().write(true).custom_flags(libc::O_NOCTTY).open(&path)?;
        // Bytes must come out as they went in, with no carriage returns added.
        let mut settings = tcgetattr(&program_side)?;
        settings.make_raw();
        tcsetattr(&program_side, OptionalActions::Now, &settings)?;
        Ok(Self { path, program_side, own_side: own_side.into() })
    }

    /// Reads everything that is printed until `has_ended` is set.
    pub(super) fn drain(&self, has_ended: &AtomicBool) -> io::Result<Vec<u8>> {
        let mut printed = Vec::new();
        let mut buffer = [0; 4096];
        loop {
            let was_last = has_ended.load(Ordering::Acquire);
            match poll(&mut [PollFd::new(&self.own_side, PollFlags::IN)], Some(&POLL_TIME)) {
                Ok(0) if was_last => return Ok(printed),
                Ok(0) | Err(rustix::io::Errno::INTR) => {}
                ready => {
                    ready?;
                    let count = (&self.own_side).read(&mut buffer)?;
                    printed.extend_from_slice(&buffer[..count]);
                }
            }
        }
    }
}
