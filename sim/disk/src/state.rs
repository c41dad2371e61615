//! The calls that a process makes, with Linux's results and error kinds.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;

use bytes::Bytes;
use crashlab_env::{DirEntry, OpenMode};

use super::change::{ChangeId, ChangeKind, Site};
use super::data::{Data, pieces};
use super::faults::{DiskFault, Notice, eio};
use super::file::{EditKind, FileNode};
use super::names::{Dir, Ino, NameChange, Names, ROOT, Slot};
use super::profile::Rules;
use super::{BLOCK, FILE_SIZE_MAX};
use crate::random::scale;

const NAME_MAX: usize = 255;

#[derive(Clone, Debug)]
pub(crate) struct State {
    pub(crate) rules: Rules,
    pub(crate) tears_sectors: bool,
    /// Advanced by each kill and power loss. Handles from an earlier epoch are dead.
    pub(crate) epoch: u64,
    pub(crate) names: Names,
    pub(crate) files: BTreeMap<Ino, Box<FileNode>>,
    /// The files with pending edits.
    pub(crate) dirty: BTreeSet<Ino>,
    pub(crate) last_change: ChangeId,
    /// The latest move of a directory.
    pub(crate) last_dir_move: ChangeId,
    /// Where lengths are journalled, those that were set up to this change are durable.
    pub(crate) committed: ChangeId,
    /// Bytes left on a disk that is filling up.
    pub(crate) space: Option<u64>,
    pub(crate) armed: Vec<(DiskFault, u64)>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) spared: BTreeSet<ChangeId>,
    pub(crate) damaged: bool,
    /// The number of inodes at which unreachable ones are next collected.
    collect_at: usize,
}

/// A path, resolved as far as its last name.
pub(crate) struct Resolved<'a> {
    /// The directories from the root down, the last holding `name`.
    pub(crate) ancestors: Vec<Ino>,
    dir: Ino,
    /// `None` where the path names `dir` itself.
    name: Option<&'a OsStr>,
    pub(crate) found: Option<Ino>,
}

impl Resolved<'_> {
    pub(crate) fn slot(&self) -> io::Result<Slot> {
        Ok((self.dir, Arc::from(self.name.ok_or(ErrorKind::InvalidInput)?)))
    }

    pub(crate) fn existing(&self) -> io::Result<Ino> {
        Ok(self.found.ok_or(ErrorKind::NotFound)?)
    }
}

pub(crate) fn shown(path: &Path) -> Arc<str> {
    path.to_string_lossy().trim_start_matches("./").trim_start_matches('/').into()
}

impl State {
    pub(crate) fn new(rules: Rules) -> Self {
        Self {
            rules,
            tears_sectors: false,
            epoch: 0,
            names: Names::new(rules),
            files: BTreeMap::new(),
            dirty: BTreeSet::new(),
            last_change: ChangeId::default(),
            last_dir_move: ChangeId::default(),
            committed: ChangeId::default(),
            space: None,
            armed: Vec::new(),
            notices: Vec::new(),
            spared: BTreeSet::new(),
            damaged: false,
            collect_at: 32,
        }
    }

    /// An empty disk in this one's place, under the same faults.
    pub(crate) fn successor(&self) -> Self {
        Self {
            tears_sectors: self.tears_sectors,
            epoch: self.epoch + 1,
            last_change: self.last_change,
            space: self.space,
            armed: self.armed.clone(),
            spared: self.spared.clone(),
            damaged: self.damaged,
            ..Self::new(self.rules)
        }
    }

    pub(crate) fn next_change(&mut self) -> ChangeId {
        self.last_change.0 += 1;
        self.last_change
    }

    pub(crate) fn file(&mut self, ino: Ino) -> io::Result<&mut FileNode> {
        Ok(self.files.get_mut(&ino).ok_or(ErrorKind::IsADirectory)?.as_mut())
    }

    pub(crate) fn dir(&self, ino: Ino) -> io::Result<&Dir> {
        Ok(self.names.dirs.get(&ino).ok_or(ErrorKind::NotADirectory)?)
    }

