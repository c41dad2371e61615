//! Hard and symbolic links, files without a name, exchanges and permissions.

use std::io::{self, ErrorKind};
use std::path::Path;

use super::change::{ChangeKind, Site};
use super::file::FileNode;
use super::names::{Ino, NameChange, Slot};
use super::state::{State, shown};

impl State {
    fn vacant_slot(&self, path: &Path) -> io::Result<Slot> {
        let at = self.resolve(path)?;
        if at.found.is_some() { Err(ErrorKind::AlreadyExists.into()) } else { at.slot() }
    }

    /// Gives a file a further name, or its first.
    pub(crate) fn link(&mut self, site: Site, ino: Ino, path: &Path) -> io::Result<()> {
        let link = Some((self.vacant_slot(path)?, ino));
        self.files.get(&ino).ok_or(ErrorKind::PermissionDenied)?;
        self.need_room_for_a_name()?;
        let id = self.next_change();
        let file = self.file(ino)?;
        file.path = shown(path);
        file.named_by = id;
        file.awaits_name = false;
        let change = NameChange::new(site, shown(path), ChangeKind::Create);
        self.names.record(id, NameChange { link, ..change });
        Ok(())
    }

    /// A link's target is part of its inode, so it survives whenever its name does.
    pub(crate) fn symlink(&mut self, site: Site, target: &Path, path: &Path) -> io::Result<Ino> {
        let (ino, named_by) = self.create(site, path, self.vacant_slot(path)?)?;
        let path = shown(path);
        let target = Some(target.into());
        self.files
            .insert(ino, Box::new(FileNode { path, named_by, target, ..FileNode::default() }));
        Ok(ino)
    }

    pub(crate) fn create_unnamed(&mut self) -> Ino {
        let ino = Ino(self.next_change().0);
        let path = "an unnamed file".into();
        self.files
            .insert(ino, Box::new(FileNode { path, awaits_name: true, ..FileNode::default() }));
        ino
    }

    pub(crate) fn exchange(&mut self, site: Site, one: &Path, other: &Path) -> io::Result<()> {
        let first = self.resolve(one)?;
        let second = self.resolve(other)?;
        let from = first.existing()?;
        let to = second.existing()?;
        if first.ancestors.contains(&to) || second.ancestors.contains(&from) {
            return Err(ErrorKind::InvalidInput.into());
        } else if from == to {
            return Ok(());
        }
        let link = Some((second.slot()?, from));
        let relink = Some((first.slot()?, to));
        let id = self.next_change();
        for (ino, path) in [(from, other), (to, one)] {
            match self.files.get_mut(&ino) {
                Some(file) => (file.path, file.named_by) = (shown(path), id),
                None => self.last_dir_move = id,
            }
        }
        let kind = ChangeKind::Exchange(shown(one).to_string());
        self.names
            .record(id, NameChange { link, relink, ..NameChange::new(site, shown(other), kind) });
        Ok(())
    }

    /// Permissions are only kept for an export. They forbid nothing, and no crash loses them.
    pub(crate) fn set_mode(&mut self, ino: Ino, mode: u32) {
        let of_file = self.files.get_mut(&ino).map(|file| &mut file.mode);
        if let Some(kept) = of_file.or(self.names.dirs.get_mut(&ino).map(|dir| &mut dir.mode)) {
            *kept = Some((mode & 0o7777) as u16);
        }
    }
}
