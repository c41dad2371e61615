//! Errors of the redo log, and the events that rot takes from it.

use crashlab_core::redo::{FileName, decode_file};
use crashlab_core::store::ObjectError;

use super::{Excuse, explain_file_error, is_store_outage};
use crate::models::{REDO_DIR, RedoModel, number, redo_files};
use crate::prelude::*;

pub fn explain_redo_file_error(disk: &Disk, error: &FileError) -> Option<Excuse> {
    let frame_end = |file: &[u8], offset: u64| {
        Some(offset + 8 + number(file, offset as usize, 7)?.next_multiple_of(8))
    };
    explain_file_error(disk, REDO_DIR, error, frame_end)
}

/// In external mode a file on the disk is only a staged copy, so a restart mends its damage.
pub fn explain_redo_error(disk: &Disk, local: bool, error: &RedoError) -> Option<Excuse> {
    let excuse = match error {
        RedoError::File(cause) => explain_redo_file_error(disk, cause)?,
        RedoError::Object(ObjectError { source, key, .. }) if is_store_outage(source) => {
            let file = disk.inspect(format!("{REDO_DIR}/{key}"));
            let bad_block = file.is_some_and(|file| !file.unreadable.is_empty());
            let unreadable = bad_block && matches!(source, StoreError::Unavailable(_));
            if unreadable { Excuse::Damage } else { Excuse::Transient }
        }
        _ => return None,
    };
    Some(if local { excuse } else { Excuse::Transient })
}

/// The commits with an event at or behind rot in an open file. Such a file records no sync, so
/// there the rot looks like a torn tail.
pub fn rotten_tails(disk: &Disk) -> Vec<Ts> {
    let cut_off = |key: ObjectKey| {
        let name = FileName::parse(key.as_str()).ok()?.filter(|name| !name.sealed)?;
        let file = disk.inspect(format!("{REDO_DIR}/{key}"))?;
        let (rot, sound) = (*file.rotten.first()? as usize, bytes::Bytes::from(file.sound));
        let kept = decode_file(&name, &sound.slice(..rot)).ok()?.len();
        Some(decode_file(&name, &sound).ok()?.split_off(kept))
    };
    redo_files(disk).filter_map(cut_off).flatten().map(|event| event.commit_ts()).collect()
}

/// Whether rot, now or before an earlier recovery, explains the loss of a commit's events.
pub fn rot_took_commit(model: &RedoModel, disk: Option<&Disk>, ts: Ts) -> bool {
    model.rotten.contains(&ts) || disk.is_some_and(|disk| rotten_tails(disk).contains(&ts))
}