    pub(crate) fn resolve<'a>(&self, path: &'a Path) -> io::Result<Resolved<'a>> {
        let found = (!path.as_os_str().is_empty()).then_some(ROOT);
        let mut at = Resolved { ancestors: Vec::new(), dir: ROOT, name: None, found };
        for component in path.components() {
            let here = at.existing()?;
            self.dir(here)?;
            match component {
                Component::Normal(name) if name.len() > NAME_MAX => {
                    return Err(ErrorKind::InvalidFilename.into());
                }
                Component::Normal(name) => {
                    at.ancestors.push(here);
                    (at.dir, at.name, at.found) = (here, Some(name), self.names.lookup(here, name));
                }
                Component::ParentDir => {
                    at.name = None;
                    at.found = Some(at.ancestors.pop().unwrap_or(ROOT));
                }
                Component::Prefix(_) | Component::RootDir | Component::CurDir => {}
            }
        }
        if at.name.is_none() {
            at.dir = at.existing()?;
        }
        Ok(at)
    }

    pub(crate) fn find(&self, path: &Path) -> io::Result<Ino> {
        self.resolve(path)?.existing()
    }

    pub(crate) fn find_dir(&self, path: &Path) -> io::Result<Ino> {
        let ino = self.find(path)?;
        self.dir(ino).map(|_| ino)
    }

    /// Gives a new inode its first name. Its number is that of the change.
    pub(crate) fn create(
        &mut self,
        site: Site,
        path: &Path,
        slot: Slot,
    ) -> io::Result<(Ino, ChangeId)> {
        self.need_room_for_a_name()?;
        self.collect_garbage();
        let id = self.next_change();
        let change = NameChange::new(site, shown(path), ChangeKind::Create);
        self.names.record(id, NameChange { link: Some((slot, Ino(id.0))), ..change });
        Ok((Ino(id.0), id))
    }

    pub(crate) fn open(&mut self, site: Site, path: &Path, mode: OpenMode) -> io::Result<Ino> {
        let at = self.resolve(path)?;
        let ino = match (at.found, mode) {
            (Some(_), OpenMode::CreateNew) => return Err(ErrorKind::AlreadyExists.into()),
            (None, OpenMode::Read | OpenMode::Write) => return Err(ErrorKind::NotFound.into()),
            (Some(ino), _) => ino,
            (None, _) => {
                let (ino, named_by) = self.create(site, path, at.slot()?)?;
                let file = FileNode { path: shown(path), named_by, ..FileNode::default() };
                self.files.insert(ino, Box::new(file));
                ino
            }
        };
        if self.file(ino)?.target.is_some() {
            return Err(rustix::io::Errno::LOOP.into());
        }
        if mode == OpenMode::Truncate {
            self.set_len(site, ino, 0)?;
        }
        self.file(ino)?.handles += 1;
        Ok(ino)
    }

    pub(crate) fn create_dir(&mut self, site: Site, path: &Path) -> io::Result<()> {
        let at = self.resolve(path)?;
        if at.found.is_some() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        let (ino, named_by) = self.create(site, path, at.slot()?)?;
        self.names.dirs.insert(ino, Dir { named_by, changed_by: named_by, ..Dir::default() });
        Ok(())
    }

    /// Whether `ino` may be removed, or replaced by something that is or is not a directory.
    fn check_removable(&mut self, ino: Ino, as_dir: bool) -> io::Result<()> {
        if !as_dir {
            self.file(ino).map(drop)
        } else if self.dir(ino)?.cache.is_empty() {
            Ok(())
        } else {
            Err(ErrorKind::DirectoryNotEmpty.into())
        }
    }

    pub(crate) fn remove(&mut self, site: Site, path: &Path, as_dir: bool) -> io::Result<()> {
        let at = self.resolve(path)?;
        self.check_removable(at.existing()?, as_dir)?;
        let unlink = Some(at.slot()?);
        let kind = ChangeKind::Remove;
        let id = self.next_change();
        self.names.record(id, NameChange { unlink, ..NameChange::new(site, shown(path), kind) });
        Ok(())
    }

    pub(crate) fn rename(&mut self, site: Site, from: &Path, to: &Path) -> io::Result<()> {
        let source = self.resolve(from)?;
        let target = self.resolve(to)?;
        let ino = source.existing()?;
        let is_dir = self.names.dirs.contains_key(&ino);
        if target.ancestors.contains(&ino) {
            return Err(ErrorKind::InvalidInput.into());
        }
        match target.found {
            Some(old) if old == ino => return Ok(()),
            Some(old) if source.ancestors.contains(&old) => {
                return Err(ErrorKind::DirectoryNotEmpty.into());
            }
            Some(old) => self.check_removable(old, is_dir)?,
            None => self.need_room_for_a_name()?,
        }
        let link = Some((target.slot()?, ino));
        let unlink = Some(source.slot()?);
        let id = self.next_change();
        let path = shown(to);
        match self.files.get_mut(&ino) {
            Some(file) => (file.path, file.named_by) = (path.clone(), id),
            None => self.last_dir_move = id,
        }
        let kind = ChangeKind::Rename(shown(from).to_string());
        self.names.record(id, NameChange { link, unlink, ..NameChange::new(site, path, kind) });
        Ok(())
    }

    pub(crate) fn list(&self, path: &Path) -> io::Result<Vec<DirEntry>> {
        let entries = self.dir(self.find(path)?)?.cache.iter();
        let is_dir = |ino| self.names.dirs.contains_key(ino);
        Ok(entries.map(|(name, ino)| DirEntry::new(name.to_os_string(), is_dir(ino))).collect())
    }

    /// Begins a read, and gives the data and the range that it may take.
    pub(crate) fn readable(
        &mut self,
        ino: Ino,
        offset: u64,
        len: usize,
    ) -> io::Result<(&mut Data, Range<u64>)> {
        if self.strike(DiskFault::ReadError).is_some() {
            return Err(eio());
        }
        let file = self.file(ino)?;
        let range = offset..offset.saturating_add(len as u64).min(file.cache.len());
        if !file.bad.is_empty() && pieces(range.clone(), BLOCK).any(|(b, _)| file.bad.contains(&b))
        {
            self.notices.push(Notice::MetBadBlock);
            return Err(eio());
        }
        Ok((&mut self.file(ino)?.cache, range))
    }

    pub(crate) fn write(
        &mut self,
        site: Site,
        ino: Ino,
        offset: u64,
        mut data: Bytes,
    ) -> io::Result<usize> {
        if data.is_empty() {
            return Ok(0);
        }
        if offset.saturating_add(data.len() as u64) > FILE_SIZE_MAX {
            return Err(ErrorKind::FileTooLarge.into());
        }
        if self.strike(DiskFault::WriteError).is_some() {
            return Err(eio());
        }
        if data.len() > 1
            && let Some(seed) = self.strike(DiskFault::ShortWrite)
        {
            data.truncate(1 + scale(seed, data.len() as u64 - 1) as usize);
        }
        if self.space.is_some() {
            let inside = self.file(ino)?.cache.len().saturating_sub(offset);
            let granted = self.take_space((data.len() as u64).saturating_sub(inside));
            data.truncate((inside + granted) as usize);
            if data.is_empty() {
                return Err(self.out_of_space());
            }
        }
        let id = self.next_change();
        let count = data.len();
        self.file(ino)?.write(id, site, offset, data);
        self.dirty.insert(ino);
        Ok(count)
    }

    pub(crate) fn set_len(&mut self, site: Site, ino: Ino, len: u64) -> io::Result<()> {
        self.resize(site, ino, len, EditKind::SetLen)
    }

    pub(crate) fn allocate(&mut self, site: Site, ino: Ino, len: u64) -> io::Result<()> {
        let growth = len.saturating_sub(self.file(ino)?.cache.len());
        if self.take_space(growth) < growth {
            return Err(self.out_of_space());
        }
        if growth == 0 { Ok(()) } else { self.resize(site, ino, len, EditKind::Allocate) }
    }

    fn resize(&mut self, site: Site, ino: Ino, len: u64, kind: EditKind) -> io::Result<()> {
        if len > FILE_SIZE_MAX {
            return Err(ErrorKind::FileTooLarge.into());
        }
        if self.file(ino)?.cache.len() != len {
            let id = self.next_change();
            self.file(ino)?.resize(id, site, len, kind);
            self.dirty.insert(ino);
        }
        Ok(())
    }

    pub(crate) fn release_handles(&mut self) {
        self.epoch += 1;
        for file in self.files.values_mut() {
            file.handles = 0;
            file.locked = false;
        }
    }

    pub(crate) fn kill_process(&mut self) {
        self.release_handles();
        self.files.values_mut().filter(|file| file.evict_on_kill).for_each(|file| file.evict());
    }

    /// The files that lookups can reach, sorted by path.
    pub(crate) fn named_files(&self) -> Vec<(String, Ino, &FileNode)> {
        let names = self.names.walk(|dir| &dir.cache).into_iter();
        let mut files: Vec<_> =
            names.filter_map(|(path, ino)| Some((path, ino, &**self.files.get(&ino)?))).collect();
        files.sort_by(|a, b| a.0.cmp(&b.0));
        files
    }

    /// Forgets inodes that no name, durable or not, and no handle can reach. Runs when their
    /// number has doubled, so its cost per call is constant.
    fn collect_garbage(&mut self) {
        if self.files.len() + self.names.dirs.len() < self.collect_at {
            return;
        }
        let mut work = vec![ROOT];
        for change in self.names.journal.values() {
            work.extend(change.links().flat_map(|((dir, _), ino)| [*dir, *ino]));
            work.extend(change.unlink.iter().map(|(dir, _)| *dir));
        }
        let mut live = BTreeSet::new();
        while let Some(ino) = work.pop() {
            if let (true, Some(dir)) = (live.insert(ino), self.names.dirs.get(&ino)) {
                work.extend(dir.cache.values().chain(dir.durable.values()));
            }
        }
        self.names.dirs.retain(|ino, _| live.contains(ino));
        self.files.retain(|ino, file| file.handles > 0 || file.awaits_name || live.contains(ino));
        self.dirty.retain(|ino| self.files.contains_key(ino));
        let size = self.files.len() + self.names.dirs.len() + self.names.journal.len();
        self.collect_at = 2 * size + 32;
    }
}
