//! A VFS that puts an unmodified SQLite on the simulated disk, for one connection at a time.
//!
//! It syncs directories where SQLite's own Unix VFS does: at the first sync of a journal that was
//! opened to be created, and after a delete that asks for it. It has no shared memory, so WAL mode
//! needs `locking_mode=EXCLUSIVE`.

mod file;

use std::ffi::{CStr, c_char, c_int};
use std::io::ErrorKind;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crashlab_sim::disk::{Mount, OpenMode};
use rusqlite::{Connection, ffi};

/// The disk of the connection that is open.
static DISK: Mutex<Option<Mount>> = Mutex::new(None);
/// SQLite's generator is the process's, so connections take turns to stay repeatable.
static TURN: Mutex<()> = Mutex::new(());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens the database `db` on `disk`, gives it to `body`, and closes it.
pub fn with_database<T, E: From<rusqlite::Error>>(
    disk: &Mount,
    body: impl FnOnce(&Connection) -> Result<T, E>,
) -> Result<T, E> {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(register);
    let _turn = lock(&TURN);
    *lock(&DISK) = Some(disk.clone());
    // SAFETY: a length of 0 takes no buffer. It makes SQLite seed its generator again.
    unsafe { ffi::sqlite3_randomness(0, std::ptr::null_mut()) };
    body(&Connection::open("db")?)
}

/// As the default, since that is the one which SQLite takes its randomness from.
fn register() {
    // SAFETY: the system's VFS lives for ever, and so does the copy. The functions that it keeps,
    // for time and for loading libraries, ignore the VFS that they are passed.
    unsafe {
        let vfs = ffi::sqlite3_vfs {
            iVersion: 2,
            szOsFile: size_of::<file::File>() as c_int,
            zName: c"crashlab".as_ptr(),
            xOpen: Some(open),
            xDelete: Some(delete),
            xAccess: Some(access),
            xFullPathname: Some(full_pathname),
            xRandomness: Some(randomness),
            ..*ffi::sqlite3_vfs_find(std::ptr::null())
        };
        assert_eq!(ffi::sqlite3_vfs_register(Box::leak(Box::new(vfs)), 1), ffi::SQLITE_OK);
    }
}

/// The disk and the path, unless SQLite wants a nameless temporary file.
unsafe fn locate<'a>(name: *const c_char) -> Option<(Mount, &'a str)> {
    // SAFETY: SQLite passes null or a C string that outlives the call.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    lock(&DISK).clone().zip(name.to_str().ok())
}

unsafe extern "C" fn open(
    _: *mut ffi::sqlite3_vfs,
    name: *const c_char,
    slot: *mut ffi::sqlite3_file,
    flags: c_int,
    flags_out: *mut c_int,
) -> c_int {
    let creates = flags & ffi::SQLITE_OPEN_CREATE != 0;
    let is_journal = flags & (ffi::SQLITE_OPEN_MAIN_JOURNAL | ffi::SQLITE_OPEN_WAL) != 0;
    // SAFETY: `slot` has room for `szOsFile` bytes, and `flags_out` is null or writable.
    unsafe {
        (*slot).pMethods = std::ptr::null();
        let Some((disk, path)) = locate(name) else { return ffi::SQLITE_CANTOPEN };
        let mode = if creates { OpenMode::Create } else { OpenMode::Write };
        let Ok(opened) = disk.open(path, mode) else { return ffi::SQLITE_CANTOPEN };
        slot.cast::<file::File>()
            .write(file::File::new(opened, (creates && is_journal).then_some(disk)));
        flags_out.as_mut().into_iter().for_each(|out| *out = flags);
    }
    ffi::SQLITE_OK
}

unsafe extern "C" fn delete(_: *mut ffi::sqlite3_vfs, name: *const c_char, sync: c_int) -> c_int {
    // SAFETY: the name is SQLite's.
    let Some((disk, path)) = (unsafe { locate(name) }) else { return ffi::SQLITE_IOERR_DELETE };
    match disk.remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => ffi::SQLITE_IOERR_DELETE_NOENT,
        Err(_) => ffi::SQLITE_IOERR_DELETE,
        Ok(()) if sync & 1 != 0 && disk.sync_dir("/").is_err() => ffi::SQLITE_IOERR_DIR_FSYNC,
        Ok(()) => ffi::SQLITE_OK,
    }
}

unsafe extern "C" fn access(
    _: *mut ffi::sqlite3_vfs,
    name: *const c_char,
    _: c_int,
    exists: *mut c_int,
) -> c_int {
    // SAFETY: the name is SQLite's.
    let Some((disk, path)) = (unsafe { locate(name) }) else { return ffi::SQLITE_IOERR_ACCESS };
    // To SQLite an empty file does not exist.
    let size = match disk.open(path, OpenMode::Read).and_then(|file| file.size()) {
        Err(error) if error.kind() == ErrorKind::NotFound => 0,
        Err(_) => return ffi::SQLITE_IOERR_ACCESS,
        Ok(size) => size,
    };
    // SAFETY: `exists` is writable.
    unsafe { *exists = (size > 0).into() };
    ffi::SQLITE_OK
}

unsafe extern "C" fn full_pathname(
    _: *mut ffi::sqlite3_vfs,
    name: *const c_char,
    room: c_int,
    out: *mut c_char,
) -> c_int {
    // SAFETY: `name` is a C string, and `out` has `room` bytes.
    unsafe {
        let len = CStr::from_ptr(name).count_bytes() + 1;
        if len > room as usize {
            return ffi::SQLITE_CANTOPEN;
        }
        out.copy_from_nonoverlapping(name, len);
    }
    ffi::SQLITE_OK
}

/// Made from what the disk holds: the same for one image, and different from one life to the next,
/// as the salts that tell a journal's records from stale ones must be.
unsafe extern "C" fn randomness(_: *mut ffi::sqlite3_vfs, len: c_int, out: *mut c_char) -> c_int {
    use std::hash::{DefaultHasher, Hash, Hasher};
    let mut hasher = DefaultHasher::new();
    if let Some(disk) = lock(&DISK).clone() {
        ["db", "db-journal", "db-wal"].map(|path| disk.read(path).ok()).hash(&mut hasher);
    }
    for (index, byte) in (0..len as usize).zip(hasher.finish().to_le_bytes().into_iter().cycle()) {
        // SAFETY: `out` has `len` bytes.
        unsafe { out.add(index).write(byte as c_char) };
    }
    len
}
