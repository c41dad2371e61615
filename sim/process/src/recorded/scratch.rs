//! The folders in which recorded programs and their checks run. They are in memory where that is
//! possible, and they are removed however this process ends.

use std::fs::{self, DirBuilder, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};

use crashlab_disk::Tree;
use crashlab_harness::Error;
use rustix::fs::{StatVfsMountFlags, statvfs};

const MEMORY: &str = "/dev/shm";
/// Containers often have a much smaller one, which a few images would fill.
const MEMORY_FREE_MIN: u64 = 1 << 30;
/// A program must be able to write there, and to run what it has written.
#[cfg(target_os = "linux")]
const UNFIT: StatVfsMountFlags = StatVfsMountFlags::RDONLY.union(StatVfsMountFlags::NOEXEC);
#[cfg(not(target_os = "linux"))]
const UNFIT: StatVfsMountFlags = StatVfsMountFlags::RDONLY;
/// It waits until it is told or until this process dies. The pause is for processes that are being
/// killed just then.
const REMOVAL: &str = r#"read -r told || sleep 1; chmod -R u+rwx "$0"; rm -rf "$0""#;

pub(super) struct Scratch {
    root: PathBuf,
    remover: Child,
    next_number: AtomicU64,
}

fn parent() -> PathBuf {
    let suits = statvfs(MEMORY).is_ok_and(|found| {
        found.f_bavail.saturating_mul(found.f_frsize) >= MEMORY_FREE_MIN
            && !found.f_flag.intersects(UNFIT)
    });
    if suits && std::env::var_os("TMPDIR").is_none() { MEMORY.into() } else { std::env::temp_dir() }
}

impl Scratch {
    pub(super) fn new() -> Result<Self, Error> {
        let parent = parent();
        let parent = parent.canonicalize().map_err(Error::io("find", &parent))?;
        let root = parent.join(format!("crashlab-{:08x}", RandomState::new().hash_one(0) >> 32));
        DirBuilder::new().mode(0o700).create(&root).map_err(Error::io("create", &root))?;
        let mut remover = Command::new("/bin/sh");
        remover.args(["-c", REMOVAL]).arg(&root).current_dir("/").process_group(0);
        let remover =
            remover.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let remover = remover
            .map_err(Error::io("run", "/bin/sh".as_ref()))
            .inspect_err(|_| _ = fs::remove_dir(&root))?;
        Ok(Self { root, remover, next_number: AtomicU64::new(0) })
    }

    /// A new folder that holds these files.
    pub(super) fn folder(&self, tree: &Tree) -> Result<Folder, Error> {
        let home = self.root.join(self.next_number.fetch_add(1, Ordering::Relaxed).to_string());
        let folder = Folder { dir: home.join("disk"), home };
        fs::create_dir_all(&folder.dir)
            .and_then(|()| tree.write(&folder.dir))
            .map_err(Error::io("write", &folder.dir))?;
        Ok(folder)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Closing the pipe would not do, since a forked process may hold it open.
        _ = self.remover.stdin.take().map(|mut told| told.write_all(b"\n"));
        _ = self.remover.wait();
    }
}

/// The folder of one process, with room beside it for files that are not part of the disk.
pub(super) struct Folder {
    pub(super) dir: PathBuf,
    home: PathBuf,
}

impl Folder {
    /// A directory that outlasts this folder.
    pub(super) fn shelf(&self) -> &Path {
        self.home.parent().unwrap_or(&self.home)
    }

    pub(super) fn file_beside(
        &self,
        name: &str,
        contents: &[u8],
    ) -> Result<(PathBuf, File), Error> {
        let path = self.home.join(name);
        let file = fs::write(&path, contents)
            .and_then(|()| File::options().read(true).append(true).open(&path));
        file.map_err(Error::io("write", &path)).map(|file| (path, file))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.home).is_err() {
            allow_removal(&self.home);
            // What is still left goes with the whole scratch folder.
            _ = fs::remove_dir_all(&self.home);
        }
    }
}

fn allow_removal(dir: &Path) {
    _ = fs::set_permissions(dir, Permissions::from_mode(0o700));
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .for_each(|entry| allow_removal(&entry.path()));
}
