//! What a former incarnation left in the log's directory.

use std::path::Path;

use crashlab_env::{DynEnv, OpenMode, Probe};

use super::frame::{Frames, for_each_event};
use super::{Changefeed, FileName, LogKind};
use crate::FileError;
use crate::files::{IoContext, names_in, read_whole, remove_if_present};

pub(super) const SEALED: Probe = Probe::new("redo-leftover-sealed");
pub(super) const TORN: Probe = Probe::new("redo-leftover-torn");

/// In local mode its open files are sealed, up to their last good frame. In external mode nothing
/// that was only staged has been promised, so it goes.
pub(super) async fn tidy(
    env: &DynEnv,
    dir: &Path,
    (changefeed, kind): (&Changefeed, LogKind),
    external: bool,
) -> Result<(), FileError> {
    for text in names_in(env.fs(), dir).await? {
        let Ok(Some(name)) = FileName::parse(&text) else { continue };
        if name.changefeed != *changefeed || name.kind != kind || (name.sealed && !external) {
            continue;
        }
        if !external {
            seal(env, dir, name).await?;
        }
        // After a seal too: if a crash left both names on one file, the rename did nothing.
        remove_if_present(env.fs(), &dir.join(text)).await?;
    }
    Ok(())
}

async fn seal(env: &DynEnv, dir: &Path, name: FileName) -> Result<(), FileError> {
    let (fs, path) = (env.fs(), dir.join(name.to_string()));
    let bytes = read_whole(fs, &path).await?;
    let mut largest = None;
    for_each_event(&name, &bytes, |event, _| largest = largest.max(Some(event.commit_ts())))?;
    let Some(ts) = largest else { return Ok(()) };
    let mut frames = Frames::new(&bytes, &name.uuid);
    frames.by_ref().for_each(drop);
    if frames.offset < bytes.len() as u64 {
        env.probe(TORN);
    }

    let file = fs.open(&path, OpenMode::Write).await.context("open", &path)?;
    file.set_len(frames.offset).await.context("truncate", &path)?;
    // After a failed sync only writing the bytes again makes them durable.
    file.write_and_sync(0, bytes.slice(..frames.offset as usize)).await.context("write", &path)?;
    let sealed = dir.join(FileName { ts, sealed: true, ..name.clone() }.to_string());
    fs.rename(&path, &sealed).await.context("rename", &path)?;
    env.probe(SEALED);
    fs.sync_dir(dir).await.context("sync", dir)
}
