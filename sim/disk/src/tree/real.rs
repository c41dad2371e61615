//! Reads real files and links.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::data::{Data, pieces};
use crate::{BLOCK, FILE_SIZE_MAX};

pub(super) const NAMES_MAX: usize = 100_000;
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
pub(super) fn link_target(root: &Path, path: &Path) -> io::Result<PathBuf> {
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

pub(super) fn too_large(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, format!("it holds more than {what}"))
}

/// `room` is how many bytes may still be read.
pub(super) fn read_file(file: File, room: &mut u64) -> io::Result<Data> {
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
