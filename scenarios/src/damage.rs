//! Decides whether a fault explains an error about a file.
//!
//! An injected error explains itself. A complaint of damage is excused only if the disk confirms
//! that rot or a bad block touched the very record complained of.

use crashlab_core::FileError;
use crashlab_sim::SimEnv;
use crashlab_sim::disk::is_injected;

use crate::wal::record_end;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Explained {
    /// It will pass once faults stop.
    Passing,
    /// The file is damaged for good.
    Damaged,
}

pub(crate) fn explain(env: &SimEnv, error: &FileError) -> Option<Explained> {
    let damaged = match error {
        FileError::Io { source, .. } if !is_injected(source) => return None,
        FileError::Io { action: "read", path, .. } => {
            env.disk().inspect(path).is_some_and(|file| !file.unreadable.is_empty())
        }
        FileError::Io { .. } => false,
        FileError::Damaged { path, offset, .. } => {
            let file = env.disk().inspect(path)?;
            // Other files are one record each.
            let is_segment = path.extension().is_some_and(|extension| extension == "log");
            let end = if is_segment { record_end(&file.sound, *offset)? } else { u64::MAX };
            file.rotten.iter().find(|rotten| (*offset..end).contains(rotten))?;
            true
        }
        _ => return None,
    };
    if damaged {
        env.world().excuse(error);
    }
    Some(if damaged { Explained::Damaged } else { Explained::Passing })
}
