//! Everything that reads see on a disk, as a list of names. It is the way between a simulated disk, a
//! real directory and a saved case.

mod real;
#[cfg(feature = "saved")]
mod saved;

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io::{self, ErrorKind};
use std::panic::Location;
use std::path::{Component, Path, PathBuf};

pub(super) use real::data_ranges;
pub use real::{link_target, open_own};

use super::data::Data;
use super::names::{Ino, ROOT};
use super::state::State;
use super::{Disk, OpenMode, Profile};
use crate::random::hash_of;

const FILE_MODE: u16 = 0o644;
const DIR_MODE: u16 = 0o755;

#[derive(Clone, Debug)]
enum Node {
    Dir {
        mode: u16,
    },
    File {
        mode: u16,
        data: Data,
    },
    Symlink(PathBuf),
    /// A further name of the file that comes earlier under this path.
    HardLink(PathBuf),
}

impl Hash for Node {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        match self {
            Self::Dir { mode } => mode.hash(state),
            Self::File { mode, data } => (mode, data.hash()).hash(state),
            Self::Symlink(path) | Self::HardLink(path) => path.hash(state),
        }
    }
}

/// The root has the empty path. A directory comes before what it holds.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Tree(BTreeMap<PathBuf, Node>);

impl Tree {
    pub(super) fn of(state: &State) -> Self {
        let mut tree = Self::default();
        let mut first_names = BTreeMap::<Ino, PathBuf>::new();
        let mut work = vec![(PathBuf::new(), ROOT)];
        while let Some((path, ino)) = work.pop() {
            let node = match (state.names.dirs.get(&ino), state.files.get(&ino)) {
                (Some(dir), _) => {
                    work.extend(
                        dir.cache.iter().rev().map(|(name, ino)| (path.join(&**name), *ino)),
                    );
                    Node::Dir { mode: dir.mode.unwrap_or(DIR_MODE) }
                }
                (_, Some(file)) => {
                    match (first_names.entry(ino).or_insert_with(|| path.clone()), &file.target) {
                        (first, _) if *first != path => Node::HardLink(first.clone()),
                        (_, Some(target)) => Node::Symlink(target.to_path_buf()),
                        _ => Node::File {
                            mode: file.mode.unwrap_or(FILE_MODE),
                            data: file.cache.clone(),
                        },
                    }
                }
                (None, None) => continue,
            };
            tree.0.insert(path, node);
        }
        tree
    }

    /// It refuses a name that is not inside one of its own directories, so that no tree which has
    /// been through a disk can lead out of the directory that it is written to.
    pub fn to_disk(&self, profile: Profile) -> io::Result<Disk> {
        let mut state = State::new(profile);
        let site = Location::caller();
        for (path, node) in &self.0 {
            if !path.components().all(|part| matches!(part, Component::Normal(_))) {
                let reason = format!("{} is not a plain relative path", path.display());
                return Err(io::Error::new(ErrorKind::InvalidInput, reason));
            }
            match node {
                Node::Dir { mode } if path.as_os_str().is_empty() => {
                    state.set_mode(ROOT, (*mode).into())
                }
                Node::Dir { mode } => {
                    state.create_dir(site, path)?;
                    state.set_mode(state.find(path)?, (*mode).into());
                }
                Node::File { mode, data } => {
                    let ino = state.open(site, path, OpenMode::CreateNew)?;
                    let file = state.file(ino)?;
                    file.cache = data.clone();
                    file.durable = data.clone();
                    file.mode = Some(*mode);
                }
                Node::Symlink(target) => _ = state.symlink(site, target, path)?,
                Node::HardLink(first) => state.link(site, state.find(first)?, path)?,
            }
        }
        state.release_handles();
        state.persist_all(super::ChangeId::MAX);
        Ok(Disk::holding(state))
    }

    /// The first name of each file and symbolic link, in order.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let files =
            self.0.iter().filter(|(_, node)| matches!(node, Node::File { .. } | Node::Symlink(_)));
        files.map(|(path, _)| path.as_path())
    }

    /// A hash of the bytes under each name of a regular file.
    pub fn contents(&self) -> BTreeMap<&Path, u64> {
        let names = self.0.iter().filter_map(|(path, node)| {
            let first = if let Node::HardLink(first) = node { self.0.get(first)? } else { node };
            let Node::File { data, .. } = first else { return None };
            Some((path.as_path(), data.hash()))
        });
        names.collect()
    }

    /// The length of a regular file.
    pub fn len_of(&self, path: &Path) -> Option<u64> {
        match self.0.get(path)? {
            Node::File { data, .. } => Some(data.len()),
            Node::HardLink(first) => self.len_of(first),
            _ => None,
        }
    }

    /// A hash of all but the names that `is_ignored` picks.
    pub fn fingerprint(&self, is_ignored: impl Fn(&Path) -> bool) -> u64 {
        hash_of(Vec::from_iter(self.0.iter().filter(|(path, _)| !is_ignored(path))))
    }

    /// The first name under which the two differ.
    pub fn difference<'a>(&'a self, other: &'a Self) -> Option<&'a Path> {
        let differs =
            |path: &&PathBuf| self.0.get(*path).map(hash_of) != other.0.get(*path).map(hash_of);
        self.0.keys().chain(other.0.keys()).find(differs).map(PathBuf::as_path)
    }
}
