//! Reads a tree from a real directory, and writes one to it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::{Node, Tree};
use crate::data::{Data, pieces};
use crate::{BLOCK, FILE_SIZE_MAX};

const NAMES_MAX: usize = 100_000;
pub(super) const BYTES_MAX: u64 = 1 << 30;
/// How much of a file is read or written in one call.
const CHUNK: u64 = 64 * BLOCK;

/// The parts of a real file that are not holes, in pieces that can each be read at once.
pub(crate) fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut at = 0;
    loop {
        let start = match seek(file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => return Ok(ranges),
            start => start?,
        };
        at = seek(file, SeekFrom::Hole(start))?;
        ranges.extend(pieces(start..at, CHUNK).map(|(_, piece)| piece));
    }
}

/// The target of the symbolic link at `path` below `root`. One that leads to a place inside `root` by
/// an absolute path is made relative, so that in a copy it leads into the copy.
#[doc(hidden)]
pub fn link_target(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let target = fs::read_link(root.join(path))?;
    // The path may reach the root through another link.
    let in_real_dir = || Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?));
    let spellings =
        [Some(target.clone()), in_real_dir(), target.canonicalize().ok()].into_iter().flatten();
    let inside = spellings
        .filter(|_| target.is_absolute())
        .find_map(|path| Some(path.strip_prefix(root).ok()?.to_owned()));
    let Some(inside) = inside else { return Ok(target) };
    let mut relative = PathBuf::from(".");
    relative.extend(path.components().skip(1).map(|_| ".."));
    Ok(relative.join(inside))
}

/// Opens a scratch file for reading, even if its mode forbids its owner that.
#[doc(hidden)]
pub fn open_own(path: &Path) -> io::Result<File> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let mode = fs::metadata(path)?.permissions();
            fs::set_permissions(path, Permissions::from_mode(mode.mode() | 0o400))?;
            let opened = File::open(path);
            fs::set_permissions(path, mode).and(opened)
        }
        opened => opened,
    }
}

fn too_large(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, format!("it holds more than {what}"))
}

/// `room` is how many bytes may still be read.
fn read_file(file: File, room: &mut u64) -> io::Result<Data> {
    let len = file.metadata()?.len();
    let mut data = Data::default();
    if len > FILE_SIZE_MAX {
        return Err(too_large(format_args!("{} GiB in one file", FILE_SIZE_MAX >> 30)));
    }
    let ranges = data_ranges(&file)?;
    let left = room.checked_sub(ranges.iter().map(|range| range.end - range.start).sum());
    *room =
        left.ok_or_else(|| too_large(format_args!("{} GiB of data in all", BYTES_MAX >> 30)))?;
    for range in ranges {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start)?;
        let blocks = (range.start..).step_by(BLOCK as usize).zip(bytes.chunks(BLOCK as usize));
        blocks
            .filter(|(_, block)| block.iter().any(|byte| *byte != 0))
            .for_each(|(at, block)| data.write(at, block));
    }
    data.resize(len);
    Ok(data)
}

impl Tree {
    #[doc(hidden)]
    pub fn read(root: &Path) -> io::Result<Self> {
        Self::read_with(root, |path| File::open(path))
    }

    /// The same for a scratch folder, in which a file's mode may be changed for a moment.
    #[doc(hidden)]
    pub fn read_own(root: &Path) -> io::Result<Self> {
        Self::read_with(root, open_own)
    }

    fn read_with(root: &Path, open: fn(&Path) -> io::Result<File>) -> io::Result<Self> {
        let root = root.canonicalize()?;
        let mut tree = Self::default();
        let mut room = BYTES_MAX;
        let mut work = vec![PathBuf::new()];
        let mut first_names = BTreeMap::new();
        while let Some(path) = work.pop() {
            let real = root.join(&path);
            let mut read_node = || {
                let found = fs::symlink_metadata(&real)?;
                let mode = (found.mode() & 0o7777) as u16;
                let first =
                    first_names.entry((found.dev(), found.ino())).or_insert_with(|| path.clone());
                Ok(Some(if found.is_dir() {
                    let names = fs::read_dir(&real)?
                        .take(NAMES_MAX)
                        .map(|entry| Ok(path.join(entry?.file_name())));
                    let mut names = names.collect::<io::Result<Vec<_>>>()?;
                    names.sort_unstable();
                    work.extend(names.into_iter().rev());
                    Node::Dir { mode }
                } else if !found.is_file() && !found.is_symlink() {
                    return Ok(None);
                } else if *first != path {
                    Node::HardLink(first.clone())
                } else if found.is_symlink() {
                    Node::Symlink(link_target(&root, &path)?)
                } else {
                    Node::File { mode, data: read_file(open(&real)?, &mut room)? }
                }))
            };
            let named = |error: io::Error| {
                io::Error::new(
                    error.kind(),
                    format!("{}: {error}", Path::new(".").join(&path).display()),
                )
            };
            let node = read_node().map_err(named)?;
            tree.0.extend(node.map(|node| (path, node)));
            if tree.0.len() + work.len() > NAMES_MAX {
                return Err(too_large(format_args!("{NAMES_MAX} names")));
            }
        }
        Ok(tree)
    }

    #[doc(hidden)]
    pub fn write(&self, root: &Path) -> io::Result<()> {
        if fs::read_dir(root)?.next().is_some() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        for (path, node) in self.0.iter().filter(|(path, _)| !path.as_os_str().is_empty()) {
            let real = root.join(path);
            match node {
                Node::Dir { .. } => fs::create_dir(real)?,
                Node::Symlink(target) => symlink(target, real)?,
                Node::HardLink(first) => fs::hard_link(root.join(first), real)?,
                Node::File { mode, data } => {
                    let file = File::create_new(real)?;
                    file.set_len(data.len())?;
                    runs(data).try_for_each(|(offset, bytes)| file.write_all_at(&bytes, offset))?;
                    file.set_permissions(Permissions::from_mode((*mode).into()))?;
                }
            }
        }
        // A directory may forbid writing, so it gets its mode after all that it holds.
        self.0.iter().rev().try_for_each(|(path, node)| match node {
            Node::Dir { mode } => {
                fs::set_permissions(root.join(path), Permissions::from_mode((*mode).into()))
            }
            _ => Ok(()),
        })
    }
}

/// Everything but a file's blocks of zeros, with neighbouring blocks joined.
pub(super) fn runs(data: &Data) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let mut blocks = data.blocks().peekable();
    std::iter::from_fn(move || {
        let (start, mut bytes) = blocks.next().map(|(offset, block)| (offset, block.to_vec()))?;
        while let Some((_, block)) =
            blocks.next_if(|(at, _)| *at == start + bytes.len() as u64 && *at < start + CHUNK)
        {
            bytes.extend_from_slice(block);
        }
        Some((start, bytes))
    })
}
