//! What `/proc` says of a stopped thread. Asking there spares the recorder a table of descriptors, which
//! would have to follow every `dup`, `fork`, `exec` and `lseek`.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

use super::calls::{PathArg, Subject};
use super::sys::Tid;
use crate::recorded::trace::ProcessId;

const PATH_SIZE_MAX: usize = 4096;

/// Something that a call names.
#[derive(Clone)]
pub(super) struct Named {
    /// Its path, with no symbolic link on the way.
    pub(super) path: PathBuf,
    /// A path by which the recorder reaches it, even if it has been removed.
    handle: PathBuf,
    follows: bool,
}

impl Named {
    pub(super) fn metadata(&self) -> Option<fs::Metadata> {
        if self.follows { fs::metadata(&self.handle) } else { fs::symlink_metadata(&self.handle) }
            .ok()
    }

    pub(super) fn is_pipe(&self) -> bool {
        self.metadata().is_some_and(|found| found.file_type().is_fifo())
    }

    pub(super) fn open(&self) -> io::Result<File> {
        crashlab_disk::open_own(&self.handle)
    }
}

pub(super) struct Position {
    pub(super) offset: u64,
    pub(super) flags: i32,
}

/// A part of a file in the memory of a process.
pub(super) struct Mapping {
    pub(super) addresses: Range<u64>,
    pub(super) offset: u64,
    pub(super) inode: u64,
    pub(super) path: PathBuf,
    pub(super) is_code: bool,
    pub(super) is_shared: bool,
}

impl Mapping {
    /// A line is such as `7f00-7f10 r-xp 00002000 fe:00 1234    /usr/bin/gzip`.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let addresses = field()?;
        let permissions = field()?;
        let offset = field()?;
        let _device = field()?;
        let inode = field()?;
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = addresses.split_once('-')?;
        let path = PathBuf::from(OsString::from_vec(fields.next()?.trim_ascii_start().to_vec()));
        let is_code = permissions.contains('x');
        let is_shared = permissions.contains('s');
        let addresses = hex(start)?..hex(end)?;
        let offset = hex(offset)?;
        let inode = inode.parse().ok()?;
        Some(Self { addresses, offset, inode, path, is_code, is_shared })
            .filter(|mapping| mapping.path.is_absolute())
    }
}

/// A call that names something which is not there fails by itself, and needs no recording.
fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Where `given` leads if `root` stands for the root directory.
fn confined(root: &Path, given: &Path) -> Option<PathBuf> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let root = open(root, flags, Mode::empty()).ok()?;
    let find = |path: &Path| {
        let found =
            openat2(&root, Path::new(".").join(path), flags, Mode::empty(), ResolveFlags::IN_ROOT)
                .ok()?;
        fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()
    };
    find(given).or_else(|| Some(find(given.parent()?)?.join(given.file_name()?)))
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

impl Tid {
    fn entry(self, name: impl AsRef<Path>) -> PathBuf {
        Path::new("/proc").join(self.0.to_string()).join(name)
    }

    pub(super) fn process(self) -> Option<ProcessId> {
        let status = fs::read(self.entry("status")).ok()?;
        field(&String::from_utf8_lossy(&status), "Tgid:")?.parse().ok().map(ProcessId)
    }

    /// The name of its process, which a thread's own name may hide.
    pub(super) fn process_name(self) -> Option<String> {
        let process = Self(self.process()?.0);
        Some(String::from_utf8_lossy(&fs::read(process.entry("comm")).ok()?).trim_end().to_owned())
    }

    pub(super) fn memory(self) -> io::Result<File> {
        File::open(self.entry("mem"))
    }

    pub(super) fn word_at(self, address: u64) -> io::Result<Option<u64>> {
        let (mut word, Some(memory)) = ([0; 8], unless_missing(self.memory())?) else {
            return Ok(None);
        };
        Ok(memory.read_exact_at(&mut word, address).ok().map(|()| u64::from_le_bytes(word)))
    }

