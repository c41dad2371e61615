//! Errors of the redo log, and the events that rot takes from it.

use crashlab_core::store::ObjectError;

use super::{Call, DAMAGED_FILE, Outlook, STAGED_COPY, Service, explain_file_error};
use crate::models::{LogName, REDO_DIR, RedoModel, logged_events, number, redo_files};
use crate::prelude::*;

/// A log promises to close within this time.
const CLOSING_DEADLINE: Duration = Duration::from_secs(15);

pub fn explain_redo_file_error(disk: &Disk, error: &FileError) -> Option<Excuse> {
    let frame_end = |file: &[u8], offset: u64| {
        Some(offset + 8 + number(file, offset as usize, 7)?.next_multiple_of(8))
    };
    explain_file_error(disk, REDO_DIR, error, frame_end)
}

/// In external mode a file on the disk is only a staged copy, so a restart mends its damage.
pub fn explain_redo_error(call: &Call, local: bool, error: &RedoError) -> Option<Excuse> {
    let disk = call.env.disk();
    let has_bad_block = |key| {
        disk.inspect(format!("{REDO_DIR}/{key}")).is_some_and(|file| !file.unreadable.is_empty())
    };
    let excuse = match error {
        RedoError::File(cause) => explain_redo_file_error(disk, cause)?,
        RedoError::Object(ObjectError { source: StoreError::Unavailable(_), key, .. })
            if local && has_bad_block(key) =>
        {
            DAMAGED_FILE
        }
        RedoError::Object(ObjectError { source, .. }) => call.store_error(source)?,
        RedoError::SlowToClose => {
            Call { deadline: CLOSING_DEADLINE, ..call.clone() }.timeout_of(Service::Store)?
        }
        _ => return None,
    };
    Some(if excuse == DAMAGED_FILE && !local { STAGED_COPY } else { excuse })
}

pub fn excuse_redo_error(call: &Call, local: bool, error: &RedoError) -> Verdict<Outlook> {
    let excuse = explain_redo_error(call, local, error);
    call.accept(excuse, error)?;
    Ok(if excuse == Some(DAMAGED_FILE) { Outlook::Lasts } else { Outlook::Passes })
}

/// The commits with an event at or behind rot in an open file. Such a file records no sync, so
/// there the rot looks like a torn tail.
pub fn rotten_tails(disk: &Disk) -> Vec<Ts> {
    let cut_off = |key: ObjectKey| {
        let name = LogName::parse(key.as_str()).filter(|name| !name.sealed)?;
        let path = format!("{REDO_DIR}/{key}");
        let file = disk.is_rotten(&path).then(|| disk.inspect(&path))??;
        let (rot, (mut events, _)) = (*file.rotten.first()?, logged_events(&name, &file.sound));
        events.retain(|event| event.end as u64 > rot);
        Some(events)
    };
    redo_files(disk).filter_map(cut_off).flatten().map(|event| event.commit_ts).collect()
}

/// Whether rot, now or before an earlier recovery, explains the loss of a commit's events.
pub fn rot_took_commit(model: &RedoModel, disk: Option<&Disk>, ts: Ts) -> bool {
    model.rotten.contains(&ts) || disk.is_some_and(|disk| rotten_tails(disk).contains(&ts))
}