    fn path_at(self, address: u64) -> io::Result<Option<PathBuf>> {
        let (mut bytes, Some(memory)) = (vec![0; PATH_SIZE_MAX], unless_missing(self.memory())?)
        else {
            return Ok(None);
        };
        // The read is short where the mapping ends.
        let read = memory.read_at(&mut bytes, address).unwrap_or_default();
        let len = bytes[..read].iter().position(|byte| *byte == 0);
        Ok(len.map(|len| OsString::from_vec(bytes[..len].to_vec()).into()))
    }

    pub(super) fn descriptor(self, fd: i32) -> io::Result<Option<Named>> {
        let handle = self.entry(format!("fd/{fd}"));
        Ok(unless_missing(fs::read_link(&handle))?.map(|path| Named {
            path,
            handle,
            follows: true,
        }))
    }

    pub(super) fn named(self, subject: Subject) -> io::Result<Option<Named>> {
        match subject {
            Subject::Fd(fd) => self.descriptor(fd),
            Subject::Path(path) => self.resolve(path),
        }
    }

    pub(super) fn position(self, fd: i32) -> io::Result<Position> {
        let text = fs::read_to_string(self.entry(format!("fdinfo/{fd}")))?;
        let offset = field(&text, "pos:").and_then(|offset| offset.parse().ok());
        let flags = field(&text, "flags:").and_then(|flags| i32::from_str_radix(flags, 8).ok());
        offset
            .zip(flags)
            .map(|(offset, flags)| Position { offset, flags })
            .ok_or_else(|| ErrorKind::InvalidData.into())
    }

    /// The thing need not exist, but its directory must.
    pub(super) fn resolve(
        self,
        PathArg { dir, address, follows, is_confined }: PathArg,
    ) -> io::Result<Option<Named>> {
        let Some(given) = self.path_at(address)? else { return Ok(None) };
        if given.as_os_str().is_empty() {
            return self.descriptor(dir);
        }
        // These would otherwise lead to the recorder's own descriptors.
        let own = [
            ("/proc/self", ""),
            ("/proc/thread-self", ""),
            ("/dev/fd", "fd"),
            ("/dev/stdout", "fd/1"),
            ("/dev/stderr", "fd/2"),
        ];
        let redirected = own.iter().find_map(|(prefix, entry)| {
            Some(self.entry(entry).join(given.strip_prefix(prefix).ok()?))
        });
        let start =
            if dir == libc::AT_FDCWD { self.entry("cwd") } else { self.entry(format!("fd/{dir}")) };
        if is_confined {
            return Ok(confined(&start, &given).map(|path| Named {
                handle: path.clone(),
                path,
                follows,
            }));
        }
        let handle = PathBuf::from_iter(redirected.unwrap_or(start.join(given)).components());
        let in_its_directory =
            || Some(handle.parent()?.canonicalize().ok()?.join(handle.file_name()?));
        let path = match follows || handle.file_name().is_none() {
            // A link in `/proc` to a removed file leads to the file, though its text leads nowhere.
            true => handle.canonicalize().ok().or_else(|| {
                let link = in_its_directory()?;
                Some(
                    fs::read_link(&link)
                        .map_or(link.clone(), |target| link.with_file_name("").join(target)),
                )
            }),
            false => in_its_directory(),
        };
        Ok(path.map(|path| Named { path, handle, follows }))
    }

    pub(super) fn mappings(self) -> io::Result<Vec<Mapping>> {
        let text = unless_missing(fs::read(self.entry("maps")))?.unwrap_or_default();
        Ok(text.split(|byte| *byte == b'\n').filter_map(Mapping::parse).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_mapping_keeps_its_numbers_and_its_path(start: u64, offset: u64, inode: u64, name in "[a-z][a-z é()-]{0,9}") {
            let line = format!("{start:x}-{:x} rw-s {offset:08x} 00:1a {inode}      /{name}", u64::MAX);
            let found = Mapping::parse(line.as_bytes()).unwrap();
            prop_assert_eq!((found.addresses.start, found.offset, found.inode), (start, offset, inode));
            prop_assert_eq!((found.path, found.is_shared, found.is_code), (Path::new("/").join(name), true, false));
            prop_assert!(Mapping::parse(line.replace('/', "[").as_bytes()).is_none());
        }
    }
}
